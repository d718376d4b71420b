"""A model folder's tensors, known from their headers and read one at a time."""

import math
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kodkod.checkpoint.folder import read_config, read_headers
from kodkod.checkpoint.headers import Entry
from kodkod.checkpoint.quantization import WHAT_RUNS, Quantization, read_settings
from kodkod.errors import KodkodError

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.uint8,  # an exponent, as other writers store it
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}

Index = slice | Tensor
"""Entries along an axis: a run of them, or an int64 list."""

ALL = slice(None)


@dataclass(frozen=True)
class TensorInfo:
    dtype: torch.dtype
    shape: tuple[int, ...]
    nbytes: int


class Checkpoint:
    readable = True  # False where only the headers are at hand, which is enough for a plan

    def __init__(self, folder: Path) -> None:
        self.folder, self._entries = folder, _by_name(read_headers(folder))
        self.config = read_config(folder)

    @classmethod
    def of_headers(cls, name: Path, config: dict[str, Any], headers: list[dict[str, Entry]]) -> "Checkpoint":
        """A checkpoint known only by its headers, whose files may be remote."""
        outline = cls.__new__(cls)
        outline.folder, outline.config, outline._entries, outline.readable = name, config, _by_name(headers), False
        return outline

    @cached_property
    def quantization(self) -> Quantization:
        return Quantization.of(read_settings(self.folder if self.readable else None, self.config))

    @cached_property
    def _views(self) -> dict[str, tuple[TensorInfo, Callable[[Index], Tensor]]]:
        return {}

    def __contains__(self, name: object) -> bool:
        return name in self._entries or name in self._views

    def __iter__(self) -> Iterator[str]:
        return iter([*self._entries, *self._views])

    def add_rows(self, name: str, source: str, rows: range) -> None:
        """Makes `name` a view of a vector's entries, or of the rows of a matrix or of a stack of them."""
        entry = self.entry(source)
        width = entry.shape[1:][-1:]
        size = math.prod(width) * _DTYPES[entry.dtype].itemsize
        offset = entry.offset + rows.start * size
        view = replace(entry, shape=(len(rows), *width), offset=offset, nbytes=len(rows) * size)
        if entry.make is not None:
            view = replace(view, make=lambda: _made(entry)[rows.start * size : rows.stop * size])
        self._entries[name] = [view]

    def add_view(self, name: str, info: TensorInfo, read: Callable[[Index], Tensor]) -> None:
        """Makes `name` a tensor that is derived from others. `read` gives entries of its first axis, on the CPU."""
        self._views[name] = info, read

    def is_made_whole(self, name: str) -> bool:
        """Whether reading a part of the tensor costs as much as reading all of it."""
        return name not in self._views and self.entry(name).make is not None

    def info(self, name: str) -> TensorInfo:
        if name in self._views:
            return self._views[name][0]
        entry = self.entry(name)
        return TensorInfo(_DTYPES[entry.dtype], entry.shape, entry.nbytes)

    def read(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        """A copy of the tensor. A view of the file would not do, since its data may start at an odd offset."""
        if name in self._views:
            return self._views[name][1](ALL).contiguous().to(device)
        entry = self.entry(name)
        tensor = torch.empty(entry.shape, dtype=_DTYPES[entry.dtype])
        if entry.make is not None:
            tensor.view(-1).view(torch.uint8).numpy()[:] = _made(entry)
        elif entry.nbytes:
            try:
                with entry.path.open("rb") as file:
                    file.seek(entry.offset)
                    count = file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
            except OSError as error:
                raise _unreadable(entry, error) from error
            if count != entry.nbytes:
                raise _changed(entry)
        return tensor.to(device)

    def read_part(
        self, name: str, rows: Index = ALL, columns: Index = ALL, device: torch.device | str = "cpu"
    ) -> Tensor:
        """Reads entries of the first two axes, of which at most one is a list. Nothing else is copied from the file."""
        shape = self.info(name).shape
        if all(_is_whole(index, size) for index, size in zip((rows, columns), shape, strict=False)):
            return self.read(name, device)
        if name in self._views:
            part = self._views[name][1](rows)
            return (part[:, columns] if len(shape) > 1 else part).contiguous().to(device)
        return self._pick(name, (rows, columns)[: len(shape)], device)

    def _pick(self, name: str, indices: tuple[Index, ...], device: torch.device | str) -> Tensor:
        entry = self.entry(name)
        if entry.make is not None:
            return self.read(name)[indices].clone(memory_format=torch.contiguous_format).to(device)
        dtype, lead = _DTYPES[entry.dtype], entry.offset % mmap.ALLOCATIONGRANULARITY
        try:
            with entry.path.open("rb") as file:
                pages = mmap.mmap(
                    file.fileno(), lead + entry.nbytes, access=mmap.ACCESS_READ, offset=entry.offset - lead
                )
        except OSError as error:
            raise _unreadable(entry, error) from error
        except ValueError as error:  # the file is shorter than it was
            raise _changed(entry) from error
        whole = np.frombuffer(pages, f"<i{dtype.itemsize}", offset=lead).reshape(entry.shape)
        part = whole[tuple(index if isinstance(index, slice) else ALL for index in indices)]
        lists = [(axis, index.numpy()) for axis, index in enumerate(indices) if isinstance(index, Tensor)]
        if not lists:
            part = part.copy()
        elif lists[0][0] == 0:
            part = np.ascontiguousarray(part[lists[0][1]])
        else:  # `take` would first copy all of a tensor that starts at an odd offset
            part = np.stack([row[lists[0][1]] for row in part])
        assert len(lists) <= 1
        return torch.from_numpy(part).view(dtype).to(device)

    def entry(self, name: str) -> Entry:
        """Where a tensor is in the files."""
        if name not in self._entries:
            raise KodkodError(
                f"{self.folder} lacks the tensor '{name}'. "
                "Check that every shard was downloaded and that config.json belongs to these weights."
            )
        # Converters' work files share names among themselves, so a clash counts only once the model asks.
        entry, *others = self._entries[name]
        if others:
            raise KodkodError(
                f"'{name}' is in both {entry.path.name} and {others[0].path.name}, so {self.folder} mixes two "
                "models. Give each its own folder."
            )
        if entry.dtype not in _DTYPES:
            raise KodkodError(f"'{name}' in {entry.path} is {entry.dtype}, which kodkod does not run. {WHAT_RUNS}")
        return entry


def _by_name(headers: list[dict[str, Entry]]) -> dict[str, list[Entry]]:
    entries: dict[str, list[Entry]] = {}
    for header in headers:
        for name, entry in header.items():
            entries.setdefault(name, []).append(entry)
    return entries


def _made(entry: Entry) -> NDArray[np.uint8]:
    assert entry.make is not None
    return np.ascontiguousarray(entry.make()).reshape(-1).view(np.uint8)


def _is_whole(index: Index, size: int) -> bool:
    if isinstance(index, slice):
        return index.indices(size) == (0, size, 1)
    return len(index) == size and torch.equal(index, torch.arange(size))


def _unreadable(entry: Entry, error: OSError) -> KodkodError:
    return KodkodError(f"{entry.path} cannot be read: {error.strerror}. Check the disk.")


def _changed(entry: Entry) -> KodkodError:
    return KodkodError(f"{entry.path} changed while it was being read. Load the model again.")

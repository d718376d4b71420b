"""A model folder's tensors, known from their headers and read one at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from kodkod.engine.folder import WHAT_RUNS, read_config, read_headers
from kodkod.engine.headers import Entry
from kodkod.errors import KodkodError

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


@dataclass(frozen=True)
class TensorInfo:
    dtype: torch.dtype
    shape: tuple[int, ...]
    nbytes: int


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._entries: dict[str, list[Entry]] = {}
        for header in read_headers(folder):
            for name, entry in header.items():
                self._entries.setdefault(name, []).append(entry)
        self.config = read_config(folder)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def info(self, name: str) -> TensorInfo:
        entry = self._entry(name)
        return TensorInfo(_DTYPES[entry.dtype], entry.shape, entry.nbytes)

    def read(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        """A copy of the tensor. A view of the file would not do, since its data may start at an odd offset."""
        entry = self._entry(name)
        tensor = torch.empty(entry.shape, dtype=_DTYPES[entry.dtype])
        if entry.nbytes:
            try:
                with entry.path.open("rb") as file:
                    file.seek(entry.offset)
                    count = file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
            except OSError as error:
                raise KodkodError(f"{entry.path} cannot be read: {error.strerror}. Check the disk.") from error
            if count != entry.nbytes:
                raise KodkodError(f"{entry.path} changed while it was being read. Load the model again.")
        return tensor.to(device)

    def _entry(self, name: str) -> Entry:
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

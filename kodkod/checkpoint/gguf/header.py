"""The header of one GGUF file, which may be remote. Every count in it is bounded before anything is built from it.

After `GGUF` come the version, the numbers of tensors and of keys, each key with its type and value, and each tensor's
name, sizes, type and offset. The tensors start at the next multiple of `general.alignment`.
"""

import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kodkod.checkpoint.gguf.blocks import BlockType, block_type
from kodkod.checkpoint.gguf.names import MAGIC
from kodkod.errors import KodkodError
from kodkod.system.units import round_up

_OLDER_MAGICS = (b"lmgg", b"fmgg", b"tjgg")

# Limits far above any real file's: Gemma 4's header has 16 MB and 780,000 texts.
_MOST_BYTES, _MOST_TEXTS, _MOST_KEYS, _MOST_TENSORS = 100_000_000, 2**22, 2**14, 2**16
_LONGEST_NAME, _MOST_AXES = 1024, 4
_FIRST_READ, _LARGEST_READ = 2**16, 2**22
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_TEXT, _LIST = 8, 9
_LENGTH = struct.Struct("<Q")

Read = Callable[[int, int], bytes]
"""Gives the bytes of a file from an offset, up to a count."""


@dataclass(frozen=True)
class Texts:
    """A list of strings as the file has it. A vocabulary is decoded only by those who need it."""

    count: int
    data: bytes

    def __repr__(self) -> str:
        return f"a list of {self.count} texts"

    def decoded(self) -> list[str]:
        """The strings. A byte that is not UTF-8 becomes U+FFFD."""
        data, length, texts, end = self.data, _LENGTH.unpack_from, [], 0
        for _ in range(self.count):
            start = end + 8
            end = start + length(data, end)[0]
            texts.append(data[start:end].decode(errors="replace"))
        return texts


Value = bool | int | float | str | Texts | NDArray[Any]


@dataclass(frozen=True)
class StoredTensor:
    """Where one tensor's bytes are."""

    name: str
    path: Path
    type: BlockType
    shape: tuple[int, ...]  # slowest axis first, as in torch
    offset: int  # from the start of the file

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.weights * self.type.nbytes

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes


@dataclass(frozen=True)
class Header:
    path: Path
    values: Mapping[str, Value]
    tensors: Mapping[str, StoredTensor]


def parse_header(path: Path, size: int, read: Read) -> Header:
    """Reads and checks the header of a file of `size` bytes. Each tensor lies inside it and apart from the others."""
    cursor = _Cursor(path, size, read)
    _check_format(cursor)
    tensor_count, key_count = cursor.count("tensors", _MOST_TENSORS, 24), cursor.count("keys", _MOST_KEYS, 13)
    values: dict[str, Value] = {}
    for _ in range(key_count):
        if (key := cursor.name("a key")) in values:
            raise damaged(path, f"it has the key '{key}' twice")
        values[key] = _value(cursor, key)
    tensors: dict[str, StoredTensor] = {}
    for _ in range(tensor_count):
        if (tensor := _tensor(cursor)).name in tensors:
            raise damaged(path, f"it has the tensor '{tensor.name}' twice")
        tensors[tensor.name] = tensor
    alignment = values.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise damaged(path, f"its general.alignment is {alignment!r:.40}, and not a power of two")
    start = round_up(cursor.position, alignment)
    tensors = {name: replace(tensor, offset=start + tensor.offset) for name, tensor in tensors.items()}
    _check_places(path, size, alignment, sorted(tensors.values(), key=lambda tensor: tensor.offset))
    return Header(path, values, tensors)


def damaged(path: Path, fault: str) -> KodkodError:
    return KodkodError(f"{path} is damaged: {fault}. Download it again.")


class _Cursor:
    """Goes through a header, and reads on in growing pieces, since its length is stated nowhere."""

    def __init__(self, path: Path, size: int, read: Read) -> None:
        self.path, self.position = path, 0
        self._size, self._read, self._data, self._texts_left = size, read, bytearray(), _MOST_TEXTS

    def take(self, count: int) -> bytes:
        self._reach(end := self.position + count)
        start, self.position = self.position, end
        return bytes(memoryview(self._data)[start:end])

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str, most: int, least_bytes: int) -> int:
        """A number of things, of which each takes at least `least_bytes` of the header."""
        if (count := int(self.number("Q"))) > most:
            raise damaged(self.path, f"its header claims {count:,} {what}, where at most {most:,} can be")
        self._check_room(self.position + count * least_bytes)
        return count

    def name(self, what: str) -> str:
        return self.take(self.count(f"bytes for the name of {what}", _LONGEST_NAME, 1)).decode(errors="replace")

    def texts(self, key: str) -> Texts:
        count = self.count(f"texts in '{key}'", self._texts_left, 8)
        self._texts_left -= count
        data, length, end = self._data, _LENGTH.unpack_from, self.position
        for _ in range(count):
            if end + 8 > len(data):
                self._reach(end + 8)
            end += 8 + length(data, end)[0]
        return Texts(count, self.take(end - self.position))

    def _reach(self, end: int) -> None:
        self._check_room(end)
        while (held := len(self._data)) < end:
            if not (piece := self._read(held, min(max(held, _FIRST_READ), _LARGEST_READ, self._size - held))):
                raise self._cut(held)
            self._data += piece

    def _check_room(self, end: int) -> None:
        if end > _MOST_BYTES:
            raise damaged(self.path, f"its header claims to run to byte {end:,}")
        if end > self._size:
            raise self._cut(self._size)

    def _cut(self, size: int) -> KodkodError:
        return KodkodError(f"{self.path} is cut short: its {size:,} bytes end inside the header. Download it again.")


def _check_format(cursor: _Cursor) -> None:
    path, magic = cursor.path, cursor.take(4)
    if magic in _OLDER_MAGICS:
        raise KodkodError(f"{path} is in GGML, the format before GGUF. Download a newer conversion of the model.")
    if magic != MAGIC:
        raise KodkodError(f"{path} is not a GGUF file: it starts with {magic!r}. Download it again.")
    if (version := cursor.number("I")) in (2 << 24, 3 << 24):
        raise KodkodError(f"{path} is a big-endian GGUF, made for mainframes. Download the ordinary one.")
    if version not in (2, 3):
        raise KodkodError(f"{path} is GGUF version {version}, and only 2 and 3 are read. Download another conversion.")


def _value(cursor: _Cursor, key: str) -> Value:
    kind = cursor.number("I")
    if kind == _TEXT:
        return cursor.take(cursor.count(f"bytes in '{key}'", _MOST_BYTES, 1)).decode(errors="replace")
    if kind in _NUMBERS:
        number: bool | int | float = cursor.number(_NUMBERS[kind])
        return float(str(np.float32(number))) if _NUMBERS[kind] == "f" else number  # 1e-05, as it was written
    if kind != _LIST:
        raise damaged(cursor.path, f"its key '{key}' has the unknown type {kind}")
    if (kind := cursor.number("I")) == _TEXT:
        return cursor.texts(key)
    if kind not in _NUMBERS:
        raise damaged(cursor.path, f"its key '{key}' is a list of the unknown type {kind}")
    item = np.dtype(f"<{_NUMBERS[kind]}")
    count = cursor.count(f"numbers in '{key}'", _MOST_BYTES, item.itemsize)
    return np.frombuffer(cursor.take(count * item.itemsize), item)


def _tensor(cursor: _Cursor) -> StoredTensor:
    path, name = cursor.path, cursor.name("a tensor")
    if (axes := cursor.number("I")) > _MOST_AXES:
        raise damaged(path, f"'{name}' claims {axes:,} axes")
    shape = tuple(reversed([cursor.number("Q") for _ in range(axes)])) or (1,)
    if isinstance(kind := block_type(cursor.number("I")), str):
        raise KodkodError(
            f"'{name}' in {path} has the type {kind}, which kodkod does not run. "
            "Download another bitrate of the model, such as Q4_K_M."
        )
    if 0 in shape or shape[-1] % kind.weights:
        raise damaged(path, f"'{name}' has the shape {list(shape)}, which is not whole blocks of {kind.name}")
    return StoredTensor(name, path, kind, shape, cursor.number("Q"))


def _check_places(path: Path, size: int, alignment: int, ordered: list[StoredTensor]) -> None:
    if (end := max((tensor.offset + tensor.nbytes for tensor in ordered), default=0)) > size:
        raise KodkodError(
            f"{path} is cut short or damaged: it has {size:,} bytes, but its header places tensors up to byte "
            f"{end:,}. Download it again."
        )
    for tensor, following in pairwise(ordered):
        if tensor.offset + tensor.nbytes > following.offset:
            raise damaged(path, f"'{tensor.name}' and '{following.name}' overlap")
    for tensor in ordered:
        if tensor.offset % alignment:
            raise damaged(path, f"'{tensor.name}' does not start on a multiple of {alignment} bytes")

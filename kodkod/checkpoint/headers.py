"""The table of contents of a safetensors file, read and checked without torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from kodkod.errors import KodkodError
from kodkod.system.files import parse_json, read_start

_MAX_HEADER = 100_000_000  # the format's own limit
_MOST_AXES, _MOST_BYTES = 32, 2**62  # NumPy's limit, and within torch's
_ITEM_BYTES = {"BOOL": 1, "U8": 1, "I8": 1, "I16": 2, "F16": 2, "BF16": 2, "I32": 4, "F32": 4, "I64": 8, "F64": 8}
_ITEM_BYTES |= {"F8_E4M3": 1, "F8_E8M0": 1}


@dataclass(frozen=True)
class Entry:
    """Where one tensor's bytes are."""

    path: Path
    dtype: str  # as the file spells it: F16, I32, ...
    shape: tuple[int, ...]
    offset: int  # from the start of the file; may be odd
    nbytes: int
    # For a tensor that the file has in another order or form, reads and restores it as a NumPy array of `nbytes`.
    make: Callable[[], Any] | None = field(default=None, compare=False)


def is_weights(name: str) -> bool:
    # Archives made on macOS bring a hidden ._ twin of every file.
    return name.endswith(".safetensors") and not name.startswith(".") and "/" not in name


def read_header(path: Path) -> dict[str, Entry]:
    """Every tensor in the file, each known to lie inside it and apart from the others."""
    read_start(path, 64)  # says what is wrong with a file that has no size
    return parse_header(path, path.stat().st_size, partial(read_start, path))


def parse_header(path: Path, size: int, first_bytes: Callable[[int], bytes]) -> dict[str, Entry]:
    """Parses and checks the header of a file of `size` bytes, which may be remote."""
    start = first_bytes(9)
    length = int.from_bytes(start[:8], "little")
    if size > 8 and (length > _MAX_HEADER or start[8:9] != b"{"):
        raise KodkodError(f"{path} is not a safetensors file: it has no valid header. Download it again.")
    if size <= 8 or size < 8 + length:
        raise KodkodError(f"{path} is cut short: its {size:,} bytes end inside the header. Download it again.")
    try:
        table = parse_json(first_bytes(8 + length)[8:])
    except ValueError as error:
        raise KodkodError(f"{path} is damaged: its header is not JSON. Download it again.") from error
    entries = {name: _entry(path, name, item, 8 + length) for name, item in table.items() if name != "__metadata__"}
    end = max((entry.offset + entry.nbytes for entry in entries.values()), default=0)
    if end > size:
        raise KodkodError(
            f"{path} is cut short or damaged: it has {size:,} bytes, but its header places tensors up to byte "
            f"{end:,}. Download it again."
        )
    spans = sorted((entry.offset, entry.nbytes, name) for name, entry in entries.items() if entry.nbytes)
    for (offset, nbytes, name), (following, _, other) in pairwise(spans):
        if offset + nbytes > following:
            raise KodkodError(f"{path} is damaged: '{name}' and '{other}' overlap. Download it again.")
    return entries


def _entry(path: Path, name: str, item: Any, base: int) -> Entry:
    match item:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]} if (
            0 <= begin <= end and _is_shape(shape)
        ):
            # A dtype that we do not know matters only if the model asks for that tensor.
            if dtype not in _ITEM_BYTES or math.prod(shape) * _ITEM_BYTES[dtype] == end - begin:
                return Entry(path, dtype, tuple(shape), base + begin, end - begin)
    raise KodkodError(f"{path} is damaged: the offsets and shape of '{name}' do not agree. Download it again.")


def _is_shape(shape: list[Any]) -> bool:
    """Whether a shape is sane. An empty tensor takes no bytes, so its other extents need a bound of their own."""
    if len(shape) > _MOST_AXES or not all(type(extent) is int and extent >= 0 for extent in shape):
        return False
    return math.prod(filter(None, shape)) * 8 < _MOST_BYTES

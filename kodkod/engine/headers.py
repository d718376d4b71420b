"""The table of contents of a safetensors file, read and checked without torch."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kodkod.errors import KodkodError
from kodkod.files import read_start

_MAX_HEADER = 100_000_000  # the format's own limit
_ITEM_BYTES = {"BOOL": 1, "U8": 1, "I8": 1, "I16": 2, "F16": 2, "BF16": 2, "I32": 4, "F32": 4, "I64": 8, "F64": 8}


@dataclass(frozen=True)
class Entry:
    """Where one tensor's bytes are."""

    path: Path
    dtype: str  # as the file spells it: F16, I32, ...
    shape: tuple[int, ...]
    offset: int  # from the start of the file; may be odd
    nbytes: int


def read_header(path: Path) -> dict[str, Entry]:
    """Every tensor in the file, each known to lie inside it."""
    start = read_start(path, 64)
    size = path.stat().st_size
    length = int.from_bytes(start[:8], "little")
    if size > 8 and (length > _MAX_HEADER or start[8:9] != b"{"):
        raise KodkodError(f"{path} is not a safetensors file: it has no valid header. Download it again.")
    if size <= 8 or size < 8 + length:
        raise KodkodError(f"{path} is cut short: its {size:,} bytes end inside the header. Download it again.")
    try:
        table = json.loads(read_start(path, 8 + length)[8:])
    except ValueError as error:
        raise KodkodError(f"{path} is damaged: its header is not JSON. Download it again.") from error
    entries = {name: _entry(path, name, item, 8 + length) for name, item in table.items() if name != "__metadata__"}
    end = max((entry.offset + entry.nbytes for entry in entries.values()), default=0)
    if end > size:
        raise KodkodError(
            f"{path} is cut short or damaged: it has {size:,} bytes, but its header places tensors up to byte "
            f"{end:,}. Download it again."
        )
    return entries


def _entry(path: Path, name: str, item: Any, base: int) -> Entry:
    match item:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]} if (
            0 <= begin <= end and all(isinstance(extent, int) and extent >= 0 for extent in shape)
        ):
            # A dtype that we do not know matters only if the model asks for that tensor.
            if dtype not in _ITEM_BYTES or math.prod(shape) * _ITEM_BYTES[dtype] == end - begin:
                return Entry(path, dtype, tuple(shape), base + begin, end - begin)
    raise KodkodError(f"{path} is damaged: the offsets and shape of '{name}' do not agree. Download it again.")

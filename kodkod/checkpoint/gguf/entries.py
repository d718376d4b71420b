"""Applies a family's `Layout` to the stored tensors. Nothing is read until a layer asks."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kodkod.checkpoint.gguf.blocks import FLOAT_TYPES
from kodkod.checkpoint.gguf.data import read_rows, read_values
from kodkod.checkpoint.gguf.header import StoredTensor, damaged
from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout, Matrix, Names, Order, Plain, targets_of
from kodkod.checkpoint.headers import Entry
from kodkod.errors import KodkodError

_IN_BLOCK = re.compile(r"(blk\.(0|[1-9][0-9]{0,3})\.)(.+)")
# Towers for pictures and sound, which Ollama keeps in the same file, and scales for activations and caches in FP8.
_UNUSED = re.compile(r"(v|a|mm)\..+|.+\.(input|k|v)_scale")
_MOST_ENTRIES = 2**19

_Named = Iterator[tuple[str, Entry]]


def entries_of(keys: ModelKeys, layout: Layout) -> dict[str, Entry]:
    """Every tensor under transformers' name for it. One that the layout does not know is refused."""
    entries: dict[str, Entry] = {}
    block, blocks = cache(layout.block), keys.count("block_count")
    for name, tensor in keys.tensors.items():
        if _UNUSED.fullmatch(name) or name in keys.used_tensors:
            continue
        place = _IN_BLOCK.fullmatch(name)
        names, prefix = (block(int(place[2])), place[1]) if place and int(place[2]) < blocks else (layout.top, "")
        for target, entry in _translated(keys, tensor, names, prefix):
            if entries.setdefault(target, entry) is not entry:
                raise damaged(tensor.path, f"'{name}' holds {target}, as another of its tensors does")
            if len(entries) > _MOST_ENTRIES:
                raise damaged(tensor.path, f"it claims more than {_MOST_ENTRIES:,} matrices")
    for name, value in layout.numbers.items():
        entries[name] = Entry(keys.path, "F32", (1,), 0, 4, partial(np.array, [value], np.float32))
    return entries


def _translated(keys: ModelKeys, tensor: StoredTensor, names: Names, prefix: str) -> _Named:
    own = tensor.name.removeprefix(prefix)
    module, _, suffix = own.rpartition(".")
    if own in names and (plains := _all(Plain, names, own)) is not None:
        for plain in plains:
            others = [keys.tensor(prefix + other) for other in plain.others]
            yield plain.name, _plain(plain, len(plains), tensor, *others)
        return
    matrices = _all(Matrix, names, module) if module in names else None
    if matrices is None or suffix not in ("weight", "scale", *(["bias"] if all(m.biased for m in matrices) else [])):
        raise KodkodError(
            f"{tensor.path} has the tensor '{tensor.name}', which kodkod does not support in the architecture "
            f"'{keys.architecture}'. Use another model, or another format of this one."
        )
    weight = keys.tensor(f"{prefix}{module}.weight")
    for matrix in matrices:
        yield from _matrix(matrix, tensor, suffix, weight, _rows_taken(matrices))


def _all(kind: type[Any], names: Names, key: str) -> Sequence[Any] | None:
    targets = targets_of(names[key])
    return targets if all(isinstance(target, kind) for target in targets) else None


def _rows_taken(matrices: Sequence[Matrix]) -> int | None:
    counts = [len(matrix.rows) for matrix in matrices if matrix.rows is not None]
    return sum(counts) if len(counts) == len(matrices) else None


def _matrix(matrix: Matrix, tensor: StoredTensor, suffix: str, weight: StoredTensor, rows: int | None) -> _Named:
    """The entries for a matrix's weight, bias or scale. The keys imply `rows`, if they say anything."""
    stacked = "{expert}" in matrix.name
    experts, height, width = (1, 1, *weight.shape)[-3:]
    wanted = {
        "weight": experts * (rows or height) * (width if matrix.inputs is None else len(matrix.inputs)),
        "bias": experts * height,
        "scale": experts,
    }
    fitting = (rows or height) == weight.rows // experts and (stacked or experts == 1)
    if not fitting or math.prod(tensor.shape) != wanted[suffix]:
        raise _misshapen(tensor)
    if not (tensor.type.name in FLOAT_TYPES or (suffix == "weight" and tensor.type.quantized)):
        raise damaged(tensor.path, f"'{tensor.name}' has the type {tensor.type.name}")
    if suffix == "scale" and not weight.type.quantized:
        raise KodkodError(f"{tensor.path} has '{tensor.name}' for plain weights. Use another conversion of the model.")
    shape = {"weight": (height, width), "bias": (height, 1), "scale": (1,)}[suffix]
    for expert in range(experts):
        name = matrix.name.replace("{expert}", str(expert))
        own = replace(tensor, shape=shape, offset=tensor.offset + expert * (tensor.nbytes // experts))
        if suffix == "weight":
            yield from _weight(name, own, matrix)
        elif suffix == "bias":
            entry = _picked(own, matrix.rows)
            yield f"{name}.bias", replace(entry, shape=entry.shape[:1])
        else:
            yield f"{name}.gguf_scale", _plain(Plain(name), 1, own)


def _weight(name: str, tensor: StoredTensor, matrix: Matrix) -> _Named:
    kind, blocks = tensor.type, None
    if matrix.inputs is not None and (blocks := _whole_blocks(matrix.inputs, kind.weights)) is None:
        make = partial(np.argsort, matrix.inputs)  # the input that each stored column holds
        yield f"{name}.gguf_inputs", Entry(tensor.path, "I64", tensor.shape[1:], 0, 8 * tensor.shape[1], make)
    yield (
        f"{name}.gguf_{kind.name.lower()}" if kind.quantized else f"{name}.weight",
        _picked(tensor, matrix.rows, blocks),
    )


def _whole_blocks(inputs: Order, size: int) -> Order | None:
    """The order of a row's blocks, if the inputs only move in whole blocks."""
    runs = inputs.reshape(-1, size)
    firsts = runs[:, 0] // size
    return firsts if np.array_equal(runs, firsts[:, None] * size + np.arange(size)) else None


def _picked(tensor: StoredTensor, rows: Order | range | None, blocks: Order | None = None) -> Entry:
    """Some rows of a matrix, with their blocks in another order. A run of whole rows is read where it lies."""
    if isinstance(rows, range):
        offset = tensor.offset + rows.start * tensor.row_bytes
        tensor, rows = replace(tensor, shape=(len(rows), tensor.shape[1]), offset=offset), None

    def make() -> NDArray[np.uint8]:
        data = read_rows(tensor) if rows is None else read_rows(tensor)[rows]
        return data if blocks is None else data.reshape(len(data), len(blocks), -1)[:, blocks]

    height = tensor.rows if rows is None else len(rows)
    dtype, width = ("U8", tensor.row_bytes) if tensor.type.quantized else (tensor.type.name, tensor.shape[1])
    entry = Entry(tensor.path, dtype, (height, width), tensor.offset, height * tensor.row_bytes)
    return entry if rows is None and blocks is None else replace(entry, make=make)


def _plain(plain: Plain, shares: int, tensor: StoredTensor, *others: StoredTensor) -> Entry:
    """One of the equal `shares` that are made of these tensors."""
    total, shape = sum(math.prod(each.shape) for each in (tensor, *others)), plain.shape or tensor.shape
    shape = tuple(total // shares // -math.prod(shape) if size == -1 else size for size in shape)
    if (count := math.prod(shape)) * shares != total:
        raise _misshapen(tensor)
    if plain.change is None and not tensor.type.quantized:
        return Entry(tensor.path, tensor.type.name, shape, tensor.offset, tensor.nbytes)

    def make() -> NDArray[Any]:
        values = [read_values(each) for each in (tensor, *others)]
        try:
            with np.errstate(invalid="raise", divide="ignore"):
                changed = values[0] if plain.change is None else plain.change(*values)
            return np.asarray(changed, np.float32).reshape(shape)
        except (ValueError, IndexError) as error:
            raise _misshapen(tensor) from error
        except FloatingPointError as error:
            raise damaged(tensor.path, f"'{tensor.name}' holds impossible values") from error

    return Entry(tensor.path, "F32", shape, tensor.offset, 4 * count, make)


def _misshapen(tensor: StoredTensor) -> KodkodError:
    return damaged(tensor.path, f"'{tensor.name}' has the shape {list(tensor.shape)}, which its keys contradict")

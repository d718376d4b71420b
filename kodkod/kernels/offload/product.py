"""A GPU's product with matrices of the CPU, which arrive a block of columns at a time. Importing this imports Triton.

A block is decoded to FP16 straight from the CPU's layout, and multiplied by the library. The host reads nothing back.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from kodkod.kernels.cpu.matmul.block_panels import restored
from kodkod.kernels.cpu.matmul.layouts import BlockLayout, DenseLayout, GroupedLayout, Layout, TrellisLayout
from kodkod.kernels.gpu.portable.matmul import expand_blocks
from kodkod.kernels.gpu.portable.visitors import SectionEntry, TrellisEntry, decode_arcs, decode_sections, rotate
from kodkod.kernels.offload.costs import VISIT_WEIGHTS
from kodkod.kernels.offload.staging import ALIGNMENT, Parcel, Staging
from kodkod.kernels.ops.weights import HADAMARD_BLOCK, column_blocks
from kodkod.system.units import ceil_div, round_up

_LARGEST = torch.finfo(torch.float16).max
_TENSOR_BYTES = 4 * ALIGNMENT  # a tensor's padding in a parcel, and its share of the table

_Multiply = Callable[[Tensor, Tensor], None]
"""Takes a parcel's bytes on the GPU, and writes its block of the result."""

_AnyLayout = TypeVar("_AnyLayout", bound=Layout)


def multiply(staging: Staging, x: Tensor, matrices: Sequence[Layout]) -> Tensor:
    """x: float16 [matrices, rows, in_features], without gaps. The matrices have one shape. The result is float16
    [matrices, rows, out_features], and saturates."""
    sets = [list(alike) for _, alike in itertools.groupby(matrices, _kind)]
    if len(sets) > 1:
        inputs = x.split_with_sizes([len(each) for each in sets])
        return torch.cat([multiply(staging, *pair) for pair in zip(inputs, sets, strict=True)])
    product, width = _PRODUCTS[type(matrices[0])](x, matrices), matrices[0].features[1]
    out = x.new_empty(*x.shape[:2], round_up(width, HADAMARD_BLOCK))
    for columns in _blocks(matrices, staging.slot_bytes):
        parcel = Parcel()
        run, own = product.pack(parcel, columns), slice(columns.start, min(columns.stop, width))
        biases = [(at, parcel.add(each.bias[own])) for at, each in enumerate(matrices) if each.bias is not None]
        with staging.sent(parcel) as arrived:
            run(arrived, out[:, :, columns])
            for at, bias in biases:
                out[at, :, own].add_(bias.within(arrived))
    return out[:, :, :width].clamp_(-_LARGEST, _LARGEST)


def _kind(matrix: Layout) -> Hashable:
    """A key that is equal for matrices that are decoded together."""
    if isinstance(matrix, BlockLayout):
        return matrix.scheme, matrix.factored, id(matrix.order)
    return matrix.format


def parcel_bytes(matrix: Layout) -> int:
    """An upper bound on what a whole matrix takes of a parcel."""
    each, unit = _bytes_of(matrix)
    return each + unit * ceil_div(matrix.features[1], HADAMARD_BLOCK)


def _bytes_of(matrix: Layout) -> tuple[int, int]:
    """What each of a matrix's parcels takes, and what each 128 columns add."""
    if isinstance(matrix, GroupedLayout):
        each = matrix.order.nbytes + sum(4 * part.section.groups for part in matrix.sections)
        column = sum(
            4 * part.section.words + (3 if matrix.affine else 1) * part.section.groups for part in matrix.sections
        )
    elif isinstance(matrix, BlockLayout):
        each, column = 4 * matrix.depth, matrix.panels.shape[1] // matrix.panel
    elif isinstance(matrix, TrellisLayout):
        each, column = matrix.input_scales.nbytes, matrix.arcs.nbytes // len(matrix.output_scales) + 2
    else:
        each, column = 0, matrix.features[0] * matrix.weight.itemsize
    return each + _TENSOR_BYTES * (len(matrix.tensors) + 1), HADAMARD_BLOCK * (column + 4)


def _blocks(matrices: Sequence[Layout], slot_bytes: int) -> Iterator[slice]:
    """The fewest blocks that fit a slot, and about equal ones."""
    each, unit = map(sum, zip(*map(_bytes_of, matrices), strict=True))
    depth, columns = (round_up(size, HADAMARD_BLOCK) for size in matrices[0].features)
    most = HADAMARD_BLOCK * min((slot_bytes - each) // unit, max(VISIT_WEIGHTS // (len(matrices) * depth * 128), 1))
    if most <= 0:
        raise ValueError(f"{HADAMARD_BLOCK} columns of a matrix with {depth} inputs do not fit the staging memory")
    return column_blocks(1, columns, round_up(ceil_div(columns, ceil_div(columns, most)), HADAMARD_BLOCK))


class _Product(Generic[_AnyLayout]):
    def __init__(self, x: Tensor, matrices: Sequence[_AnyLayout]) -> None:
        self._x, self._matrices = x, matrices


class _Grouped(_Product[GroupedLayout]):
    def pack(self, parcel: Parcel, columns: slice) -> _Multiply:
        x, first, entries = self._x, self._matrices[0], []
        count, _, _, panel = first.sections[0].codes.shape
        panels = slice(columns.start // panel, min(columns.stop // panel, count))
        for index, matrix in enumerate(self._matrices):
            order = parcel.add(matrix.order).offset
            for section, codes, scales, extras in matrix.sections:
                parts = codes[panels], scales[panels], extras[panels] if matrix.affine else extras
                sizes = section.bits, section.rows // 32, section.groups, section.group_size.bit_length() - 1
                entries.append(SectionEntry._make((index, *sizes, *(parcel.add(part).offset for part in parts), order)))
                order += 4 * section.rows
        table, runs = parcel.add(torch.tensor(entries, dtype=torch.int32)), max(entry.runs for entry in entries)

        def run(arrived: Tensor, out: Tensor) -> None:
            tile, held = x.new_empty(len(x), x.shape[2], out.shape[2]), (panels.stop - panels.start) * panel
            decode_sections(tile, arrived, table.within(arrived), runs, held, panel, first.affine)
            torch.bmm(x, tile, out=out)

        return run


class _Blocks(_Product[BlockLayout]):
    """The matrices' panels are decoded as one wide matrix."""

    def pack(self, parcel: Parcel, columns: slice) -> _Multiply:
        x, first = self._x, self._matrices[0]
        panels = slice(columns.start // first.panel, columns.stop // first.panel)
        places = [parcel.add(matrix.panels[panels]) for matrix in self._matrices]
        order, held = None if first.order is None else parcel.add(first.order), len(places[0].tensor) * first.panel

        def run(arrived: Tensor, out: Tensor) -> None:
            parts, shape = [place.within(arrived) for place in places], (x.shape[2], len(x) * held)
            own = None if order is None else order.within(arrived)
            joined = torch.cat(parts) if len(parts) > 1 else parts[0]
            weights = restored(replace(first, features=shape, panels=joined, order=own))
            del joined
            expand_blocks(weights, tile := x.new_empty(shape))
            torch.bmm(x, tile.view(-1, len(x), held).transpose(0, 1), out=out[:, :, :held])

        return run


class _Trellis(_Product[TrellisLayout]):
    def pack(self, parcel: Parcel, columns: slice) -> _Multiply:
        first, entries = self._matrices[0], []
        for matrix in self._matrices:
            parts = (
                matrix.arcs[columns.start // 32 : columns.stop // 32],
                matrix.input_scales,
                matrix.output_scales[columns],
            )
            entries.append(TrellisEntry(matrix.arcs.shape[2] // 16, *(parcel.add(part).offset for part in parts)))
        place, depth = parcel.add(torch.tensor(entries, dtype=torch.int32)), len(first.input_scales)

        def run(arrived: Tensor, out: Tensor) -> None:
            x, table = self._x, place.within(arrived)
            if columns.start == 0:  # later blocks use the same inputs
                self._x = x.new_empty(*x.shape[:2], depth)
                rotate(self._x, x, arrived, table, inputs=True)
            tile, sums = x.new_empty(len(x), depth, out.shape[2]), x.new_empty(out.shape)
            decode_arcs(tile, arrived, table, first.codebook)
            rotate(out, torch.bmm(self._x, tile, out=sums), arrived, table, inputs=False)

        return run


class _Dense(_Product[DenseLayout]):
    def pack(self, parcel: Parcel, columns: slice) -> _Multiply:
        x, places = self._x, [parcel.add(matrix.weight[columns]) for matrix in self._matrices]

        def run(arrived: Tensor, out: Tensor) -> None:
            tile = x.new_empty(len(x), *places[0].tensor.shape)
            for index, place in enumerate(places):
                tile[index].copy_(place.within(arrived))
            torch.bmm(x, tile.mT, out=out[:, :, : tile.shape[1]])

        return run


_PRODUCTS: dict[type, Callable[[Tensor, Any], _Grouped | _Blocks | _Trellis | _Dense]] = {
    GroupedLayout: _Grouped,
    BlockLayout: _Blocks,
    TrellisLayout: _Trellis,
    DenseLayout: _Dense,
}

"""Brings a product's inputs into the range of FP16 sums, or rounds them to int8."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.runtime.launch import launch
from kodkod.kernels.ops.blocks.weights import BlockWeights
from kodkod.kernels.ops.weights import HADAMARD_BLOCK, TrellisWeights, Weights
from kodkod.kernels.reference.blocks import largest_in_blocks
from kodkod.kernels.reference.dequantize import codebook_values

SUM_DEPTH = 64
"""The products that are added in FP16, before their sum is flushed to FP32."""

_LARGEST_SUM = 2.0**15  # half of FP16's range, which leaves room for rounding
_LARGEST_HALF = torch.finfo(torch.float16).max
_SUM_DEPTH, _BLOCK = tl.constexpr(SUM_DEPTH), tl.constexpr(HADAMARD_BLOCK)
_SMALL_FLOATS = 24.0  # more than any FP4 or FP8 weight, as the tuned kernels have it before its factor
_COLUMNS = 1024  # that a program takes at once


class ScaledRows(NamedTuple):
    """Inputs as multiples of their units, by which a product multiplies its sums."""

    values: Tensor  # float16 or int8 [rows, depth]
    units: Tensor  # float32: [rows] for float16, and [depth / 128, rows] for int8


def largest_weight(matrix: Weights | Tensor) -> Tensor:
    """A float32 scalar that no decoded weight exceeds in magnitude. For EXL3, those between the transforms count,
    and with factors, also those before them."""
    if isinstance(matrix, BlockWeights):
        bounds = largest_in_blocks(matrix)
        before = bounds.new_full((), _SMALL_FLOATS) if matrix.scheme.values in ("e2m1", "e4m3") else bounds.max()
        return torch.maximum(before, (bounds if matrix.factors is None else bounds * matrix.factors.abs()).max())
    if isinstance(matrix, Tensor):
        values, factor = matrix, 1
    elif isinstance(matrix, TrellisWeights):
        values, factor = codebook_values(matrix.codebook, matrix.tiles.device), 1
    elif matrix.zero_offset is None:
        values, factor = matrix.scales, 128 << max(section.bits for section in matrix.sections)
    else:
        values, factor = matrix.scales, 16
    largest: Tensor = torch.linalg.vector_norm(values, torch.inf)
    return largest.float() * factor


@triton.jit
def scale_rows(x, out, units, depth, limit, COLUMNS: tl.constexpr):
    """Scales a row by the largest power of two under which no SUM_DEPTH of its magnitudes can add up to more than
    `limit`. That is exact, but for values which fall below 2^-14. Grid: rows."""
    start, k = tl.program_id(0).to(tl.int64) * depth, tl.arange(0, COLUMNS)
    largest, total = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, depth, COLUMNS):
        sizes = tl.abs(tl.load(x + start + first + k, first + k < depth, other=0.0).to(tl.float32))
        largest, total = tl.maximum(largest, sizes), total + sizes
    # The first bound is the closer one for an even row, and the second for a row with outliers.
    bound = tl.maximum(tl.minimum(_SUM_DEPTH * tl.max(largest), tl.sum(total)), 2.0**-24)
    exponent = (limit / bound).to(tl.int32, bitcast=True) & 0x7F800000
    scale = exponent.to(tl.float32, bitcast=True)
    for first in range(0, depth, COLUMNS):
        values = tl.load(x + start + first + k, first + k < depth).to(tl.float32)
        tl.store(out + start + first + k, (values * scale).to(tl.float16), first + k < depth)
    tl.store(units + tl.program_id(0), (0x7F000000 - exponent).to(tl.float32, bitcast=True))


def scaled_rows(x: Tensor, weight_bound: float, *, in_place: bool) -> ScaledRows:
    """x: contiguous float16 [rows, depth]. No FP16 sum with weights up to `weight_bound` can then overflow."""
    scaled = ScaledRows(x if in_place else torch.empty_like(x), x.new_empty(len(x), dtype=torch.float32))
    limit = _LARGEST_SUM / min(max(weight_bound, 1.0), _LARGEST_HALF)  # the inputs themselves must fit too
    launch(scale_rows, (len(x),), x, *scaled, x.shape[1], limit, _COLUMNS)
    return scaled


@triton.jit
def round_rows(x, out, units, depth, weight_unit, COLUMNS: tl.constexpr):
    """Grid: rows, blocks of columns."""
    row, block = tl.program_id(0), tl.program_id(1) * (COLUMNS // _BLOCK) + tl.arange(0, COLUMNS // _BLOCK)[:, None]
    offsets, inside = row.to(tl.int64) * depth + block * _BLOCK + tl.arange(0, _BLOCK)[None, :], block * _BLOCK < depth
    values = tl.load(x + offsets, inside, other=0.0).to(tl.float32)
    # Magnitudes order as their bits do, with NaN on top. So a NaN reaches the unit, and is noticed at the logits.
    top = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True).to(tl.float32, bitcast=True)
    steps = tl.floor(values * (127.0 / tl.maximum(top, 2.0**-24)) + 0.5)
    tl.store(out + offsets, steps.to(tl.int8), inside)
    tl.store(units + block * tl.num_programs(0) + row, top * (weight_unit / 127.0), inside)


def rounded_rows(x: Tensor, weight_unit: float) -> ScaledRows:
    """x: contiguous float16 [rows, depth], rotated. Each Hadamard block has its own unit, since an outlier spreads no
    further. The units include that of the weights."""
    rows, depth = x.shape
    units = x.new_empty((depth // HADAMARD_BLOCK, rows), dtype=torch.float32)
    rounded = ScaledRows(torch.empty_like(x, dtype=torch.int8), units)
    launch(round_rows, (rows, triton.cdiv(depth, _COLUMNS)), x, *rounded, depth, weight_unit, _COLUMNS)
    return rounded

"""What happens before and after a packed matrix: its inputs are put in its order, and its partial sums are finished."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.launch import launch
from kodkod.kernels.portable.blocks import hadamard, to_half
from kodkod.kernels.weights import GroupedWeights, TrellisWeights

_BLOCK = 512  # values of one row that a program takes


@triton.jit(do_not_specialize=["width"])
def gather_inputs(x, order, out, width, depth, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(order + k, k < depth, other=-1)
    tl.store(out + row * depth + k, tl.load(x + row * width + source, source >= 0, other=0.0), k < depth)


@triton.jit
def _rotated(x, scales, width, BLOCK: tl.constexpr):
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + tl.program_id(0).to(tl.int64) * width + k, k < width, other=0.0).to(tl.float32)
    return k, hadamard(values * tl.load(scales + k, k < width, other=0.0), 128)


@triton.jit
def rotate_inputs(x, scales, out, width, depth, BLOCK: tl.constexpr):
    """out: float16, or int32 with each value twice."""
    k, values = _rotated(x, scales, width, BLOCK)
    halves = to_half(values)
    if out.dtype.element_ty == tl.int32:
        halves = halves.to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001
    tl.store(out + tl.program_id(0).to(tl.int64) * depth + k, halves, k < depth)


@triton.jit
def rotate_to_bytes(x, scales, out, totals, width, depth, BLOCK: tl.constexpr):
    """Rounds a block to 16-bit multiples of its own unit, as two signed bytes: 256 * high + low."""
    k, values = _rotated(x, scales, width, BLOCK)
    values = tl.where(k < depth, values, 0.0)
    unit = tl.maximum(tl.max(tl.abs(values)), 1e-30) / 32600.0
    steps = tl.floor(values / unit + 0.5)
    whole = steps.to(tl.int32)
    row = tl.program_id(0)
    tl.store(out + 2 * row * depth + k, (((whole + 128) >> 8) & 255) * 0x01010101, k < depth)
    tl.store(out + (2 * row + 1) * depth + k, (whole & 255) * 0x01010101, k < depth)
    totals += (tl.program_id(1) * tl.num_programs(0) + row) * 2
    tl.store(totals, unit)
    tl.store(totals + 1, tl.sum(steps))


@triton.jit(do_not_specialize=["splits"])
def finish_outputs(sums, scales, bias, out, splits, columns, width, BLOCK: tl.constexpr, SPLITS: tl.constexpr):
    """Adds up sums [splits, rows, columns] in a fixed order. With scales, applies EXL3's output transform."""
    row = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, splits, SPLITS):
        for split in tl.static_range(SPLITS):  # unrolled, so that the loads wait together
            pointer = sums + ((first + split) * tl.num_programs(0) + row) * columns
            total += tl.load(pointer + n, n < tl.where(first + split < splits, columns, 0), other=0.0)
    if scales is not None:
        total = hadamard(total, 128) * tl.load(scales + n, n < width, other=0.0)
    if bias is not None:
        total += tl.load(bias + n, n < width, other=0.0)
    tl.store(out + row * width + n, to_half(total), n < width)


def _finish(sums: Tensor, scales: Tensor | None, bias: Tensor | None, width: int) -> Tensor:
    splits, rows, columns = sums.shape
    out = sums.new_empty((rows, width), dtype=torch.float16)
    unroll = 8 if sums.dtype == torch.float32 else 1  # a prefill's sums are FP16, and whole
    grid = rows, triton.cdiv(width, _BLOCK)
    launch(finish_outputs, grid, sums, scales, bias, out, splits, columns, width, _BLOCK, unroll)
    return out


class Gather:
    """The stages of EXL2 and GPTQ."""

    def __init__(self, order: Tensor, weights: GroupedWeights) -> None:
        unchanged = torch.arange(weights.in_features, dtype=order.dtype, device=order.device)
        self._order = None if torch.equal(order, unchanged) else order
        self._bias, self._width = weights.bias, weights.out_features

    def prepare(self, x: Tensor) -> Tensor:
        """float16 [rows, in_features] -> [rows, depth], in the order of the stored rows."""
        if self._order is None:
            return x
        depth = len(self._order)
        out = x.new_empty(len(x), depth)
        launch(gather_inputs, (len(x), triton.cdiv(depth, _BLOCK)), x, self._order, out, x.shape[1], depth, _BLOCK)
        return out

    def finish(self, sums: Tensor) -> Tensor:
        """[splits, rows, columns] -> float16 [rows, out_features]."""
        return _finish(sums, None, self._bias, self._width)


class Rotate:
    """The stages of EXL3: channel scales and a Hadamard transform on either side."""

    def __init__(self, weights: TrellisWeights) -> None:
        self._input_scales, self._output_scales = weights.input_scales, weights.output_scales
        self._bias, self._depth, self._width = weights.bias, weights.depth, weights.out_features

    def prepare(self, x: Tensor) -> Tensor:
        """float16 [rows, in_features] -> [rows, depth]."""
        return self._rotate(x, torch.float16)

    def prepare_doubled(self, x: Tensor) -> Tensor:
        """int32 [rows, depth], each FP16 value in both halves."""
        return self._rotate(x, torch.int32)

    def prepare_bytes(self, x: Tensor, block: int) -> tuple[Tensor, Tensor]:
        """int32 [2 * rows, depth]: a row of high bytes and a row of low ones, each byte four times. And for each block
        of the depth, float32 [blocks, rows, 2]: the unit, and the sum of the integers."""
        grid = len(x), triton.cdiv(self._depth, block)
        out = x.new_empty((2 * len(x), self._depth), dtype=torch.int32)
        totals = x.new_empty((grid[1], len(x), 2), dtype=torch.float32)
        launch(rotate_to_bytes, grid, x, self._input_scales, out, totals, x.shape[1], self._depth, block)
        return out, totals

    def finish(self, sums: Tensor) -> Tensor:
        return _finish(sums, self._output_scales, self._bias, self._width)

    def _rotate(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        out = x.new_empty((len(x), self._depth), dtype=dtype)
        grid = len(x), triton.cdiv(self._depth, _BLOCK)
        launch(rotate_inputs, grid, x, self._input_scales, out, x.shape[1], self._depth, _BLOCK)
        return out

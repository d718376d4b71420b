"""The two ends of a product, as parts of whichever kernel comes before or after it.

An `InputBuffer` says how a matrix wants its inputs, and `emit` writes them so. An `Accumulator` says where its sums are
and what they still lack, and `finish` reads them. Both work on a tile of rows [R, 1] by columns [1, C]. For EXL3, a
tile holds whole Hadamard blocks.

Triton 3.6 cannot pass None inside a tuple, so what is optional is a tuple of one or none. No integer in these tuples
may be 1, which Triton would turn into a constant.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from kodkod.kernels.gpu.fusion.first_reads import FirstReads, prefetch_share
from kodkod.kernels.gpu.fusion.primitives import hadamard, to_half
from kodkod.kernels.ops.weights import MAX_SPLITS

SQUARE_PARTS = 128

_MAX_SPLITS, _PARTS = tl.constexpr(MAX_SPLITS), tl.constexpr(SQUARE_PARTS)
_LARGEST_STEP = tl.constexpr(16300.0)  # times 128 inputs and a byte sum of 1020, this still fits an int32


class InputBuffer(NamedTuple):
    """Where a matrix's inputs go, and in what form. `out` is one of

    float16 [rows, depth]
    int32 [rows, depth]       each FP16 value twice
    int32 [2 * rows, depth]   with `units`: integers as a row of high bytes and one of low, each byte four times
    int8 [2 * rows, depth]    the same with each byte once, seen as int32
    """

    out: Tensor
    depth: int
    places: tuple[Tensor, ...] = ()  # [in_features]: where each input goes
    scales: tuple[Tensor, ...] = ()  # float16 [depth]: applied before a Hadamard transform
    units: tuple[Tensor, ...] = ()  # float32 [rows, depth / 128, 2]: a block's unit, and the sum of its inputs
    pitch: tuple[int, ...] = ()  # with those, the words in a row of `out`. One compiled kernel writes either form
    # A product's first buffer also says how its writer is to `herald` it.
    first_reads: tuple[FirstReads, ...] = ()
    dependent: tuple[bool, ...] = ()  # present if the product is a dependent launch


class Accumulator(NamedTuple):
    sums: Tensor  # float32 [splits, rows, stride], or float16 with one split
    stride: int
    width: int
    scales: tuple[Tensor, ...] = ()  # float16 [width]: applied after a Hadamard transform
    bias: tuple[Tensor, ...] = ()


class PartialMean(NamedTuple):
    """A row's mean, as an estimate that was known beforehand and the parts of what that lacks."""

    estimate: Tensor  # float32 [rows, SQUARE_PARTS], of which the first column counts
    rest: Tensor  # float32 [rows, SQUARE_PARTS]
    responses: tuple[Tensor, ...] = ()  # in a divisor: see `MeanResponse`. The rest times these is subtracted


class PartialSquares(NamedTuple):
    """A mean square in parts, so that each 128 columns can add theirs without waiting for the others."""

    parts: Tensor  # float32 [rows, SQUARE_PARTS]
    width: int
    mean: tuple[PartialMean, ...] = ()  # for a LayerNorm. The squares are then about its estimate


class Sums(NamedTuple):
    accumulators: tuple[Accumulator, ...]
    divisor: tuple[PartialSquares, ...] = ()  # after a deferred norm, the sums are divided by this one's root

    def only(self, index: int) -> "Sums":
        """Those of one matrix."""
        own = slice(index, index + 1)
        divisor = tuple(
            each._replace(mean=tuple(mean._replace(responses=mean.responses[own]) for mean in each.mean))
            for each in self.divisor
        )
        return Sums(self.accumulators[own], divisor)


@triton.jit
def _added(parts, width, row):
    part = tl.arange(0, _PARTS)[None, :]
    return tl.sum(tl.load(parts + row * _PARTS + part, part * 128 < width, other=0.0), 1, keep_dims=True)


@triton.jit
def inverse_root(squares, row):
    mean_square = _added(squares.parts, squares.width, row)
    if len(squares.mean) > 0:
        rest = _added(squares.mean[0].rest, squares.width, row)
        mean_square = tl.maximum(mean_square - rest * rest, mean_square * 1e-7)  # rounding must leave it positive
    return tl.rsqrt(mean_square)


@triton.jit
def mean_of(squares, row):
    return tl.load(squares.mean[0].estimate + row * _PARTS) + _added(squares.mean[0].rest, squares.width, row)


@triton.jit
def finish(sums, INDEX: tl.constexpr, splits, rows, row, n):
    """A matrix's outputs: float32, but rounded as FP16, and zero past its width. Splits are added in a fixed order."""
    accumulator = sums.accumulators[INDEX]
    inside = n < accumulator.width
    stored = n < (accumulator.width + 127) // 128 * 128 if len(accumulator.scales) > 0 else inside
    pointer = accumulator.sums + row.to(tl.int64) * accumulator.stride + n
    # Past the L1 cache, since other programs of this very launch may have written them.
    total = tl.load(pointer, stored, other=0.0, cache_modifier=".cg").to(tl.float32)
    if accumulator.sums.dtype.element_ty == tl.float32:
        for split in range(1, _MAX_SPLITS):  # LLVM unrolls it. Triton takes long over each load of a large kernel
            present = stored & (tl.zeros_like(n) + split < splits)
            total += tl.load(pointer + split * rows * accumulator.stride, present, other=0.0, cache_modifier=".cg")
    if len(sums.divisor) > 0:
        total *= inverse_root(sums.divisor[0], row)
    if len(accumulator.scales) > 0:
        total = hadamard(total, 128) * tl.load(accumulator.scales[0] + n, inside, other=0.0)
    if len(sums.divisor) > 0:  # noqa: SIM102
        if len(sums.divisor[0].mean) > 0:
            divisor = sums.divisor[0]
            rest = _added(divisor.mean[0].rest, divisor.width, row) * inverse_root(divisor, row)
            total -= rest * tl.load(divisor.mean[0].responses[INDEX] + n, inside, other=0.0)
    if len(accumulator.bias) > 0:
        total += tl.load(accumulator.bias[0] + n, inside, other=0.0)
    return to_half(total).to(tl.float32)


@triton.jit
def release_product(input_buffers):
    """Lets the product start, if it is a dependent launch. It still waits for this one to end, so any time will do."""
    if len(input_buffers[0].dependent) > 0:
        gdc_launch_dependents()


@triton.jit
def herald(input_buffers, row, first, COLUMNS: tl.constexpr):
    """Gets the product's weights moving, from the program that will write a tile of its inputs. `row` is the tile's
    first. The first row's last tiles prefetch, since they are written last: what came earlier would be evicted."""
    release_product(input_buffers)
    if len(input_buffers[0].first_reads) > 0:  # noqa: SIM102
        if row == 0:
            prefetch_share(input_buffers[0].first_reads[0], (input_buffers[0].depth - 1 - first) // COLUMNS)


@triton.jit
def emit(input_buffers, x, width, row, first):
    """`herald` and `write_inputs`."""
    if len(input_buffers[0].first_reads) + len(input_buffers[0].dependent) > 0:
        herald(input_buffers, tl.min(row), first, x.shape[1])
    write_inputs(input_buffers, x, width, row, first)


@triton.jit
def write_inputs(input_buffers, x, width, row, first):
    """Writes x, float32 [R, C]: the inputs from column `first` on, and zero past `width`."""
    n = first + tl.arange(0, x.shape[1])[None, :]
    row = row.to(tl.int64)
    for index in tl.static_range(len(input_buffers)):
        _emit_one(input_buffers[index], x, width, row, first, n)


@triton.jit
def _emit_one(buffer, x, width, row, first, n):
    if len(buffer.scales) > 0:
        x = hadamard(x * tl.load(buffer.scales[0] + n, n < width, other=0.0), 128)
        if len(buffer.units) > 0:
            _emit_bytes(buffer, x, row, first, n)
        elif buffer.out.dtype.element_ty == tl.int32:
            twice = to_half(x).to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001
            tl.store(buffer.out + row * buffer.depth + n, twice, n < buffer.depth)
        else:
            tl.store(buffer.out + row * buffer.depth + n, to_half(x), n < buffer.depth)
    elif len(buffer.places) > 0:
        tl.store(buffer.out + row * buffer.depth + tl.load(buffer.places[0] + n, n < width), to_half(x), n < width)
    else:
        tl.store(buffer.out + row * buffer.depth + n, to_half(x), n < width)


@triton.jit
def _emit_bytes(buffer, x, row, first, n):
    """Rounds each 128 values to multiples of their own unit, as two signed bytes: 256 * high + low."""
    blocks = tl.reshape(x, (x.shape[0], x.shape[1] // 128, 128))
    unit = tl.maximum(tl.max(tl.abs(blocks), 2, keep_dims=True), 1e-30) / _LARGEST_STEP
    steps = tl.floor(blocks / unit + 0.5)
    whole = tl.reshape(steps, x.shape).to(tl.int32)
    high, low, start = ((whole + 128) >> 8) & 255, whole & 255, 2 * row * buffer.depth + n
    if buffer.pitch[0] == buffer.depth:
        tl.store(buffer.out + start, high * 0x01010101, n < buffer.depth)
        tl.store(buffer.out + start + buffer.depth, low * 0x01010101, n < buffer.depth)
    else:
        tl.store(buffer.out.to(tl.pointer_type(tl.int8)) + start, high.to(tl.int8), n < buffer.depth)
        tl.store(buffer.out.to(tl.pointer_type(tl.int8)) + start + buffer.depth, low.to(tl.int8), n < buffer.depth)
    block = first // 128 + tl.arange(0, x.shape[1] // 128)[None, :, None]
    entry = buffer.units[0] + 2 * (row[:, :, None] * (buffer.depth // 128) + block)
    tl.store(entry, unit, 128 * block < buffer.depth)
    tl.store(entry + 1, tl.sum(steps, 2, keep_dims=True) * unit, 128 * block < buffer.depth)


@triton.jit
def gather_inputs(x, order, out, width, depth, BLOCK: tl.constexpr):
    """Permutes a prefill into a matrix's order. Scattered reads hit the L1 cache, which `emit`'s writes would not."""
    row = tl.program_id(0).to(tl.int64)
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(order + k, k < depth, other=-1)
    tl.store(out + row * depth + k, tl.load(x + row * width + source, source >= 0, other=0.0), k < depth)

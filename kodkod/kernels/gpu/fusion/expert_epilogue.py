"""The epilogues of the experts' two products: the activation, and the weighted sum of each row's picks.

Each runs as a kernel of its own or fused into a tuned product. Rows of sums and inputs are picks, and the tables of
an `InputBuffer` or `Accumulator` are stacked, with a row for each expert.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.fusion.activation import Curve, activate, up_factor
from kodkod.kernels.gpu.fusion.operands import Accumulator, InputBuffer, Sums, emit, finish
from kodkod.kernels.gpu.fusion.primitives import ordered_sum, to_half


class GateEpilogue(NamedTuple):
    accumulators: tuple[Accumulator, ...]  # of gate and up, or of up alone
    activation: tuple[Curve, ...]
    input_buffers: tuple[InputBuffer, ...]


class MixEpilogue(NamedTuple):
    down: Accumulator
    out: Tensor  # float16 [rows, hidden]


@triton.jit
def emit_for(input_buffers, expert, x, width, row, first):
    """`emit`, with one expert, or one for each row."""
    for index in tl.static_range(len(input_buffers)):
        _emit_one_for(input_buffers[index], expert, x, width, row, first)


@triton.jit
def _emit_one_for(buffer, expert, x, width, row, first):
    places = (buffer.places[0] + expert * width,) if len(buffer.places) > 0 else ()
    scales = (buffer.scales[0] + expert * buffer.depth,) if len(buffer.scales) > 0 else ()
    own = InputBuffer(
        buffer.out, buffer.depth, places, scales, buffer.units, buffer.pitch, buffer.first_reads, buffer.dependent
    )
    emit((own,), x, width, row, first)


@triton.jit
def _finish_for(accumulator, expert, splits, count, pick, n):
    """`finish` for one expert. It gives zero for one that is not held, whose sums were never written."""
    width = tl.where(expert >= 0, accumulator.width, 0)
    scales = (accumulator.scales[0] + expert * accumulator.width,) if len(accumulator.scales) > 0 else ()
    bias = (accumulator.bias[0] + expert * accumulator.width,) if len(accumulator.bias) > 0 else ()
    return finish(
        Sums((Accumulator(accumulator.sums, accumulator.stride, width, scales, bias),), ()), 0, splits, count, pick, n
    )


@triton.jit
def gate_tile(gating, expert, splits, count, pick, first, COLUMNS: tl.constexpr):
    """pick: [R, 1], some of the step's `count`, and all of one expert."""
    _gate_tile(gating, expert, splits, splits, count, pick, first, COLUMNS)


@triton.jit
def _gate_tile(gating, expert, splits, up_splits, count, pick, first, COLUMNS: tl.constexpr):
    n = first + tl.arange(0, COLUMNS)[None, :]
    x = activate(_finish_for(gating.accumulators[0], expert, splits, count, pick, n), gating.activation)
    if len(gating.accumulators) == 2:
        x *= up_factor(_finish_for(gating.accumulators[1], expert, up_splits, count, pick, n), gating.activation)
    emit_for(gating.input_buffers, expert, x, gating.accumulators[0].width, pick, first)


@triton.jit
def mix_tile(mixing, picks, splits, rows, row, first, ACTIVE: tl.constexpr, COLUMNS: tl.constexpr):
    n, slot = first + tl.arange(0, COLUMNS)[None, :], tl.arange(0, triton.next_power_of_2(ACTIVE))[:, None]
    pick = row * ACTIVE + tl.minimum(slot, ACTIVE - 1)
    expert = tl.load(picks.experts + pick, slot < ACTIVE, other=-1)
    results = _finish_for(mixing.down, expert, splits, rows * ACTIVE, pick, n)
    # A lone row is mixed in the product's launch, and must get the same bits: so no product may fuse with an addition.
    total = ordered_sum(tl.fma(results, tl.load(picks.weights + pick), 0.0), 0)
    tl.store(mixing.out + row.to(tl.int64) * mixing.down.width + n, to_half(total), n < mixing.down.width)


@triton.jit(do_not_specialize=["splits", "up_splits"])
def gate_picks(experts, gating, splits, up_splits, COLUMNS: tl.constexpr):
    """experts: those of `Picks`. Grid: picks, blocks of columns."""
    expert, pick = tl.load(experts + tl.program_id(0)), tl.program_id(0) + tl.zeros((1, 1), tl.int32)
    if expert >= 0:
        _gate_tile(gating, expert, splits, up_splits, tl.num_programs(0), pick, tl.program_id(1) * COLUMNS, COLUMNS)


@triton.jit(do_not_specialize=["splits"])
def mix_rows(out, mixing, picks, splits, ACTIVE: tl.constexpr, COLUMNS: tl.constexpr):
    """`out` only names the device. Grid: rows, blocks of columns."""
    mix_tile(mixing, picks, splits, tl.num_programs(0), tl.program_id(0), tl.program_id(1) * COLUMNS, ACTIVE, COLUMNS)

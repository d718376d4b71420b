"""The gated delta rule's decode step in one launch, from one product's sums to the next one's inputs.

A program has a value head to itself: its history, and its whole state in registers. So it can work in place and
normalise its own result. It goes on through the rows of its draft, and their programs do nothing.

A sum whose lanes hold copies is made of `tl.fma(a, b, 0.0)`. A plain product would be fused into it, and the copies
would differ in the last bit, so that a record would not be quite what its token did.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.fusion.operands import emit, finish, inverse_root, release_product
from kodkod.kernels.gpu.fusion.primitives import to_half
from kodkod.kernels.ops.recurrent import DITHER_PERIOD, DITHER_STEP, LENGTH_EPS, RecurrentShape

_LENGTH_EPS = tl.constexpr(LENGTH_EPS)
_DITHER_STEP, _DITHER_PERIOD = tl.constexpr(DITHER_STEP), tl.constexpr(DITHER_PERIOD)
_SIDE_BLOCK = tl.constexpr(2048)


class Heads(NamedTuple):
    """A kernel's constants. A block is a size rounded up to a power of two."""

    count: int  # of value heads
    group: int
    key_dim: int
    value_dim: int
    taps: int
    keys: int  # the channels of all queries, or of all keys
    channels: int
    head_channels: int
    key_block: int
    value_block: int
    tap_block: int
    sigmoid_gate: bool
    interleaved: bool
    mamba: bool

    @classmethod
    def of(cls, shape: RecurrentShape) -> "Heads":
        sizes = shape.value_heads, shape.group, shape.key_dim, shape.value_dim, shape.taps
        channels = shape.key_heads * shape.key_dim, shape.channels, shape.head_channels
        key_block, value_block = (max(triton.next_power_of_2(size), 16) for size in (shape.key_dim, shape.value_dim))
        return cls(*sizes, *channels, key_block, value_block, triton.next_power_of_2(shape.taps), *shape[5:])


class Held(NamedTuple):
    """A `Recurrence`'s history and weights, as kernels take them."""

    history: Tensor
    filters: Tensor
    rates: Tensor
    offsets: Tensor
    norm: Tensor
    eps: float


@triton.jit
def sigmoid(x):
    return 1.0 / (1.0 + tl.exp(tl.where(x < -80.0, 80.0, -x)))


@triton.jit
def softplus(x):
    """A large rate magnifies a tiny result, which 1 + exp(x) would round away."""
    small = tl.exp(-tl.abs(x))
    rest = tl.where(small < 0.03, small * (1.0 - small * (0.5 - small / 3.0)), tl.log(1.0 + small))
    return tl.maximum(x, 0.0) + rest


@triton.jit
def log_decay(held, head, x):
    return tl.load(held.rates + head) * softplus(x + tl.load(held.offsets + head))


@triton.jit
def unit_rows(x):
    return x * tl.rsqrt(tl.sum(tl.fma(x, x, 0.0), 1, keep_dims=True) + _LENGTH_EPS)


@triton.jit
def column_sums(x, factors):
    return tl.sum(tl.fma(x, factors, 0.0), 0, keep_dims=True)


@triton.jit
def gated_norm(held, x, gate, H: tl.constexpr):
    """x: float32 [R, value_block], zero past the head, and not yet divided by the root of key_dim."""
    n = tl.arange(0, H.value_block)[None, :]
    x *= H.key_dim**-0.5
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / H.value_dim + held.eps)
    x = x * scale * tl.load(held.norm + n, n < H.value_dim, other=0.0)
    if not H.sigmoid_gate:
        x *= gate
    return x * sigmoid(gate)


@triton.jit
def holds(slot):
    """Whether `slot` is a real one, as a mask [1, 1]."""
    return slot + tl.zeros((1, 1), tl.int32) > 0


@triton.jit
def head_in(slot, head, H: tl.constexpr):
    """The index of a slot's head among the heads of all slots."""
    return (slot.to(tl.int64) - 1) * H.count + head


@triton.jit
def history_of(held, slot, head, H: tl.constexpr):
    return held.history + head_in(slot, head, H) * ((H.taps - 1) * H.head_channels)


@triton.jit
def channel_of(head, PART: tl.constexpr, H: tl.constexpr):
    """Where a value head's query (0), key (1) or value (2) begins."""
    FIRST: tl.constexpr = PART * H.keys if not H.mamba else 0 if PART == 2 else H.channels - (PART + 1) * H.keys
    return FIRST + (head * H.value_dim if PART == 2 else head // H.group * H.key_dim)


@triton.jit
def column_of(head, PART: tl.constexpr, H: tl.constexpr):
    """The same among the outputs of the matrix that gives it, and for the gate (3) too."""
    if H.interleaved:
        column = head // H.group * (2 * (H.key_dim + H.group * H.value_dim)) + (PART if PART < 2 else 2) * H.key_dim
        if PART >= 2:
            column += ((PART - 2) * H.group + head % H.group) * H.value_dim
    elif PART == 3:
        column = head * H.value_dim
    else:
        column = channel_of(head, PART, H) + (H.count * H.value_dim if H.mamba else 0)
    return column


@triton.jit
def gate_of(sums, splits, rows, row, head, n, H: tl.constexpr):
    return finish(sums, 0 if H.interleaved or H.mamba else 1, splits, rows, row, column_of(head, 3, H) + n)


@triton.jit
def earlier_inputs(held, records, runs, row, head, tap, at, mask, H: tl.constexpr):
    """Channels `at` of the history from which a decode row begins: its source's, moved on by its records."""
    source, first, count = tl.load(runs.sources + row), tl.load(runs.firsts + row), tl.load(runs.counts + row)
    record = tap + count - (H.taps - 1)
    in_slot = history_of(held, source, head, H) + (tap + count) * H.head_channels + at
    in_record = records.inputs + ((first + record) * H.count + head) * H.head_channels + at
    older = tl.load(in_slot, mask & holds(source) & (record < 0), other=0.0)
    return tl.where(record < 0, older, tl.load(in_record, mask & (record >= 0), other=0.0))


@triton.jit
def own_record(runs, row, head, H: tl.constexpr):
    """The index of a row's head among the heads of all records. It is negative unless the row is drafted."""
    record = tl.load(runs.firsts + row) + tl.load(runs.counts + row)
    return tl.where(tl.load(runs.depths + row) > 0, record * H.count + head, -1)


@triton.jit
def advanced(state, key, change, decay, position):
    """The state after a token, rounded to FP16's precision but left in float32, which takes no slow conversion."""
    state = tl.fma(key, change, state * decay)
    power = tl.maximum(state.to(tl.int32, bitcast=True) & 0x7F800000, 113 << 23).to(tl.float32, bitcast=True)
    phase = (position & (_DITHER_PERIOD - 1)) * _DITHER_STEP & (_DITHER_PERIOD - 1)
    state = tl.fma(power, (2 * phase + (1 - _DITHER_PERIOD)).to(tl.float32) * (2.0**-11 / _DITHER_PERIOD), state)
    return tl.fma(power, -12288.0, tl.fma(power, 12288.0, state))  # 1.5 * 2^13 pushes out the other 13 bits


@triton.jit
def starting_state(states, records, runs, row, head, k, n, H: tl.constexpr):
    """The cells [k, n] of the state from which a run begins, in float32."""
    source, first, count = tl.load(runs.sources + row), tl.load(runs.firsts + row), tl.load(runs.counts + row)
    cells = states + head_in(source, head, H) * (H.key_dim * H.value_dim) + k * H.value_dim + n
    state = tl.load(cells, holds(source) & (k < H.key_dim) & (n < H.value_dim), other=0.0).to(tl.float32)
    position = tl.load(runs.positions + row) - count
    for index in range(count):
        record = (first + index) * H.count + head
        key = tl.load(records.keys + record * H.key_dim + k, k < H.key_dim, other=0.0)
        change = tl.load(records.changes + record * H.value_dim + n, n < H.value_dim, other=0.0)
        if H.mamba:
            state = tl.fma(key, change, state * tl.load(records.decays + record))
        else:
            state = advanced(state, key, change, tl.load(records.decays + record), position + index)
    return state


@triton.jit
def store_state(states, state, target, head, k, n, H: tl.constexpr):
    if target > 0:
        cells = states + head_in(target, head, H) * (H.key_dim * H.value_dim) + k * H.value_dim + n
        tl.store(cells, state if H.mamba else to_half(state), (k < H.key_dim) & (n < H.value_dim))


@triton.jit
def run_end(runs, first, rows):
    end = first + 1
    while tl.load(runs.depths + end, end < rows, other=0) > 0:  # Triton 3.6 crashes on one that carries the state
        end += 1
    return end


@triton.jit
def convolve_row(held, records, runs, sums, splits, rows, row, head, PART: tl.constexpr, H: tl.constexpr):
    """Returns the inputs, [tap_block, block], and their result, [1, block]."""
    DIM: tl.constexpr = H.value_dim if PART == 2 else H.key_dim
    n = tl.arange(0, H.value_block if PART == 2 else H.key_block)[None, :]
    tap, channel = tl.arange(0, H.tap_block)[:, None], channel_of(head, PART, H) + n
    inputs = earlier_inputs(
        held, records, runs, row, head, tap, PART * H.key_dim + n, (tap < H.taps - 1) & (n < DIM), H
    )
    filters = tl.load(held.filters + tap * H.channels + channel, (tap < H.taps) & (n < DIM), other=0.0)
    newest = finish(sums, 0, splits, rows, tl.zeros((1, 1), tl.int32) + row, column_of(head, PART, H) + n)
    newest = newest.to(tl.float16)
    inputs = tl.where((tap == H.taps - 1) & (n < DIM), newest, inputs)
    x = column_sums(inputs.to(tl.float32), filters)
    if H.mamba:
        x += tl.load(held.filters + H.taps * H.channels + channel, n < DIM, other=0.0)
    return inputs, x * sigmoid(x)


@triton.jit
def record_inputs(records, record, inputs, PART: tl.constexpr, H: tl.constexpr):
    tap, n = tl.arange(0, H.tap_block)[:, None], tl.arange(0, inputs.shape[1])[None, :]
    mask = (record >= 0) & (tap == H.taps - 1) & (n < (H.value_dim if PART == 2 else H.key_dim))
    tl.store(records.inputs + (record + tap - (H.taps - 1)) * H.head_channels + PART * H.key_dim + n, inputs, mask)


@triton.jit
def remember(held, records, inputs, target, record, head, PART: tl.constexpr, H: tl.constexpr):
    tap, n = tl.arange(0, H.tap_block)[:, None], tl.arange(0, inputs.shape[1])[None, :]
    later = history_of(held, target, head, H) + (tap - 1) * H.head_channels + PART * H.key_dim + n
    tl.store(
        later, inputs, holds(target) & (tap > 0) & (tap < H.taps) & (n < (H.value_dim if PART == 2 else H.key_dim))
    )
    record_inputs(records, record, inputs, PART, H)


@triton.jit
def _side_products(x, weights, sums, row, head, HIDDEN: tl.constexpr, H: tl.constexpr):
    """The head's strength and decay from a `PendingSideProduct`, each [1, 1] and rounded as a product's results are."""
    strength, decay = tl.zeros((1, _SIDE_BLOCK), tl.float32), tl.zeros((1, _SIDE_BLOCK), tl.float32)
    for first in tl.static_range(0, HIDDEN, _SIDE_BLOCK):
        n = first + tl.arange(0, _SIDE_BLOCK)[None, :]
        inputs = tl.load(x + row * HIDDEN + n, n < HIDDEN, other=0.0).to(tl.float32)
        strength += inputs * tl.load(weights + head * HIDDEN + n, n < HIDDEN, other=0.0)
        decay += inputs * tl.load(weights + (H.count + head) * HIDDEN + n, n < HIDDEN, other=0.0)
    strength, decay = tl.sum(strength, 1, keep_dims=True), tl.sum(decay, 1, keep_dims=True)
    if len(sums.divisor) > 0:
        scale = inverse_root(sums.divisor[0], row)
        strength, decay = strength * scale, decay * scale
    return to_half(strength).to(tl.float32), to_half(decay).to(tl.float32)


@triton.jit
def row_gates(strengths, strength_stride, decays, decay_stride, sums, row, head, HIDDEN: tl.constexpr, H: tl.constexpr):
    """A row's strength and decay as projected, each float32 [1, 1]. The arguments are those of `advance_rows`."""
    if HIDDEN > 0:
        strength, decay = _side_products(strengths, decays, sums, row, head, HIDDEN, H)
    else:
        strength = tl.load(strengths + row * strength_stride + head).to(tl.float32)
        decay = tl.load(decays + row * decay_stride + head).to(tl.float32)
    return strength, decay


@triton.jit(do_not_specialize=["splits", "strength_stride", "decay_stride"])
def advance_rows(
    states,
    held,
    records,
    runs,
    sums,
    splits,
    input_buffers,
    strengths,
    strength_stride,
    decays,
    decay_stride,
    HIDDEN: tl.constexpr,
    H: tl.constexpr,
):
    """sums: of qkv and the gate. With HIDDEN, `strengths` and `decays` are a `PendingSideProduct`'s plain inputs
    and weights. Grid: value heads, decodes."""
    release_product(input_buffers)
    head, first, rows = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if tl.load(runs.depths + first) > 0:
        return
    k, n = tl.arange(0, H.key_block)[:, None], tl.arange(0, H.value_block)[None, :]
    end, state = run_end(runs, first, rows), starting_state(states, records, runs, first, head, k, n, H)
    for at in tl.range(first, end, disable_licm=True):  # mostly one row, so what is hoisted only fills registers
        target, record, row = tl.load(runs.targets + at), own_record(runs, at, head, H), tl.zeros((1, 1), tl.int32) + at
        strength, decay = row_gates(strengths, strength_stride, decays, decay_stride, sums, row, head, HIDDEN, H)
        queries, query = convolve_row(held, records, runs, sums, splits, rows, at, head, 0, H)
        keys, key = convolve_row(held, records, runs, sums, splits, rows, at, head, 1, H)
        values, value = convolve_row(held, records, runs, sums, splits, rows, at, head, 2, H)
        gate = gate_of(sums, splits, rows, row, head, n, H)
        tl.debug_barrier()  # the history moves in place, so one thread writes what another has read
        remember(held, records, queries, target, record, head, 0, H)
        remember(held, records, keys, target, record, head, 1, H)
        remember(held, records, values, target, record, head, 2, H)

        query, key, decay = tl.trans(unit_rows(query)), tl.trans(unit_rows(key)), tl.exp(log_decay(held, head, decay))
        change = tl.fma(column_sums(state, key), -decay, value) * sigmoid(strength)
        state = advanced(state, key, change, decay, tl.load(runs.positions + at))
        store_state(states, state, target, head, k, n, H)
        tl.store(records.keys + record * H.key_dim + k, key, (record >= 0) & (k < H.key_dim))
        tl.store(records.changes + record * H.value_dim + n, change, (record >= 0) & (n < H.value_dim))
        tl.store(records.decays + record + 0 * row, decay, record >= 0)
        result = gated_norm(held, column_sums(state, query), gate, H)
        emit(input_buffers, result, (head + 1) * H.value_dim, row, head * H.value_dim)
        tl.debug_barrier()  # the next row reads this one's inputs

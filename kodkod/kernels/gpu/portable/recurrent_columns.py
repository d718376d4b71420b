"""The gated delta rule's decode step with each head's state split by columns, so that few heads load a card evenly.

Every column needs the head's query, key and gates, which cost about as many bytes as a quarter of the state. So
`prepare_rows` finds them once, for all the rows of a draft at a time, and changes no slot. `advance_columns` then takes
the state and the history through the rows. A head's last program to arrive has all its columns, and applies the norm.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.fusion.operands import emit, finish, release_product
from kodkod.kernels.gpu.fusion.primitives import is_last
from kodkod.kernels.gpu.portable.balance import even_parts
from kodkod.kernels.gpu.portable.recurrent import (
    Heads,
    advanced,
    channel_of,
    column_of,
    column_sums,
    earlier_inputs,
    gate_of,
    gated_norm,
    history_of,
    holds,
    log_decay,
    own_record,
    record_inputs,
    row_gates,
    run_end,
    sigmoid,
    starting_state,
    store_state,
    unit_rows,
)

_LEAST_COLUMNS = 8  # one 128-bit load
_NORMED_ROWS = tl.constexpr(4)


class RowScratch(NamedTuple):
    """Each tensor is [rows, value_heads, ...], and zero past a head."""

    keys: Tensor  # float32 [2, key_block]: the unit query and key
    columns: Tensor  # float32 [3, value_block]: the value, the gate, and the result before its norm
    gates: Tensor  # float32 [2]: the strength, and what is kept of the state
    history: Tensor  # float16 [taps - 1, head_channels]: after the row


def columns_for(heads: Heads, multiprocessors: int) -> int:
    """The columns of a state that a program takes: the most that load the card evenly, and at most half."""
    widths = [heads.value_block >> shift for shift in range(1, (heads.value_block // _LEAST_COLUMNS).bit_length())]
    parts = [triton.cdiv(heads.value_dim, width) for width in widths]
    return widths[parts.index(even_parts(heads.count, multiprocessors, parts))]


@triton.jit
def _convolve(held, records, runs, history, sums, splits, first, head, PART: tl.constexpr, H: tl.constexpr):
    """The result [1, block] of this program's row, in a run that began at row `first`."""
    DIM: tl.constexpr = H.value_dim if PART == 2 else H.key_dim
    n = tl.arange(0, H.value_block if PART == 2 else H.key_block)[None, :]
    tap, channel, at = tl.arange(0, H.tap_block)[:, None], channel_of(head, PART, H) + n, PART * H.key_dim + n
    row, inside = tl.program_id(1) + tl.minimum(tap + (1 - H.taps), 0), (tap < H.taps) & (n < DIM)
    inputs = earlier_inputs(held, records, runs, first, head, row - first + H.taps - 1, at, (row < first) & inside, H)
    filters = tl.load(held.filters + tap * H.channels + channel, inside, other=0.0)
    newer = finish(sums, 0, splits, tl.num_programs(1), tl.maximum(row, first), column_of(head, PART, H) + n)
    newer = newer.to(tl.float16)
    inputs = tl.where((row >= first) & inside, newer, inputs)
    tl.store(history + (tap - 1) * H.head_channels + at, inputs, (tap > 0) & inside)
    record_inputs(records, own_record(runs, tl.program_id(1), head, H), inputs, PART, H)
    x = column_sums(inputs.to(tl.float32), filters)
    return x * sigmoid(x)


@triton.jit(do_not_specialize=["splits", "strength_stride", "decay_stride"])
def prepare_rows(
    depths,
    runs,
    held,
    records,
    scratch,
    sums,
    splits,
    strengths,
    strength_stride,
    decays,
    decay_stride,
    HIDDEN: tl.constexpr,
    H: tl.constexpr,
):
    """depths: those of `runs`. The other arguments are those of `advance_rows`. Grid: value heads, decodes."""
    head, at, rows = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row, place = tl.zeros((1, 1), tl.int32) + at, at * H.count + head
    first, history = at - tl.load(depths + at), scratch.history + place * ((H.taps - 1) * H.head_channels)
    k, n = tl.arange(0, H.key_block)[None, :], tl.arange(0, H.value_block)[None, :]
    strength, decay = row_gates(strengths, strength_stride, decays, decay_stride, sums, row, head, HIDDEN, H)
    gate = gate_of(sums, splits, rows, row, head, n, H)
    for part in tl.static_range(2):
        unit = unit_rows(_convolve(held, records, runs, history, sums, splits, first, head, part, H))
        tl.store(scratch.keys + (2 * place + part) * H.key_block + k, unit)
    value = _convolve(held, records, runs, history, sums, splits, first, head, 2, H)
    tl.store(scratch.columns + 3 * place * H.value_block + n, value)
    tl.store(scratch.columns + (3 * place + 1) * H.value_block + n, tl.where(n < H.value_dim, gate, 0.0))
    tl.store(scratch.gates + 2 * (row * H.count + head), sigmoid(strength))
    tl.store(scratch.gates + 2 * (row * H.count + head) + 1, tl.exp(log_decay(held, head, decay)))


@triton.constexpr_function
def _history_share(size, value_dim, columns):
    parts = -(-value_dim // columns)
    return 1 << (-(-size // parts) - 1).bit_length()


@triton.jit
def advance_columns(
    states, held, records, runs, scratch, tickets, input_buffers, COLUMNS: tl.constexpr, H: tl.constexpr
):
    """A row's programs go on through the rows of its draft. Grid: blocks of columns, value heads, decodes."""
    release_product(input_buffers)
    head, first, rows = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    if tl.load(runs.depths + first) > 0:
        return
    k, n = tl.arange(0, H.key_block)[:, None], tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    end, state = run_end(runs, first, rows), starting_state(states, records, runs, first, head, k, n, H)
    HISTORY: tl.constexpr = (H.taps - 1) * H.head_channels
    SHARE: tl.constexpr = _history_share(HISTORY, H.value_dim, COLUMNS)
    own = tl.program_id(0) * SHARE + tl.arange(0, SHARE)[None, :]
    for at in tl.range(first, end, disable_licm=True):  # mostly one row, so what is hoisted only fills registers
        target, record, place = tl.load(runs.targets + at), own_record(runs, at, head, H), at * H.count + head
        keys, values = scratch.keys + 2 * place * H.key_block + k, scratch.columns + 3 * place * H.value_block + n
        query, key, value = tl.load(keys), tl.load(keys + H.key_block), tl.load(values)
        strength, decay = tl.load(scratch.gates + 2 * place), tl.load(scratch.gates + 2 * place + 1)
        history = tl.load(scratch.history + place * HISTORY + own, own < HISTORY)
        change = tl.fma(column_sums(state, key), -decay, value) * strength
        state = advanced(state, key, change, decay, tl.load(runs.positions + at))
        store_state(states, state, target, head, k, n, H)
        tl.store(history_of(held, target, head, H) + own, history, holds(target) & (own < HISTORY))
        tl.store(records.changes + record * H.value_dim + n, change, (record >= 0) & (n < H.value_dim))
        if (record >= 0) & (tl.program_id(0) == 0):
            tl.store(records.keys + record * H.key_dim + k, key, k < H.key_dim)
            tl.store(records.decays + record, decay)
        tl.store(values + 2 * H.value_block, column_sums(state, query))
    counter = tickets + first * H.count + head
    if is_last(counter, tl.num_programs(0)):
        tl.store(counter, 0)
        _finish_rows(held, scratch, input_buffers, head, first, end, H)


@triton.jit
def _finish_rows(held, scratch, input_buffers, head, first, end, H: tl.constexpr):
    n = tl.arange(0, H.value_block)[None, :]
    for start in range(first, end, _NORMED_ROWS):
        row = tl.minimum(start + tl.arange(0, _NORMED_ROWS), end - 1)[:, None]  # spare rows repeat the last
        gates = scratch.columns + (3 * (row * H.count + head) + 1) * H.value_block + n
        result = tl.load(gates + H.value_block, n < H.value_dim, other=0.0, cache_modifier=".cg")
        emit(
            input_buffers,
            gated_norm(held, result, tl.load(gates), H),
            (head + 1) * H.value_dim,
            row,
            head * H.value_dim,
        )

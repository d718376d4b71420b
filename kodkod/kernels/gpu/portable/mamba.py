"""Mamba-2. Its slots, records and convolution are the gated delta rule's, but its norm spans a group of heads. So the
kernels that advance a state leave `Gated` results, and one more launch normalises those of the whole step.

A prefill takes a chunk at a time. With S the state before it, g[i] the logarithm of the decay up to its token i,
D[i, j] = exp(g[i] - g[j]), and U the values times their steps:

    results = exp(g) * Q S + up_to_diagonal(Q K' * D) U
    S = exp(g[-1]) * S + K' (D[-1] * U)

Nothing bounds S or U, so their products are TF32 and not FP16. Turing has no such products, and goes token by token.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.fusion.operands import emit, finish
from kodkod.kernels.gpu.portable.recurrent import (
    channel_of,
    column_of,
    column_sums,
    convolve_row,
    gate_of,
    head_in,
    holds,
    own_record,
    remember,
    run_end,
    sigmoid,
    softplus,
    starting_state,
    store_state,
)
from kodkod.kernels.gpu.portable.recurrent_prefill import chunk_decays, convolve_chunk, mixed_from, move_history
from kodkod.kernels.gpu.portable.spans import find_span, nth_span
from kodkod.kernels.ops.recurrent import CHUNK

SCAN_COLUMNS, SCAN_WARPS, NORM_COLUMNS = 32, 4, 512
_CHUNK, _SCAN_COLUMNS, _NORM_COLUMNS = tl.constexpr(CHUNK), tl.constexpr(SCAN_COLUMNS), tl.constexpr(NORM_COLUMNS)
_SPANS = ["bounds", "prompts", "sequence", "first_row", "count"]


class Gated(NamedTuple):
    """A step's results before their norm, in float32."""

    results: Tensor  # [rows, width]
    squares: Tensor  # [rows, value_heads, parts]: each head's sum of squares, in a part for each SCAN_COLUMNS


@triton.jit
def _step_column(head, H: tl.constexpr):
    return H.count * H.value_dim + H.channels + head


@triton.jit
def _step(held, head, x, least, most):
    step = softplus(x + tl.load(held.offsets + head))
    return tl.where(step < least, least, tl.where(step > most, most, step))


@triton.jit
def _squares_at(gated, row, head, H: tl.constexpr):
    return gated.squares + (row * H.count + head) * ((H.value_dim + _SCAN_COLUMNS - 1) // _SCAN_COLUMNS)


@triton.jit(do_not_specialize=["splits"])
def advance_mamba(states, held, skips, least, most, records, runs, sums, splits, gated, H: tl.constexpr):
    """A program takes a value head through a run's rows. Grid: value heads, decodes."""
    head, first, rows = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if tl.load(runs.depths + first) > 0:
        return
    k, n = tl.arange(0, H.key_block)[:, None], tl.arange(0, H.value_block)[None, :]
    end, state = run_end(runs, first, rows), starting_state(states, records, runs, first, head, k, n, H)
    for at in tl.range(first, end, disable_licm=True):
        target, record, row = tl.load(runs.targets + at), own_record(runs, at, head, H), tl.zeros((1, 1), tl.int32) + at
        step = _step(held, head, finish(sums, 0, splits, rows, row, _step_column(head, H) + 0 * row), least, most)
        queries, query = convolve_row(held, records, runs, sums, splits, rows, at, head, 0, H)
        keys, key = convolve_row(held, records, runs, sums, splits, rows, at, head, 1, H)
        values, value = convolve_row(held, records, runs, sums, splits, rows, at, head, 2, H)
        gate = gate_of(sums, splits, rows, row, head, n, H)
        tl.debug_barrier()  # the history moves in place, so one thread writes what another has read
        remember(held, records, queries, target, record, head, 0, H)
        remember(held, records, keys, target, record, head, 1, H)
        remember(held, records, values, target, record, head, 2, H)

        key, change, decay = tl.trans(key), value * step, tl.exp(tl.load(held.rates + head) * step)
        state = tl.fma(key, change, state * decay)
        store_state(states, state, target, head, k, n, H)
        tl.store(records.keys + record * H.key_dim + k, key, (record >= 0) & (k < H.key_dim))
        tl.store(records.changes + record * H.value_dim + n, change, (record >= 0) & (n < H.value_dim))
        tl.store(records.decays + record + 0 * row, decay, record >= 0)
        result = tl.fma(value, tl.load(skips + head), column_sums(state, tl.trans(query))) * (gate * sigmoid(gate))
        result = tl.where(n < H.value_dim, result, 0.0)
        tl.store(gated.results + (row * H.count + head) * H.value_dim + n, result, n < H.value_dim)
        squares = tl.where(n == 0, tl.sum(tl.fma(result, result, 0.0), 1, keep_dims=True), 0.0)
        tl.store(_squares_at(gated, row, head, H) + n, squares, n * _SCAN_COLUMNS < H.value_dim)
        tl.debug_barrier()  # the next row reads this one's inputs


@triton.jit(do_not_specialize=_SPANS)
def prepare_mamba(
    projected,
    stride,
    held,
    least,
    most,
    prepared,
    sources,
    bounds,
    prompts,
    sequence,
    first_row,
    count,
    BY_PRODUCTS: tl.constexpr,
    H: tl.constexpr,
):
    """Fills `Prepared`, with steps in place of strengths. Grid: chunks, value heads."""
    prompt, first_row, count, first_chunk = find_span(bounds, prompts, first_row, count, tl.program_id(0), 1, _CHUNK)
    chunk, head = tl.program_id(0) - first_chunk, tl.program_id(1)
    if chunk * _CHUNK >= count:
        return
    source, mixed = tl.load(sources + sequence + prompt), mixed_from(prepared, first_chunk, H)
    i = tl.arange(0, _CHUNK)[:, None]
    token, projected = chunk * _CHUNK + i, projected + first_row.to(tl.int64) * stride
    step = tl.load(projected + token.to(tl.int64) * stride + _step_column(head, H), token < count, other=0.0)
    step = tl.where(token < count, _step(held, head, step.to(tl.float32), least, most), 0.0)
    gates = prepared.gates + (tl.program_id(0) * H.count + head) * (2 * _CHUNK) + i
    tl.store(gates, step)
    tl.store(gates + _CHUNK, chunk_decays(tl.load(held.rates + head) * step, token < count, BY_PRODUCTS))
    convolve_chunk(projected, stride, held, mixed, source, head, token, count, 2, H)
    if head % H.group == 0:
        convolve_chunk(projected, stride, held, mixed, source, head, token, count, 1, H)
        convolve_chunk(projected, stride, held, mixed, source, head, token, count, 0, H)


@triton.jit
def _store_gated(gated, projected, stride, results, row, present, head, n, H: tl.constexpr):
    """results: [SCAN_COLUMNS, tokens], of the step's int64 `row` [1, tokens]."""
    mask = present & (n < H.value_dim)
    gate = tl.load(projected + row * stride + column_of(head, 3, H) + n, mask, other=0.0).to(tl.float32)
    results *= gate * sigmoid(gate)
    tl.store(gated.results + (row * H.count + head) * H.value_dim + n, results, mask)
    squares = tl.sum(results * results, 0, keep_dims=True)
    tl.store(_squares_at(gated, row, head, H) + tl.program_id(1), squares, present)


@triton.jit(do_not_specialize=_SPANS)
def scan_mamba(
    projected,
    stride,
    held,
    skips,
    states,
    prepared,
    gated,
    sources,
    targets,
    bounds,
    prompts,
    sequence,
    first_row,
    count,
    BY_PRODUCTS: tl.constexpr,
    H: tl.constexpr,
):
    """Takes some columns of a state, transposed, through a prompt. Now that nothing reads the history, it is moved on
    too. Grid: value heads, blocks of columns, prompts."""
    first_row, count, first = nth_span(bounds, prompts, first_row, count, tl.program_id(2), 1, _CHUNK)
    if count <= 0:
        return
    sequence += tl.program_id(2)
    head, source, target = tl.program_id(0), tl.load(sources + sequence), tl.load(targets + sequence)
    if tl.program_id(1) == 0:
        for part in tl.static_range(3):
            move_history(
                projected + first_row.to(tl.int64) * stride, stride, held, source, target, head, count, part, H
            )
    TOKENS: tl.constexpr = _CHUNK if BY_PRODUCTS else 1
    i, j = tl.arange(0, TOKENS)[:, None], tl.arange(0, TOKENS)[None, :]
    k, n = tl.arange(0, H.key_block)[None, :], tl.program_id(1) * _SCAN_COLUMNS + tl.arange(0, _SCAN_COLUMNS)[:, None]
    cells, inside, size = states + k * H.value_dim + n, (k < H.key_dim) & (n < H.value_dim), H.key_dim * H.value_dim
    state = tl.load(cells + head_in(source, head, H) * size, holds(source) & inside, other=0.0)
    mixed, skip = mixed_from(prepared, first, H), tl.load(skips + head)
    for start in range(0, count, TOKENS):
        token, down = (start + j).to(tl.int64), mixed + (start + i).to(tl.int64) * H.channels + k
        queries = tl.load(down + channel_of(head, 0, H), k < H.key_dim, other=0.0)
        keys = tl.load(down + channel_of(head, 1, H), k < H.key_dim, other=0.0)
        values = tl.load(mixed + token * H.channels + channel_of(head, 2, H) + n, n < H.value_dim, other=0.0)
        gates = prepared.gates + ((first + start // _CHUNK) * H.count + head) * (2 * _CHUNK) + start % _CHUNK
        changes, decay = values.to(tl.float32) * tl.load(gates + j), tl.load(gates + _CHUNK + j)
        if BY_PRODUCTS:
            between = tl.exp(-tl.abs(decay - tl.load(gates + _CHUNK + i)))
            triangle = tl.where(i <= j, tl.dot(keys, tl.trans(queries)) * between, 0.0)
            results = tl.exp(decay) * tl.dot(state, tl.trans(queries).to(tl.float32), input_precision="tf32")
            results = tl.dot(changes, triangle, results, input_precision="tf32")
            whole = tl.load(gates + 2 * _CHUNK - 1)
            changes *= tl.exp(whole - decay)
            state = tl.dot(changes, keys.to(tl.float32), state * tl.exp(whole), input_precision="tf32")
        else:
            state = state * tl.exp(decay) + changes * keys.to(tl.float32)
            results = tl.sum(state * queries.to(tl.float32), 1, keep_dims=True)
        results += values.to(tl.float32) * skip
        _store_gated(gated, projected, stride, results, first_row + token, token < count, head, n, H)
    tl.store(cells + head_in(target, head, H) * size, state, holds(target) & inside)


@triton.jit
def norm_groups(norm, eps, gated, input_buffers, PARTS_BLOCK: tl.constexpr, H: tl.constexpr):
    """PARTS_BLOCK holds the parts of one group's squares. Grid: rows, blocks of columns."""
    WIDTH: tl.constexpr = H.count * H.value_dim
    GROUP: tl.constexpr = H.group * H.value_dim
    PARTS: tl.constexpr = H.group * ((H.value_dim + _SCAN_COLUMNS - 1) // _SCAN_COLUMNS)
    row, first = tl.zeros((1, 1), tl.int32) + tl.program_id(0), tl.program_id(1) * _NORM_COLUMNS
    n, part = first + tl.arange(0, _NORM_COLUMNS)[None, :], tl.arange(0, PARTS_BLOCK)[None, :]
    x = tl.load(gated.results + row.to(tl.int64) * WIDTH + n, n < WIDTH, other=0.0)
    weights = tl.load(norm + n, n < WIDTH, other=0.0)
    for group in range(first // GROUP, tl.cdiv(tl.minimum(first + _NORM_COLUMNS, WIDTH), GROUP)):
        squares = tl.load(_squares_at(gated, row, group * H.group, H) + part, part < PARTS, other=0.0)
        x = tl.where(n // GROUP == group, x * tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / GROUP + eps), x)
    emit(input_buffers, x * weights, WIDTH, row, first)

"""The gated delta rule's prefill, a chunk of tokens at a time (the form of arXiv 2406.06484, with decay).

Let S be the state before a chunk, g[i] the logarithm of the decay up to its token i, D[i, j] = exp(g[i] - g[j]), and b
the strengths. Token i adds outer(k[i], u[i]) to the state, and each u depends on those before it:

    (I + b * below_diagonal(K K' * D)) U = b * (V - exp(g) * K S)
    results = exp(g) * Q S + up_to_diagonal(Q K' * D) U
    S = exp(g[-1]) * S + K' (D[-1] * U)

`prepare_chunks` finds the two triangles of all chunks at once, since they do not depend on S. `scan_chunks` is then
left with five small products for each chunk. Their operands are FP16, and the state is added up in float32.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.portable.blocks import to_half
from kodkod.kernels.portable.recurrent import (
    channel_of,
    gated_norm,
    head_in,
    history_of,
    holds,
    log_decay,
    sigmoid,
    unit_rows,
)
from kodkod.kernels.recurrent import CHUNK

_CHUNK = tl.constexpr(CHUNK)


class Prepared(NamedTuple):
    """For one sequence, whose tokens are padded to whole chunks with ones that leave the state as it is."""

    mixed: Tensor  # float16 [tokens, channels]: unit queries and keys, and values
    triangles: Tensor  # float16 [chunks, value_heads, 2, CHUNK, CHUNK]: the inverse of the first, and the second
    gates: Tensor  # float32 [chunks, value_heads, 2, CHUNK]: b and g


@triton.jit
def _inputs(qkv, stride, history, remembers, position, channel, at, mask, H: tl.constexpr):
    """The convolution's inputs at positions of this step, where the history's are negative."""
    now = tl.load(qkv + position.to(tl.int64) * stride + channel, mask & (position >= 0), other=0.0)
    earlier = history + (position + H.taps - 1) * H.head_channels + at
    return tl.where(position >= 0, now, tl.load(earlier, mask & remembers & (position < 0), other=0.0))


@triton.jit
def _mix(qkv, stride, held, mixed, source, head, token, count, PART: tl.constexpr, H: tl.constexpr):
    """float16 [CHUNK, block]. The first value head of a group stores its query and key."""
    DIM: tl.constexpr = H.value_dim if PART == 2 else H.key_dim
    n = tl.arange(0, H.value_block if PART == 2 else H.key_block)[None, :]
    channel, history = channel_of(head, PART, H) + n, history_of(held, source, head, H)
    x, mask = tl.zeros((_CHUNK, n.shape[1]), tl.float32), (token < count) & (n < DIM)
    for tap in tl.static_range(H.taps):
        position = token + (tap + 1 - H.taps)
        inputs = _inputs(qkv, stride, history, holds(source), position, channel, PART * H.key_dim + n, mask, H)
        x += inputs.to(tl.float32) * tl.load(held.filters + tap * H.channels + channel, n < DIM, other=0.0)
    x *= sigmoid(x)
    stored = n < DIM
    if PART < 2:
        x, stored = unit_rows(x), stored & (tl.zeros_like(n) + head % H.group == 0)
    result = to_half(x)
    tl.store(mixed + token.to(tl.int64) * H.channels + channel, result, stored)
    return result


@triton.jit(do_not_specialize=["strength_stride", "decay_stride", "sequence", "first_row", "count"])
def prepare_chunks(
    qkv,
    stride,
    strengths,
    strength_stride,
    decays,
    decay_stride,
    held,
    prepared,
    sources,
    sequence,
    first_row,
    count,
    H: tl.constexpr,
):
    """Grid: chunks, value heads."""
    chunk, head, source = tl.program_id(0), tl.program_id(1), tl.load(sources + sequence)
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    token, qkv = chunk * _CHUNK + i, qkv + first_row.to(tl.int64) * stride
    row, present = (first_row + token).to(tl.int64), token < count
    strength = sigmoid(tl.load(strengths + row * strength_stride + head, present, other=0.0).to(tl.float32))
    decay = log_decay(held, head, tl.load(decays + row * decay_stride + head, present, other=0.0).to(tl.float32))
    # Beyond this the state is forgotten anyway, and a larger sum would round away the decays after it.
    decay = tl.cumsum(tl.where(present, tl.where(decay < -60.0, -60.0, decay), 0.0), 0)
    place = chunk * H.count + head
    tl.store(prepared.gates + place * (2 * _CHUNK) + i, strength)
    tl.store(prepared.gates + place * (2 * _CHUNK) + _CHUNK + i, decay)

    _mix(qkv, stride, held, prepared.mixed, source, head, token, count, 2, H)
    keys = _mix(qkv, stride, held, prepared.mixed, source, head, token, count, 1, H)
    queries = _mix(qkv, stride, held, prepared.mixed, source, head, token, count, 0, H)
    between = tl.exp(-tl.abs(decay - tl.trans(decay)))
    triangles = prepared.triangles + place * (2 * _CHUNK * _CHUNK) + i * _CHUNK + j
    tl.store(triangles + _CHUNK * _CHUNK, tl.where(j <= i, tl.dot(queries, tl.trans(keys)) * between, 0.0))

    # Forward substitution. The system is transposed, so that one of its rows comes out as a column.
    system = tl.where(i < j, tl.dot(keys, tl.trans(keys)) * between * tl.trans(strength), 0.0)
    inverse = tl.where(i == j, 1.0, 0.0)
    for solved in range(1, _CHUNK):
        factors = tl.sum(tl.where(j == solved, system, 0.0), 1, keep_dims=True)
        inverse -= tl.where(i == solved, tl.sum(factors * inverse, 0, keep_dims=True), 0.0)
    tl.store(triangles, inverse)


@triton.jit(do_not_specialize=["sequence", "first_row", "count"])
def scan_chunks(
    states, prepared, out, sources, targets, sequence, first_row, count, COLUMNS: tl.constexpr, H: tl.constexpr
):
    """The columns of a state do not meet, so programs share them out. Grid: value heads, blocks of columns."""
    head, source, target = tl.program_id(0), tl.load(sources + sequence), tl.load(targets + sequence)
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    k, n = tl.arange(0, H.key_block), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cells, inside = states + k[:, None] * H.value_dim + n, (k[:, None] < H.key_dim) & (n < H.value_dim)
    size = H.key_dim * H.value_dim
    state = tl.load(cells + head_in(source, head, H) * size, holds(source) & inside, other=0.0)
    for chunk in range(tl.cdiv(count, _CHUNK)):
        token, place = (i + chunk * _CHUNK).to(tl.int64), chunk * H.count + head
        mixed = prepared.mixed + token * H.channels
        queries = tl.load(mixed + channel_of(head, 0, H) + k[None, :], k[None, :] < H.key_dim, other=0.0)
        keys = tl.load(mixed + channel_of(head, 1, H) + k[None, :], k[None, :] < H.key_dim, other=0.0)
        values = tl.load(mixed + channel_of(head, 2, H) + n, n < H.value_dim, other=0.0)
        gates = prepared.gates + place * (2 * _CHUNK)
        strength, decay, whole = tl.load(gates + i), tl.load(gates + _CHUNK + i), tl.load(gates + 2 * _CHUNK - 1)
        triangles = prepared.triangles + place * (2 * _CHUNK * _CHUNK) + i * _CHUNK + j

        rounded, kept = to_half(state), tl.exp(decay)
        changes = tl.dot(tl.load(triangles), to_half(strength * (values - kept * tl.dot(keys, rounded))))
        results = tl.dot(tl.load(triangles + _CHUNK * _CHUNK), to_half(changes), kept * tl.dot(queries, rounded))
        column = (first_row + token) * (H.count * H.value_dim) + head * H.value_dim + n
        tl.store(out + column, to_half(results), (token < count) & (n < H.value_dim))
        state = tl.dot(tl.trans(keys), to_half(changes * tl.exp(whole - decay)), state * tl.exp(whole))
    tl.store(cells + head_in(target, head, H) * size, state, holds(target) & inside)


@triton.jit
def _move_history(qkv, stride, held, source, target, head, count, PART: tl.constexpr, H: tl.constexpr):
    tap = tl.arange(0, H.tap_block)[:, None]
    n = tl.arange(0, H.value_block if PART == 2 else H.key_block)[None, :]
    at, mask = PART * H.key_dim + n, (tap < H.taps - 1) & (n < (H.value_dim if PART == 2 else H.key_dim))
    position, channel = count + tap + (1 - H.taps), channel_of(head, PART, H) + n
    inputs = _inputs(qkv, stride, history_of(held, source, head, H), holds(source), position, channel, at, mask, H)
    tl.debug_barrier()  # after a short prefill, some of the history only moves
    tl.store(history_of(held, target, head, H) + tap * H.head_channels + at, inputs, mask & holds(target))


@triton.jit(do_not_specialize=["sequence", "first_row", "count"])
def finish_chunks(
    out, gates, gate_stride, qkv, stride, held, sources, targets, sequence, first_row, count, H: tl.constexpr
):
    """Normalises and gates `out` in place. Now that nothing reads the history, it is moved on too.
    Grid: chunks, value heads."""
    chunk, head = tl.program_id(0), tl.program_id(1)
    token, n = chunk * _CHUNK + tl.arange(0, _CHUNK)[:, None], tl.arange(0, H.value_block)[None, :]
    row, column, mask = (first_row + token).to(tl.int64), head * H.value_dim + n, (token < count) & (n < H.value_dim)
    results = out + row * (H.count * H.value_dim) + column
    gate = tl.load(gates + row * gate_stride + column, mask, other=0.0).to(tl.float32)
    normed = gated_norm(held, tl.load(results, mask, other=0.0).to(tl.float32), gate, H)
    tl.debug_barrier()
    tl.store(results, to_half(normed), mask)
    if chunk == 0:
        source, target = tl.load(sources + sequence), tl.load(targets + sequence)
        for part in tl.static_range(3):
            _move_history(qkv + first_row.to(tl.int64) * stride, stride, held, source, target, head, count, part, H)

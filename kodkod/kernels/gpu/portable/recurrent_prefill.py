"""The gated delta rule's prefill, a chunk of tokens at a time.

Let S be the state before a chunk, g[i] the logarithm of the decay up to its token i, D[i, j] = exp(g[i] - g[j]), and b
the strengths. Token i adds outer(k[i], u[i]) to the state, and each u depends on those before it:

    (I + b * below_diagonal(K K' * D)) U = b * (V - exp(g) * K S)
    results = exp(g) * Q S + up_to_diagonal(Q K' * D) U
    S = exp(g[-1]) * S + K' (D[-1] * U)

`prepare_chunks` finds the two triangles of all chunks at once, since they do not depend on S. `scan_chunks` is then
left with five small products for each chunk. Their operands are FP16, and the state is added up in float32,
and rounded once at the end.

Triton does not use Turing's tensor cores, and without them those products cost more than the rule itself. There
`scan_chunks` takes the prepared tokens through the state one by one, with no triangles.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.fusion.primitives import to_half
from kodkod.kernels.gpu.portable.recurrent import (
    channel_of,
    column_of,
    gated_norm,
    head_in,
    history_of,
    holds,
    log_decay,
    sigmoid,
    unit_rows,
)
from kodkod.kernels.gpu.portable.spans import find_span, nth_span
from kodkod.kernels.ops.recurrent import CHUNK

_CHUNK = tl.constexpr(CHUNK)


class Prepared(NamedTuple):
    """The scratch of a launch. Each prompt is padded to whole chunks, with tokens that leave the state as it is."""

    mixed: Tensor  # float16 [tokens, channels]: unit queries and keys, and values
    triangles: tuple[Tensor, ...]  # if used, float16 [chunks, value_heads, 2, CHUNK, CHUNK]; the first is inverted
    gates: Tensor  # float32 [chunks, value_heads, 2, CHUNK]: b and g. Without triangles, g is each token's own


@triton.jit
def mixed_from(prepared, chunk, H: tl.constexpr):
    return prepared.mixed + chunk.to(tl.int64) * (_CHUNK * H.channels)


@triton.jit
def _inputs(qkv, stride, history, remembers, position, channel, at, mask, H: tl.constexpr):
    """The convolution's inputs at positions of this step, where the history's are negative."""
    now = tl.load(qkv + position.to(tl.int64) * stride + channel, mask & (position >= 0), other=0.0)
    earlier = history + (position + H.taps - 1) * H.head_channels + at
    return tl.where(position >= 0, now, tl.load(earlier, mask & remembers & (position < 0), other=0.0))


@triton.jit
def convolve_chunk(qkv, stride, held, mixed, source, head, token, count, PART: tl.constexpr, H: tl.constexpr):
    """float16 [CHUNK, block]. The first value head of a group stores its query and key."""
    DIM: tl.constexpr = H.value_dim if PART == 2 else H.key_dim
    n = tl.arange(0, H.value_block if PART == 2 else H.key_block)[None, :]
    channel, history = channel_of(head, PART, H) + n, history_of(held, source, head, H)
    x, mask = tl.zeros((_CHUNK, n.shape[1]), tl.float32), (token < count) & (n < DIM)
    column = column_of(head, PART, H) + n
    TAPS: tl.constexpr = H.taps
    for tap in tl.static_range(TAPS):
        position = token + (tap + 1 - H.taps)
        inputs = _inputs(qkv, stride, history, holds(source), position, column, PART * H.key_dim + n, mask, H)
        x += inputs.to(tl.float32) * tl.load(held.filters + tap * H.channels + channel, n < DIM, other=0.0)
    if H.mamba:
        x += tl.load(held.filters + H.taps * H.channels + channel, n < DIM, other=0.0)
    x *= sigmoid(x)
    stored = n < DIM
    if PART < 2 and not H.mamba:
        x, stored = unit_rows(x), stored & (tl.zeros_like(n) + head % H.group == 0)
    result = to_half(x)
    tl.store(mixed + token.to(tl.int64) * H.channels + channel, result, stored)
    return result


@triton.jit
def chunk_decays(decay, present, SUMMED: tl.constexpr):
    """The logarithms [CHUNK, 1] of the tokens' decays: each one's own, or those up to it together."""
    # Beyond this the state is forgotten anyway, and a larger sum would round away the decays after it.
    decay, i = tl.where(present, tl.where(decay < -60.0, -60.0, decay), 0.0), tl.arange(0, _CHUNK)[:, None]
    if SUMMED:
        # Not tl.cumsum, which Triton 3.6 gets wrong for a column that each warp holds part of.
        decay = tl.sum(tl.where(tl.trans(i) <= i, tl.trans(decay), 0.0), 1, keep_dims=True)
    return decay


@triton.jit(
    do_not_specialize=["strength_stride", "decay_stride", "bounds", "prompts", "sequence", "first_row", "count"]
)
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
    bounds,
    prompts,
    sequence,
    first_row,
    count,
    H: tl.constexpr,
):
    """Grid: chunks, value heads."""
    prompt, first_row, count, first_chunk = find_span(bounds, prompts, first_row, count, tl.program_id(0), 1, _CHUNK)
    chunk, head = tl.program_id(0) - first_chunk, tl.program_id(1)
    if chunk * _CHUNK >= count:
        return
    source, mixed = tl.load(sources + sequence + prompt), mixed_from(prepared, first_chunk, H)
    i = tl.arange(0, _CHUNK)[:, None]
    token, qkv = chunk * _CHUNK + i, qkv + first_row.to(tl.int64) * stride
    row, present = (first_row + token).to(tl.int64), token < count
    strength = sigmoid(tl.load(strengths + row * strength_stride + head, present, other=0.0).to(tl.float32))
    decay = log_decay(held, head, tl.load(decays + row * decay_stride + head, present, other=0.0).to(tl.float32))
    decay = chunk_decays(decay, present, len(prepared.triangles) > 0)
    place = tl.program_id(0) * H.count + head
    tl.store(prepared.gates + place * (2 * _CHUNK) + i, strength)
    tl.store(prepared.gates + place * (2 * _CHUNK) + _CHUNK + i, decay)

    convolve_chunk(qkv, stride, held, mixed, source, head, token, count, 2, H)
    keys = convolve_chunk(qkv, stride, held, mixed, source, head, token, count, 1, H)
    queries = convolve_chunk(qkv, stride, held, mixed, source, head, token, count, 0, H)
    if len(prepared.triangles) > 0:
        _store_triangles(prepared.triangles[0] + place * (2 * _CHUNK * _CHUNK), queries, keys, strength, decay)


@triton.jit
def _store_triangles(out, queries, keys, strength, decay):
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    between = tl.exp(-tl.abs(decay - tl.trans(decay)))
    tl.store(out + (i + _CHUNK) * _CHUNK + j, tl.where(j <= i, tl.dot(queries, tl.trans(keys)) * between, 0.0))
    # Forward substitution. The system is transposed, so that one of its rows comes out as a column.
    system = tl.where(i < j, tl.dot(keys, tl.trans(keys)) * between * tl.trans(strength), 0.0)
    inverse = tl.where(i == j, 1.0, 0.0)
    for solved in range(1, _CHUNK):
        factors = tl.sum(tl.where(j == solved, system, 0.0), 1, keep_dims=True)
        inverse -= tl.where(i == solved, tl.sum(factors * inverse, 0, keep_dims=True), 0.0)
    tl.store(out + i * _CHUNK + j, inverse)


@triton.jit
def _operand(x):
    """`to_half` in fewer instructions, which Turing lacks."""
    return tl.clamp(x, -65504.0, 65504.0, propagate_nan=tl.PropagateNan.ALL).to(tl.float16)


@triton.jit
def _scan_products(states, prepared, out, source, target, head, first, count, COLUMNS: tl.constexpr, H: tl.constexpr):
    """Scans by chunks. All is transposed, so that each warp's columns stay in its registers between products."""
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    k, n = tl.arange(0, H.key_block)[None, :], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    cells, inside = states + k * H.value_dim + n, (k < H.key_dim) & (n < H.value_dim)
    size = H.key_dim * H.value_dim
    state = tl.load(cells + head_in(source, head, H) * size, holds(source) & inside, other=0.0).to(tl.float32)
    own = mixed_from(prepared, first, H)
    for chunk in range(tl.cdiv(count, _CHUNK)):
        token, place = (j + chunk * _CHUNK).to(tl.int64), head + (first + chunk) * H.count
        mixed = own + (i + chunk * _CHUNK).to(tl.int64) * H.channels + k
        queries = tl.load(mixed + channel_of(head, 0, H), k < H.key_dim, other=0.0)
        keys = tl.load(mixed + channel_of(head, 1, H), k < H.key_dim, other=0.0)
        values = tl.load(own + token * H.channels + channel_of(head, 2, H) + n, n < H.value_dim, other=0.0)
        gates = prepared.gates + place * (2 * _CHUNK)
        strength, decay, whole = tl.load(gates + j), tl.load(gates + _CHUNK + j), tl.load(gates + 2 * _CHUNK - 1)
        triangles = prepared.triangles[0] + place * (2 * _CHUNK * _CHUNK) + j * _CHUNK + i

        rounded, kept = _operand(state), tl.exp(decay)
        changes = tl.dot(_operand(strength * (values - kept * tl.dot(rounded, tl.trans(keys)))), tl.load(triangles))
        recalled = kept * tl.dot(rounded, tl.trans(queries))
        results = tl.dot(_operand(changes), tl.load(triangles + _CHUNK * _CHUNK), recalled)
        tl.store(out + token * (H.count * H.value_dim) + n, _operand(results), (token < count) & (n < H.value_dim))
        state = tl.dot(_operand(changes * tl.exp(whole - decay)), keys, state * tl.exp(whole))
    tl.store(cells + head_in(target, head, H) * size, _operand(state), holds(target) & inside)


@triton.jit
def _scan_tokens(states, prepared, out, source, target, head, first, count, COLUMNS: tl.constexpr, H: tl.constexpr):
    k, n = tl.arange(0, H.key_block)[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cells, inside = states + k * H.value_dim + n, (k < H.key_dim) & (n < H.value_dim)
    size = H.key_dim * H.value_dim
    state = tl.load(cells + head_in(source, head, H) * size, holds(source) & inside, other=0.0).to(tl.float32)
    mixed, token = mixed_from(prepared, first, H), first * _CHUNK
    for _ in range(count):
        query = tl.load(mixed + channel_of(head, 0, H) + k, k < H.key_dim, other=0.0).to(tl.float32)
        key = tl.load(mixed + channel_of(head, 1, H) + k, k < H.key_dim, other=0.0).to(tl.float32)
        value = tl.load(mixed + channel_of(head, 2, H) + n, n < H.value_dim, other=0.0)
        gates = prepared.gates + (head + token // _CHUNK * H.count) * (2 * _CHUNK) + token % _CHUNK
        state *= tl.exp(tl.load(gates + _CHUNK))
        state += key * ((value - tl.sum(state * key, 0, keep_dims=True)) * tl.load(gates))
        tl.store(out + n, to_half(tl.sum(state * query, 0, keep_dims=True)), n < H.value_dim)
        mixed, out, token = mixed + H.channels, out + H.count * H.value_dim, token + 1
    tl.store(cells + head_in(target, head, H) * size, to_half(state), holds(target) & inside)


@triton.jit(do_not_specialize=["bounds", "prompts", "sequence", "first_row", "count"])
def scan_chunks(
    states,
    prepared,
    out,
    sources,
    targets,
    bounds,
    prompts,
    sequence,
    first_row,
    count,
    COLUMNS: tl.constexpr,
    H: tl.constexpr,
):
    """The columns of a state do not meet, so programs share them out. Grid: value heads, blocks of columns, prompts."""
    first_row, count, first_chunk = nth_span(bounds, prompts, first_row, count, tl.program_id(2), 1, _CHUNK)
    if count <= 0:
        return
    sequence += tl.program_id(2)
    head, source, target = tl.program_id(0), tl.load(sources + sequence), tl.load(targets + sequence)
    out += (first_row.to(tl.int64) * H.count + head) * H.value_dim
    if len(prepared.triangles) > 0:
        _scan_products(states, prepared, out, source, target, head, first_chunk, count, COLUMNS, H)
    else:
        _scan_tokens(states, prepared, out, source, target, head, first_chunk, count, COLUMNS, H)


@triton.jit
def move_history(qkv, stride, held, source, target, head, count, PART: tl.constexpr, H: tl.constexpr):
    tap = tl.arange(0, H.tap_block)[:, None]
    n = tl.arange(0, H.value_block if PART == 2 else H.key_block)[None, :]
    at, mask = PART * H.key_dim + n, (tap < H.taps - 1) & (n < (H.value_dim if PART == 2 else H.key_dim))
    position, channel = count + tap + (1 - H.taps), column_of(head, PART, H) + n
    inputs = _inputs(qkv, stride, history_of(held, source, head, H), holds(source), position, channel, at, mask, H)
    tl.debug_barrier()  # after a short prefill, some of the history only moves
    tl.store(history_of(held, target, head, H) + tap * H.head_channels + at, inputs, mask & holds(target))


@triton.jit(do_not_specialize=["bounds", "prompts", "sequence", "first_row", "count"])
def finish_chunks(
    out,
    gates,
    gate_stride,
    qkv,
    stride,
    held,
    sources,
    targets,
    bounds,
    prompts,
    sequence,
    first_row,
    count,
    H: tl.constexpr,
):
    """Normalises and gates `out` in place. Now that nothing reads the history, it is moved on too.
    Grid: chunks, value heads."""
    prompt, first_row, count, first_chunk = find_span(bounds, prompts, first_row, count, tl.program_id(0), 1, _CHUNK)
    chunk, head, sequence = tl.program_id(0) - first_chunk, tl.program_id(1), sequence + prompt
    if chunk * _CHUNK >= count:
        return
    token, n = chunk * _CHUNK + tl.arange(0, _CHUNK)[:, None], tl.arange(0, H.value_block)[None, :]
    row, column, mask = (first_row + token).to(tl.int64), head * H.value_dim + n, (token < count) & (n < H.value_dim)
    results = out + row * (H.count * H.value_dim) + column
    gate = tl.load(gates + row * gate_stride + column_of(head, 3, H) + n, mask, other=0.0).to(tl.float32)
    normed = gated_norm(held, tl.load(results, mask, other=0.0).to(tl.float32), gate, H)
    tl.debug_barrier()
    tl.store(results, to_half(normed), mask)
    if chunk == 0:
        source, target = tl.load(sources + sequence), tl.load(targets + sequence)
        for part in tl.static_range(3):
            move_history(qkv + first_row.to(tl.int64) * stride, stride, held, source, target, head, count, part, H)

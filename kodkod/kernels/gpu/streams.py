"""The operations of `ops.streams` in Triton. A mixer takes two launches beside its two products and their SiLU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.fused_ops import ProductSource, ProjectionSink
from kodkod.kernels.gpu.fusion.operands import Sums, emit, finish
from kodkod.kernels.gpu.fusion.primitives import to_half
from kodkod.kernels.gpu.portable.recurrent import sigmoid
from kodkod.kernels.gpu.runtime.launch import launch
from kodkod.kernels.ops.backend import Gating
from kodkod.kernels.ops.projection import Product, Projection, RmsNorm
from kodkod.kernels.ops.streams import LEAST_SCORE, Injected, MixedResidual, NgramWeights, StreamMixer

_LEAST_SCORE = tl.constexpr(LEAST_SCORE)
_CONVOLVED = 1024  # channels that a program takes


@triton.jit
def _unit(x, eps, HIDDEN: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HIDDEN + eps)


@triton.jit(do_not_specialize=["splits"])
def norm_streams(
    normed,
    before,
    total,
    delta,
    splits,
    gains,
    weight,
    eps,
    inject,
    shares,
    HIDDEN: tl.constexpr,
    STREAMS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """shares: float32 [rows, STREAMS, STREAMS], each stream's part of the sum behind each gain. Grid: rows, streams."""
    row, stream, n = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    own, inside = row * STREAMS + stream, n < HIDDEN
    x = tl.load(before + own * HIDDEN + n, inside, other=0.0)
    if gains is not None:
        x += tl.load(gains + own) * finish(delta, 0, splits, tl.num_programs(0), row + tl.zeros((1, 1), tl.int64), n)
        tl.store(total + own * HIDDEN + n, x, inside)
    x = _unit(x, eps, HIDDEN) * tl.load(weight + stream * HIDDEN + n, inside, other=0.0)
    tl.store(normed + own * HIDDEN + n, to_half(x), inside)
    if inject is not None:
        for target in tl.static_range(STREAMS):
            factors = tl.load(inject + (target * STREAMS + stream) * HIDDEN + n, inside, other=0.0)
            tl.store(shares + own * STREAMS + target, tl.sum(x * factors))


@triton.jit
def mix_normed(normed, gates, gate_stride, shares, gains, input_buffers, HIDDEN: tl.constexpr, STREAMS: tl.constexpr):
    """Grid: rows, 128 columns."""
    row, first = tl.program_id(0).to(tl.int64), 128 * tl.program_id(1)
    n, mixed = first + tl.arange(0, 128)[None, :], tl.zeros((1, 128), tl.float32)
    for stream in tl.static_range(STREAMS):
        x = tl.load(normed + (row * STREAMS + stream) * HIDDEN + n, n < HIDDEN, other=0.0)
        mixed += x * sigmoid(
            tl.load(gates + row * gate_stride + stream * HIDDEN + n, n < HIDDEN, other=0.0).to(tl.float32)
        )
    emit(input_buffers, mixed, HIDDEN, tl.program_id(0) + tl.zeros((1, 1), tl.int32), first)
    if gains is not None:  # noqa: SIM102
        if first == 0:
            target, sums = tl.arange(0, 32), tl.zeros((32,), tl.float32)
            for stream in tl.static_range(STREAMS):
                sums += tl.load(shares + (row * STREAMS + stream) * STREAMS + target, target < STREAMS, other=0.0)
            tl.store(gains + row * STREAMS + target, 2.0 * sigmoid(sums), target < STREAMS)


@triton.jit
def gate_ngrams(
    out,
    total,
    keys,
    key_stride,
    value,
    value_stride,
    norms,
    eps,
    inputs,
    HIDDEN: tl.constexpr,
    STREAMS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Grid: rows, streams."""
    row, n = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    column, inside = tl.program_id(1) * HIDDEN + n, n < HIDDEN
    own = row * (STREAMS * HIDDEN) + column
    x = tl.load(total + own, inside, other=0.0)
    k = _unit(tl.load(keys + row * key_stride + column, inside, other=0.0).to(tl.float32), eps, HIDDEN)
    k *= tl.load(norms + column, inside, other=0.0) * tl.load(norms + STREAMS * HIDDEN + column, inside, other=0.0)
    score = tl.sum(k * _unit(x, eps, HIDDEN), 1, keep_dims=True) * HIDDEN**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(score), _LEAST_SCORE))
    gate = sigmoid(tl.where(score < 0, -root, tl.where(score == 0, 0.0, root)))
    gated = gate * tl.load(value + row * value_stride + n, inside, other=0.0)
    tl.store(out + own, x + gated, inside)
    weight = tl.load(norms + 2 * STREAMS * HIDDEN + column, inside, other=0.0)
    tl.store(inputs + own, to_half(_unit(gated, eps, HIDDEN) * weight), inside)


@triton.jit(do_not_specialize=["rows"])
def convolve_ngrams(out, inputs, rows, filters, WIDTH: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr):
    """Grid: rows, blocks of channels."""
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mixed = tl.zeros((BLOCK,), tl.float32)
    for tap in tl.static_range(TAPS):
        x = tl.load(inputs + tl.load(rows + row * TAPS + tap) * WIDTH + n, n < WIDTH, other=0.0)
        mixed += x * tl.load(filters + tap * WIDTH + n, n < WIDTH, other=0.0)
    own = out + row * WIDTH + n
    tl.store(own, tl.load(own, n < WIDTH) + mixed * sigmoid(mixed), n < WIDTH)


def _whole_stream(hidden: int) -> tuple[int, int]:
    """The columns and the warps of a program that holds one."""
    block = max(triton.next_power_of_2(hidden), 128)
    return block, min(max(block // 512, 1), 16)


def _rows_of(x: Tensor) -> tuple[Tensor, int]:
    x = x if x.stride(1) == 1 else x.contiguous()
    return x, x.stride(0)


def mix_streams(
    total: Tensor, delta: Injected | None, norm: RmsNorm, mixer: StreamMixer, then: Projection, swiglu: Gating
) -> tuple[MixedResidual, Product]:
    total = before = total.contiguous()
    (rows, width), streams = before.shape, mixer.streams
    hidden, (block, warps) = width // streams, _whole_stream(width // streams)
    source, shares, gains = ProductSource(Sums(()), 1, rows), None, None
    if delta is not None:
        source, total = ProductSource.of(delta.product), torch.empty_like(before)
    if mixer.inject is not None:
        shares, gains = before.new_empty(rows, streams, streams), before.new_empty(rows, streams)
    normed = torch.empty_like(before, dtype=torch.float16)
    adding = before, total, source.sums, source.splits, None if delta is None else delta.gains
    norming = norm.weight, norm.eps, mixer.inject, shares, hidden, streams, block
    launch(norm_streams, (rows, streams), normed, *adding, *norming, num_warps=warps)
    gates = _rows_of(swiglu(mixer.down.start(normed), mixer.up).values()[0])
    sink, grid = ProjectionSink(then, rows, hidden, before.device), (rows, triton.cdiv(hidden, 128))
    launch(mix_normed, grid, normed, *gates, shares, gains, sink.input_buffers, hidden, streams, num_warps=1)
    return MixedResidual(total, gains=gains), sink.product()


def add_ngrams(total: Tensor, product: Product, weights: NgramWeights, inputs: Tensor, taps: Tensor) -> Tensor:
    total, (keys, value) = total.contiguous(), map(_rows_of, product.values())
    (rows, width), streams, out = total.shape, weights.streams, torch.empty_like(total)
    block, warps = _whole_stream(width // streams)
    operands = total, *keys, *value, weights.norms, weights.eps, inputs, width // streams, streams, block
    launch(gate_ngrams, (rows, streams), out, *operands, num_warps=warps)
    grid = rows, triton.cdiv(width, _CONVOLVED)
    launch(convolve_ngrams, grid, out, inputs, taps, weights.filters, width, len(weights.filters), _CONVOLVED)
    return out

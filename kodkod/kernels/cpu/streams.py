"""The operations of `ops.streams` on the CPU. A task has one row, or one stream of a row."""

from collections.abc import Callable

from torch import Tensor

from kodkod.kernels.cpu.jit.arithmetic import exp, fma, fold, inverse_root, real
from kodkod.kernels.cpu.jit.code import F32, I64, Code, Value
from kodkod.kernels.cpu.jit.compiler import address_of
from kodkod.kernels.cpu.jit.isa import Isa
from kodkod.kernels.cpu.jit.program import KernelStage, call
from kodkod.kernels.cpu.jit.recording import dense_rows, invoke, pitch, temporary
from kodkod.kernels.ops.backend import Gating
from kodkod.kernels.ops.projection import Product, Projection, RmsNorm
from kodkod.kernels.ops.streams import LEAST_SCORE, Injected, MixedResidual, NgramWeights, StreamMixer

_Read = Callable[[Value], Value]
"""Loads the current lanes of the row at an address."""


def _sigmoid(c: Code, x: Value) -> Value:
    return x.like(1.0) / (exp(c, (x * -1.0).min(60.0)) + 1.0)


def _sum(c: Code, width: Value, term: Callable[[_Read], Value]) -> Value:
    totals = {lanes: c.variable(c.constant(0.0, F32, lanes)) for lanes in (c.isa.panel, 1)}
    for at, lanes in c.strips(0, width, c.isa.panel):
        totals[lanes].value += term(_reader(c, at, lanes))
    return fold(totals[c.isa.panel].value) + fold(totals[1].value)


def _write(c: Code, width: Value, out: Value, value: Callable[[_Read], Value]) -> None:
    for at, lanes in c.strips(0, width, c.isa.lanes):
        c.store(out + at * 4, value(_reader(c, at, lanes)))


def _reader(c: Code, at: Value, lanes: int) -> _Read:
    return lambda row: c.load(row + at * 4, F32, lanes)


def _norm_factor(c: Code, width: Value, x: Value, eps: Value) -> Value:
    return inverse_root(c, _sum(c, width, lambda read: read(x) * read(x)) / width.to(F32) + real(eps))


def norm_stream(
    c: Code,
    task: Value,
    streams: Value,
    hidden: Value,
    before: Value,
    delta: Value,
    delta_pitch: Value,
    gains: Value,
    total: Value,
    weight: Value,
    eps: Value,
    out: Value,
) -> None:
    """Without a `delta`, `total` is `before`."""
    before, total, out = (each + task * hidden * 4 for each in (before, total, out))
    with c.when(delta > 0):
        gain, added = c.load(gains + task * 4, F32), delta + task // streams * delta_pitch
        _write(c, hidden, total, lambda read: read(before) + read(added) * gain)
    factor, weight = _norm_factor(c, hidden, total, eps), weight + task % streams * hidden * 4
    _write(c, hidden, out, lambda read: read(total) * factor * read(weight))


def mix_row(
    c: Code,
    row: Value,
    hidden: Value,
    normed: Value,
    gates: Value,
    gate_pitch: Value,
    inject: Value,
    gains: Value,
    out: Value,
    *,
    streams: int,
) -> None:
    width, gates = hidden * streams, gates + row * gate_pitch
    normed += row * width * 4

    def mixed(read: _Read) -> Value:
        first, *others = (
            read(normed + hidden * (4 * s)) * _sigmoid(c, read(gates + hidden * (4 * s))) for s in range(streams)
        )
        return sum(others, first)

    def gain(weights: Value) -> Value:
        return _sigmoid(c, _sum(c, width, lambda read: read(normed) * read(weights))) * 2.0

    _write(c, hidden, out + row * hidden * 4, mixed)
    for stream in c.range(0, c.constant(0).unless(inject > 0, streams)):
        c.store(gains + (row * streams + stream) * 4, gain(inject + stream * width * 4))


def gate_stream(
    c: Code,
    task: Value,
    streams: Value,
    hidden: Value,
    x: Value,
    keys: Value,
    key_pitch: Value,
    value: Value,
    value_pitch: Value,
    norms: Value,
    eps: Value,
    inputs: Value,
    out: Value,
) -> None:
    row, own = task // streams, task % streams * hidden * 4
    x, inputs, out = (each + task * hidden * 4 for each in (x, inputs, out))
    keys, value = keys + row * key_pitch + own, value + row * value_pitch
    key_norm, query_norm, input_norm = (norms + streams * hidden * (4 * at) + own for at in range(3))
    score = _sum(c, hidden, lambda read: read(keys) * read(key_norm) * read(x) * read(query_norm))
    score *= _norm_factor(c, hidden, keys, eps) * _norm_factor(c, hidden, x, eps) * inverse_root(c, hidden.to(F32))
    root = c.call("llvm.sqrt.f32", F32, score.max(score * -1.0).max(LEAST_SCORE))
    gate = _sigmoid(c, root.unless(score < 0.0, root * -1.0).unless(score.equals(0.0), 0.0))
    _write(c, hidden, out, lambda read: read(value) * gate)
    factor = _norm_factor(c, hidden, out, eps)
    _write(c, hidden, inputs, lambda read: read(out) * factor * read(input_norm))
    _write(c, hidden, out, lambda read: read(out) + read(x))


def convolve_row(
    c: Code, row: Value, width: Value, inputs: Value, rows: Value, filters: Value, out: Value, *, taps: int
) -> None:
    sources = [inputs + c.load(rows + (row * taps + tap) * 8, I64) * width * 4 for tap in range(taps)]
    out += row * width * 4

    def result(read: _Read) -> Value:
        mixed = read(sources[0]) * read(filters)
        for tap in range(1, taps):
            mixed = fma(c, read(sources[tap]), read(filters + width * (4 * tap)), mixed)
        return read(out) + mixed * _sigmoid(c, mixed)

    _write(c, width, out, result)


def mix_streams(
    total: Tensor, delta: Injected | None, norm: RmsNorm, mixer: StreamMixer, then: Projection, isa: Isa, swiglu: Gating
) -> tuple[MixedResidual, Product]:
    total = before = dense_rows(total).contiguous()
    (rows, width), streams = before.shape, mixer.streams
    hidden, normed = width // streams, temporary(rows, width)
    adding: tuple[Tensor | int, ...] = 0, 0, 0
    if delta is not None:
        added, total = dense_rows(delta.product.values()[0]), temporary(rows, width)
        adding = added, pitch(added), delta.gains
    norming = total, norm.weight, float(norm.eps), normed
    invoke(
        KernelStage(rows * streams, (call(address_of(norm_stream, isa), streams, hidden, before, *adding, *norming),))
    )
    gates = dense_rows(swiglu(mixer.down.start(normed), mixer.up).values()[0])
    x, gains = temporary(rows, hidden), None if mixer.inject is None else temporary(rows, streams)
    mix = address_of(mix_row, isa, streams=streams)
    invoke(KernelStage(rows, (call(mix, hidden, normed, gates, pitch(gates), mixer.inject, gains, x),)))
    return MixedResidual(total, gains=gains), then.start(x)


def add_ngrams(
    total: Tensor, product: Product, weights: NgramWeights, inputs: Tensor, taps: Tensor, isa: Isa
) -> Tensor:
    total, (keys, value) = dense_rows(total).contiguous(), map(dense_rows, product.values())
    (rows, width), streams, out = total.shape, weights.streams, temporary(*total.shape)
    projected = keys, pitch(keys), value, pitch(value), weights.norms, float(weights.eps)
    gating = call(address_of(gate_stream, isa), streams, width // streams, total, *projected, inputs, out)
    convolving = call(
        address_of(convolve_row, isa, taps=len(weights.filters)), width, inputs, taps, weights.filters, out
    )
    invoke(KernelStage(rows * streams, (gating,)), KernelStage(rows, (convolving,)))
    return out

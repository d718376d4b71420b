"""The gated delta rule and Mamba-2 on the CPU. A task takes one value head through one sequence's tokens.

Prefills, decodes and drafts all run this one loop, so a token's result has the same bits in each.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kodkod.kernels.cpu.jit.arithmetic import exp, fma, fold, inverse_root, real
from kodkod.kernels.cpu.jit.code import F32, I32, I64, Code, Value
from kodkod.kernels.cpu.jit.compiler import address_of
from kodkod.kernels.cpu.jit.isa import Isa
from kodkod.kernels.cpu.jit.program import KernelStage, call
from kodkod.kernels.cpu.jit.recording import dense_rows, invoke, pitch, temporary
from kodkod.kernels.ops.attention import PagedStep
from kodkod.kernels.ops.recurrent import (
    LENGTH_EPS,
    DecodeRows,
    Records,
    Recurrence,
    RecurrentWeights,
    in_pieces,
    slots_of,
)


class HeadShape(NamedTuple):
    """What the kernel is compiled for. Counts of heads are arguments, so that uneven shards use one kernel."""

    key_dim: int
    value_dim: int
    taps: int
    sigmoid_gate: bool = False
    interleaved: bool = False
    mamba: bool = False
    length_eps: float = LENGTH_EPS

    @property
    def channels(self) -> int:
        return 2 * self.key_dim + self.value_dim

    @property
    def sizes(self) -> tuple[int, int]:
        """The bytes of a head's history and of its state."""
        return 4 * (self.taps - 1) * self.channels, 4 * self.key_dim * self.value_dim

    @property
    def record_sizes(self) -> tuple[int, ...]:
        """The bytes of a head's part of each of the `Records`."""
        return 4 * self.key_dim, 4 * self.value_dim, 4, 4 * self.channels


def _sigmoid(c: Code, x: Value) -> Value:
    return x.like(1.0) / (exp(c, (x * -1.0).min(60.0)) + 1.0)


def _softplus(c: Code, x: Value) -> Value:
    """max(x, 0) + log(1 + t) with t = exp(-|x|). That logarithm is twice the atanh of t / (2 + t), at most a third."""
    small = exp(c, x.min(x * -1.0))
    ratio = small / (small + 2.0)
    series = x.like(2 / 15)
    for power in range(13, 0, -2):
        series = fma(c, series, ratio * ratio, 2 / power)
    return fma(c, series, ratio, x.max(0.0))


def _sum_of_squares(c: Code, x: Value, count: int) -> Value:
    squares = {lanes: c.variable(c.constant(0.0, F32, lanes)) for lanes in (c.isa.lanes, 1)}
    for at, lanes in c.strips(0, c.constant(count), c.isa.lanes):
        values = c.load(x + at * 4, F32, lanes)
        squares[lanes].value = fma(c, values, values, squares[lanes].value)
    whole, rest = (fold(each.value) for each in squares.values())
    return whole + rest


def _convolve(
    c: Code,
    head: HeadShape,
    count: Value,
    x: Value,
    filters: tuple[Value, Value],
    history: tuple[Value, Value],
    out: Value,
) -> None:
    """Convolves `count` channels. filters: their address and pitch. history: the old and the new, which may be one."""
    for at, lanes in c.strips(0, count, c.isa.lanes):
        inputs = [c.load(history[0] + (at + tap * head.channels) * 4, F32, lanes) for tap in range(head.taps - 1)]
        inputs.append(c.load(x + at * 4, F32, lanes))
        total = c.constant(0.0, F32, lanes)
        if head.mamba:
            total = c.load(filters[0] + filters[1] * head.taps + at * 4, F32, lanes)
        for tap, values in enumerate(inputs):
            total = fma(c, values, c.load(filters[0] + filters[1] * tap + at * 4, F32, lanes), total)
        for tap, values in enumerate(inputs[1:]):
            c.store(history[1] + (at + tap * head.channels) * 4, values)
        c.store(out + at * 4, total * _sigmoid(c, total))


def _copy(c: Code, source: Value, target: Value, count: int) -> None:
    """Copies so many floats. They may overlap if the target comes first."""
    for at, lanes in c.strips(0, c.constant(count), c.isa.lanes):
        c.store(target + at * 4, c.load(source + at * 4, F32, lanes))


def _columns(c: Code, head: HeadShape) -> Iterator[tuple[Value, int]]:
    strip = c.isa.lanes * c.isa.registers // 4
    return c.strips(0, c.constant(head.value_dim), strip, _unit(head.value_dim, c.isa.lanes))


def _apply(c: Code, head: HeadShape, record: list[Value], old: list[Value], new: list[Value]) -> None:
    """Does to a history and a state what the record's token did."""
    (key, changes, decays, inputs), stride, older = record, 4 * head.value_dim, (head.taps - 2) * head.channels
    _copy(c, old[0] + 4 * head.channels, new[0], older)
    _copy(c, inputs, new[0] + 4 * older, head.channels)
    for column, lanes in _columns(c, head):
        change, decay = c.load(changes + column * 4, F32, lanes), c.load(decays, F32)
        for k in c.range(0, head.key_dim):
            kept = c.load(old[1] + column * 4 + k * stride, F32, lanes) * decay
            c.store(new[1] + column * 4 + k * stride, fma(c, change, c.load(key + k * 4, F32), kept))


def _update(
    c: Code, head: HeadShape, mixed: Value, gates: tuple[Value, Value], state: tuple[Value, Value], changes: Value
) -> None:
    """mixed: the query, the key and the value, which the result replaces. state: the old and the new."""
    (strength, decay), query, key = gates, mixed, mixed + 4 * head.key_dim
    # The lengths are applied to a row of results, and not to each value of the query and the key.
    query_scale, key_scale = (
        inverse_root(c, _sum_of_squares(c, x, head.key_dim) + head.length_eps) for x in (query, key)
    )
    stride = 4 * head.value_dim
    for column, lanes in _columns(c, head):
        old, new, value = state[0] + column * 4, state[1] + column * 4, key + (column + head.key_dim) * 4
        recalled, result = (c.variable(c.constant(0.0, F32, lanes)) for _ in range(2))
        for k in c.range(0, head.key_dim):
            recalled.value = fma(c, c.load(old + k * stride, F32, lanes), c.load(key + k * 4, F32), recalled.value)
        change = (c.load(value, F32, lanes) - recalled.value * (decay * key_scale)) * (strength * key_scale)
        c.store(changes + column * 4, change)
        for k in c.range(0, head.key_dim):
            updated = fma(c, change, c.load(key + k * 4, F32), c.load(old + k * stride, F32, lanes) * decay)
            c.store(new + k * stride, updated)
            result.value = fma(c, updated, c.load(query + k * 4, F32), result.value)
        c.store(value, result.value * (query_scale * head.key_dim**-0.5))


def _update_mamba(
    c: Code, head: HeadShape, mixed: Value, gates: tuple[Value, ...], state: tuple[Value, Value], changes: Value
) -> None:
    """As `_update`. gates: the step, the decay and the skip."""
    (step, decay, skip), query, key, stride = gates, mixed, mixed + 4 * head.key_dim, 4 * head.value_dim
    for column, lanes in _columns(c, head):
        old, new, value = state[0] + column * 4, state[1] + column * 4, key + (column + head.key_dim) * 4
        change, result = c.load(value, F32, lanes) * step, c.variable(c.load(value, F32, lanes) * skip)
        c.store(changes + column * 4, change)
        for k in c.range(0, head.key_dim):
            updated = fma(c, change, c.load(key + k * 4, F32), c.load(old + k * stride, F32, lanes) * decay)
            c.store(new + k * stride, updated)
            result.value = fma(c, updated, c.load(query + k * 4, F32), result.value)
        c.store(value, result.value)


def _gate(c: Code, head: HeadShape, x: Value, gate: Value, out: Value) -> None:
    for at, lanes in c.strips(0, c.constant(head.value_dim), c.isa.lanes):
        values, gates = (c.load(each + at * 4, F32, lanes) for each in (x, gate))
        c.store(out + at * 4, values * (gates * _sigmoid(c, gates)))


def norm_groups(c: Code, task: Value, x: Value, weight: Value, groups: Value, eps: Value, *, width: int) -> None:
    """Mamba's norm, in place. A task takes one group of one row."""
    x, weight = x + task * (4 * width), weight + task % groups * (4 * width)
    factor = inverse_root(c, _sum_of_squares(c, x, width) * (1 / width) + real(eps))
    for at, lanes in c.strips(0, c.constant(width), c.isa.lanes):
        c.store(x + at * 4, c.load(x + at * 4, F32, lanes) * factor * c.load(weight + at * 4, F32, lanes))


def _unit(width: int, lanes: int) -> int:
    return min(width & -width, lanes)


def _gated_norm(c: Code, head: HeadShape, x: Value, weight: Value, eps: Value, gate: Value, out: Value) -> None:
    width = head.value_dim
    factor = inverse_root(c, _sum_of_squares(c, x, width) * (1 / width) + real(eps))
    for at, lanes in c.strips(0, c.constant(width), c.isa.lanes):
        values, weights, gates = (c.load(each + at * 4, F32, lanes) for each in (x, weight, gate))
        opened = _sigmoid(c, gates)
        c.store(out + at * 4, values * factor * weights * (opened if head.sigmoid_gate else gates * opened))


class _Layer(NamedTuple):
    key_heads: Value
    value_heads: Value
    filters: Value
    rates: Value
    offsets: Value
    norm: Value
    eps: Value
    skips: Value
    least_step: Value
    most_step: Value
    history: Value
    states: Value
    zeros: Value  # the empty history and the empty state
    keys: Value  # these four are the `Records`
    changes: Value
    decays: Value
    inputs: Value


def _token(
    c: Code,
    head: HeadShape,
    layer: _Layer,
    own: Value,
    rows: list[Value],
    old: list[Value],
    new: list[Value],
    record: list[Value],
) -> None:
    """rows: the token's qkv, gate, strength, decay and result. old and new: value head `own`'s history and state."""
    (qkv, gate, strength, decay, out), mixed = rows, c.stack(4 * head.channels)
    group, keys = layer.value_heads // layer.key_heads, layer.key_heads * head.key_dim
    query, value, width = own // group * head.key_dim, own * head.value_dim, layer.value_heads * head.value_dim
    filter_pitch, column = (keys * 2 + width) * 4, value * 4
    if head.interleaved:
        qkv += own // group * (group * head.value_dim + head.key_dim) * 8
        within = own % group * head.value_dim + 2 * head.key_dim
    gate = qkv + (within + group * head.value_dim) * 4 if head.interleaved else gate + column
    for part in c.range(0, 3):
        if head.mamba:
            first = (width + keys + query - part * keys).unless(part > 1, value) * 4
        else:
            first = (query + part * keys).unless(part > 1, keys * 2 + value) * 4
        x = qkv + ((part * head.key_dim).unless(part > 1, within) * 4 if head.interleaved else first)
        count, at = c.constant(head.key_dim).unless(part > 1, head.value_dim), part * (4 * head.key_dim)
        filters = layer.filters + first, filter_pitch
        _convolve(c, head, count, x, filters, (old[0] + at, new[0] + at), mixed + at)
    b, a, rate, offset = (c.load(x + own * 4, F32) for x in (strength, decay, layer.rates, layer.offsets))
    step, result = _softplus(c, a + offset), mixed + 8 * head.key_dim
    if head.mamba:
        step = step.max(real(layer.least_step)).min(real(layer.most_step))
    kept = exp(c, rate * step)
    if head.mamba:
        _update_mamba(c, head, mixed, (step, kept, c.load(layer.skips + own * 4, F32)), (old[1], new[1]), record[1])
        _gate(c, head, result, gate, out + column)
    else:
        _update(c, head, mixed, (_sigmoid(c, b), kept), (old[1], new[1]), record[1])
        _gated_norm(c, head, result, layer.norm, layer.eps, gate, out + column)
    _copy(c, mixed + 4 * head.key_dim, record[0], head.key_dim)
    c.store(record[2], kept)
    _copy(c, new[0] + 4 * (head.taps - 2) * head.channels, record[3], head.channels)


def advance(
    c: Code,
    task: Value,
    words: Value,
    first_row: Value,
    sequences: Value,
    tokens: Value,
    sources: Value,
    targets: Value,
    depths: Value,
    firsts: Value,
    counts: Value,
    qkv: Value,
    qkv_pitch: Value,
    gate: Value,
    gate_pitch: Value,
    strength: Value,
    strength_pitch: Value,
    decay: Value,
    decay_pitch: Value,
    out: Value,
    *,
    head: HeadShape,
) -> None:
    """Each of `sequences` has `tokens` rows. A draft's rows are left to the task of their run's first."""
    layer = _Layer(*(c.load(words + 8 * index, I64) for index in range(len(_Layer._fields))))
    own, sequence = task % layer.value_heads, c.variable(task // layer.value_heads)
    arrays = (qkv, qkv_pitch), (gate, gate_pitch), (strength, strength_pitch), (decay, decay_pitch)
    scratch, unrecorded = ([c.stack(size) for size in sizes] for sizes in (head.sizes, head.record_sizes))

    def entry(field: Value) -> Value:
        return c.load(field + sequence.value.min(sequences - 1) * 4, I32).to(I64)

    def places(slot: Value, otherwise: list[Value]) -> list[Value]:
        parts = zip((layer.history, layer.states), head.sizes, otherwise, strict=True)
        return [(at + ((slot - 1) * layer.value_heads + own) * size).unless(slot < 1, x) for at, size, x in parts]

    def record(index: Value) -> list[Value]:
        parts = zip(layer[-len(Records._fields) :], head.record_sizes, strict=True)
        return [at + (index * layer.value_heads + own) * size for at, size in parts]

    def move(new: list[Value]) -> list[Value]:
        """Where the history and the state are, before they move to `new`."""
        old = [each.value for each in latest]
        for each, place in zip(latest, new, strict=True):
            each.value = place
        return old

    with c.when(entry(depths) < 1):
        latest = [c.variable(place) for place in places(entry(sources), [layer.zeros] * 2)]
        for index in c.range(entry(firsts), entry(firsts) + entry(counts)):
            _apply(c, head, record(index), move(scratch), scratch)
        first = sequence.value
        for _ in c.repeat(lambda: sequence.value.equals(first) | ((sequence.value < sequences) & (entry(depths) > 0))):
            new, parts = places(entry(targets), scratch), record(entry(firsts) + entry(counts))
            noted = [x.unless(entry(depths) < 1, y) for x, y in zip(parts, unrecorded, strict=True)]
            for token in c.range(0, tokens):
                row = first_row + sequence.value * tokens + token
                rows = [x + row * step for x, step in (*arrays, (out, layer.value_heads * (4 * head.value_dim)))]
                _token(c, head, layer, own, rows, move(new), new, noted)
            sequence.value += 1


class CpuRecurrence(Recurrence):
    def __init__(self, weights: RecurrentWeights, slots: int, isa: Isa) -> None:
        head = HeadShape(*weights.shape[2:])
        self._kernel, self._zeros = address_of(advance, isa, head=head), torch.zeros(max(head.sizes), dtype=torch.uint8)
        self._norm = address_of(norm_groups, isa, width=weights.shape.group * head.value_dim) if head.mamba else 0
        super().__init__(weights, slots, torch.float32)

    def allocate_records(self, count: int) -> None:
        super().allocate_records(count)
        weights, held = self.weights, (self.history, self.states, self._zeros, *self.records)
        tensors = weights.filters, weights.rates, weights.offsets, weights.norm
        others = float(weights.eps), weights.skips, *map(float, weights.step_limits)
        self._layer = torch.tensor(call(0, *weights.shape[:2], *tensors, *others, *held)[2:])

    def __call__(self, qkv: Tensor, gate: Tensor, strength: Tensor, decay: Tensor, step: PagedStep) -> Tensor:
        inputs, shape = [dense_rows(x) for x in (qkv, gate, strength, decay)], self.weights.shape
        arrays, out = [word for x in inputs for word in (x.data_ptr(), pitch(x))], temporary(len(qkv), shape.width)
        stages, row, pieces = list[KernelStage](), step.decodes, in_pieces(step).prefills
        if row:
            rows = DecodeRows.of(step)
            work = call(self._kernel, self._layer, 0, row, 1, *rows[:5], *arrays, out)
            stages.append(KernelStage(row * shape.value_heads, (work,)))
        for index, piece in enumerate(pieces, row):
            ends = (x.data_ptr() + 4 * index for x in slots_of(step))
            work = call(self._kernel, self._layer, row, 1, piece.count, *ends, *[self._zeros] * 3, *arrays, out)
            stages.append(KernelStage(shape.value_heads, (work,), waits=not stages or len(pieces) > len(step.prefills)))
            row += piece.count
        if shape.mamba:
            work = call(self._norm, out, self.weights.norm, shape.key_heads, float(self.weights.eps))
            stages.append(KernelStage(len(qkv) * shape.key_heads, (work,)))
        invoke(*stages)
        return out

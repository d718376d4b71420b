"""Routing on the CPU, and running the ordinary kernels on the experts that it picks.

A *pair* is a row and one of its experts. Pairs are sorted by expert into *slots*, and each of several *areas* of the
workspace has a row for every slot. A *block* is a run of one expert's slots, which share a pass over its weights.

An expert is a list of calls for each *phase*, made when it is loaded. An argument that is not known until a step runs
is a *variable*: a number whose top byte says what to add to the rest.
"""

import math
from collections.abc import Iterator
from enum import IntEnum

from llvmlite import ir

from kodkod.kernels.cpu.jit.arithmetic import exp, fma
from kodkod.kernels.cpu.jit.code import F32, I32, I64, Code, Value
from kodkod.kernels.cpu.jit.tiling import BLOCK_ROWS
from kodkod.kernels.ops.experts import LEAST_SUM

_TOP = 56
SOURCE, ROW_COUNT, PARTS = (index << _TOP for index in (1, 2, 3))  # the pair's row of x; a block's rows, and its tasks
AREAS = GATE_INPUTS, UP_INPUTS, GATE, UP, DOWN_INPUTS, DOWN = tuple(index << _TOP for index in range(4, 10))
MOST_ARGUMENTS = 16


class Phase(IntEnum):
    PREPARE = 0  # for a pair
    GATE_UP = 1  # for a block
    ACTIVATE = 2  # for a pair
    DOWN = 3  # for a block
    FINISH = 4  # for a pair


# A table's words: for each area, the bytes that a slot has in the areas before it, and in its own. Then for each expert
# and phase the word at which its calls start, and where the last ones end. Then the calls, as a program has them.
STARTS = 2 * len(AREAS)
# A pair's record: its expert among those held, or -1; its float32 weight; its slot. A block's: its expert; its rows, or
# 0 if it is not in use; its first slot. All the others are int32.
_EXPERT, _WEIGHT, _COUNT, _SLOT, ROUTE_BYTES = 0, 4, 4, 8, 12


def _integer(c: Code, address: Value) -> Value:
    return c.load(address, I32).to(I64)


def route(
    c: Code,
    row: Value,
    scores: Value,
    pitch: Value,
    total: Value,
    active: Value,
    normalised: Value,
    first: Value,
    held: Value,
    pairs: Value,
) -> None:
    """Writes the experts and weights of a row's pairs, best first. Whatever the scores are, the experts differ."""
    source, records = scores + row * pitch, pairs + row * active * ROUTE_BYTES
    top, weights = (c.variable(c.constant(0.0, F32)) for _ in range(2))
    for place, expert in _ranked(c, source, total, active):
        score, record = c.load(source + expert * 4, F32), records + place * ROUTE_BYTES
        top.value = top.value.unless(place.equals(0), score)
        _store_expert(c, record, expert - first, held)
        c.store(record + _WEIGHT, weight := exp(c, score - top.value))
        weights.value += weight
    with c.when(normalised.equals(0)):
        weights.value = c.constant(0.0, F32)
        for expert in c.range(0, total):
            weights.value += exp(c, c.load(source + expert * 4, F32) - top.value)
    for record in c.range(records, records + active * ROUTE_BYTES, ROUTE_BYTES):
        c.store(record + _WEIGHT, c.load(record + _WEIGHT, F32) / weights.value)


def route_by_weights(
    c: Code,
    row: Value,
    scores: Value,
    pitch: Value,
    active: Value,
    normalised: Value,
    first: Value,
    held: Value,
    pairs: Value,
    table: Value,
    *,
    total: int,
    sigmoid: bool,
    groups: tuple[int, int],
) -> None:
    """`route` for a routing that is not plain. `table` is its `Routing.table`."""
    source, records, count = scores + row * pitch, pairs + row * active * ROUTE_BYTES, c.constant(total)
    weights, merits = c.stack(4 * total), c.stack(4 * total)
    top, divisor = c.variable(c.load(source, F32)), c.variable(c.constant(1.0 if sigmoid else 0.0, F32))
    if not sigmoid:
        for expert in c.range(0, total):
            top.value = top.value.max(c.load(source + expert * 4, F32))
        for expert in c.range(0, total):
            divisor.value += exp(c, c.load(source + expert * 4, F32) - top.value)
    for expert, lanes in c.strips(0, count, c.isa.lanes):
        x = c.load(source + expert * 4, F32, lanes)
        weight = (
            x.like(1.0) / (exp(c, (x * -1.0).min(60.0)) + 1.0) if sigmoid else exp(c, x - top.value) / divisor.value
        )
        c.store(weights + expert * 4, weight)
        c.store(merits + expert * 4, weight + c.load(table + expert * 4, F32, lanes))
    if groups[1] < groups[0]:
        _drop_groups(c, merits, total // groups[0], *groups)
    chosen = c.variable(c.constant(LEAST_SUM, F32))
    for place, expert in _ranked(c, merits, count, active):
        weight, record = c.load(weights + expert * 4, F32), records + place * ROUTE_BYTES
        _store_expert(c, record, expert - first, held)
        c.store(record + _WEIGHT, weight * c.load(table + (expert + total) * 4, F32))
        chosen.value += weight
    for record in c.range(records, records + active * ROUTE_BYTES, ROUTE_BYTES):
        c.store(record + _WEIGHT, c.load(record + _WEIGHT, F32) / chosen.value.unless(normalised.equals(0), 1.0))


def _drop_groups(c: Code, merits: Value, size: int, groups: int, kept: int) -> None:
    sums = c.stack(4 * groups)
    for group in c.range(0, groups):
        own, best_two = merits + group * (4 * size), c.variable(c.constant(0.0, F32))
        for _, index in _ranked(c, own, c.constant(size), 2):
            best_two.value += c.load(own + index * 4, F32)
        c.store(sums + group * 4, best_two.value)
    for place, group in _ranked(c, sums, c.constant(groups), groups):
        with c.when(place >= kept):
            for index in c.range(0, size):
                c.store(merits + (group * size + index) * 4, c.constant(-math.inf, F32))


def _ranked(c: Code, values: Value, count: Value, places: Value | int) -> Iterator[tuple[Value, Value]]:
    """A loop over the best of `count` float32 values. It gives each one's place and index."""
    last = c.variable(c.constant(2**63 - 1))
    for place in c.range(0, places):
        best = c.variable(c.constant(-(2**63)))
        for index in c.range(0, count):
            key = _order_of(c.load(values + index * 4, F32)) << 32 | (count - index)
            best.value = best.value.max(key.unless(key >= last.value, best.value))
        last.value = best.value
        yield place, count - (best.value & 0xFFFFFFFF)


def _store_expert(c: Code, record: Value, own: Value, held: Value) -> None:
    c.store(record + _EXPERT, own.unless((own < 0) | (own >= held), -1).to(I32))


def _order_of(score: Value) -> Value:
    """An integer that compares as the score does. A NaN is the greatest, so that it shows in the result."""
    bits = (score + 0.0).view(I32)  # -0 becomes 0
    ordered = bits ^ (bits.signed_shift(31) & 0x7FFFFFFF)
    return bits.like(0x7FFFFFFF).unless(score.equals(score), ordered).to(I64)


def sort_pairs(
    c: Code, task: Value, pairs: Value, count: Value, held: Value, cursors: Value, blocks: Value, most_blocks: Value
) -> None:
    """Gives each pair its slot, and writes all the blocks. cursors: int32 [held], to work in."""
    for expert in c.range(0, held):
        c.store(cursors + expert * 4, c.constant(0, I32))
    for record in c.range(pairs, pairs + count * ROUTE_BYTES, ROUTE_BYTES):
        with c.when((expert := _integer(c, record + _EXPERT)) >= 0):
            c.store(cursors + expert * 4, c.load(cursors + expert * 4, I32) + 1)
    slot, block = c.variable(c.constant(0)), c.variable(blocks)
    for expert in c.range(0, held):
        stop = slot.value + _integer(c, cursors + expert * 4)
        c.store(cursors + expert * 4, slot.value.to(I32))
        for first in c.range(slot.value, stop, BLOCK_ROWS):
            for offset, value in ((_EXPERT, expert), (_COUNT, (stop - first).min(BLOCK_ROWS)), (_SLOT, first)):
                c.store(block.value + offset, value.to(I32))
            block.value += ROUTE_BYTES
        slot.value = stop
    for unused in c.range(block.value, blocks + most_blocks * ROUTE_BYTES, ROUTE_BYTES):
        c.store(unused + _COUNT, c.constant(0, I32))
    for record in c.range(pairs, pairs + count * ROUTE_BYTES, ROUTE_BYTES):
        with c.when((expert := _integer(c, record + _EXPERT)) >= 0):
            c.store(record + _SLOT, taken := c.load(cursors + expert * 4, I32))
            c.store(cursors + expert * 4, taken + 1)


class _Work:
    """Runs an expert's calls on the slot of a pair's or a block's record."""

    def __init__(self, c: Code, table: Value, space: Value, slots: Value, record: Value) -> None:
        self._c, self._table, self._record = c, table, record
        slot = _integer(c, record + _SLOT)
        self.variables = {
            area: space + slots * c.load(table + 16 * index, I64) + slot * c.load(table + 16 * index + 8, I64)
            for index, area in enumerate(AREAS)
        }

    def run(self, phase: Value | int, task: Value, others: dict[int, Value]) -> None:
        c, table = self._c, self._table
        values, arguments = c.stack(8 * (1 + (DOWN >> _TOP))), c.stack(8 * MOST_ARGUMENTS)
        for variable, value in ({0: c.constant(0)} | self.variables | others).items():
            c.store(values + 8 * (variable >> _TOP), value)
        starts = table + (_integer(c, self._record + _EXPERT) * len(Phase) + phase + STARTS) * 8
        start, stop = (table + c.load(starts + offset, I64) * 8 for offset in (0, 8))
        at = c.variable(start)
        for _ in c.repeat(lambda: at.value < stop):
            size = c.load(at.value + 8, I64) * 8
            for offset in c.range(0, size, 8):
                word = c.load(at.value + 16 + offset, I64)
                c.store(arguments + offset, (word & (1 << _TOP) - 1) + c.load(values + (word >> _TOP) * 8, I64))
            kernel = c.pointer(c.load(at.value, I64), ir.FunctionType(ir.VoidType(), [I64, I64]))
            c.builder.call(kernel, [arguments.raw, task.raw])
            at.value += size + 16


def run_pair(
    c: Code,
    pair: Value,
    table: Value,
    space: Value,
    slots: Value,
    phase: Value,
    pairs: Value,
    active: Value,
    x: Value,
    pitch: Value,
) -> None:
    record = pairs + pair * ROUTE_BYTES
    with c.when(_integer(c, record + _EXPERT) >= 0):
        _Work(c, table, space, slots, record).run(phase, c.constant(0), {SOURCE: x + pair // active * pitch})


def run_block(
    c: Code, task: Value, table: Value, space: Value, slots: Value, phase: Value, blocks: Value, parts: Value
) -> None:
    record = blocks + task // parts * ROUTE_BYTES
    with c.when((rows := _integer(c, record + _COUNT)) > 0):
        _Work(c, table, space, slots, record).run(phase, task % parts, {ROW_COUNT: rows, PARTS: parts})


def add_up(
    c: Code, row: Value, table: Value, space: Value, slots: Value, pairs: Value, active: Value, width: Value, out: Value
) -> None:
    """A row's weighted sum, in the order of its own experts' scores."""
    records, target = pairs + row * active * ROUTE_BYTES, out + row * width * 4
    for at, lanes in c.strips(0, width, c.isa.lanes):
        c.store(target + at * 4, c.constant(0.0, F32, lanes))
    for record in c.range(records, records + active * ROUTE_BYTES, ROUTE_BYTES):
        with c.when(_integer(c, record + _EXPERT) >= 0):
            work = _Work(c, table, space, slots, record)
            work.run(int(Phase.FINISH), c.constant(0), {})
            _add_scaled(c, width, target, work.variables[DOWN], c.load(record + _WEIGHT, F32), target)


def add_gated(
    c: Code, row: Value, width: Value, x: Value, other: Value, pitch: Value, gate: Value, gate_pitch: Value, out: Value
) -> None:
    """out = x + sigmoid(gate) * other, where a `gate` of 0 is none."""
    weight = c.variable(c.constant(1.0, F32))
    with c.when(gate > 0):
        weight.value /= exp(c, (c.load(gate + row * gate_pitch, F32) * -1.0).min(60.0)) + 1.0
    _add_scaled(c, width, x + row * width * 4, other + row * pitch, weight.value, out + row * width * 4)


def _add_scaled(c: Code, width: Value, x: Value, other: Value, weight: Value, out: Value) -> None:
    for at, lanes in c.strips(0, width, c.isa.lanes):
        c.store(out + at * 4, fma(c, c.load(other + at * 4, F32, lanes), weight, c.load(x + at * 4, F32, lanes)))

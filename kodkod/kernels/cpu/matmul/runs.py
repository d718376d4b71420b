"""The product of 8-bit inputs and integer codes, a run of 32 at a time, in integers that are exact on every processor.

A format supplies only the decoding of a run.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from kodkod.kernels.cpu.jit.arithmetic import ROUNDER, dot, fma, fold, largest_magnitude
from kodkod.kernels.cpu.jit.code import F32, I8, I32, I64, Code, Value, joined
from kodkod.kernels.cpu.jit.tiling import BLOCK_ROWS, STREAMS, block_of
from kodkod.kernels.cpu.matmul.packing import DOT4_GROUPS, RUN, dot4, interleaved

# A record: a run's 32 signed bytes; their scale, and that times -ROUNDER; the int32 sum of each half; minus the scaled
# sums of all and of each half; and how many bytes further on the record of its remainder is, or 0 if it has none. In a
# task's own copy, the int32 sums become the products' first values, and the link the place of the row's totals.
_SCALE, _UNROUND, _SUMS, _SCALED_SUMS, _LINK, RECORD_BYTES = 32, 36, 40, 48, 60, 64
_ROUNDER_BITS = 0x4B400000
_AHEAD = 2  # runs of codes that are asked for before they are needed


def prepared_bytes(runs: int) -> int:
    return 2 * runs * RECORD_BYTES


def gather(c: Code, source: Value, order: Value, run: Value, ordered: bool) -> Value:
    """A run of a row's values, in the stored order. `order` is not read if they are `ordered` already."""
    if ordered:
        return c.load(source + run * (4 * RUN), F32, RUN)
    indices, values = order + run * (4 * RUN), c.constant(0.0, F32, RUN)
    for lane in range(RUN):
        values = values.with_lane(lane, c.load(source + c.load(indices + 4 * lane, I32).max(0).widen(I64) * 4, F32))
    return values.unless(c.load(indices, I32, RUN) < 0, 0.0)


def round_inputs(
    c: Code, row: Value, x: Value, pitch: Value, order: Value, runs: Value, out: Value, *, ordered: bool, stride: int
) -> None:
    """Gathers a row of x into the stored order, and rounds each run to 8 bits. out: records, [rows, 2, runs].

    A product's error grows with the sum of the runs' squared scales, and a few runs with outliers make most of that.
    So a run whose square is above the row's mean also keeps its remainder, in 8 bits more.

    The four inputs of a dot4 group are `stride` apart: see `packing.interleaved`.
    """
    source, records, size = x + row * pitch, out + row * runs * (2 * RECORD_BYTES), runs * RECORD_BYTES
    squares = c.variable(c.constant(0.0, F32))
    for run in c.range(0, runs):  # the values wait in the place of the run's two records
        values = gather(c, source, order, run, ordered).pick(interleaved(stride))
        for place, half in zip((records, records + size), values.parts(RUN // 2), strict=True):
            c.store(place + run * RECORD_BYTES, half)
        scale = _scale_of(values)
        squares.value = fma(c, scale, scale, squares.value)
    mean = squares.value / runs.to(F32)
    for record in c.range(records, records + size, RECORD_BYTES):
        values = joined([c.load(place, F32, RUN // 2) for place in (record, record + size)])
        scale = _scale_of(values)
        steps = values * (scale.like(1.0) / scale)
        remainder = steps - _store_record(c, record, steps, scale)
        c.store(record + _LINK, c.constant(0, I32))
        with c.when(scale * scale >= mean):
            c.store(record + _LINK, size.to(I32))
            _store_record(c, record + size, remainder * 254.0, _short(scale * (1 / 254)))


def _scale_of(values: Value) -> Value:
    return _short(largest_magnitude(values).max(1e-15) * (1 / 127))


def _short(scale: Value) -> Value:
    """Drops two bits, so that the product with ROUNDER is exact."""
    return (scale.view(I32) & -4).view(F32)


def _store_record(c: Code, record: Value, steps: Value, scale: Value) -> Value:
    """Stores a run's record, and returns the rounded steps."""
    shifted = steps + ROUNDER
    codes = shifted.view(I32) - _ROUNDER_BITS
    first, second = map(fold, codes.parts(RUN // 2))
    sums = first.spread(4).with_lane(0, first + second).with_lane(2, second)
    c.store(record, codes.to(I8))
    c.store(record + _SCALE, scale.spread(2) * [1.0, -ROUNDER])
    c.store(record + _SUMS, sums.pick([1, 2]))
    c.store(record + _SCALED_SUMS, sums.to(F32) * (scale * -1.0))
    return shifted - ROUNDER


def run_address(c: Code, codes: Value, run: Value, bits: int) -> Value:
    """Finds a run in a panel's codes, and prefetches a later one."""
    size = 4 * bits * c.isa.panel
    c.prefetch(codes + run * size + _AHEAD * size, size)
    return codes + run * size


def load_words(c: Code, codes: Value, run: Value, bits: int) -> list[Value]:
    """A run of a panel's codes, int32 [runs, bits, panel]."""
    at, width = run_address(c, codes, run, bits), c.isa.panel
    return [c.load(at + 4 * width * word, I32, width) for word in range(bits)]


def load_dot4s(c: Code, codes: Value, run: Value, bits: int) -> list[Value]:
    words = load_words(c, codes, run, bits)
    return [dot4(words, bits, group) for group in range(DOT4_GROUPS)]


class Coding(NamedTuple):
    zero: int
    largest: int  # of the codes
    halves: bool  # whether each half of a run has its own scale


class Codes(NamedTuple):
    """A run of a panel, or half of one: weight = (code - zero) * scale - offset."""

    dot4s: Sequence[Value]  # int32 [panel] each, with a code in each byte
    scale: Value  # float32 [panel], as is the offset
    offset: Value | None = None


Decode = Callable[[Value, Value], Sequence[Codes]]
"""Takes a panel and a run, and gives that run whole or in two halves."""


class Operands(NamedTuple):
    """out [rows, panels * panel] = start + inputs @ matrix, where a `start` of 0 stands for zeros."""

    rows: Value
    panels: Value
    parts: Value
    inputs: Value
    inputs_pitch: Value
    start: Value
    start_pitch: Value
    out: Value


Streams = Callable[[], Iterator[tuple[Value, Value]]]
"""A loop over the panels that are read side by side. Gives each with its float32 totals, [rows, panel]."""


def sweep(c: Code, task: Value, given: Operands, runs: Value) -> Iterator[tuple[Value, Value, Value, Streams]]:
    """A task's loop over the runs of all its panels, whose body adds to the totals.

    Gives the run, the address of the task's first row of inputs, the count of its rows, and the streams.
    """
    (top, bottom), (first, stop) = block_of(task, given.rows, given.panels, given.parts)
    width, rows, steps = c.isa.panel, bottom - top, (stop - first + (STREAMS - 1)) // STREAMS
    totals = c.stack(STREAMS * BLOCK_ROWS * 4 * width)

    def streams(step: Value) -> Iterator[tuple[Value, Value]]:
        own = c.variable(totals)
        for panel in c.range(step, stop, steps):
            yield panel, own.value
            own.value += rows * (4 * width)

    for step in c.range(first, first + steps):
        for panel, own in streams(step):
            for row in c.range(0, rows):
                c.store(own + row * (4 * width), c.constant(0.0, F32, width))
                with c.when(given.start > 0):
                    start = given.start + (top + row) * given.start_pitch + panel * (4 * width)
                    c.store(own + row * (4 * width), c.load(start, F32, width))
        for run in c.range(0, runs):
            yield run, given.inputs + top * given.inputs_pitch, rows, partial(streams, step)
        for panel, own in streams(step):
            for row in c.range(0, rows):
                place = given.out + ((top + row) * given.panels + panel) * (4 * width)
                c.store(place, c.load(own + row * (4 * width), F32, width))


def multiply_runs(c: Code, task: Value, given: Operands, runs: Value, coding: Coding, decode: Decode) -> None:
    """Each run is decoded once, and stays in registers while all the task's rows pass. A row's sums take the same
    order whatever the other rows are."""
    records = c.stack((2 * BLOCK_ROWS + 1) * RECORD_BYTES)
    for run, inputs, rows, streams in sweep(c, task, given, runs):
        end = _collect(c, inputs + run * RECORD_BYTES, given.inputs_pitch, rows, records, coding)
        for panel, totals in streams():
            codes = decode(panel, run)
            _add_products(c, totals, records, codes, coding.largest)  # apart, so that one row need not spill the codes
            for record in c.range(records + RECORD_BYTES, end, RECORD_BYTES):
                _add_products(c, totals, record, codes, coding.largest)


def _collect(c: Code, source: Value, pitch: Value, rows: Value, records: Value, coding: Coding) -> Value:
    """Copies one run's records and remainders into a list, with no branch to mispredict. Returns the list's end."""
    end = c.variable(records + rows * RECORD_BYTES)
    for row in c.range(0, rows):
        record, place = source + row * pitch, (row * (4 * c.isa.panel)).to(I32)
        further = c.load(record + _LINK, I32).widen(I64)
        for target, own in ((records + row * RECORD_BYTES, record), (end.value, record + further)):
            first, second = (c.load(own + _SUMS + offset, I32) for offset in (0, 4))
            c.store(target, c.load(own, I32, RECORD_BYTES // 4))
            c.store(target + _LINK, place)
            for half, total in enumerate([first, second] if coding.halves else [first + second]):
                c.store(target + _SUMS + 4 * half, total * -coding.zero + (_ROUNDER_BITS if c.isa.modern else 0))
        end.value += further.min(RECORD_BYTES)
    return end.value


def _add_products(c: Code, totals: Value, record: Value, run: Sequence[Codes], largest: int) -> None:
    """An integer sum that starts at ROUNDER's bits is a float too, and so needs no conversion."""
    place, scale = totals + c.load(record + _LINK, I32).widen(I64), c.load(record + _SCALE, F32)
    total = c.load(place, F32, c.isa.panel)
    for half, codes in enumerate(run):
        terms = [(each, c.load(record + RUN // 2 * half + 4 * index, I32)) for index, each in enumerate(codes.dot4s)]
        whole = dot(c, c.load(record + _SUMS + 4 * half, I32).spread(len(total)), terms, largest)
        if c.isa.modern:
            product = fma(c, whole.view(F32), scale, c.load(record + _UNROUND, F32))
        else:
            product = whole.to(F32) * scale
        total = fma(c, product, codes.scale, total)
        if codes.offset is not None:
            total = fma(c, codes.offset, c.load(record + _SCALED_SUMS + 4 * (len(run) - 1 + half), F32), total)
    c.store(place, total)

"""The kernels for block-quantized matrices. All but FP8 decode to integers, tables and grids included."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kodkod.kernels.cpu.jit.arithmetic import fma, from_half, gather_rows, look_up
from kodkod.kernels.cpu.jit.code import F32, I8, I16, I32, I64, Code, Kind, Value, joined
from kodkod.kernels.cpu.jit.tiling import BLOCK_ROWS
from kodkod.kernels.cpu.matmul import runs as by_run
from kodkod.kernels.cpu.matmul.block_panels import field_rows, high_bytes, input_stride
from kodkod.kernels.cpu.matmul.packing import DOT4_GROUPS, RUN, interleaved
from kodkod.kernels.cpu.matmul.runs import Codes, Coding, Operands
from kodkod.kernels.ops.blocks.schemes import Scheme

_HELD = 8  # rows of FP8 weights that stay in registers while the inputs pass


class Levels(NamedTuple):
    """A scheme's values as unsigned bytes: value = (byte - zero) * unit."""

    zero: int
    largest: int
    unit: float


@functools.cache
def levels_of(scheme: Scheme) -> tuple[Levels, Tensor | None]:
    """A scheme's levels, and its table or grid in them. They are as small as they can be, which spares AVX2 work."""
    if not (scheme.table or scheme.grid):
        zero = 1 << scheme.bits - 1 if scheme.values == "centred" else 0
        return Levels(zero, (1 << scheme.bits) - 1, 256.0 if scheme.values == "e4m3" else 1.0), None
    values = scheme.table or memoryview(scheme.grid).cast("b").tolist()
    common = math.gcd(*values) or 1
    highest = max(values) // common
    zero = highest if scheme.signs else -min(*values, 0) // common
    entries = torch.tensor([value // common + zero for value in values], dtype=torch.uint8, device="cpu")
    return Levels(zero, max(highest + zero, 1), scheme.unit * common), entries


def gather_inputs(
    c: Code, row: Value, x: Value, pitch: Value, order: Value, runs: Value, out: Value, *, ordered: bool
) -> None:
    """Copies a row of x into the stored order. out: float32 [rows, depth]."""
    for run in c.range(0, runs):
        c.store(out + (row * runs + run) * (4 * RUN), by_run.gather(c, x + row * pitch, order, run, ordered))


def multiply_blocks(
    c: Code,
    task: Value,
    rows: Value,
    panels: Value,
    parts: Value,
    inputs: Value,
    inputs_pitch: Value,
    bias: Value,
    out: Value,
    matrix: Value,
    panel_bytes: Value,
    runs: Value,
    grid: Value,
    *,
    scheme: Scheme,
    levels: Levels,
    factored: bool,
) -> None:
    """out [rows, panels * panel] = inputs @ matrix + bias, where a `bias` of 0 is none. The `grid` is in `levels`."""
    given = Operands(rows, panels, parts, inputs, inputs_pitch, bias, c.constant(0), out)
    decoder = _Decoder(c, scheme, levels, factored, (matrix, panel_bytes), runs, grid)
    if scheme.values == "e4m3":
        _multiply_floats(c, task, given, runs, decoder)
    else:
        by_run.multiply_runs(
            c, task, given, runs, Coding(levels.zero, levels.largest, scheme.group < RUN), decoder.codes
        )


def read_column(
    c: Code,
    row: Value,
    ids: Value,
    columns: Value,
    order: Value,
    out: Value,
    out_pitch: Value,
    matrix: Value,
    panel_bytes: Value,
    runs: Value,
    grid: Value,
    *,
    scheme: Scheme,
    levels: Levels,
    factored: bool,
) -> None:
    """Writes the weights of column ids[row] to that row of out. ids: int32. An `order` of 0 is none."""
    decoder, width = _Decoder(c, scheme, levels, factored, (matrix, panel_bytes), runs, grid), c.isa.panel
    column = c.load(ids + row * 4, I32).to(I64).max(0).min(columns - 1)
    lanes, values = c.stack(4 * width), c.stack(4 * RUN)

    def own(vector: Value) -> Value:
        c.store(lanes, vector)
        return c.load(lanes + column % width * 4, vector.kind)

    for run in c.range(0, runs):
        if scheme.values == "e4m3":
            for first, weights in decoder.floats(column // width, run):
                for index, each in enumerate(weights):
                    c.store(values + (first + index) * 4, own(each))
        else:
            parts, stored = [], interleaved(input_stride(scheme))
            for codes in decoder.codes(column // width, run):
                whole = joined([own(each).spread(1).view(I8) for each in codes.dot4s]).widen(I32) - levels.zero
                parts.append(whole.to(F32) * own(codes.scale) - (0.0 if codes.offset is None else own(codes.offset)))
            c.store(values, joined(parts).pick([stored.index(at) for at in range(RUN)]))
        for at in c.range(0, RUN):
            feature = c.variable(run * RUN + at)
            with c.when(order > 0):
                feature.value = c.load(order + feature.value * 4, I32).to(I64)
            with c.when(feature.value >= 0):
                c.store(out + row * out_pitch + feature.value * 4, c.load(values + at * 4, F32))


class _Decoder:
    """Writes the code that reads a run of a panel."""

    def __init__(
        self,
        c: Code,
        scheme: Scheme,
        levels: Levels,
        factored: bool,
        matrix: tuple[Value, Value],
        runs: Value,
        grid: Value,
    ) -> None:
        self._c, self._scheme, self._levels, self._grid = c, scheme, levels, grid
        (start, self._panel_bytes), self._starts = matrix, {}
        for name, dtype, rows in field_rows(scheme, runs, factored):
            self._starts[name], start = start, start + rows * (dtype.itemsize * c.isa.panel)

    def codes(self, panel: Value, run: Value) -> list[Codes]:
        c, scheme, zero = self._c, self._scheme, self._levels.zero
        if scheme.values == "grid":
            dot4s = self._from_grid(panel, run)
        else:
            dot4s = by_run.load_dot4s(c, self._field("words", panel), run, scheme.bits)
        if scheme.table:
            dot4s = [look_up(c, [value + zero for value in scheme.table], each) for each in dot4s]
        parts = [dot4s] if scheme.group >= RUN else [dot4s[:4], dot4s[4:]]
        return [Codes(part, *self._terms(panel, run * RUN + RUN // 2 * half)) for half, part in enumerate(parts)]

    def floats(self, panel: Value, run: Value) -> Iterator[tuple[Value, list[Value]]]:
        """A loop over the weights of a run of FP8, a few rows at a time. Gives the first one's place in the run."""
        c, width = self._c, self._c.isa.panel
        codes = by_run.run_address(c, self._field("words", panel), run, 8)
        for first in c.range(0, RUN, _HELD):
            scale, _ = self._terms(panel, run * RUN + (first if self._scheme.group < RUN else 0))
            yield first, [_e4m3(c, c.load(codes + (first + row) * width, I8, width)) * scale for row in range(_HELD)]

    def _field(self, name: str, panel: Value) -> Value:
        return self._starts[name] + panel * self._panel_bytes

    def _row(self, name: str, panel: Value, row: Value, kind: Kind) -> Value:
        size = kind.width // 8 * self._c.isa.panel
        at = self._field(name, panel) + row * size
        self._c.prefetch(at + max(2 * size, 128), size)
        return self._c.load(at, kind, self._c.isa.panel)

    def _terms(self, panel: Value, row: Value) -> tuple[Value, Value | None]:
        """The scale and the offset of the levels in a stored row."""
        c, scheme, width = self._c, self._scheme, self._c.isa.panel

        def term(scales: str, steps: str, unit: float) -> Value:
            value = c.constant(unit, F32, width)
            if "factors" in self._starts:
                value *= c.load(self._field("factors", panel), F32, width)
            if scheme.scaled:
                value *= from_half(c, self._row(scales, panel, row // scheme.block, I16))
            return value if scheme.steps in ("none", "zero") else value * self._step(steps, panel, row // scheme.group)

        scale = term("scales", "steps", self._levels.unit)
        offset = term("offsets", "offset_steps", 1.0) if scheme.offsets else None
        if scheme.steps == "zero":
            assert offset is None
            offset = scale * self._step("steps", panel, row // scheme.group)
        return scale, offset

    def _step(self, name: str, panel: Value, group: Value) -> Value:
        kind = self._scheme.steps
        stored = self._row(name, panel, group * self._scheme.step_bits // 8, I8)
        if kind == "e4m3":
            return _e4m3(self._c, stored) * 256.0
        if kind == "e8m0":
            return (stored.widen(I32) << 23).max(1 << 22).view(F32)
        step = stored.to(I32) if kind == "int8" else stored.widen(I32)
        if self._scheme.step_bits == 4:
            step = (step >> (group % 2 * 4).to(I32)) & 15
        return (step * 2 + 1 if kind == "odd" else step).to(F32)

    def _from_grid(self, panel: Value, run: Value) -> list[Value]:
        c, scheme, codes = self._c, self._scheme, list[Value]()
        words, count = by_run.load_words(c, self._field("words", panel), run, scheme.bits), high_bytes(scheme)
        highs = [self._row("highs", panel, run * count + byte, I8).widen(I32) for byte in range(count)]
        for index in range(RUN // scheme.width):
            code, (byte, bit) = (words[index // 4] >> 8 * (index % 4)) & 0xFF, divmod(index * scheme.high_bits, 8)
            if highs:
                code |= (highs[byte] << 8 - bit) & ((1 << scheme.high_bits) - 1 << 8)
            codes.append(code)
        dot4s = gather_rows(c, self._grid, scheme.width // 4, codes)
        if not scheme.signs:
            return dot4s
        signs, lanes = self._row("signs", panel, run, I32).view(I8), range(4 * c.isa.panel)
        for group in range(DOT4_GROUPS):
            levels, bits = dot4s[group].view(I8), [1 << (4 * group + lane % 4) % 8 for lane in lanes]
            negative = (signs.pick([lane // 4 * 4 + group // 2 for lane in lanes]) & bits).equals(bits)
            dot4s[group] = levels.unless(negative, levels.like(2 * self._levels.zero) - levels).view(I32)
        return dot4s


def _e4m3(c: Code, codes: Value) -> Value:
    """A 256th of FP8 numbers, which is what their bits are worth in FP16's places."""
    return from_half(c, (codes.to(I16) << 7) & ~0x4000)


def _multiply_floats(c: Code, task: Value, given: Operands, runs: Value, decoder: _Decoder) -> None:
    """FP8's values span 18 bits, so its inputs stay float32."""
    own, width = c.stack(BLOCK_ROWS * 4 * RUN), c.isa.panel
    for run, inputs, rows, streams in by_run.sweep(c, task, given, runs):
        for row in c.range(0, rows):  # rows far apart would evict each other from the cache
            c.store(own + row * (4 * RUN), c.load(inputs + row * given.inputs_pitch + run * (4 * RUN), F32, RUN))
        for panel, totals in streams():
            for first, weights in decoder.floats(panel, run):
                for row in c.range(0, rows):
                    total = c.load(totals + row * (4 * width), F32, width)
                    for index, each in enumerate(weights):
                        total = fma(c, each, c.load(own + (row * RUN + first + index) * 4, F32), total)
                    c.store(totals + row * (4 * width), total)

"""The kernels for EXL2 and GPTQ: 8-bit inputs times codes, in integers that are exact on every processor."""

from kodkod.kernels.cpu.jit.arithmetic import ROUNDER, dot, fma, fold, from_half, largest_magnitude
from kodkod.kernels.cpu.jit.code import F32, I8, I16, I32, I64, Code, Value, Variable
from kodkod.kernels.cpu.jit.tiling import block_of
from kodkod.kernels.cpu.matmul.packing import DOT4_GROUPS, RUN, dot4, pieces

# A record: a run's 32 signed bytes, their float32 scale, the int32 sums of all and of the first half, and how many
# bytes further on the record of its remainder is, or 0 if it has none.
_SCALE, _SUM, _HALF_SUM, _REMAINDER, RECORD_BYTES = 32, 36, 40, 44, 48
_ROWS = 4  # that share the unpacking of a run
_AHEAD = 4096  # bytes of codes that are asked for before they are needed


def round_inputs(c: Code, row: Value, x: Value, pitch: Value, order: Value, runs: Value, out: Value) -> None:
    """Gathers a row of x into the stored order, and rounds each run to 8 bits. out: records, [rows, 2, runs].

    A product's error grows with the sum of the runs' squared scales, and a few runs with outliers make most of that.
    So a run whose square is above the row's mean also keeps its remainder, in 8 bits more.
    """
    source, records, size = x + row * pitch, out + row * runs * (2 * RECORD_BYTES), runs * RECORD_BYTES
    squares = c.variable(c.constant(0.0, F32))
    for run in c.range(0, runs):
        indices, values = order + run * (4 * RUN), c.constant(0.0, F32, RUN)
        for lane in range(RUN):
            values = values.with_lane(lane, c.load(source + c.load(indices + 4 * lane, I32).max(0).widen(I64) * 4, F32))
        values = values.unless(c.load(indices, I32, RUN) < 0, 0.0)
        largest, record = largest_magnitude(values).max(1e-15), records + run * RECORD_BYTES
        steps, scale = values * (largest.like(127.0) / largest), largest * (1 / 127)
        remainder = steps - _store_record(c, record, steps, scale)
        _store_record(c, record + size, remainder * 254.0, scale * (1 / 254))
        squares.value = fma(c, scale, scale, squares.value)
    mean = squares.value / runs.to(F32)
    for record in c.range(records, records + size, RECORD_BYTES):
        scale = c.load(record + _SCALE, F32)
        c.store(record + _REMAINDER, size.to(I32).unless(scale * scale < mean, 0))


def _store_record(c: Code, record: Value, steps: Value, scale: Value) -> Value:
    """Stores a run's record, and returns the rounded steps."""
    shifted = steps + ROUNDER
    codes = shifted.view(I32) - 0x4B400000  # the rounder's own bits
    first, second = map(fold, codes.parts(RUN // 2))
    for offset, value in ((0, codes.to(I8)), (_SCALE, scale), (_SUM, first + second), (_HALF_SUM, first)):
        c.store(record + offset, value)
    return shifted - ROUNDER


def rearrange(c: Code, panel: Value, words: Value, pitch: Value, runs: Value, out: Value, *, bits: int) -> None:
    """Repacks a section's words from the files' layout into out, int32 [panels, runs, bits, panel]."""
    width = c.isa.panel
    for run in c.range(0, runs):
        for lane in c.range(0, 4 * width, 4 * c.isa.lanes):
            source = words + run * bits * pitch + panel * (4 * width) + lane
            stored = [c.load(source + pitch * word, I32, c.isa.lanes) for word in range(bits)]
            packed = [stored[0].like(0)] * bits
            for row in range(RUN):
                code = field(stored, bits, row)
                for word, start, length, place in pieces(bits)[row // 4]:
                    packed[word] |= ((code >> place) & (1 << length) - 1) << (8 * (row % 4) + start)
            for word, value in enumerate(packed):
                c.store(out + ((panel * runs + run) * bits + word) * (4 * width) + lane, value)


def field(words: list[Value], bits: int, index: int) -> Value:
    """The index-th code of the little-endian bit string in each lane."""
    word, shift = divmod(index * bits, 32)
    code = words[word] >> shift
    if shift + bits > 32:
        code |= words[word + 1] << (32 - shift)
    return code & (1 << bits) - 1


def multiply_section(
    c: Code,
    task: Value,
    rows: Value,
    panels: Value,
    parts: Value,
    inputs: Value,
    inputs_pitch: Value,
    start: Value,
    start_pitch: Value,
    out: Value,
    codes: Value,
    runs: Value,
    scales: Value,
    extras: Value,
    groups: Value,
    shift: Value,
    *,
    bits: int,
    affine: bool,
    halves: bool,
) -> None:
    """out [rows, panels * panel] = start + inputs @ section, where a `start` of 0 stands for zeros.

    With `affine`, which is GPTQ, scales are FP16 and extras are byte zeros, both [panels, groups, panel]. Otherwise
    scales are such bytes, (nibble + 1)^2 - 1, and extras are float32 [groups]. A run's group is run >> shift, unless
    each of its `halves` is a group.
    """
    width = c.isa.panel
    own_rows, own_panels = block_of(task, rows, panels, parts)

    def group_terms(panel: Value, group: Value) -> tuple[Value, Value | None]:
        at = (panel * groups + group) * width
        if affine:
            c.prefetch(scales + at * 2 + _AHEAD // 8)
            return from_half(c, c.load(scales + at * 2, I16, width)), c.load(extras + at, I8, width).widen(I32).to(F32)
        c.prefetch(scales + at + _AHEAD // 8)
        unit = c.load(extras + group * 4, F32)
        return fma(c, c.load(scales + at, I8, width).widen(I32).to(F32), unit, unit), None

    for panel in c.range(*own_panels):
        for first, count in c.strips(*own_rows, _ROWS):
            sums = [c.variable(c.constant(0.0, F32, width)) for _ in range(count)]
            with c.when(start > 0):
                for row, total in enumerate(sums):
                    total.value = c.load(start + (first + row) * start_pitch + panel * (4 * width), F32, width)
            for run in c.range(0, runs):
                at = codes + (panel * runs + run) * (4 * bits * width)
                c.prefetch(at + _AHEAD, 4 * bits * width)
                words = [c.load(at + 4 * width * word, I32, width) for word in range(bits)]
                records = [inputs + (first + row) * inputs_pitch + run * RECORD_BYTES for row in range(count)]
                for half in range(2) if halves else [None]:
                    group = run >> shift if half is None else run * 2 + half
                    _add_products(c, sums, records, words, half, *group_terms(panel, group))
            for row, total in enumerate(sums):
                c.store(out + ((first + row) * panels + panel) * (4 * width), total.value)


def _add_products(
    c: Code,
    sums: list[Variable],
    records: list[Value],
    words: list[Value],
    half: int | None,
    scale: Value,
    zero: Value | None,
) -> None:
    """Adds the products of a run, or of one half of it. No `zero` stands for the middle code."""
    bits, indices = (
        len(words),
        range(DOT4_GROUPS) if half is None else range(half * DOT4_GROUPS // 2, (half + 1) * DOT4_GROUPS // 2),
    )
    dot4s = [dot4(words, bits, index) for index in indices]

    def add(total: Variable, record: Value) -> None:
        input_sum = c.load(record + (_HALF_SUM if half == 0 else _SUM), I32)
        if half == 1:
            input_sum -= c.load(record + _HALF_SUM, I32)
        first = dot4s[0].like(0 if zero is not None else input_sum * -(1 << bits - 1))
        terms = [(codes, c.load(record + 4 * index, I32)) for codes, index in zip(dot4s, indices, strict=True)]
        product = dot(c, first, terms, (1 << bits) - 1).to(F32)
        if zero is not None:
            product = fma(c, zero, (input_sum * -1).to(F32), product)
        total.value = fma(c, product, scale * c.load(record + _SCALE, F32), total.value)

    for total, record in zip(sums, records, strict=True):
        add(total, record)
    for total, record in zip(sums, records, strict=True):
        with c.when((further := c.load(record + _REMAINDER, I32)) > 0):
            add(total, record + further.widen(I64))

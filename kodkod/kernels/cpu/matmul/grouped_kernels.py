"""The kernels for EXL2 and GPTQ."""

from kodkod.kernels.cpu.jit.arithmetic import fma, from_half
from kodkod.kernels.cpu.jit.code import F32, I8, I16, I32, Code, Value
from kodkod.kernels.cpu.matmul.packing import RUN, pieces
from kodkod.kernels.cpu.matmul.runs import Codes, Coding, Operands, load_dot4s, multiply_runs


def rearrange(
    c: Code, panel: Value, words: Value, pitch: Value, runs: Value, out: Value, out_pitch: Value, *, bits: int
) -> None:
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
                c.store(out + panel * out_pitch + (run * bits + word) * (4 * width) + lane, value)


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
    width, coding = c.isa.panel, Coding(0 if affine else 1 << bits - 1, (1 << bits) - 1, halves)

    def scaled(dot4s: list[Value], panel: Value, group: Value) -> Codes:
        at = (panel * groups + group) * width
        if affine:
            c.prefetch(scales + at * 2 + 256)
            scale = from_half(c, c.load(scales + at * 2, I16, width))
            return Codes(dot4s, scale, c.load(extras + at, I8, width).widen(I32).to(F32) * scale)
        c.prefetch(scales + at + 256)
        unit = c.load(extras + group * 4, F32)
        return Codes(dot4s, fma(c, c.load(scales + at, I8, width).widen(I32).to(F32), unit, unit))

    def decode(panel: Value, run: Value) -> list[Codes]:
        dot4s = load_dot4s(c, codes + panel * runs * (4 * bits * width), run, bits)
        if halves:
            return [scaled(dot4s[:4], panel, run * 2), scaled(dot4s[4:], panel, run * 2 + 1)]
        return [scaled(dot4s, panel, run >> shift)]

    given = Operands(rows, panels, parts, inputs, inputs_pitch, start, start_pitch, out)
    multiply_runs(c, task, given, runs, coding, decode)

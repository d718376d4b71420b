"""The product of every format that has a scale for each group, and the fragment order of EXL2 and GPTQ.

    words    int32 [strip][half][plane][g][t % 2][run]   a half trip has as many planes as its section has bits
    nibbles  int32 [strip][group][g]                     nibble e + 4h is column 16e + 8h + g
    scales   int32 [group]                               EXL2: the group's unit, twice
             int32 [strip][group][g][run]                GPTQ: the scales of the run's two columns

A kernel has a loop for each width, and skips those that a matrix lacks, so one compiled kernel serves every mix. Lanes
that a round takes past the end of a section repeat its last rows, which a product scales by zero.

LOOPS lists the *coding* of each loop: ("exl2", bits), ("gptq", 4, the zero offset), or one of `blocks`. Other kernels
know a format only through `walk`, `decode_run` and `load_factors`, and their hosts through `repack`, `loops_of` and
`codes_of`.
"""

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.fusion.epilogue import Epilogue
from kodkod.kernels.gpu.fusion.expert_stacks import Packing
from kodkod.kernels.gpu.fusion.input_transform import Form
from kodkod.kernels.gpu.fusion.operands import InputBuffer
from kodkod.kernels.gpu.runtime.launch import Target, launch
from kodkod.kernels.gpu.tuned import blocks, fragments, split_k
from kodkod.kernels.gpu.tuned.blocks import Coding, coding_at
from kodkod.kernels.gpu.tuned.fragments import ALL_REGISTERS, MAX_REGISTERS, STRIP, TRIP
from kodkod.kernels.gpu.tuned.product import TunedProduct
from kodkod.kernels.gpu.tuned.ptx import and_or, h2_add, h2_mul, h2_spread, h2_sub, load4, word
from kodkod.kernels.gpu.tuned.repack import repack_blocks, repack_grouped
from kodkod.kernels.gpu.tuned.unpack import biased_pair, centred_pair, field_position, load_planes, run_of
from kodkod.kernels.ops.blocks.weights import BlockWeights
from kodkod.kernels.ops.weights import GroupedWeights, Section

_EXL2_WIDTHS = (8, 6, 5, 4, 3, 2)
_HALF = TRIP // 2


@triton.constexpr_function
def _has_sections(coding):
    return coding[0] in ("exl2", "gptq")


@triton.jit
def _load_scales(nibbles, scales, group, EXL2: tl.constexpr):
    codes = tl.load(nibbles + group * 8).to(tl.uint32, bitcast=True)
    if EXL2:
        loaded = codes, (tl.load(scales + group).to(tl.uint32, bitcast=True),)
    else:
        loaded = codes, load4(scales + group * 32)
    return loaded


@triton.jit
def decode_run(planes, scaling, RUN: tl.constexpr, CODING: tl.constexpr):
    """The second item of `scaling` is a tuple of words. If they are zero, so are the weights."""
    if _has_sections(CODING):
        pairs = _decode_section(planes, scaling, RUN, CODING)
    else:
        pairs = blocks.decode_run(planes, scaling, RUN, CODING)
    return pairs


@triton.jit
def _decode_section(planes, scaling, RUN: tl.constexpr, CODING: tl.constexpr):
    run = run_of(planes, RUN)
    nibbles = and_or(scaling[0] >> (4 * RUN), 0x000F000F, word(0x64006400))  # 1024 + each column's nibble
    pairs = ()
    if CODING[0] == "exl2":
        roots = h2_sub(nibbles, word(0x63FE63FE))  # less 1023
        scales = h2_spread(h2_mul(h2_mul(roots, roots), scaling[1][0]))
        for pair in tl.static_range(16):
            pairs += (h2_mul(centred_pair(run, pair, 0), scales[pair % 2]),)
    else:
        # 4-bit codes sit at bit 0 or 4 of the mantissa, on top of 1024 or 64. The zero points take the same bias.
        zeros = h2_add(nibbles, word(0x3C003C00 * CODING[2]))
        biased_zeros = h2_spread(zeros), h2_spread(h2_sub(zeros, word(0x63806380)))  # less 960
        scales = h2_spread(scaling[1][RUN])
        for pair in tl.static_range(16):
            zero = biased_zeros[field_position(pair, 4) // 4][pair % 2]
            pairs += (h2_mul(h2_sub(biased_pair(run, pair, 0), zero), scales[pair % 2]),)
    return pairs


@triton.jit
def _measure(section):
    """A section's half trips, the shift from a lane's 16 rows to their group, and its groups."""
    halves, shift = section >> 4, (section & 15) - 4
    return halves, shift, ((2 * halves - 1) >> shift) + 1


@triton.jit
def walk(matrix, strip, thread, span, state, visit: tl.constexpr, context, LOOPS: tl.constexpr, WARPS: tl.constexpr):
    """Folds `visit` over a span of a strip's half trips. matrix: what `repack` gives, then `codes_of`. `thread` counts
    within the WARPS that share the strip."""
    if _has_sections(coding_at(LOOPS, 0)):
        state = _walk_sections(matrix, strip, thread, span, state, visit, context, LOOPS, WARPS)
    else:
        state = blocks.walk(matrix, strip, thread, span, state, visit, context, LOOPS, WARPS)
    return state


@triton.jit
def load_factors(matrix, strip, thread, LOOPS: tl.constexpr):
    """What a lane's columns are still to be multiplied by, in the order [run][h]; or nothing."""
    return () if _has_sections(coding_at(LOOPS, 0)) else blocks.load_factors(matrix, strip, thread)


@triton.jit
def with_factors(sums, factors):
    if len(factors) > 0:
        runs = ()
        for run in tl.static_range(4):
            upper, lower, tiles = factors[2 * run], factors[2 * run + 1], ()
            for tile in tl.static_range(len(sums[run])):
                c = sums[run][tile]
                tiles += ((c[0] * upper, c[1] * upper, c[2] * lower, c[3] * lower),)
            runs += (tiles,)
        sums = runs
    return sums


@triton.jit
def _walk_sections(
    matrix, strip, thread, span, state, visit: tl.constexpr, context, LOOPS: tl.constexpr, WARPS: tl.constexpr
):
    EXL2: tl.constexpr = coding_at(LOOPS, 0)[0] == "exl2"
    strip_words, strip_groups = 0, 0
    for index in tl.static_range(len(LOOPS)):
        halves, shift, groups = _measure(matrix[3 + index])
        strip_words += halves * (coding_at(LOOPS, index)[1] * 64)
        strip_groups += groups
    g, own = thread % 32 // 4, thread // 32 * 2 + thread % 4 // 2
    words = matrix[0] + strip.to(tl.int64) * strip_words + (2 * g + thread % 2) * 4
    nibbles = matrix[1] + strip * strip_groups * 8 + g
    scales = matrix[2] if EXL2 else matrix[2] + (strip * strip_groups * 8 + g) * 4
    start, first_group = 0, 0
    for index in tl.static_range(len(LOOPS)):
        halves, shift, groups = _measure(matrix[3 + index])
        end = tl.minimum(span[1] - start, halves)
        for first in range(tl.maximum(span[0] - start, 0), end, 2 * WARPS):
            half = tl.minimum(first + own, end - 1)
            chunk = 2 * half + thread % 2
            planes = load_planes(words + half * (coding_at(LOOPS, index)[1] * 64), coding_at(LOOPS, index)[1], 64)
            scaling = _load_scales(nibbles, scales, first_group + (chunk >> shift), EXL2)
            real = first + own < end
            state = visit(state, planes, scaling, 2 * start + chunk, real, context, coding_at(LOOPS, index))
        words += halves * (coding_at(LOOPS, index)[1] * 64)
        start += halves
        first_group += groups
    return state


@triton.jit
def _add_trip(sums, planes, scaling, chunk, real, context, CODING: tl.constexpr):
    x = context[0]
    TURING: tl.constexpr = context[1]
    DEPENDENT: tl.constexpr = context[2]
    scales, activations, result = (), (), ()
    for index in tl.static_range(len(scaling[1])):
        scales += (tl.where(real, scaling[1][index], 0),)
    for tile in tl.static_range(len(x)):
        activations += (fragments.load_words(x[tile] + chunk * 8, 8, tile == 0, DEPENDENT),)
    for run in tl.static_range(4):
        pairs = decode_run(planes, (scaling[0], scales), run, CODING)
        result += (fragments.accumulate(pairs, activations, sums[run], False, TURING),)
    return result


@triton.jit
def strip_sums(
    matrix,
    strip,
    thread,
    span,
    x,
    LOOPS: tl.constexpr,
    WARPS: tl.constexpr,
    TURING: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Each warp's share of a span, times the rows that `x` points to: one for each tile and lane."""
    sums, factors = fragments.zero_sums(thread, len(x), tl.float32), load_factors(matrix, strip, thread, LOOPS)
    sums = walk(matrix, strip, thread, span, sums, _add_trip, (x, TURING, DEPENDENT), LOOPS, WARPS)
    return with_factors(sums, factors)


@triton.jit
def _store_trip(state, planes, scaling, chunk, real, context, CODING: tl.constexpr):
    out, lane, row_words, factors = context
    for run in tl.static_range(4):
        pairs = decode_run(planes, scaling, run, CODING)
        if len(factors) > 0:
            decoded, pairs = pairs, ()
            for pair in tl.static_range(16):
                pairs += (_h2_times(decoded[pair], factors[2 * run + pair % 2]),)
        fragments.store_run(out + chunk * 8, pairs, run, lane, row_words)
    return state


@triton.jit
def _h2_times(pair, factor):
    """By a float32, which may lie outside FP16's range."""
    result = tl.zeros_like(pair)
    for half in tl.static_range(2):
        value = (pair >> (16 * half)).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * factor
        result |= value.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32) << (16 * half)
    return result


@triton.jit(do_not_specialize=["rows", "span_size", "longer_spans"])
def grouped_matmul(
    out,
    matrices,
    epilogue,
    tickets,
    rows,
    row_words,
    span_size,
    longer_spans,
    first_reads,
    LOOPS: tl.constexpr,
    TILES: tl.constexpr,
    WARPS: tl.constexpr,
    TURING: tl.constexpr,
):
    """out: float32 [splits, rows, columns]. A matrix is its first column, its columns, its inputs, and what `walk`
    takes. A dependent launch has `first_reads`. Grid: blocks of 16 rows, strips, splits."""
    thread = tl.arange(0, 32 * WARPS)
    column, stride, split = 64 * tl.program_id(1), 64 * tl.num_programs(1), tl.program_id(2)
    DEPENDENT: tl.constexpr = len(first_reads) > 0
    matrix = split_k.start_program(matrices, first_reads, column)
    x = fragments.activation_rows(matrix[2], thread % 32, rows, row_words, TILES)
    span, strip = split_k.own_span(span_size, longer_spans, 2), (column - matrix[0]) // 64
    sums = strip_sums(matrix[3:], strip, thread, span, x, LOOPS, WARPS, TURING, DEPENDENT)
    split_k.store_sums(out + split * rows * stride + column, sums, 16 * tl.program_id(0), rows, stride)
    if len(epilogue) > 0:
        split_k.run_fused_epilogue(epilogue[0], tickets, column - matrix[0], matrix[1], rows, WARPS)


@triton.jit(do_not_specialize=["first_strip"])
def grouped_expand(out, matrix, row_words, first_strip, LOOPS: tl.constexpr):
    """out: float16 [strips * 64, depth] seen as int32. Grid: fours of trips, strips."""
    thread, strip = tl.arange(0, 128), tl.program_id(1)
    span = 8 * tl.program_id(0), 8 * tl.program_id(0) + 8
    context = (
        out + strip * 64 * row_words,
        thread % 32,
        row_words,
        load_factors(matrix, first_strip + strip, thread, LOOPS),
    )
    walk(matrix, first_strip + strip, thread, span, thread, _store_trip, context, LOOPS, 4)


class TunedGrouped(TunedProduct):
    def __init__(self, weights: Sequence[GroupedWeights | BlockWeights], target: Target) -> None:
        self._packings = [Packing.of(matrix) for matrix in weights]
        self._loops = loops_of(self._packings)
        repacked = [(repack(matrix), packing) for matrix, packing in zip(weights, self._packings, strict=True)]
        self._matrices = [(*parts, *codes_of(packing, self._loops)) for parts, packing in repacked]
        # A matrix is expanded by its own loops alone, so that each mix of schemes need not compile that kernel too.
        self._alone = [((*parts, *codes_of(each, loops_of([each]))), loops_of([each])) for parts, each in repacked]
        name = "/".join(dict.fromkeys(packing.name for packing in self._packings))
        super().__init__(weights, [parts[0] for parts, _ in repacked], target, name)

    def form(self, rows: int) -> Form:
        return Form.PAIRS

    def multiply(self, input_buffers: Sequence[InputBuffer], sums: Tensor, epilogue: Epilogue | None) -> None:
        splits, rows, columns = sums.shape
        starts = itertools.accumulate(self.columns, initial=0)
        parts = zip(starts, self.columns, input_buffers, self._matrices, strict=False)
        matrices = split_k.padded([(start, count, buffer.out, *matrix) for start, count, buffer, matrix in parts])
        operands = matrices, (epilogue,) if epilogue else (), self._tickets
        numbers = rows, self._depth // 2, self.spans(rows).size, self.spans(rows).longer
        grid, warps = (triton.cdiv(rows, 16), columns // STRIP, splits), self._target.tuning.matmul_warps
        options = {"TILES": 1 if rows <= 8 else 2, "WARPS": warps, "TURING": self._target.turing, "num_warps": warps}
        fixed = {"LOOPS": self._loops} | self._dependence(rows)
        launch(grouped_matmul, grid, sums, *operands, *numbers, **fixed, **options, maxnreg=MAX_REGISTERS)

    def expand(self, index: int, first_column: int, out: Tensor) -> None:
        grid = triton.cdiv(self._depth, 4 * TRIP), len(out) // STRIP
        operands = out.view(torch.int32), self._alone[index][0], self._depth // 2, first_column // STRIP
        launch(grouped_expand, grid, *operands, LOOPS=self._alone[index][1], num_warps=4, maxnreg=ALL_REGISTERS)

    def _words_before(self, index: int, row: int) -> int:
        sections, scheme = self._packings[index].sections, self._packings[index].scheme
        if scheme:  # the last split's share includes the strip's other regions
            return row * scheme.bits * STRIP // 32 if row < self._depth else self._words[index].shape[1]
        starts = itertools.accumulate((section.rows for section in sections), initial=0)
        taken = (min(max(row - start, 0), section.rows) for start, section in zip(starts, sections, strict=False))
        return sum(rows * section.bits * STRIP // 32 for rows, section in zip(taken, sections, strict=True))


def repack(matrix: GroupedWeights | BlockWeights) -> tuple[Tensor, ...]:
    return repack_blocks(matrix) if isinstance(matrix, BlockWeights) else repack_grouped(matrix)


def loops_of(packings: Sequence[Packing]) -> tuple[Coding, ...]:
    """Loops in which each matrix of a family finds its own, in order. A converter's widths only ever fall."""
    if schemes := [packing.scheme for packing in packings if packing.scheme]:
        return tuple(sorted({blocks.coding_of(scheme) for scheme in schemes}))
    if packings[0].zero_offset is not None:
        return (("gptq", 4, packings[0].zero_offset),)
    rises = max(sum(a.bits <= b.bits for a, b in itertools.pairwise(each.sections)) for each in packings)
    return tuple(("exl2", bits) for bits in _EXL2_WIDTHS) * (1 + rises)


def codes_of(packing: Packing, loops: Sequence[Coding]) -> list[int]:
    if packing.scheme:
        return blocks.block_codes(packing.scheme, packing.depth, packing.factors, loops)
    return _section_codes(packing.sections, [int(coding[1]) for coding in loops])


def _section_codes(sections: Sequence[Section], widths: Sequence[int]) -> list[int]:
    """For each width, 16 times its half trips plus the logarithm of its group size. Triton compiles anew for an
    integer that is 1 or a multiple of 16, and these never are."""
    left = list(sections)
    found = [left.pop(0) if left and left[0].bits == bits else Section(bits, 0, 16) for bits in widths]
    assert not left
    return [16 * (section.rows // _HALF) + section.group_size.bit_length() - 1 for section in found]

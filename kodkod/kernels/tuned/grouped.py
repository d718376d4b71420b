"""EXL2 and GPTQ matrices in fragment order.

    words    int32 [strip][trip][plane][lane][run]   a trip has as many planes as its section has bits
    nibbles  int32 [strip][group][g]                 nibble e + 4h is column 16e + 8h + g
    scales   int32 [group]                           EXL2: the group's unit, twice
             int32 [strip][group][g][run]            GPTQ: the scales of the run's two columns

Sections are padded to whole trips, with rows that meet activations of zero.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.bits import pack, unpack
from kodkod.kernels.launch import Target, launch
from kodkod.kernels.portable.stages import Gather
from kodkod.kernels.tuned import fragments
from kodkod.kernels.tuned.fragments import MAX_REGISTERS, STRIP, TRIP
from kodkod.kernels.tuned.ptx import and_or, h2_add, h2_mul, h2_spread, h2_sub, load4, word
from kodkod.kernels.tuned.runs import biased_pair, centred_pair, field_position, load_planes, run_of
from kodkod.kernels.weights import GroupedWeights, column_blocks


@triton.jit
def _load_scales(nibbles, scales, group, ZERO_OFFSET: tl.constexpr):
    codes = tl.load(nibbles + group * 8).to(tl.uint32, bitcast=True)
    if ZERO_OFFSET is None:
        loaded = codes, (tl.load(scales + group).to(tl.uint32, bitcast=True),)
    else:
        loaded = codes, load4(scales + group * 32)
    return loaded


@triton.jit
def _decode(planes, scaling, RUN: tl.constexpr, ZERO_OFFSET: tl.constexpr):
    run = run_of(planes, RUN)
    nibbles = and_or(scaling[0] >> (4 * RUN), 0x000F000F, word(0x64006400))  # 1024 + each column's nibble
    pairs = ()
    if ZERO_OFFSET is None:
        roots = h2_sub(nibbles, word(0x63FE63FE))  # less 1023
        scales = h2_spread(h2_mul(h2_mul(roots, roots), scaling[1][0]))
        for pair in tl.static_range(16):
            pairs += (h2_mul(centred_pair(run, pair, 0), scales[pair % 2]),)
    else:
        # 4-bit codes sit at bit 0 or 4 of the mantissa, on top of 1024 or 64. The zero points take the same bias.
        zeros = h2_add(nibbles, word(0x3C003C00 * ZERO_OFFSET))
        biased_zeros = h2_spread(zeros), h2_spread(h2_sub(zeros, word(0x63806380)))  # less 960
        scales = h2_spread(scaling[1][RUN])
        for pair in tl.static_range(16):
            zero = biased_zeros[field_position(pair, 4) // 4][pair % 2]
            pairs += (h2_mul(h2_sub(biased_pair(run, pair, 0), zero), scales[pair % 2]),)
    return pairs


@triton.jit
def _walk(
    matrix, strip, lane, span, state, visit: tl.constexpr, context, WIDTHS: tl.constexpr, ZERO_OFFSET: tl.constexpr
):
    """Folds `visit` over a span of a strip's trips, in a loop for each section. An entry of `sections` is 16 times its
    trips plus the logarithm of its group size."""
    words, nibbles, scales, sections, strip_words, groups = matrix
    first, last = span
    words += strip.to(tl.int64) * strip_words + lane * 4
    nibbles += strip * groups * 8 + lane // 4
    if ZERO_OFFSET is not None:
        scales += (strip * groups * 8 + lane // 4) * 4
    start = 0
    first_group = 0
    for section in tl.static_range(len(WIDTHS)):
        trips = sections[section] >> 4
        shift = (sections[section] & 15) - 4  # from a lane's 16 rows to their group
        begin = tl.maximum(first - start, 0)
        pointer = words + begin * (WIDTHS[section] * 128)
        for trip in range(begin, tl.minimum(last - start, trips)):
            planes = load_planes(pointer, WIDTHS[section], 128)
            scaling = _load_scales(nibbles, scales, first_group + ((4 * trip + lane % 4) >> shift), ZERO_OFFSET)
            state = visit(state, planes, scaling, start + trip, context, ZERO_OFFSET)
            pointer += WIDTHS[section] * 128
        words += trips * (WIDTHS[section] * 128)
        start += trips
        first_group += ((4 * trips - 1) >> shift) + 1
    return state


@triton.jit
def _add_trip(sums, planes, scaling, trip, context, ZERO_OFFSET: tl.constexpr):
    x, offsets = context[0], context[1]
    TURING: tl.constexpr = context[2]
    activations = fragments.load_activations(x + trip * 32, offsets, 8)
    result = ()
    for run in tl.static_range(4):
        pairs = _decode(planes, scaling, run, ZERO_OFFSET)
        result += (fragments.accumulate(pairs, activations, sums[run], False, TURING),)
    return result


@triton.jit
def _store_trip(state, planes, scaling, trip, context, ZERO_OFFSET: tl.constexpr):
    out, strip, lane, row_words = context
    for run in tl.static_range(4):
        fragments.store_run(out, _decode(planes, scaling, run, ZERO_OFFSET), run, strip, lane, trip, row_words)
    return state


@triton.jit(do_not_specialize=["groups", "strips", "rows", "split_trips"])
def grouped_matmul(
    words,
    nibbles,
    scales,
    sections,
    strip_words,
    groups,
    strips,
    row_words,
    x,
    out,
    rows,
    split_trips,
    WIDTHS: tl.constexpr,
    ZERO_OFFSET: tl.constexpr,
    TILES: tl.constexpr,
    WARPS: tl.constexpr,
    TURING: tl.constexpr,
):
    """x: float16 [rows, depth] seen as int32. out: float32 [splits, rows, columns].
    Grid: row blocks, strips, splits."""
    strip, lane = fragments.place(tl.program_id(1), strips, WARPS)
    first_row, split = tl.program_id(0) * (8 * TILES), tl.program_id(2)
    offsets = fragments.activation_offsets(lane, first_row, rows, row_words, TILES, 8)
    matrix = words, nibbles, scales, sections, strip_words, groups
    span = split * split_trips, (split + 1) * split_trips
    sums = fragments.zero_sums(lane, TILES, tl.float32)
    sums = _walk(matrix, strip, lane, span, sums, _add_trip, (x, offsets, TURING), WIDTHS, ZERO_OFFSET)
    fragments.store_sums(out + split * rows * strips * 64, sums, strip, lane, first_row, rows, strips * 64)


@triton.jit(do_not_specialize=["groups", "strips", "first_strip"])
def grouped_expand(
    words,
    nibbles,
    scales,
    sections,
    strip_words,
    groups,
    strips,
    row_words,
    out,
    first_strip,
    WIDTHS: tl.constexpr,
    ZERO_OFFSET: tl.constexpr,
    WARPS: tl.constexpr,
):
    """out: float16 [strips * 64, depth] seen as int32. Grid: strips, fours of trips."""
    strip, lane = fragments.place(tl.program_id(0), strips, WARPS)
    matrix = words, nibbles, scales, sections, strip_words, groups
    span, context = (4 * tl.program_id(1), 4 * tl.program_id(1) + 4), (out, strip, lane, row_words)
    _walk(matrix, first_strip + strip, lane, span, lane, _store_trip, context, WIDTHS, ZERO_OFFSET)


class TunedGrouped:
    def __init__(self, weights: GroupedWeights, target: Target) -> None:
        trips = [triton.cdiv(section.rows, TRIP) for section in weights.sections]
        self._target, self._strips, self._trips = target, triton.cdiv(weights.columns, STRIP), sum(trips)
        self._split_trips = fragments.trips_per_split(target, self._strips, self._trips)
        self.depth, self.columns = self._trips * TRIP, self._strips * STRIP
        order, words, nibbles, scales = _repack(weights, self.columns)
        self.stages = Gather(order, weights)
        # Triton compiles anew for an integer that is 1 or a multiple of 16. These never are.
        sections = tuple(16 * n + s.group_size.bit_length() - 1 for n, s in zip(trips, weights.sections, strict=True))
        self._matrix = words, nibbles, scales, sections, words.shape[1], nibbles.shape[1]
        self._format = {"WIDTHS": tuple(s.bits for s in weights.sections), "ZERO_OFFSET": weights.zero_offset}

    def multiply(self, x: Tensor) -> Tensor:
        rows, warps = len(x), self._target.matmul_warps
        tiles, splits = 1 if rows <= 8 else 2, triton.cdiv(self._trips, self._split_trips)
        grid = triton.cdiv(rows, 8 * tiles), triton.cdiv(self._strips, warps), splits
        out = x.new_empty((splits, rows, self.columns), dtype=torch.float32)
        operands = self._strips, self.depth // 2, self.stages.prepare(x).view(torch.int32), out, rows, self._split_trips
        options = {"TILES": tiles, "WARPS": warps, "TURING": self._target.turing, "num_warps": warps}
        launch(grouped_matmul, grid, *self._matrix, *operands, **self._format, **options, maxnreg=MAX_REGISTERS)
        return out

    def expand(self, first_column: int, out: Tensor) -> None:
        strips, warps = len(out) // STRIP, self._target.matmul_warps
        grid = triton.cdiv(strips, warps), triton.cdiv(self._trips, 4)
        operands = strips, self.depth // 2, out.view(torch.int32), first_column // STRIP
        options = {"WARPS": warps, "num_warps": warps, "maxnreg": MAX_REGISTERS}
        launch(grouped_expand, grid, *self._matrix, *operands, **self._format, **options)


def _repack(weights: GroupedWeights, columns: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the padded row order, and the three tensors of the layout."""
    orders, groups, word_count = [], [], 0
    for section, rows, _, span in weights.spans():
        padding = -section.rows % TRIP
        orders.append(F.pad(weights.order[rows], (0, padding), value=-1))
        padded_groups = triton.cdiv(section.rows + padding, section.group_size)
        groups += [min(span.start + group, span.stop - 1) for group in range(padded_groups)]
        word_count += (section.rows + padding) * section.bits * STRIP // 32
    words = weights.words.new_empty(columns // STRIP, word_count)
    for block in column_blocks(weights.in_features, columns):
        parts = [_pack_runs(weights.words[span, block], section.bits) for section, _, span, _ in weights.spans()]
        words[block.start // STRIP : block.stop // STRIP] = torch.cat(parts, dim=1)
    nibbles = _by_lane(unpack(weights.nibbles[groups], 4, dim=1)).transpose(-1, -2)
    scales = weights.scales[groups]
    scales = scales[:, None].expand(-1, 2) if weights.zero_offset is None else _by_lane(scales)
    return torch.cat(orders), words, pack(nibbles.flatten(2), 4), scales.contiguous().view(torch.int32)


def _pack_runs(words: Tensor, bits: int) -> Tensor:
    """A section's words [words, columns] as on disk -> [strip, trip * plane * lane * run]."""
    codes = unpack(words, bits, dim=0)
    codes = F.pad(codes, (0, -codes.shape[1] % STRIP, 0, -len(codes) % TRIP))
    # Rows are (trip, t, step, parity) and columns (strip, run, h, g). A run's pair 2 * step + h has both parities.
    codes = codes.view(len(codes) // TRIP, 4, 8, 2, -1, 4, 2, 8).permute(4, 0, 7, 1, 5, 3, 2, 6)
    halves = pack(codes.flatten(-2), bits, word_bits=16)
    return (halves[..., 0, :] | halves[..., 1, :] << 16).movedim(-1, 2).flatten(1)


def _by_lane(per_column: Tensor) -> Tensor:
    """[groups, columns] -> [strip, group, g, run, h]."""
    padded = F.pad(per_column, (0, -per_column.shape[1] % STRIP))
    return padded.view(len(padded), -1, 4, 2, 8).permute(1, 0, 4, 2, 3)

"""Rearranges a matrix from its layout on disk into the fragment order that `grouped` or `blocks` describes.

Torch would take thousands of operations for a large matrix, and temporaries of many times its size.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.runtime.launch import launch
from kodkod.kernels.gpu.tuned.blocks import Regions, grid_words
from kodkod.kernels.gpu.tuned.fragments import STRIP
from kodkod.kernels.ops.blocks.schemes import Scheme
from kodkod.kernels.ops.blocks.weights import BlockWeights, padded_columns
from kodkod.kernels.ops.weights import BLOCK_WEIGHTS, GroupedWeights, column_blocks

_HALVES, _GROUPS = 4, 16  # that a program takes


def repack_grouped(weights: GroupedWeights) -> tuple[Tensor, Tensor, Tensor]:
    """The words, the nibbles and the scales."""
    source, columns, groups = weights.words.contiguous(), weights.columns, len(weights.nibbles)
    strips = triton.cdiv(columns, STRIP)
    words, nibbles = source.new_empty(strips, len(source) * STRIP), source.new_empty(strips, groups, 8)
    for section, _, rows, _ in weights.spans():
        halves = section.rows // 32
        sizes = rows.start, halves, len(source), columns
        launch(repack_words, (strips, triton.cdiv(halves, _HALVES)), words, source, *sizes, section.bits, _HALVES)
    grid = strips, triton.cdiv(groups, _GROUPS)
    launch(repack_nibbles, grid, nibbles, weights.nibbles.contiguous(), groups, columns, _GROUPS)
    scales = weights.scales[:, None].expand(-1, 2) if weights.zero_offset is None else _by_lane(weights.scales)
    return words, nibbles, scales.contiguous().view(torch.int32)


def _by_lane(per_column: Tensor) -> Tensor:
    """[groups, columns] -> [strip, group, g, run, h]."""
    padded = padded_columns(per_column, STRIP)
    return padded.reshape(len(padded), -1, 4, 2, 8).permute(1, 0, 4, 2, 3)


@triton.jit
def _code(words, ROW: tl.constexpr):
    """One of the 32 codes in a column's words."""
    BITS: tl.constexpr = len(words)
    OFFSET: tl.constexpr = ROW * BITS % 32
    code = words[ROW * BITS // 32] >> OFFSET
    if OFFSET + BITS > 32:
        code |= words[ROW * BITS // 32 + 1] << (32 - OFFSET)
    return code & ((1 << BITS) - 1)


@triton.jit
def _plane(pairs, PLANE: tl.constexpr, BITS: tl.constexpr):
    """A word of the run with these 16 pairs, each of which has a code at the bottom of either half."""
    word = tl.zeros_like(pairs[0])
    for pair in tl.static_range(16 * PLANE // BITS, (16 * PLANE + 15) // BITS + 1):
        if pair * BITS < 16 * PLANE:
            word |= (pairs[pair] >> (16 * PLANE - pair * BITS)) & 0x00FF00FF
        else:
            word |= (pairs[pair] & (0xFFFF >> (pair * BITS % 16)) * 0x10001) << (pair * BITS % 16)
    return word


@triton.jit(do_not_specialize=["first_row", "halves", "rows", "columns"])
def repack_words(out, source, first_row, halves, rows, columns, BITS: tl.constexpr, HALVES: tl.constexpr):
    """One section, which starts at `first_row` of the source's `rows`. Grid: strips, blocks of half trips.

    A half trip's rows are (t, step, parity) and a strip's columns (run, h, g). A run's pair 2 * step + h has both
    parities.
    """
    lane, strip = tl.arange(0, 32 * HALVES), tl.program_id(0)
    half, g, run = tl.program_id(1) * HALVES + lane // 32, lane % 32 // 4, lane % 4
    row, column = (first_row + half * BITS).to(tl.int64), strip * 64 + run * 16 + g
    by_column = ()
    for h in tl.static_range(2):
        words, inside = (), (half < halves) & (column + 8 * h < columns)
        for word in tl.static_range(BITS):
            loaded = tl.load(source + (row + word) * columns + column + 8 * h, inside, other=0)
            words += (loaded.to(tl.uint32, bitcast=True),)
        by_column += (words,)
    out += (strip.to(tl.int64) * rows + row) * 64 + g * 8 + run
    for t in tl.static_range(2):
        pairs = ()
        for step in tl.static_range(8):
            for h in tl.static_range(2):
                pairs += (_code(by_column[h], 16 * t + 2 * step) | _code(by_column[h], 16 * t + 2 * step + 1) << 16,)
        for plane in tl.static_range(BITS):
            tl.store(out + plane * 64 + t * 4, _plane(pairs, plane, BITS).to(tl.int32, bitcast=True), half < halves)


@triton.jit(do_not_specialize=["groups", "columns"])
def repack_nibbles(out, source, groups, columns, GROUPS: tl.constexpr):
    """Grid: strips, blocks of groups."""
    lane, strip = tl.arange(0, 8 * GROUPS), tl.program_id(0)
    group, g = tl.program_id(1) * GROUPS + lane // 8, lane % 8
    nibbles = tl.zeros_like(lane)
    for index in tl.static_range(8):  # 2e + h
        inside = (group < groups) & (strip * 8 + index < columns // 8)
        word = tl.load(source + group * (columns // 8) + strip * 8 + index, inside, other=0)
        nibbles |= ((word >> (4 * g)) & 15) << (4 * (index // 2 + 4 * (index % 2)))
    tl.store(out + (strip * groups + group) * 8 + g, nibbles, group < groups)


def repack_blocks(weights: BlockWeights) -> tuple[Tensor, Tensor]:
    """The data, int32 [strips, words], and the grid."""
    scheme = weights.scheme
    regions = Regions.of(scheme, weights.depth, weights.factors is not None)
    data = weights.words.new_zeros(triton.cdiv(weights.columns, STRIP), regions.end)
    for columns in column_blocks(weights.depth, weights.columns, 4 * BLOCK_WEIGHTS):
        fields = {name: padded_columns(tensor[..., columns], STRIP) for name, tensor in weights.by_column.items()}
        out = data[columns.start // STRIP : triton.cdiv(columns.stop, STRIP)]
        if scheme.values in ("iq4", "grid"):
            _alternate_bytes(out, fields["words"], scheme.bits)
        else:
            _into_runs(out, fields["words"], scheme.bits)
        if scheme.signs:
            _into_runs(out[:, regions.signs :], fields["signs"], 1)
        for start, region in _side_regions(scheme, weights.depth, regions, fields):
            words = region.flatten().view(torch.int32).view(len(out), -1)
            out[:, start : start + words.shape[1]] = words
    return data, grid_words(scheme, data.device)


def _into_runs(out: Tensor, words: Tensor, bits: int) -> None:
    halves = len(words) // bits
    sizes = 0, halves, out.stride(0) // STRIP, words.shape[1]
    launch(repack_words, (len(out), triton.cdiv(halves, _HALVES)), out, words.contiguous(), *sizes, bits, _HALVES)


def _alternate_bytes(out: Tensor, words: Tensor, bits: int) -> None:
    """A run's word has two consecutive bytes of each of its columns, in the order [byte][h]."""
    twos = words.contiguous().view(torch.uint8).view(len(words), -1, 2, 2).transpose(1, 2)
    source = twos.reshape(-1, 2, bits, len(out), 4, 2, 8, 2)  # half, t, plane, strip, run, h, g, byte
    target = out[:, : len(words) * STRIP].view(torch.uint8).view(len(out), -1, bits, 8, 2, 4, 2, 2)
    target.copy_(source.permute(3, 0, 2, 6, 1, 4, 7, 5))


def _side_regions(scheme: Scheme, depth: int, at: Regions, fields: dict[str, Tensor]) -> Iterator[tuple[int, Tensor]]:
    """Where each region after the signs starts, and its contents by strip."""
    if scheme.high_bits:
        yield at.highs, _lane_words(fields["highs"], 16 // scheme.width * scheme.high_bits, depth // 16)
    factors = fields.get("factors", torch.ones_like(fields["words"][0], dtype=torch.float32))
    if scheme.steps == "e8m0":
        # The largest scale of a column becomes 2^15. FP16's high byte goes down to 2^-16, which is subnormal.
        top = fields["steps"].amax(0).int()
        exponents = fields["steps"] - top + 30
        fields["steps"] = torch.where(exponents > 0, exponents << 2, (exponents + 2).clamp(min=0)).to(torch.uint8)
        factors = factors * torch.exp2(top - 128.0)
    if steps := [fields[name] for name in ("steps", "offset_steps") if name in fields]:
        steps = [each ^ 128 for each in steps] if scheme.steps == "int8" else steps
        groups = triton.cdiv(depth, scheme.group)
        yield at.steps, torch.cat([_lane_words(each, scheme.step_bits, groups) for each in steps], -1)
    if scheme.scaled:
        kinds = [fields["scales"], -fields["offsets"]] if scheme.offsets else [fields["scales"]]
        yield at.scales, torch.stack([_by_lane(each) for each in kinds], 2)
    if at.factors:
        yield at.factors, factors * (256 if scheme.values == "e4m3" else 128 if scheme.steps == "e4m3" else 1)


def _lane_words(string: Tensor, bits: int, count: int) -> Tensor:
    """`count` bytes or nibbles down each column -> uint8 [strip, count, g, the bytes of a lane's 8 columns]."""
    if bits == 8:
        return _by_lane(string).flatten(3)
    nibbles = _by_lane(torch.stack([string & 15, string >> 4], 1).flatten(0, 1)[:count]).transpose(3, 4).flatten(3)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4

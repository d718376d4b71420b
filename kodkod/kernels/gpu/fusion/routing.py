"""The first launch of a layer's experts: each row chooses its own, and its inputs are written as they want them.

Pick `row * active + slot` is a row's use of its slot-th best expert. Inputs and sums lie in that order, and nothing is
moved to group them: a block only lists its picks. Picks join their expert's list in the order that their programs
happen to run. That changes no result, since a product computes each pick of a block apart and in the same way.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.fusion.expert_epilogue import emit_for
from kodkod.kernels.gpu.fusion.primitives import is_last
from kodkod.kernels.ops.experts import LEAST_SUM

_TAKEN = tl.constexpr(-(2**31))  # below every key
_WIDE_TAKEN = tl.constexpr(-(2**63) + 1)
_LEAST_SUM = tl.constexpr(LEAST_SUM)


class Picks(NamedTuple):
    experts: Tensor  # int32 [picks]: counted from the first that is held, or -1 for one that is not
    weights: Tensor  # float32 [picks]
    lists: Tensor  # int32 [held, rows]: each expert's picks. A lone row has no use for it
    blocks: Tensor  # int32 [blocks, 4]: an expert, a start in the lists, and a length, which is 0 for a spare block


@triton.jit
def own_block(picks):
    """The expert, start and length of the block that is this program's first index."""
    entry = picks.blocks + 4 * tl.program_id(0)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def member(picks, block, index, rows):
    """A block's index-th picks. Those past its end repeat the last."""
    place = block[1] + tl.minimum(index, block[2] - 1)
    return tl.load(picks.lists + place, tl.zeros_like(place) + rows > 1, other=place)


@triton.jit
def _ordered(bits):
    """Converts between the sign-extended bits of FP16 numbers and integers of the same order, either way."""
    return bits ^ ((bits >> 15) & 0x7FFF)


@triton.jit
def _choose(scores, slot, TOTAL: tl.constexpr, ACTIVE: tl.constexpr, NORMALISED: tl.constexpr):
    """Each slot's expert and weight. A key is a score above its index, so keys differ even if scores are NaN."""
    index = tl.arange(0, triton.next_power_of_2(TOTAL))
    score = tl.load(scores + index, index < TOTAL, other=-float("inf"))
    bits = tl.where(score == 0, 0, score.to(tl.int16, bitcast=True).to(tl.int32))  # -0 ties with 0
    keys = tl.where(index < TOTAL, (_ordered(bits) << 16) | (0xFFFF - index), _TAKEN)
    chosen = tl.zeros_like(slot)
    for place in tl.static_range(ACTIVE):
        best = tl.max(keys, 0)
        keys, chosen = tl.where(keys == best, _TAKEN, keys), tl.where(slot >= place, best, chosen)
    values = _ordered(chosen >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    top = tl.max(values, 0)
    exponentials = tl.exp(values - top)
    counted = tl.where(slot < ACTIVE, exponentials, 0.0) if NORMALISED else tl.exp(score.to(tl.float32) - top)
    return 0xFFFF - (chosen & 0xFFFF), exponentials / tl.sum(counted, 0)


@triton.jit
def _keys(merits, index, present):
    """float32 merits above their indices, as int64 numbers of the same order."""
    bits = tl.where(merits == 0, 0, merits.to(tl.int32, bitcast=True))
    return tl.where(present, ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32) | (0xFFFF - index), _WIDE_TAKEN)


@triton.jit
def _merits_of(keys):
    bits = (keys >> 32).to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _in_best_groups(keys, GROUPS: tl.constexpr, KEPT: tl.constexpr):
    """Takes away the keys [groups, experts in one] of all but the groups whose best two are best."""
    group, best = tl.arange(0, keys.shape[0])[:, None], tl.max(keys, 1, keep_dims=True)
    second = tl.max(tl.where(keys == best, _WIDE_TAKEN, keys), 1, keep_dims=True)
    waiting = _keys(_merits_of(best) + _merits_of(second), group, group < GROUPS)
    for _ in range(KEPT):
        waiting = tl.where(waiting == tl.max(waiting, 0, keep_dims=True), _WIDE_TAKEN, waiting)
    return tl.where(waiting == _WIDE_TAKEN, keys, _WIDE_TAKEN)


@triton.jit
def _weight_of(score, top, divisor, SIGMOID: tl.constexpr):
    return 1.0 / (1.0 + tl.exp(tl.where(score < -80.0, 80.0, -score))) if SIGMOID else tl.exp(score - top) / divisor


@triton.jit
def _choose_by_weights(
    scores,
    table,
    slot,
    TOTAL: tl.constexpr,
    ACTIVE: tl.constexpr,
    NORMALISED: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
):
    """`_choose` for any routing, with its `Routing.table`, and for scores in FP32 too."""
    group = tl.arange(0, triton.next_power_of_2(GROUPS))[:, None]
    within = tl.arange(0, triton.next_power_of_2(TOTAL // GROUPS))[None, :]
    index, present = group * (TOTAL // GROUPS) + within, (group < GROUPS) & (within < TOTAL // GROUPS)
    score = tl.load(scores + index, present, other=-float("inf")).to(tl.float32)
    top = 0.0 if SIGMOID else tl.max(score)
    divisor = 1.0 if SIGMOID else tl.sum(tl.exp(score - top))
    keys = _keys(_weight_of(score, top, divisor, SIGMOID) + tl.load(table + index, present, other=0.0), index, present)
    if KEPT < GROUPS:
        keys = _in_best_groups(keys, GROUPS, KEPT)
    keys, expert = tl.reshape(keys, (keys.numel,)), tl.zeros_like(slot)
    for place in range(ACTIVE):
        best = tl.max(keys, 0)
        keys = tl.where(keys == best, _WIDE_TAKEN, keys)
        expert = tl.where(slot >= place, 0xFFFF - (best & 0xFFFF).to(tl.int32), expert)
    weight = _weight_of(tl.load(scores + expert).to(tl.float32), top, divisor, SIGMOID)
    if NORMALISED:
        weight /= tl.sum(tl.where(slot < ACTIVE, weight, 0.0), 0) + _LEAST_SUM
    return expert, weight * tl.load(table + TOTAL + expert)


@triton.jit
def _set_blocks(picks, index, expert, start, length, mask):
    tl.store(picks.blocks + 4 * index, expert, mask)
    tl.store(picks.blocks + 4 * index + 1, start, mask)
    tl.store(picks.blocks + 4 * index + 2, length, mask)


@triton.jit
def _cut_lists(picks, lengths, rows, block_picks, blocks, TOTAL: tl.constexpr):
    """Cuts the lists into blocks. An expert's are neighbours, so that all but one find its weights in the L2 cache."""
    expert = tl.arange(0, triton.next_power_of_2(TOTAL))
    length = tl.load(lengths + expert, expert < TOTAL, other=0, cache_modifier=".cg")
    count = tl.cdiv(length, block_picks)
    first = tl.cumsum(count, 0) - count
    for index in range(tl.max(count, 0)):
        done = index * block_picks
        left = tl.minimum(length - done, block_picks)
        _set_blocks(picks, first + index, expert, expert * rows + done, left, left > 0)
    for start in range(tl.sum(count, 0), blocks, 128):
        spare = start + tl.arange(0, 128)
        _set_blocks(picks, spare, 0, 0, 0, spare < blocks)
    tl.debug_barrier()  # every warp has read the lengths
    tl.store(lengths + expert, 0, expert < TOTAL)


@triton.jit(do_not_specialize=["score_stride", "first_held", "held", "block_picks", "blocks"])
def route_rows(
    x,
    scores,
    table,
    picks,
    input_buffers,
    counters,
    width,
    score_stride,
    first_held,
    held,
    block_picks,
    blocks,
    TOTAL: tl.constexpr,
    ACTIVE: tl.constexpr,
    NORMALISED: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    ALIKE: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """counters: int32 [TOTAL + 1], each list's length and then a ticket; a launch leaves them at zero. If all experts
    want their inputs ALIKE, the input buffers have a row for each row, and otherwise for each pick. `table` is empty
    for a plain routing of FP16 scores. Grid: rows, blocks of columns."""
    row, rows, first = tl.program_id(0), tl.num_programs(0), tl.program_id(1) * COLUMNS
    n = first + tl.arange(0, COLUMNS)[None, :]
    values = tl.load(x + row.to(tl.int64) * width + n, n < width, other=0.0).to(tl.float32)
    if ALIKE:
        emit_for(input_buffers, 0, values, width, row + tl.zeros((1, 1), tl.int32), first)
    if not ALIKE or first == 0:
        slot = tl.arange(0, triton.next_power_of_2(ACTIVE))  # spare slots repeat the last
        pick = row * ACTIVE + tl.minimum(slot, ACTIVE - 1)
        own = scores + row.to(tl.int64) * score_stride
        if len(table) > 0:
            expert, weight = _choose_by_weights(own, table[0], slot, TOTAL, ACTIVE, NORMALISED, SIGMOID, GROUPS, KEPT)
        else:
            expert, weight = _choose(own, slot, TOTAL, ACTIVE, NORMALISED)
        here = (expert >= first_held) & (expert < first_held + held) & (slot < ACTIVE)
        expert = tl.minimum(tl.maximum(expert - first_held, 0), held - 1)
        if not ALIKE:
            emit_for(
                input_buffers,
                expert[:, None],
                tl.broadcast_to(values, (slot.numel, COLUMNS)),
                width,
                pick[:, None],
                first,
            )
        if first == 0:
            tl.store(picks.experts + pick, tl.where(here, expert, -1), slot < ACTIVE)
            tl.store(picks.weights + pick, weight, slot < ACTIVE)
            if rows == 1:
                _set_blocks(picks, slot, expert, slot, here.to(tl.int32), slot < ACTIVE)
            else:
                place = tl.atomic_add(counters + expert, 1, here, sem="relaxed", scope="gpu")
                tl.store(picks.lists + expert * rows + place, pick, here)
                if is_last(counters + TOTAL, rows):
                    tl.store(counters + TOTAL, 0)
                    _cut_lists(picks, counters, rows, block_picks, blocks, TOTAL)

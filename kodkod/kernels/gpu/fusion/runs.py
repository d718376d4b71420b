"""How decode attention cuts up contexts, and which rows read one together.

A row's splits follow from its own length and their number alone. A lone step (see `ops.alike`) takes the number that
one row would, so a draft moves no boundary. Any other takes as few as fill the card. One graph serves both, so the
kernels tell them apart.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.ops.alike import ALIKE_ROWS
from kodkod.kernels.ops.attention import PagedStep

_ROWS = tl.constexpr(ALIKE_ROWS)


class Runs(NamedTuple):
    """A step's decode rows. Kernels take these as separate arguments, all in `do_not_specialize`."""

    lengths: Tensor
    depths: Tensor
    known: int  # how many of `depths` may be read. The others count as 0
    lone_splits: int  # the room that each row and head has for partial results
    batch_splits: int

    @classmethod
    def of(cls, step: PagedStep, lone_splits: int, batch_splits: int) -> "Runs":
        depths, known = (step.lengths, 0) if step.depths is None else (step.depths, step.decodes)
        if step.decodes > ALIKE_ROWS:
            return cls(step.lengths, depths, known, batch_splits, batch_splits)
        return cls(step.lengths, depths, known, lone_splits, min(batch_splits, lone_splits))


@triton.jit
def count_splits(runs, rows):
    """Padding has a length of 1, so a step is lone if no longer row but the first begins a run."""
    lengths, depths, known, lone_splits, batch_splits = runs
    row = tl.arange(0, _ROWS)
    longer = tl.load(lengths + row, (row > 0) & (row < rows), other=1) > 1
    others = longer & (tl.load(depths + row, row < known, other=0) == 0)
    return tl.where(tl.max(others.to(tl.int32), 0) > 0, batch_splits, lone_splits)


@triton.jit
def tiles_of_split(length, window, splits):
    """Once a window is full, this no longer depends on where in a KV tile it begins."""
    return tl.cdiv(tl.minimum((length + 31) // 32, (window + 62) // 32), splits)


@triton.jit
def split_tokens(length, window, splits, split):
    """A split's first token and its end, which is no later if it is empty. Neither falls as `length` grows."""
    visible, share = tl.maximum(length - window, 0), tiles_of_split(length, window, splits)
    first = visible // 32 + split * share
    return tl.maximum(32 * first, visible), tl.minimum(32 * (first + share), length)


@triton.jit
def find_group(runs, row, window, splits):
    """The rows that read a cache together with this one: the first, its length, and their count. They are its run,
    cut after every ALIKE_ROWS, and wherever splits grow by a KV tile, which moves them all."""
    lengths, depths, known, _, _ = runs
    depth, length = tl.load(depths + row, row < known, other=0), tl.load(lengths + row)
    offset = tl.arange(0, 2 * _ROWS) - _ROWS
    follows = tl.load(depths + row + offset, (offset > 0) & (row + offset < known), other=0) == depth + offset
    together = ((offset <= 0) | follows) & ((depth % _ROWS + offset).to(tl.uint32) < _ROWS)
    together &= tiles_of_split(length + offset, window, splits) == tiles_of_split(length, window, splits)
    counts = tl.sum(tl.where(together, tl.where(offset < 0, 0x101, 1), 0), 0)  # all of them, and those before
    return row - (counts >> 8), length - (counts >> 8), counts & 255

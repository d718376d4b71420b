"""Groups of rows that share a scale: making them regular for the kernels, and dealing them out to ranks."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.checkpoint.reader import Index
from kodkod.engine.formats.stored import LayerTensors
from kodkod.kernels.ops.bits import pack, unpack
from kodkod.kernels.ops.weights import Section

LARGEST_GROUP = 32768


def regular_sections(widths: Sequence[int], sizes: Sequence[int]) -> tuple[tuple[Section, ...], list[int]]:
    """Splits groups, given by bit width and rows (a multiple of 16), into sections of one width and group size. Also
    returns the source of each new group. Where sizes vary within a width, groups are cut and scales repeat."""
    sections, sources = [], []
    for bits, members in itertools.groupby(range(len(widths)), key=widths.__getitem__):
        groups = list(members)
        size = min([LARGEST_GROUP] + [sizes[group] & -sizes[group] for group in groups[:-1]])
        sections.append(Section(bits, sum(sizes[group] for group in groups), size))
        sources += [group for group in groups for _ in range(0, sizes[group], size)]
    return tuple(sections), sources


def deal_rows(widths: Sequence[int], sizes: Sequence[int], counts: Sequence[int], rank: int) -> Tensor:
    """The `counts[rank]` stored rows that a rank gets, of groups with these bit widths and sizes.

    A converter gives the first rows the most bits, so runs of rows would leave the first rank the most bytes. Dealt
    in turn, every rank gets its share of every width. Large groups go first, and the small ones make the counts
    exact; a group is cut in two only if none is left that does.
    """
    assert sum(sizes) == sum(counts)
    starts = list(itertools.accumulate(sizes, initial=0))
    sections = list(itertools.accumulate((a != b for a, b in itertools.pairwise(widths)), initial=0))
    lacking, own = list(counts), []
    for group in sorted(range(len(sizes)), key=lambda group: -sizes[group]):
        start, stop = starts[group], starts[group + 1]
        while start < stop:
            taker = max(range(len(counts)), key=lambda r: (lacking[r] >= stop - start, lacking[r] / counts[r]))
            rows = min(lacking[taker], stop - start)
            if taker == rank:
                own.append((sections[group], -rows, start))  # only the last group of a section may be short
            lacking[taker] -= rows
            start += rows
    return torch.cat([torch.arange(start, start - negated) for _, negated, start in sorted(own)])


def sort_rows(group_of: Tensor) -> tuple[Tensor, Tensor, list[int]]:
    """Brings each group's inputs together, padded to 16 rows and the whole to 32. Returns the input in each stored
    row (-1 for padding), the groups that have any, and their rows."""
    ranked, inputs = group_of.sort(stable=True)
    groups, counts = torch.unique_consecutive(ranked, return_counts=True)
    sizes = (counts + 15) // 16 * 16
    sizes[-1] += sizes.sum() % 32
    padding_before = (sizes - counts).cumsum(0) - (sizes - counts)
    order = torch.full((int(sizes.sum()),), -1, dtype=torch.int32)
    order[torch.arange(len(inputs)) + padding_before.repeat_interleave(counts)] = inputs.int()
    return order, groups, sizes.tolist()


def deal_inputs(group_of: Tensor, counts: Sequence[int], rank: int) -> Tensor:
    """The inputs that a rank can hold without sharing groups with another."""
    ranked, inputs = group_of.sort(stable=True)
    sizes = torch.unique_consecutive(ranked, return_counts=True)[1].tolist()
    return inputs[deal_rows([4] * len(sizes), sizes, counts, rank)]


def read_nibbles(layer: LayerTensors, suffix: str, groups: Tensor, columns: Index) -> Tensor:
    """Reads part of a table of 4-bit numbers by group and column, as int32 [len(groups), columns / 8]."""
    if isinstance(columns, slice):
        return layer.read_part(suffix, groups, slice(columns.start // 8, columns.stop // 8))
    picked = unpack(layer.read_part(suffix, groups), 4, dim=1)[:, columns]
    return pack(F.pad(picked, (0, -len(columns) % 32)), 4)[:, : len(columns) // 8].contiguous()

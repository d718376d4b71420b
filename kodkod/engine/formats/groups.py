"""From groups of any size to the regular ones that kernels can address with a shift."""

import itertools
from collections.abc import Sequence

from kodkod.kernels.weights import Section

_LARGEST_GROUP = 32768


def regular_sections(widths: Sequence[int], sizes: Sequence[int]) -> tuple[tuple[Section, ...], list[int]]:
    """Takes each group's bit width and its rows, a multiple of 16. Returns the sections, and which of the given
    groups each of their groups is. Where sizes vary within a width, groups are cut up and their scales repeat."""
    sections, sources = [], []
    for bits, members in itertools.groupby(range(len(widths)), key=widths.__getitem__):
        groups = list(members)
        size = min([_LARGEST_GROUP] + [sizes[group] & -sizes[group] for group in groups[:-1]])
        sections.append(Section(bits, sum(sizes[group] for group in groups), size))
        sources += [group for group in groups for _ in range(0, sizes[group], size)]
    return tuple(sections), sources

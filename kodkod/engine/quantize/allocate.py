"""Chooses the width of every group so that the model meets a target size."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from kodkod.engine.layers.specs import Matrix
from kodkod.engine.quantize.exl2 import ALIGNMENT, WIDTHS, Group, stored_bits
from kodkod.engine.quantize.survey import Survey
from kodkod.errors import KodkodError

TOLERANCE = 0.05  # bits per weight

# For each head_bits: a wider width, and the share of the head's inputs that get it.
HEAD_MIXES = {2: (4, 0.3), 3: (4, 0.15), 4: (6, 0.15), 5: (6, 0.15), 6: (8, 0.15), 8: (8, 0.0)}

_GROUP_ROWS = (32, 64, 128)
_WIDER = dict(pairwise(WIDTHS))
_ERROR = {2: 0.115, 3: 0.031, 4: 0.0078, 5: 0.002, 6: 0.0005, 8: 0.00003}  # squared, relative, on Gaussian weights


def choose_group_rows(matrices: Sequence[Matrix], bits: float) -> int:
    """The smallest groups that the target can afford. Refuses a target that even the largest cannot reach."""
    for rows in _GROUP_ROWS:
        least = bits_per_weight(matrices, [_narrowest(matrix, rows) for matrix in matrices])
        if least <= bits:
            return rows
    if least > bits + TOLERANCE:
        raise KodkodError(
            f"With its scales and permutations, this model cannot be smaller than {least:.2f} bits per weight in "
            f"EXL2. Ask for {math.ceil(least * 10) / 10} or more."
        )
    return rows


def allocate(surveys: Sequence[Survey], bits: float, group_rows: int) -> list[list[Group]]:
    """Start every group at 2 bits, then keep widening the one that saves the most error for its cost."""
    matrices = [survey.matrix for survey in surveys]
    layouts = [_narrowest(matrix, group_rows) for matrix in matrices]
    spare = (bits - bits_per_weight(matrices, layouts)) * _weights(matrices)
    per_weight = [
        [float(part.mean()) / survey.matrix.out_features for part in survey.sensitivity.split(group_rows)]
        for survey in surveys
    ]

    def offer(matrix: int, index: int) -> tuple[float, int, int]:
        width = layouts[matrix][index].bits
        gain = per_weight[matrix][index] * (_ERROR[width] - _ERROR[_WIDER[width]]) / (_WIDER[width] - width)
        return -gain, matrix, index

    # The format wants widths that never rise along a matrix, so a group may widen only behind a wider one.
    def can_widen(layout: list[Group], index: int) -> bool:
        return index < len(layout) and layout[index].bits < (layout[index - 1].bits if index else WIDTHS[-1])

    offers = sorted(offer(matrix, 0) for matrix in range(len(layouts)))
    while offers:
        _, matrix, index = heapq.heappop(offers)
        layout, outputs = layouts[matrix], matrices[matrix].out_features
        old, new = layout[index], replace(layout[index], bits=_WIDER[layout[index].bits])
        if (cost := stored_bits(new, outputs) - stored_bits(old, outputs)) > 2 * spare:
            continue
        spare -= cost
        layout[index] = new
        if can_widen(layout, index):
            heapq.heappush(offers, offer(matrix, index))
        if can_widen(layout, index + 1) and layout[index + 1].bits == old.bits:
            heapq.heappush(offers, offer(matrix, index + 1))
    return layouts


def head_layout(head: Matrix, head_bits: int) -> list[Group]:
    wide, share = HEAD_MIXES[head_bits]
    count = head.in_features // ALIGNMENT
    return [Group(ALIGNMENT, wide if index < share * count else head_bits) for index in range(count)]


def bits_per_weight(matrices: Sequence[Matrix], layouts: Sequence[list[Group]]) -> float:
    pairs = zip(matrices, layouts, strict=True)
    return sum(stored_bits(group, matrix.out_features) for matrix, layout in pairs for group in layout) / _weights(
        matrices
    )


def _weights(matrices: Sequence[Matrix]) -> int:
    return sum(matrix.in_features * matrix.out_features for matrix in matrices)


def _narrowest(matrix: Matrix, rows: int) -> list[Group]:
    return [Group(min(rows, matrix.in_features - start), WIDTHS[0]) for start in range(0, matrix.in_features, rows)]

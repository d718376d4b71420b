"""How evenly a launch's equal programs load a card, and into how many parts to cut work so that they do."""

from collections.abc import Sequence

from kodkod.system.units import ceil_div

EVEN = 1.15
"""The `imbalance` that counts as even."""


def imbalance(programs: int, places: int) -> float:
    """The busiest place's programs, over the mean."""
    return ceil_div(programs, places) * places / programs


def even_parts(units: int, places: int, choices: Sequence[int], limit: float = EVEN) -> int:
    """The first of `choices` that cuts `units` into programs with an imbalance within `limit`, or else the best."""
    return min(choices, key=lambda parts: max(imbalance(units * parts, places), limit))

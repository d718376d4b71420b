"""Advice for an architecture that is not known."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

_MOST, _SAME_START, _ALIKE = 3, 3, 0.7


def nearest_families(name: str, known: Iterable[str]) -> str:
    """A sentence with the few `known` names that are most like `name`, and where to find the others."""
    own, ranked = _stem(name), []
    for stem, each in {_stem(each): each for each in reversed(list(known))}.items():
        start = max(length for length in range(len(stem) + 1) if own.startswith(stem[:length]))
        likeness = SequenceMatcher(None, own, stem).ratio()
        if start >= _SAME_START or likeness >= _ALIKE:
            ranked.append((-start, -likeness, each))
    advice = "Use a family that docs/reference/models.md lists."
    nearest = [each for *_, each in sorted(ranked)[:_MOST]]
    return f"{advice} The nearest by name: {', '.join(nearest)}." if nearest else advice


def _stem(name: str) -> str:
    """Without the task, which most names share."""
    return re.sub(r"[^a-z0-9]", "", name[:80].partition("For")[0].lower())

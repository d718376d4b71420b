"""How likely a guess is to be right, by the run of right ones that it continues."""

import math
from collections.abc import Callable

LONGEST_RUN = 31
"""Longer runs are taken to be as good as this one."""

_PRIOR_WEIGHT = 3.0  # in guesses
_SHARED_HALF_LIFE, _OWN_HALF_LIFE = 512, 128  # in tokens


def _kind(run: int) -> int:
    return int(2 * math.log2(min(run, LONGEST_RUN) + 1))


class Acceptance:
    """Acceptance rates that start at `prior(run)`, and return to it as what they have seen grows old. So a kind of
    guess that was given up is tried again."""

    def __init__(self, prior: Callable[[int], float], shared: "Acceptance | None" = None) -> None:
        self._prior, self._shared = prior, shared
        self._hits = [0.0] * (_kind(LONGEST_RUN) + 1)
        self._tries = list(self._hits)

    def for_reply(self) -> "Acceptance":
        """One reply's rates. They start from these, and add to them."""
        return Acceptance(self.rate, self)

    def rate(self, run: int) -> float:
        kind = _kind(run)
        return (self._hits[kind] + _PRIOR_WEIGHT * self._prior(run)) / (self._tries[kind] + _PRIOR_WEIGHT)

    def record(self, run: int, hit: bool) -> None:
        self._hits[_kind(run)] += hit
        self._tries[_kind(run)] += 1
        if self._shared is not None:
            self._shared.record(run, hit)

    def age(self, tokens: int) -> None:
        kept = 0.5 ** (tokens / (_SHARED_HALF_LIFE if self._shared is None else _OWN_HALF_LIFE))
        self._hits = [kept * count for count in self._hits]
        self._tries = [kept * count for count in self._tries]
        if self._shared is not None:
            self._shared.age(tokens)

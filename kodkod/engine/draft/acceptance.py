"""How likely a guess is to be right, by the run of right ones that it continues."""

import math
from collections.abc import Callable

LONGEST_RUN = 31
"""Longer runs are taken to be as good as this one."""

_PRIOR_WEIGHT = 3.0  # in guesses
_SHARED_HALF_LIFE, _OWN_HALF_LIFE = 512, 128  # in tokens
_AGED_TOGETHER = 8  # tokens
_KINDS = [int(2 * math.log2(run + 1)) for run in range(LONGEST_RUN + 1)]


def _kind(run: int) -> int:
    return _KINDS[min(run, LONGEST_RUN)]


class Acceptance:
    """Acceptance rates that start at `prior(run)`, and return to it as what they have seen grows old. So a kind of
    guess that was given up is tried again."""

    def __init__(
        self,
        prior: Callable[[int], float],
        weight: float = _PRIOR_WEIGHT,
        shared: "Acceptance | None" = None,
        half_life: int = _SHARED_HALF_LIFE,
    ) -> None:
        self._prior, self._weight, self._shared, self._half_life = prior, weight, shared, half_life
        self._hits = [0.0] * (_KINDS[-1] + 1)
        self._tries = list(self._hits)
        self._unaged = 0

    def for_reply(self, isolated: bool) -> "Acceptance":
        """One reply's rates. They start from these and add to them, unless the reply is `isolated` from all others."""
        if isolated:
            return Acceptance(self._prior, self._weight, None, _OWN_HALF_LIFE)
        return Acceptance(self.rate, self._weight, self, _OWN_HALF_LIFE)

    def rate(self, run: int) -> float:
        kind = _kind(run)
        return (self._hits[kind] + self._weight * self._prior(run)) / (self._tries[kind] + self._weight)

    def record(self, run: int, hit: bool) -> None:
        self._hits[_kind(run)] += hit
        self._tries[_kind(run)] += 1
        if self._shared is not None:
            self._shared.record(run, hit)

    def age(self, tokens: int) -> None:
        self._unaged += tokens
        if self._unaged < _AGED_TOGETHER:
            return
        tokens, self._unaged = self._unaged, 0
        kept = 0.5 ** (tokens / self._half_life)
        self._hits = [kept * count for count in self._hits]
        self._tries = [kept * count for count in self._tries]
        if self._shared is not None:
            self._shared.age(tokens)

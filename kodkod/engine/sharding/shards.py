"""How heads, experts, features and tokens are divided between the ranks that share each layer. Arithmetic only."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from kodkod.errors import KodkodError
from kodkod.system.units import ceil_div, counted

_UNITS = (128, 64, 32, 16, 8)  # the kernels work best on multiples of the first


@dataclass(frozen=True)
class Shard:
    """A rank, and the fraction of every layer that each rank holds."""

    rank: int = 0
    fractions: tuple[float, ...] = (1.0,)  # of every rank; they add up to 1

    @property
    def ranks(self) -> int:
        return len(self.fractions)


class Sharder:
    """Shards one layer after another. What a rank is short of in one layer, it gets in a later one, so that three ranks
    hold 8 heads as 3, 3 and 2 in turn, and a third of the whole each."""

    def __init__(self, shard: Shard) -> None:
        self.rank, self.ranks, self._fractions = shard.rank, shard.ranks, shard.fractions
        self._owed: dict[str, list[float]] = {}
        self.dealt: dict[str, tuple[range, ...]] = {}
        """The heads of each layer so far, by the name of its keys' matrix, for later layers that read its cache."""

    def features(self, kind: str, width: int, best: int = 1, least: int = _UNITS[-1]) -> tuple[range, ...]:
        """A run of features for each rank. Runs end on multiples of `least`, and of `best` if every rank gets one."""
        units = [unit for unit in _UNITS if unit >= least and ceil_div(width, unit) >= self.ranks]
        if not units:
            raise self._too_many(f"its {kind} has only {width} features")
        unit = best if best in units else next((u for u in units if width // u >= 4 * self.ranks), units[-1])
        owed = self._owe(kind, width)
        return self._settle(kind, _runs(_apportion(owed, width, unit), unit, 0, width), unit)

    def experts(self, count: int) -> tuple[range, ...]:
        """A run of whole experts for each rank."""
        if count < self.ranks:
            raise self._too_many(f"its layers have only {counted(count, 'expert')}")
        return self._settle("experts", _runs(_apportion(self._owe("experts", count), count, 1), 1, 0, count), 1)

    def heads(self, heads: int, kv_heads: int, head_dim: int, best: int = 1) -> tuple[range, ...]:
        """Each rank's query heads: those of whole KV heads or, with more ranks than KV heads, part of one's."""
        if heads < self.ranks:
            raise self._too_many(f"it has only {counted(heads, 'attention head')}")
        owed, group = self._owe("heads", heads), heads // kv_heads
        if kv_heads >= self.ranks:
            together = best // math.gcd(best, head_dim)  # KV heads that end on a multiple of `best`
            unit = group * (together if kv_heads % together == 0 and kv_heads // together >= 2 * self.ranks else 1)
            return self._settle("heads", _runs(_apportion(owed, heads, unit), unit, 0, heads), unit)
        runs: list[range] = []
        for head in range(kv_heads):
            first, later = len(runs), kv_heads - 1 - head
            left = self.ranks - first
            takers = range(max(1, left - later * group), min(group, left - later) + 1)
            count = min(takers, key=lambda count: abs(sum(owed[: first + count]) - group * (head + 1)))
            runs += _runs(_apportion(owed[first : first + count], group, 1), 1, head * group, heads)
        return self._settle("heads", tuple(runs), group)

    def _owe(self, kind: str, width: int) -> list[float]:
        before = self._owed.get(kind, [0.0] * self.ranks)
        self._owed[kind] = [owed + width * fraction for owed, fraction in zip(before, self._fractions, strict=True)]
        return self._owed[kind]

    def _settle(self, kind: str, runs: tuple[range, ...], unit: int) -> tuple[range, ...]:
        # A debt that can never be paid, as when a rank's fraction is less than a unit, must not grow.
        left = (owed - len(run) for owed, run in zip(self._owed[kind], runs, strict=True))
        self._owed[kind] = [min(max(owed, -unit), unit) for owed in left]
        return runs

    def _too_many(self, reason: str) -> KodkodError:
        return KodkodError(
            f"This model cannot be shared between {self.ranks} devices, since {reason}. "
            "Name fewer under devices, or turn tensor_parallel off."
        )


def features_of(heads: range, dim: int, first: int = 0) -> range:
    """The features of a run of heads, where head 0 starts at feature `first`."""
    return range(first + heads.start * dim, first + heads.stop * dim)


def _apportion(owed: Sequence[float], width: int, unit: int) -> list[int]:
    """The number of units for each rank: at least one, and together enough for `width`."""
    ranks, total = range(len(owed)), ceil_div(width, unit)
    counts = [max(int(share // unit), 1) for share in owed]
    while (lacking := total - sum(counts)) != 0:
        short = [share - count * unit for share, count in zip(owed, counts, strict=True)]
        if lacking > 0:
            counts[max(ranks, key=short.__getitem__)] += 1
        else:
            counts[min((rank for rank in ranks if counts[rank] > 1), key=short.__getitem__)] -= 1
    return counts


def _runs(counts: Sequence[int], unit: int, start: int, end: int) -> tuple[range, ...]:
    edges = itertools.accumulate((count * unit for count in counts), initial=start)
    return tuple(range(first, min(stop, end)) for first, stop in itertools.pairwise(edges))

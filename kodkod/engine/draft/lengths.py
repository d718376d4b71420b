"""Shares a step's rows among its sequences' guesses, so that it gives the most tokens a second."""

import itertools
import operator
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from kodkod.engine.schedule.sequence import Sequence

_HOPELESS = 0.02  # a guess with less chance of being reached and accepted is not considered

Reach = Mapping[Sequence, list[float]]
"""For each token that a sequence could draft, the chance that it and all before it are accepted."""


class Choice(NamedTuple):
    lengths: Counter[Sequence]
    size: int  # their sum
    tokens: float  # that the step is expected to give
    speed: float  # against a plain step


def reach_of(chances: Iterable[float], most: int) -> list[float]:
    reach = itertools.accumulate(itertools.islice(chances, max(most, 0)), operator.mul)
    return list(itertools.takewhile(_HOPELESS.__le__, reach))


def in_turns(lengths: Mapping[Sequence, int], room: int) -> Counter[Sequence]:
    """Give each sequence a row in turn, up to its length, while there is room."""
    turns = [(depth, sequence) for sequence, length in lengths.items() for depth in range(length)]
    return Counter(sequence for _, sequence in sorted(turns, key=operator.itemgetter(0))[:room])


def fastest(reach: Reach, curve: list[float], guessing: float, whole: Collection[int]) -> Choice:
    """The best lengths, if a step of each size takes `curve` and `guessing`. Both are in plain steps.

    Kernels and graphs take rows in fours, and a CPU must record each number of rows. So few other sizes are tried: the
    largest for a batch, and the `whole` ones for one sequence.
    """
    guesses = [(chance, sequence) for sequence, chances in reach.items() for chance in chances]
    guesses = sorted(guesses, key=operator.itemgetter(0), reverse=True)[: len(curve) - 1]
    count, most = len(reach), len(guesses)
    tokens = list(itertools.accumulate((chance for chance, _ in guesses), initial=float(count)))
    others = whole if count == 1 else (most,)
    sizes = [at for at in range(most + 1) if not at or count + at < 4 or (count + at) % 4 == 0 or at in others]
    speeds = {size: tokens[size] / count / (curve[size] + guessing) for size in sizes}
    size = max(speeds, key=speeds.__getitem__)
    return Choice(Counter(sequence for _, sequence in guesses[:size]), size, tokens[size], speeds[size])

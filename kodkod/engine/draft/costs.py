"""What drafted tokens add to a step's time, as measured while serving.

A drafted step is only ever compared with plain steps from just before it. So the figures hold when the context grows,
or another program takes some of the machine. `fixed_curve` stands in for them where no clock may have a say.
"""

import itertools
import statistics
from collections import deque
from dataclasses import dataclass, field

_PLAIN_STEPS = 3  # whose median is the reference
_FRESH = 24  # steps for which a reference lasts
_OVERDUE = 128  # steps without a measurement, after which plain steps are taken for one
_MOST_PATIENCE = 4  # times as many, where drafts gain so much that plain steps are dear
_DRIFT = 1.25  # contexts that differ by more, beyond `_SHORT` tokens, do not compare
_SHORT = 512
_KEPT_RATIOS = 7
_LIFE = 16  # times the square of a size's number of ratios: the steps for which they are fully trusted
_FIRST_GUESS = 0.05  # of a plain step, for each drafted token
# Sizes that are not measured get a hopeful figure, so that they are tried. These are the powers by which the extra time
# is taken to grow between two measured sizes, and beyond the last.
_BETWEEN, _BEYOND = 1.5, 0.75
_FIXED_ROWS = 3  # what a step is taken to cost beside its rows. That is cautious for a GPU, and about right for a CPU
_FIXED_ROWS_OFFLOADED = 0.4  # with experts on the CPU, which reads others for nearly every row


def fixed_curve(sequences: int, most: int, *, offloaded: bool) -> list[float]:
    """Like `StepCosts.curve`, but the same on every machine and at every time."""
    rows = sequences + (_FIXED_ROWS_OFFLOADED if offloaded else _FIXED_ROWS)
    return [1 + size / rows for size in range(most + 1)]


@dataclass
class _Samples:
    values: deque[float]
    step: int = 0  # of the latest
    context: int = 0


@dataclass
class StepCosts:
    """Step times by size, which is a step's drafted tokens. Batches within a power of two share their figures."""

    _step: int = 0
    _measured_at: int = 0
    _plain: dict[int, _Samples] = field(default_factory=dict)  # seconds, by the number of sequences
    _ratios: dict[int, dict[int, _Samples]] = field(default_factory=dict)  # by class of batch, then by size
    _rows_seen: set[int] = field(default_factory=set)

    @property
    def unmeasured_steps(self) -> int:
        return self._step - self._measured_at

    def tick(self) -> None:
        """Count a step that begins."""
        self._step += 1

    def record(self, sequences: int, context: int, size: int, seconds: float, guessing: float = 0.0) -> None:
        """Record the time of a step of decodes, whose sequences had `context` tokens in all. `guessing` is the share
        of a plain step that a draft head took of it."""
        if sequences + size not in self._rows_seen:  # the first of a shape may record, compile or allocate
            self._rows_seen.add(sequences + size)
        elif not size:
            if (plain := self._fresh(sequences, context)) is None:
                plain = self._plain[sequences] = _Samples(deque(maxlen=_PLAIN_STEPS))
            plain.values.append(seconds)
            plain.step, plain.context = self._step, context
        elif reference := self.reference(sequences, context):
            table = self._ratios.setdefault(sequences.bit_length(), {})
            ratios = table.setdefault(size, _Samples(deque(maxlen=_KEPT_RATIOS)))
            ratios.values.append(seconds / reference - guessing)
            ratios.step = self._measured_at = self._step

    def reference(self, sequences: int, context: int) -> float | None:
        """The seconds of a plain step, if enough have just been taken."""
        plain = self._fresh(sequences, context)
        return statistics.median(plain.values) if plain and len(plain.values) == _PLAIN_STEPS else None

    def needs_reference(self, sequences: int, context: int, size: int, speed: float) -> bool:
        """Whether plain steps should come first, so that a step of this size and expected `speed` can be measured."""
        ratios = self._measured(sequences).get(size)
        overdue = self.unmeasured_steps > _OVERDUE * min(speed**2, _MOST_PATIENCE)
        due = ratios is None or self._trust(ratios) < 1 or overdue
        return due and self.reference(sequences, context) is None

    def largest(self, sequences: int) -> int:
        """The largest size to try. Sizes double, which keeps a bad try cheap, and shows where the cost jumps."""
        return max(3, sequences, *(2 * size + 1 for size in self._measured(sequences)))

    def curve(self, sequences: int, most: int, *, fading: bool = True) -> list[float]:
        """A step's time for each size from 0 to `most`, as a multiple of a plain step's."""
        measured = sorted(self._measured(sequences).items())
        points = [(size, _extra(ratios) * (self._trust(ratios) if fading else 1)) for size, ratios in measured]
        if not points:
            return [1 + _FIRST_GUESS * size for size in range(most + 1)]
        extras = [0.0]
        for (left, low), (right, high) in itertools.pairwise([(0, 0.0), *points]):
            extras += [low + (high - low) * ((at + 1) / (right - left)) ** _BETWEEN for at in range(right - left)]
        last, extra = points[-1]
        extras += [extra * (size / last) ** _BEYOND for size in range(last + 1, most + 1)]
        return [1 + extra for extra in extras[: most + 1]]

    def _fresh(self, sequences: int, context: int) -> _Samples | None:
        plain = self._plain.get(sequences)
        if plain is None or self._step - plain.step > _FRESH:
            return None
        return plain if 1 / _DRIFT < (context + _SHORT) / (plain.context + _SHORT) < _DRIFT else None

    def _measured(self, sequences: int) -> dict[int, _Samples]:
        """The sizes that have two ratios or more, since one proves nothing."""
        table = self._ratios.get(sequences.bit_length(), {})
        return {size: ratios for size, ratios in table.items() if len(ratios.values) > 1}

    def _trust(self, ratios: _Samples) -> float:
        """A weight that fades from 1 with age, so an avoided size is tried again: the nearer it came to paying, the
        sooner."""
        return 1 / max((self._step - ratios.step) / (_LIFE * len(ratios.values) ** 2), 1)


def _extra(ratios: _Samples) -> float:
    """The median extra time. Of two ratios the lower counts, since disturbances only add time."""
    return max(statistics.median_low(ratios.values) - 1, 0.0)

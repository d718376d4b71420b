"""Decides, step by step, how many tokens to draft for each sequence."""

import itertools
import logging
import operator
from collections import Counter, deque
from collections.abc import Callable

from kodkod.engine.draft.costs import StepCosts
from kodkod.engine.draft.proposer import Proposer
from kodkod.engine.schedule.plan import StepPlan
from kodkod.engine.schedule.scheduler import Scheduler
from kodkod.engine.schedule.sequence import Sequence
from kodkod.protocol.types import PAGE_SIZE, Drafting

logger = logging.getLogger(__name__)

_WORTHWHILE = 1.03  # the least speed-up that is acted on, since both of its figures are estimates
_HOPELESS = 0.02  # a guess with less chance of being reached and accepted is not considered
_PIPELINE = 2  # with overlap, the plain steps that pass before one takes its usual time
_HORIZON = 256  # tokens that a reply is expected to go on for, or as many as it has if that is more
_CURIOSITY = 0.02  # the share of the time that may go on reading a prompt, only to measure again
_KEPT_READINGS = 16
_REST = 64  # steps without drafts after a step with some has failed


class Drafter:
    """Sets the sequences' drafts. Call `begin` before each step is planned, and `end` when it is over."""

    def __init__(
        self, proposer: Proposer, settings: Drafting, scheduler: Scheduler, overlap: bool, clock: Callable[[], float]
    ) -> None:
        self.proposer = proposer
        self._settings, self._scheduler, self._clock = settings, scheduler, clock
        self._pipeline = _PIPELINE if overlap else 0
        self._costs = StepCosts()
        self._readings: deque[float] = deque(maxlen=_KEPT_READINGS)  # the proposer's seconds for a token of lag
        self._started = 0.0
        self._plain_steps = 0  # in a row, before this one; -1 if this one is not plain
        self._resting = 0.0

    def begin(self, finish: Callable[[], None] | None) -> None:
        """Set the sequences' drafts. A draft follows a token that the host knows, so if one would pay, `finish` is
        called to end the step in flight."""
        self._costs.tick()
        self._started = self._clock()
        self._resting -= 1
        if self._resting >= 0 or not (lengths := self._choose()):
            return
        self._plain_steps = -1
        if finish is not None:
            finish()
            lengths = self._choose()
        try:
            self._propose(lengths)
        except Exception:
            logger.exception("Drafting failed, and is off until the model is loaded again")
            self._resting = float("inf")

    def end(self, plan: StepPlan) -> None:
        seconds = self._clock() - self._started
        size = sum(span.drafted for span in plan.spans)
        decoding = bool(plan.spans) and all(span.end - span.start == 1 + span.drafted for span in plan.spans)
        if decoding and (size or self._plain_steps >= self._pipeline):
            self._costs.record(len(plan.spans), sum(span.start for span in plan.spans), size, seconds)
        self._plain_steps = self._plain_steps + 1 if decoding else 0

    def rest(self) -> None:
        """Pause drafting, since a step with drafts has failed. Its requests may succeed without."""
        self._resting = max(self._resting, _REST)

    def _propose(self, lengths: dict[Sequence, int]) -> None:
        proposer = self.proposer
        if lagging := [sequence for sequence in lengths if proposer.lag(sequence)]:
            started = self._clock()
            if (tokens := proposer.read(lagging)) >= PAGE_SIZE:
                self._readings.append((self._clock() - started) / tokens)
            lengths = {sequence: length for sequence, length in lengths.items() if not proposer.lag(sequence)}
        self._started = self._clock()
        for sequence, draft in proposer.propose(lengths).items():
            sequence.draft = draft

    def _choose(self) -> dict[Sequence, int]:
        """The draft lengths that give the most tokens a second."""
        scheduler = self._scheduler
        ready = [each for each in scheduler.running if each.generated and each.computed >= len(each.tokens) - 1]
        ready = [each for each in ready if each.lead.negative is None]  # guidance needs two rows for each token
        reach = {sequence: self._reach(sequence) for sequence in ready}
        room = scheduler.rows - scheduler.batch_slots
        if not self._settings.dynamic:
            turns = [(depth, sequence) for sequence in ready for depth in range(len(reach[sequence]))]
            return Counter(sequence for _, sequence in sorted(turns, key=operator.itemgetter(0))[:room])
        guesses = [(chance, sequence) for sequence in ready for chance in reach[sequence]]
        if not guesses:
            return {}
        count, context = len(ready), sum(len(sequence.tokens) for sequence in ready)
        guesses = sorted(guesses, key=operator.itemgetter(0), reverse=True)[: min(room, self._costs.largest(count))]
        expected = list(itertools.accumulate((chance for chance, _ in guesses), initial=float(count)))
        curve = self._costs.curve(count, len(guesses))
        speeds = [tokens / count / cost for tokens, cost in zip(expected, curve, strict=True)]
        size = max(self._sizes(count, len(guesses)), key=speeds.__getitem__)
        if speeds[size] < _WORTHWHILE or self._costs.needs_reference(count, context, size):
            return {}
        proven = self._costs.curve(count, size, fading=False)[size]
        saving = max(1 / count - proven / expected[size], 0)  # plain steps, for each token
        lengths = Counter(sequence for _, sequence in guesses[:size])
        return {each: length for each, length in lengths.items() if self._repays(each, saving, count, context)}

    def _sizes(self, count: int, most: int) -> list[int]:
        """The sizes worth trying. Kernels and graphs take rows in fours, and a CPU must record each number of rows."""
        sizes = [size for size in range(most + 1) if not size or count + size < 4 or (count + size) % 4 == 0]
        return [*sizes, most] if count > 1 or most == self._settings.longest else sizes

    def _reach(self, sequence: Sequence) -> list[float]:
        """For each token that could be drafted, the chance that it and all before it are accepted."""
        most = max(min(self._settings.longest, sequence.limit - len(sequence.tokens) - 1), 0)
        chances = itertools.accumulate(itertools.islice(self.proposer.chances(sequence), most), operator.mul)
        return list(itertools.takewhile(_HOPELESS.__le__, chances) if self._settings.dynamic else chances)

    def _repays(self, sequence: Sequence, saving: float, count: int, context: int) -> bool:
        """Whether the rest of the reply is likely to save what the proposer needs to catch up with it."""
        if len(self._readings) < 2 or not (lag := self.proposer.lag(sequence)):  # the first reading may compile
            return True
        horizon = min(max(_HORIZON, sequence.generated), sequence.limit - len(sequence.tokens))
        steps = horizon * saving + _CURIOSITY * self._costs.unmeasured_steps
        return lag * min(self._readings) < steps * (self._costs.reference(count, context) or 0)

"""Decides, step by step, how many tokens to draft for each sequence, and how many a draft head is to guess.

A row's rounding may depend on the step's other rows, so the clock must not decide them for a greedy or seeded request.
Alone, such a request drafts only as many as the model keeps alike. Where that is none, and for several that came
together, lengths follow a *fixed rule*: from nothing but the replies' own tokens.
"""

import itertools
import logging
import sys
from collections import deque
from collections.abc import Callable

from torch import Tensor

from kodkod.engine.draft.combined import HeadAndLookup
from kodkod.engine.draft.costs import StepCosts, fixed_curve
from kodkod.engine.draft.head import DraftHead
from kodkod.engine.draft.lengths import fastest, in_turns, reach_of
from kodkod.engine.draft.ngram import NgramLookup
from kodkod.engine.draft.proposer import Proposer
from kodkod.engine.draft.verify import StepRows
from kodkod.engine.schedule.plan import StepPlan
from kodkod.engine.schedule.scheduler import Scheduler
from kodkod.engine.schedule.sequence import Sequence
from kodkod.protocol.types import PAGE_SIZE, Drafting

logger = logging.getLogger(__name__)

ANY_ROWS = sys.maxsize
"""The `alike_rows` of a model whose rows have the same bits in any step."""

_WORTHWHILE = 1.03  # the least speed-up that is acted on, since both of its figures are estimates
_WORTHWHILE_FIXED = 1.12  # under the fixed rule, where no measurement would show that it has not come true
_PIPELINE = 2  # with overlap, the plain steps that pass before one takes its usual time
_HORIZON = 256  # tokens that a reply is expected to go on for, or as many as it has if that is more
_CURIOSITY = 0.02  # the share of the time that may go on reading a prompt, only to measure again
_LOOKING = 0.01  # the share that may go on looking for drafts in vain
_SAVED = 0.97  # of what is left of that share, from one step to the next
_CALIBRATION = 8  # steps for which a head keeps still at most, so that plain ones can be timed
_FIXED_GUESS = 0.05  # of a plain step, for each guess of a head under the fixed rule
_KEPT_READINGS = 16
_REST = 64  # steps without drafts after a step with some has failed


class Drafter:
    """Sets the sequences' drafts. Call `begin` before each step is planned, `guess` once it is sampled, and `end` when
    it is over. The `source` is a draft model, a draft head beside lookup, or None for lookup alone. An `offloaded`
    model has experts on the CPU."""

    def __init__(
        self,
        source: Proposer | DraftHead | None,
        settings: Drafting,
        scheduler: Scheduler,
        alike_rows: int,
        overlap: bool,
        clock: Callable[[], float],
        *,
        offloaded: bool,
    ) -> None:
        lookup = NgramLookup(settings.match_min)
        self._head = source if isinstance(source, DraftHead) else None
        self._combined = HeadAndLookup(lookup, settings.longest)
        self.proposer = source if isinstance(source, Proposer) else lookup if source is None else self._combined
        depths = self._head.depths if self._head else ()
        self._depths = [depth for depth in depths if depth <= settings.longest] or list(depths[:1])
        self._settings, self._scheduler, self._alike_rows, self._clock = settings, scheduler, alike_rows, clock
        self._pipeline = _PIPELINE if overlap else 0
        self._costs, self._offloaded = StepCosts(), offloaded
        self._readings: deque[float] = deque(maxlen=_KEPT_READINGS)  # the proposer's seconds for a token of lag
        self._arrivals: dict[Sequence, int] = {}  # of the repeatable requests: the steps that had begun before
        self._steps = self._calibrating = 0
        self._started = self._resting = 0.0
        self._plain_steps = 0  # in a row, before this one; -1 if this one is not plain
        self._credit = self._looked = 0.0  # seconds that looking may still take, and that it took in this step
        self._looking = self._fixed = False
        self._room = 0  # for drafted tokens in this step
        self._depth = 0  # of the head's latest block

    def add(self, sequence: Sequence, repeatable: bool) -> None:
        """Take note of a new request. It is `repeatable` if it is greedy, or came with a seed."""
        if repeatable:
            self._arrivals[sequence] = self._steps

    def forget(self, sequence: Sequence) -> None:
        """Drop what is kept of a sequence's tokens, since some were taken back."""
        self.proposer.forget(sequence)
        if self._head is not None:
            self._head.forget(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.forget(sequence)
        self._arrivals.pop(sequence, None)

    def is_lone(self, sequences: list[Sequence | None]) -> bool:
        """Whether these rows are all of one repeatable request."""
        return sequences[0] in self._arrivals and set(sequences) <= {sequences[0], None}

    def begin(self, finish: Callable[[], None] | None) -> None:
        """Set the sequences' drafts. A draft follows a token that the host knows, so if one would pay, `finish` is
        called to end the step in flight."""
        self._costs.tick()
        self._started, self._looked = self._clock(), 0.0
        self._steps, self._resting, self._calibrating = self._steps + 1, self._resting - 1, self._calibrating - 1
        depth, self._depth = self._depth, 0
        self._set_rule()
        timeless = self._fixed or not self._settings.dynamic
        self._looking = self._resting < 0 and (timeless or depth > 0 or self._credit >= 0)
        if not self._looking:
            return
        if finish is not None:
            if not depth and not self._choose(depth):
                return
            finish()
            self._plain_steps = -1
        if lengths := self._choose(depth):
            self._plain_steps = -1
            try:
                self._propose(lengths)
            except Exception:
                self._give_up()

    def guess(self, rows: StepRows, tokens: Tensor) -> Tensor | None:
        """Launch any head's guesses after a step that has drawn `tokens`. They are for `receive`."""
        if self._head is None:
            return None
        self._set_rule()  # with those that the step has admitted
        if self._looking or (self._fixed and self._resting < 0):
            started = self._clock()
            self._depth = self._choose_depth(_draftable(list(dict.fromkeys(filter(None, rows.sequences)))))
            self._looked += self._clock() - started
        if not self._depth:
            return None
        try:
            return self._head.guess(rows.for_head(tokens, self._depth), self._depth)
        except Exception:
            self._give_up()
            return None

    def receive(self, sequence: Sequence, guesses: list[int]) -> None:
        self._combined.receive(sequence, guesses)

    def end(self, plan: StepPlan) -> None:
        seconds = self._clock() - self._started
        size = plan.decode_rows - plan.decodes
        wasted = 0.0 if size or self._depth or self._fixed else self._looked
        self._credit = min(self._credit, _SAVED * self._credit) + _LOOKING * seconds - wasted
        if self._depth:
            self._plain_steps = -1
        decoding = 0 < len(plan.spans) == plan.decodes
        if decoding and (size or self._plain_steps >= self._pipeline):
            context = sum(span.start for span in plan.spans)
            self._costs.record(len(plan.spans), context, size, seconds, self._guessing(self._depth))
        self._plain_steps = self._plain_steps + 1 if decoding else 0

    def rest(self) -> None:
        """Pause drafting, since a step with drafts has failed. Its requests may succeed without."""
        self._resting = max(self._resting, _REST)

    def _give_up(self) -> None:
        logger.exception("Drafting failed, and is off until the model is loaded again")
        self._resting, self._head, self._depth = float("inf"), None, 0

    def _set_rule(self) -> None:
        scheduler = self._scheduler
        self._fixed, self._room = False, scheduler.rows - scheduler.batch_slots
        if self._alike_rows == ANY_ROWS or not self._settings.dynamic or not scheduler.running:
            return
        arrivals = (self._arrivals.get(each.lead) for each in reversed(scheduler.running))
        if (first := self._arrivals.get(scheduler.running[0].lead)) is None or any(at != first for at in arrivals):
            return
        # A copy of a request waits for its prompt's pages, and then joins a step whose draft is already set.
        joining = (
            scheduler.batch_slots > 1 and scheduler.waiting and self._arrivals.get(scheduler.waiting[0].lead) == first
        )
        if len(scheduler.running) > 1 or joining or self._alike_rows == 1:
            self._fixed = True
        else:
            self._room = min(self._room, self._alike_rows - 1)
            # A ban may take back rows that are then read as a prompt is. Which ones depends on where a draft ends.
            self._fixed = bool(scheduler.running[0].request.banned_strings)

    def _propose(self, lengths: dict[Sequence, int]) -> None:
        proposer = self.proposer
        while lagging := [sequence for sequence in lengths if proposer.lag(sequence)]:
            started = self._clock()
            if (tokens := proposer.read(lagging)) >= PAGE_SIZE:
                self._readings.append((self._clock() - started) / tokens)
            if not (self._fixed and tokens):  # under the fixed rule, what earlier requests left cached must not count
                lengths = {sequence: length for sequence, length in lengths.items() if not proposer.lag(sequence)}
        self._started = self._clock()
        for sequence, draft in proposer.propose(lengths).items():
            sequence.draft = draft

    def _choose(self, depth: int) -> dict[Sequence, int]:
        """The draft lengths that give the most tokens a second, in steps whose head guesses so many."""
        started = self._clock()
        running = self._scheduler.running
        ready = _draftable([each for each in running if each.generated and each.computed >= len(each.tokens) - 1])
        lengths = self._lengths(ready, self._guessing(depth))
        self._looked += self._clock() - started
        return lengths

    def _lengths(self, ready: list[Sequence], guessing: float) -> dict[Sequence, int]:
        if self._is_hopeless(len(ready)):
            return {}
        chances = {each: itertools.islice(self.proposer.chances(each, self._fixed), self._most(each)) for each in ready}
        if not self._settings.dynamic:
            return in_turns({each: len(list(own)) for each, own in chances.items()}, self._room)
        reach = {each: reach_of(own, self._room) for each, own in chances.items()}
        if not any(reach.values()):
            return {}
        count, context = len(ready), sum(len(sequence.tokens) for sequence in ready)
        choice = fastest(reach, self._curve(count), guessing, self._whole_sizes)
        if choice.speed * (1 + guessing) < self._worthwhile:
            return {}
        if self._fixed:
            return choice.lengths
        if self._costs.needs_reference(count, context, choice.size, choice.speed):
            self._calibrating = _CALIBRATION
            return {}
        proven = self._costs.curve(count, choice.size, fading=False)[choice.size]
        saving = max(1 / count - proven / choice.tokens, 0)  # plain steps, for each token
        return {each: length for each, length in choice.lengths.items() if self._repays(each, saving, count, context)}

    def _choose_depth(self, ready: list[Sequence]) -> int:
        """How many tokens the head should guess for the next step, if lookup will do about as well as it does now."""
        if not (ready := [each for each in ready if each.limit - len(each.tokens) > 2]):
            return 0
        if not self._settings.dynamic:
            return self._depths[-1]
        count, context = len(ready), sum(len(sequence.tokens) for sequence in ready)
        if self._is_hopeless(count):
            return 0
        if self._calibrating > 0 and not self._fixed and self._costs.reference(count, context) is None:
            return 0
        outlooks = {
            each: [reach_of(chances, self._most(each)) for chances in self._combined.outlook(each, self._fixed)]
            for each in ready
        }
        curve, speeds = self._curve(count), {}
        for depth in (0, *self._depths):
            reach = {
                each: list(map(max, itertools.zip_longest(own[:depth], other, fillvalue=0.0)))
                for each, (own, other) in outlooks.items()
            }
            speeds[depth] = fastest(reach, curve, self._guessing(depth), self._whole_sizes).speed
            if depth * count >= len(curve) - 1:  # more guesses would find no rows
                break
        speeds[0] *= self._worthwhile
        return max(speeds, key=speeds.__getitem__)

    @property
    def _whole_sizes(self) -> tuple[int, ...]:
        return self._settings.longest, *self._depths

    @property
    def _worthwhile(self) -> float:
        return _WORTHWHILE_FIXED if self._fixed else _WORTHWHILE

    def _guessing(self, depth: int) -> float:
        if self._head is None or not depth:
            return 0.0
        return _FIXED_GUESS * depth if self._fixed else self._head.cost(depth)

    def _curve(self, count: int) -> list[float]:
        if self._fixed:
            return fixed_curve(count, self._room, offloaded=self._offloaded)
        return self._costs.curve(count, min(self._room, self._costs.largest(count)))

    def _is_hopeless(self, count: int) -> bool:
        """Whether the fixed rule would refuse even guesses that are all right. It has no other limit on looking."""
        return self._fixed and count + self._room < _WORTHWHILE_FIXED * count * self._curve(count)[-1]

    def _most(self, sequence: Sequence) -> int:
        return max(min(self._settings.longest, sequence.limit - len(sequence.tokens) - 1), 0)

    def _repays(self, sequence: Sequence, saving: float, count: int, context: int) -> bool:
        """Whether the rest of the reply is likely to save what the proposer needs to catch up with it."""
        if len(self._readings) < 2 or not (lag := self.proposer.lag(sequence)):  # the first reading may compile
            return True
        horizon = min(max(_HORIZON, sequence.generated), sequence.limit - len(sequence.tokens))
        steps = horizon * saving + _CURIOSITY * self._costs.unmeasured_steps
        return lag * min(self._readings) < steps * (self._costs.reference(count, context) or 0)


def _draftable(sequences: list[Sequence]) -> list[Sequence]:
    """Those without guidance, which needs two rows for each token."""
    return [each for each in sequences if each.lead.negative is None]

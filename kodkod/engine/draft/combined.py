"""A draft head's guesses, which lookup extends or replaces.

Where both guess the same, the guess is likelier than either alone. Where they part, the one that promises more tokens
goes on. After the head's last guess, lookup goes on from what the head has guessed.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kodkod.engine.draft.acceptance import Acceptance
from kodkod.engine.draft.lengths import reach_of
from kodkod.engine.draft.ngram import Match, NgramLookup, lookup_prior
from kodkod.engine.draft.proposer import Proposer
from kodkod.engine.schedule.sequence import Sequence

_HEAD_PRIOR = 0.7
_HEAD_WEIGHT = 8.0  # of that prior, in guesses. A head that rests learns nothing, so a few misses must not stop it
_COMPARED = 7  # guesses over which the two are compared where they part


class _Rates(NamedTuple):
    head: Acceptance  # by the guess's place in its block. The others go by the length of lookup's match
    agreed: Acceptance
    head_disputed: Acceptance
    lookup_disputed: Acceptance


def _prior_rates() -> _Rates:
    """As if the two erred independently."""

    def against(own: float, other: float) -> float:
        return own * (1 - other) / (1 - own * other)

    return _Rates(
        Acceptance(lambda place: _HEAD_PRIOR, _HEAD_WEIGHT),
        Acceptance(lambda run: 1 - (1 - _HEAD_PRIOR) * (1 - lookup_prior(run))),
        Acceptance(lambda run: against(_HEAD_PRIOR, lookup_prior(run))),
        Acceptance(lambda run: against(lookup_prior(run), _HEAD_PRIOR)),
    )


@dataclass
class _Block:
    """The head's guesses from position `start` on, and what lookup made of them."""

    start: int
    guesses: list[int]
    run: int = 0  # of lookup's match at `start`
    looked_up: list[int] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)


class HeadAndLookup(Proposer):
    """Proposes from the blocks that it `receive`s. A sequence without one has lookup alone."""

    def __init__(self, lookup: NgramLookup, longest: int) -> None:
        self._lookup, self._longest = lookup, longest
        self._shared = _prior_rates()
        self._rates: dict[Sequence, _Rates] = {}
        self._aged: dict[Sequence, int] = {}  # its length at the last look
        self._blocks: dict[Sequence, _Block] = {}

    def receive(self, sequence: Sequence, guesses: list[int]) -> None:
        """Take the head's guesses at what follows the sequence's tokens."""
        self._judge(sequence)
        self._blocks[sequence] = _Block(len(sequence.tokens), guesses)

    def outlook(self, sequence: Sequence, isolated: bool) -> tuple[Iterator[float], Iterator[float]]:
        """The chances that the head's next block would have, and those that lookup has alone."""
        match = self._lookup.match(sequence, isolated)
        return map(self._rates_of(sequence, isolated).head.rate, itertools.count()), match.rates(match.run)

    def chances(self, sequence: Sequence, isolated: bool) -> Iterator[float]:
        self._judge(sequence)
        if (block := self._blocks.get(sequence)) is None:
            return self._lookup.chances(sequence, isolated)
        return self._merge(block, self._lookup.match(sequence, isolated), self._rates_of(sequence, isolated))

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        drafts = self._lookup.propose({each: length for each, length in lengths.items() if each not in self._blocks})
        return drafts | {each: self._blocks[each].draft[: lengths[each]] for each in lengths if each in self._blocks}

    def forget(self, sequence: Sequence) -> None:
        self._lookup.forget(sequence)
        for kept in (self._rates, self._aged, self._blocks):
            kept.pop(sequence, None)

    def _merge(self, block: _Block, match: Match, rates: _Rates) -> Iterator[float]:
        """Set the block's draft, and return its chances."""
        guesses, run = block.guesses, match.run
        block.run, block.looked_up = run, match.guesses(max(self._longest, len(guesses)))
        common = sum(1 for _ in itertools.takewhile(bool, map(int.__eq__, guesses, block.looked_up)))
        agreed = [rates.agreed.rate(run + place) for place in range(common)]
        if common == len(guesses):
            block.draft = block.looked_up
            return itertools.chain(agreed, match.rates(run + common))
        own = [rates.head.rate(place) for place in range(common, len(guesses))]
        if run:
            own[0] = rates.head_disputed.rate(run + common)
            other = [rates.lookup_disputed.rate(run + common)]
            other += itertools.islice(match.rates(run + common + 1), self._longest)
            if sum(reach_of(other, _COMPARED)) > sum(reach_of(own, _COMPARED)):
                block.draft = block.looked_up
                return iter(agreed + other)
        later_run, later = match.after(guesses, self._longest)
        block.draft = guesses + later
        return itertools.chain(agreed, own, match.rates(later_run))

    def _rates_of(self, sequence: Sequence, isolated: bool) -> _Rates:
        if (rates := self._rates.get(sequence)) is None:
            rates = self._rates[sequence] = _Rates(*(each.for_reply(isolated) for each in self._shared))
        length = len(sequence.tokens)
        for each in rates:
            each.age(length - self._aged.get(sequence, length))
        self._aged[sequence] = length
        return rates

    def _judge(self, sequence: Sequence) -> None:
        """Learn from a block that the sequence has gone past, whether it was drafted or not, and drop it."""
        if (block := self._blocks.get(sequence)) is None or block.start == len(sequence.tokens):
            return
        del self._blocks[sequence]
        if (rates := self._rates.get(sequence)) is None:
            return
        matched = bool(block.looked_up)
        for place, (guess, token) in enumerate(zip(block.guesses, sequence.tokens[block.start :], strict=False)):
            rates.head.record(place, guess == token)
            if matched and block.looked_up[place] == guess:
                rates.agreed.record(block.run + place, guess == token)
            elif matched:
                rates.head_disputed.record(block.run + place, guess == token)
                rates.lookup_disputed.record(block.run + place, block.looked_up[place] == token)
                matched = False
            if guess != token:
                return

"""N-gram lookup: the guess is what followed the longest earlier occurrence of the context's end."""

import itertools
import sys
from collections.abc import Iterator, Mapping

from kodkod.engine.draft.acceptance import LONGEST_RUN, Acceptance
from kodkod.engine.draft.proposer import Proposer
from kodkod.engine.schedule.sequence import Sequence

_CHARACTERS = sys.maxunicode + 1


def _prior(run: int) -> float:
    return run / (run + 4)


class Match:
    """The longest match in a growing list of tokens. The last `run` also end at `source`, unless `run` is 0.

    The tokens are kept as a string, a character each, which Python searches faster than it could build an index.
    """

    def __init__(self, tokens: list[int], shortest: int, acceptance: Acceptance) -> None:
        self.acceptance = acceptance
        self.run = self._source = 0
        self._tokens, self._shortest = tokens, shortest
        self._text = "".join([chr(token % _CHARACTERS) for token in tokens])
        self._search()

    def follow(self) -> None:
        """Take in the new tokens. Each shows whether its guess was right, even if that was never drafted."""
        new = self._tokens[len(self._text) :]
        self.acceptance.age(len(new))
        for token in new:
            hit = self.run > 0 and self._tokens[self._source] == token
            if self.run:
                self.acceptance.record(self.run, hit)
            self._text += chr(token % _CHARACTERS)
            if hit:
                self.run, self._source = self.run + 1, self._source + 1
            else:
                self._search()

    def guesses(self, count: int) -> list[int]:
        """The tokens after the match. A copy that reaches the context's end goes on into itself, like a repetition."""
        following = self._tokens[self._source : self._source + count] if self.run else []
        return list(itertools.islice(itertools.cycle(following), count))

    def _search(self) -> None:
        """Of the longest matches, find the latest."""
        text, self.run = self._text, 0
        wanted, end = self._shortest, len(text) - 1
        while self.run < LONGEST_RUN and wanted <= end and (at := text.rfind(text[-wanted:], 0, end)) >= 0:
            self.run, self._source = wanted, at + wanted
            wanted, end = wanted + 1, self._source


class NgramLookup(Proposer):
    def __init__(self, shortest: int) -> None:
        self._shortest = shortest
        self._acceptance = Acceptance(_prior)
        self._matches: dict[Sequence, Match] = {}

    def chances(self, sequence: Sequence) -> Iterator[float]:
        if (match := self._matches.get(sequence)) is None:
            match = self._matches[sequence] = Match(sequence.tokens, self._shortest, self._acceptance.for_reply())
        match.follow()
        return map(match.acceptance.rate, itertools.count(match.run) if match.run else ())

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        return {sequence: self._matches[sequence].guesses(length) for sequence, length in lengths.items()}

    def forget(self, sequence: Sequence) -> None:
        self._matches.pop(sequence, None)

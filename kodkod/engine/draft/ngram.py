"""N-gram lookup: the guess is what followed the longest earlier occurrence of the context's end."""

import itertools
import sys
from array import array
from collections.abc import Iterator, Mapping

import numpy as np

from kodkod.engine.draft.acceptance import LONGEST_RUN, Acceptance
from kodkod.engine.draft.proposer import Proposer
from kodkod.engine.schedule.sequence import Sequence

_CHARACTERS = sys.maxunicode + 1
_FEW = 64  # tokens that Python spells faster than numpy


def lookup_prior(run: int) -> float:
    return run / (run + 4)


class Match:
    """The longest match in a growing list of tokens. The last `run` also end at `source`, unless `run` is 0.

    The tokens are kept as a string, a character each, which Python searches faster than it could build an index.
    """

    def __init__(self, tokens: list[int], shortest: int, acceptance: Acceptance) -> None:
        self.acceptance = acceptance
        self._tokens, self._shortest = tokens, shortest
        self._text = _spelled(tokens)
        self.run, self._source = _search(self._text, shortest)

    def follow(self) -> None:
        """Take in the new tokens, with one search at most. Up to the first miss, each shows whether its guess was
        right, even if that was never drafted."""
        new = self._tokens[len(self._text) :]
        self.acceptance.age(len(new))
        self._text += _spelled(new)
        for token in new:
            hit = self.run > 0 and self._tokens[self._source] == token
            if self.run:
                self.acceptance.record(self.run, hit)
            if not hit:
                self.run, self._source = _search(self._text, self._shortest)
                return
            self.run, self._source = self.run + 1, self._source + 1

    def rates(self, run: int) -> Iterator[float]:
        """The chances of the guesses after a match of `run` tokens."""
        return map(self.acceptance.rate, itertools.count(run) if run else ())

    def guesses(self, count: int) -> list[int]:
        """The tokens after the match. A copy that reaches the context's end goes on into itself, like a repetition."""
        return _repeated(self._tokens[self._source : self._source + count] if self.run else [], count)

    def after(self, guesses: list[int], count: int) -> tuple[int, list[int]]:
        """What `run` and `guesses(count)` would be, if the tokens went on with these."""
        run, source = _search(self._text + _spelled(guesses), self._shortest)
        following = self._tokens[source : source + count] + guesses[max(source - len(self._tokens), 0) :]
        return run, _repeated(following if run else [], count)


def _spelled(tokens: list[int]) -> str:
    if len(tokens) <= _FEW:
        return "".join([chr(token % _CHARACTERS) for token in tokens])
    characters = np.frombuffer(array("i", tokens), dtype=np.int32) % _CHARACTERS
    return str(characters.view(f"U{len(tokens)}")[0]).ljust(len(tokens), "\0")  # numpy drops zeros at the end


def _search(text: str, shortest: int) -> tuple[int, int]:
    """The length and the end of the latest of the longest matches."""
    run, source, wanted, end = 0, 0, shortest, len(text) - 1
    while run < LONGEST_RUN and wanted <= end and (at := text.rfind(text[-wanted:], 0, end)) >= 0:
        run, source = wanted, at + wanted
        wanted, end = wanted + 1, source
    return run, source


def _repeated(tokens: list[int], count: int) -> list[int]:
    return list(itertools.islice(itertools.cycle(tokens), count))


class NgramLookup(Proposer):
    def __init__(self, shortest: int) -> None:
        self._shortest = shortest
        self._acceptance = Acceptance(lookup_prior)
        self._matches: dict[Sequence, Match] = {}

    def match(self, sequence: Sequence, isolated: bool) -> Match:
        """The sequence's match, brought up to date."""
        if (match := self._matches.get(sequence)) is None:
            acceptance = self._acceptance.for_reply(isolated)
            match = self._matches[sequence] = Match(sequence.tokens, self._shortest, acceptance)
        match.follow()
        return match

    def chances(self, sequence: Sequence, isolated: bool) -> Iterator[float]:
        match = self.match(sequence, isolated)
        rates = match.rates(match.run)
        if match.run and sequence.computed == len(sequence.tokens):  # the match must outlast the token in flight
            return itertools.chain([next(rates) * next(rates)], rates)
        return rates

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        return {sequence: self._matches[sequence].guesses(length) for sequence, length in lengths.items()}

    def forget(self, sequence: Sequence) -> None:
        self._matches.pop(sequence, None)

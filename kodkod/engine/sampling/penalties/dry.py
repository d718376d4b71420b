"""DRY: a penalty on each token that would extend a repetition, growing with the repetition's length.

The host computes it. `latest` is the context, newest first, and `runs[i]` is the number of tokens for which
`latest[i + 1:]` agrees with `latest`: the length of the repetition that the token `latest[i]` would extend.
"""

import math

import numpy as np
from numpy.typing import NDArray

from kodkod.engine.sampling.penalties.breakers import Breakers
from kodkod.engine.sampling.penalties.history import History
from kodkod.protocol.types import LONGEST_DRAFT, Sampling
from kodkod.text.tokenizer import Tokenizer

_LOG_HARSHEST = math.log(1e9)
"""The penalty stays finite, so a token that is the only choice can still be chosen."""


class Dry:
    """DRY for one growing list of at most `limit` tokens. A step is a few array passes over the range."""

    def __init__(self, sampling: Sampling, limit: int, vocab_size: int, tokenizer: Tokenizer) -> None:
        self._range = min(sampling.dry_range or limit, limit)
        self._allowed = min(sampling.dry_allowed_length, limit)
        self._log_multiplier = math.log(sampling.dry_multiplier)
        self._log_base = math.log(max(sampling.dry_base, 1))  # below 1, longer repetitions would cost less
        self._breakers = Breakers(sampling.dry_sequence_breakers, tokenizer)
        self._history = History(limit)
        self._runs = np.zeros(self._range, dtype=np.int32)
        self._longest = np.zeros(vocab_size, dtype=np.int32)  # scratch, all zeros between steps
        self._seen = 0
        self._guessed: tuple[tuple[int, ...], NDArray[np.int32]] | None = None  # the last guesses, and their runs

    def penalties(
        self, tokens: list[int], guesses: tuple[int, ...] = ()
    ) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The distinct tokens to penalize after `tokens` and `guesses`, and what to subtract from their scores."""
        history = self._history.newest_first(tokens, guesses)
        self._catch_up(tokens, history[len(guesses) :])
        latest, tail = history[: self._range], [*self._breakers.tail(tokens, len(tokens)), *guesses]
        runs = (self._suppose(guesses, tail, history) if guesses else self._runs)[: len(latest) - 1]
        shortest = max(self._allowed, 1)
        # A repetition counts only as far as its earlier occurrence lies in the range.
        places = np.flatnonzero(runs[: max(len(latest) - shortest, 0)] >= shortest)
        if not len(places):
            return latest[:0], np.zeros(0)
        followers, lengths = latest[places], np.minimum(runs[places], len(runs) - places, dtype=np.int32)
        np.maximum.at(self._longest, followers, lengths)
        distinct = np.unique(followers[self._longest[followers] == lengths])
        excess = self._longest[distinct] - self._allowed
        self._longest[distinct] = 0
        counted = np.logical_not(self._breakers.would_break(tail, distinct.tolist()))
        logs = np.minimum(self._log_multiplier + self._log_base * excess[counted], _LOG_HARSHEST)
        return distinct[counted], np.exp(logs)

    def _catch_up(self, tokens: list[int], history: NDArray[np.int64]) -> None:
        if len(tokens) == self._seen:
            return
        if self._seen and len(tokens) <= self._seen + LONGEST_DRAFT + 1:
            for end in range(self._seen + 1, len(tokens) + 1):
                self._advance(self._runs, self._breakers.tail(tokens, end), history[len(tokens) - end :])
        else:
            runs = _runs(history[: self._range])
            np.minimum(runs, self._breakers.unbroken(tokens, int(runs.max(initial=0))), out=self._runs[: len(runs)])
        self._seen, self._guessed = len(tokens), None

    def _suppose(self, guesses: tuple[int, ...], tail: list[int], history: NDArray[np.int64]) -> NDArray[np.int32]:
        """The runs after `guesses`. The rows of a draft come in order, so each goes on from the one before."""
        if self._guessed is None or self._guessed[0] != guesses[: len(self._guessed[0])]:
            self._guessed = (), self._runs.copy()
        done, runs = self._guessed
        for left in reversed(range(len(guesses) - len(done))):
            self._advance(runs, tail[: len(tail) - left], history[left:])
        self._guessed = guesses, runs
        return runs

    def _advance(self, runs: NDArray[np.int32], tail: list[int], history: NDArray[np.int64]) -> None:
        """Update `runs` for the token that ends `tail` and begins `history`."""
        latest = history[: self._range]
        runs = runs[: len(latest) - 1]
        if self._breakers.unbroken(tail, 1):
            runs += 1
            runs *= latest[1:] == latest[0]
        else:
            runs[:] = 0


def _runs(latest: NDArray[np.int64]) -> NDArray[np.int32]:
    """Compute `runs` anew, in linear time: the Z algorithm, visiting only the places that hold the newest token."""
    starts = (np.flatnonzero(latest[1:] == latest[0]) + 1).tolist()
    tokens, size = latest.tolist(), len(latest)
    found: dict[int, int] = {}
    left = right = 0  # of the match that reaches furthest
    for start in starts:
        length = min(found[start - left], right - start) if start < right else 1
        while start + length < size and tokens[length] == tokens[start + length]:
            length += 1
        found[start] = length
        if start + length > right:
            left, right = start, start + length
    runs = np.zeros(size, dtype=np.int32)
    runs[starts] = list(found.values())
    return runs[1:]

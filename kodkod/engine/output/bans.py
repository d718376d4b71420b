"""Finds banned strings in a reply's tokens, whatever their letter case."""

import codecs
from collections.abc import Iterable
from typing import NamedTuple

from kodkod.engine.output.phrases import phrases


class _State(NamedTuple):
    length: int = 0  # of the case-folded text
    partial: int = 0  # the last characters of it, which may begin a banned string
    pending: bytes = b""  # an incomplete character
    pending_from: int = 0


class Found(NamedTuple):
    token: int  # in which the string began, counted from the last `settle`
    text: str  # case-folded


class BanFinder:
    _partial: str

    def __init__(self, strings: Iterable[str]) -> None:
        self._phrases = phrases(tuple(strings), casefold=True)
        self.settle()

    @property
    def clear(self) -> bool:
        """Whether no later text can complete a string that began in the tokens so far."""
        return not (self._partial or self._states[-1].pending)

    def push(self, data: bytes) -> Found | None:
        """Take the next token's bytes. After a find, the finder is back where the string began."""
        index, state = len(self._states) - 1, self._states[-1]
        began = state.pending_from if state.pending else index
        data = state.pending + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        for char in text:
            for folded in char.casefold():
                self._chars.append((folded, began))
                self._partial, found = self._phrases.step(self._partial, folded)
                if found:
                    _, token = self._chars[-len(found[0])]
                    self._rewind(token)
                    return Found(token, found[0])
            began = index
        self._states.append(_State(len(self._chars), len(self._partial), data[used:], began))
        return None

    def settle(self) -> None:
        """Forget the tokens so far, which will not be taken back."""
        self._states = [_State()]  # before each token, and after the last
        self._chars: list[tuple[str, int]] = []  # with the token in which each began
        self._partial = ""

    def _rewind(self, token: int) -> None:
        state = self._states[token]
        del self._states[token + 1 :], self._chars[state.length :]
        self._partial = "".join(char for char, _ in self._chars[state.length - state.partial :])

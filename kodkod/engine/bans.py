"""Finds banned strings in a reply's tokens, whatever their letter case."""

import codecs
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple


@dataclass(slots=True)
class _Node:
    """The start of one or more banned strings."""

    after: dict[str, "_Node"] = field(default_factory=dict)
    banned: str | None = None  # if it is a whole one


class _State(NamedTuple):
    partials: tuple[tuple[_Node, int], ...] = ()  # with the token in which each began, oldest first
    pending: bytes = b""  # an incomplete character
    pending_from: int = 0


class Found(NamedTuple):
    token: int  # in which the string began, counted from the last `settle`
    text: str  # case-folded


@lru_cache(maxsize=2)  # the copies of a request, and a client's next one, ban the same strings
def _trie(strings: tuple[str, ...]) -> _Node:
    root = _Node()
    for text in map(str.casefold, filter(None, strings)):
        node = root
        for char in text:
            node = node.after.get(char) or node.after.setdefault(char, _Node())
        node.banned = text
    return root


class BanFinder:
    """A character costs the same however many strings are banned."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._root = _trie(tuple(strings))
        self._states = [_State()]  # before each token, and after the last

    @property
    def clear(self) -> bool:
        """Whether no later text can complete a string that began in the tokens so far."""
        return not (self._states[-1].partials or self._states[-1].pending)

    def push(self, data: bytes) -> Found | None:
        """Take the next token's bytes. After a find, the finder is back where the string began."""
        index = len(self._states) - 1
        partials, pending, pending_from = self._states[-1]
        began = pending_from if pending else index
        data = pending + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        for char in text:
            for folded in char.casefold():
                partials = tuple(
                    (node.after[folded], token)
                    for node, token in (*partials, (self._root, began))
                    if folded in node.after
                )
                for node, token in partials:
                    if node.banned is not None:
                        del self._states[token + 1 :]
                        return Found(token, node.banned)
            began = index
        self._states.append(_State(partials, data[used:], began))
        return None

    def settle(self) -> None:
        """Forget the tokens so far, which will not be taken back."""
        self._states = [_State()]

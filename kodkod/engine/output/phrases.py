"""Finds any of many strings in a text that arrives a character at a time."""

from bisect import bisect_right
from functools import lru_cache


class Phrases:
    """A set of strings, searched at one bisection a character. A sorted list is quicker to build than a trie.

    A search's state is its *partial*: the longest ending of the text that could still grow into one of the strings.
    """

    def __init__(self, strings: frozenset[str]) -> None:
        self.initials = {string[0] for string in strings}
        self._finals = {string[-1] for string in strings}
        self._strings = strings
        self._sorted = sorted(strings)
        self._lengths = sorted(set(map(len, strings)))

    def step(self, partial: str, char: str) -> tuple[str, list[str]]:
        """The partial after `char`, and the strings that end with it, longest first."""
        text, found = partial + char, []
        if char in self._finals:
            lengths = self._lengths[: bisect_right(self._lengths, len(text))]
            found = [text[-length:] for length in reversed(lengths) if text[-length:] in self._strings]
        for start, initial in enumerate(text):
            if initial in self.initials:
                after = bisect_right(self._sorted, ending := text[start:])
                if after < len(self._sorted) and self._sorted[after].startswith(ending):
                    return ending, found
        return "", found


@lru_cache(maxsize=4)  # the copies of a request, and a client's next one, have the same strings
def phrases(strings: tuple[str, ...], *, casefold: bool) -> Phrases:
    return Phrases(frozenset(string.casefold() if casefold else string for string in strings if string))

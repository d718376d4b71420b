"""DRY's sequence breakers. A token breaks if one of the strings ends in it, wherever the string began."""

from bisect import bisect_right
from collections.abc import Iterator

from kodkod.text.tokenizer import Tokenizer


class Breakers:
    def __init__(self, strings: tuple[str, ...], tokenizer: Tokenizer) -> None:
        self._texts = sorted({string.encode(errors="surrogatepass") for string in strings if string})
        self._tokenizer = tokenizer
        self._reach = max(map(len, self._texts), default=1) - 1  # bytes, and so tokens, that may precede a last byte
        self._contains: dict[int, bool] = {}

    def tail(self, tokens: list[int], end: int) -> list[int]:
        """As many of the tokens before `end` as decide whether the last of them breaks, or the next."""
        return tokens[max(end - self._reach - 1, 0) : end]

    def unbroken(self, tokens: list[int], most: int) -> int:
        """How many of the latest tokens follow the last one that breaks, counted up to `most`."""
        if not self._texts or not most:
            return most
        pieces = self._latest(tokens, most + self._reach)
        text = b"".join(pieces)
        room = len(text) - max((at + len(each) for each in self._texts if (at := text.rfind(each)) >= 0), default=0)
        for count in range(most):
            room -= len(pieces[-1 - count])
            if room < 0:
                return count
        return most

    def would_break(self, tokens: list[int], candidates: list[int]) -> list[bool]:
        """For each candidate, whether it would break if it came after `tokens`."""
        spell = self._tokenizer.token_bytes
        for token in set(candidates).difference(self._contains):
            self._contains[token] = any(text in spell(token) for text in self._texts)
        tail = b"".join(self._latest(tokens, self._reach))
        rests = tuple(rest for size in range(1, min(self._reach, len(tail)) + 1) for rest in self._rests(tail[-size:]))
        return [self._contains[token] or (bool(rests) and spell(token).startswith(rests)) for token in candidates]

    def _rests(self, beginning: bytes) -> Iterator[bytes]:
        """What follows `beginning` in each string that starts with it."""
        at = bisect_right(self._texts, beginning)
        while at < len(self._texts) and self._texts[at].startswith(beginning):
            yield self._texts[at][len(beginning) :]
            at += 1

    def _latest(self, tokens: list[int], count: int) -> list[bytes]:
        return list(map(self._tokenizer.token_bytes, tokens[max(len(tokens) - count, 0) :]))

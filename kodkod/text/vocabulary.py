"""Finds tokens by their bytes, and packs sets of tokens into the masks that the sampler takes."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kodkod.errors import KodkodError
from kodkod.system.units import ceil_div
from kodkod.text.tokenizer import Tokenizer

Mask = NDArray[np.int32]
"""A set of ids: bit id % 32 of word id // 32. Masks are shared, so none is changed in place."""

_MID_TEXT = "\x02"
"""Put before a text so that SentencePiece adds no space to it. No vocabulary merges it with what follows."""


class Vocabulary:
    """The first `size` ids of a tokenizer. Its tables are built when they are first needed."""

    def __init__(self, tokenizer: Tokenizer, size: int | None = None) -> None:
        self.tokenizer = tokenizer
        self.size = tokenizer.size if size is None else size
        self.words = ceil_div(self.size, 32)
        self.controls = tokenizer.special_ids | tokenizer.eos_ids

    @cached_property
    def spellings(self) -> list[bytes]:
        return [self.tokenizer.token_bytes(token) for token in range(self.size)]

    @cached_property
    def everything(self) -> Mask:
        return np.packbits(np.arange(32 * self.words) < self.size, bitorder="little").view(np.int32)

    @cached_property
    def single_bytes(self) -> NDArray[np.int64]:
        """The ids of the tokens that are one byte."""
        return np.flatnonzero([len(spelling) == 1 for spelling in self.spellings])

    def mask(self, tokens: Iterable[int]) -> Mask:
        """The mask of `tokens`. Ids outside the vocabulary are left out."""
        ids = np.array([token for token in tokens if 0 <= token < self.size], dtype=np.int64)
        packed = np.zeros(4 * self.words, dtype=np.uint8)
        np.bitwise_or.at(packed, ids >> 3, (1 << (ids & 7)).astype(np.uint8))
        return packed.view(np.int32)

    def starting_with(self, prefix: bytes) -> list[int]:
        return self._matching(prefix, lambda token: self.spellings[token][: len(prefix)])

    def spelled(self, text: bytes) -> list[int]:
        """The tokens that are exactly `text`, lowest id first. With byte fallback there may be two."""
        return self._matching(text, self.spellings.__getitem__)

    def prefixes_of(self, text: bytes) -> list[int]:
        return [token for end in range(1, min(len(text), self._longest) + 1) for token in self.spelled(text[:end])]

    def containing(self, folded: str) -> list[int]:
        """The tokens, other than special ones, whose case-folded text has `folded` in it."""
        return [token for token, text in enumerate(self._folded) if folded in text and token not in self.controls]

    def spell(self, text: bytes) -> list[int]:
        """Tokens whose bytes are exactly `text`, none of them an end token: the tokenizer's own choice if it fits."""
        for lead in ("", _MID_TEXT):
            ids = self.tokenizer.encode(lead + text.decode(errors="replace"), add_bos=False)
            start, length = len(ids), 0
            while start and length < len(text):
                start -= 1
                length += len(self.tokenizer.token_bytes(ids[start]))
            ids = ids[start:]
            usable = self.tokenizer.eos_ids.isdisjoint(ids) and max(ids, default=0) < self.size
            if usable and b"".join(map(self.tokenizer.token_bytes, ids)) == text:
                return ids
        return self._spell_greedily(text)

    def _matching(self, text: bytes, key: Callable[[int], bytes]) -> list[int]:
        return self._sorted[bisect_left(self._sorted, text, key=key) : bisect_right(self._sorted, text, key=key)]

    def _spell_greedily(self, text: bytes) -> list[int]:
        ids: list[int] = []
        while text:
            if not (choices := [token for token in self.prefixes_of(text) if token not in self.controls]):
                raise KodkodError(f"This model has no tokens for the text {text[:20].decode(errors='replace')!r}.")
            ids.append(choices[-1])
            text = text[len(self.spellings[ids[-1]]) :]
        return ids

    @cached_property
    def _sorted(self) -> list[int]:
        """The ids that are not end tokens, in the order of their bytes."""
        ids = (token for token in range(self.size) if token not in self.tokenizer.eos_ids)
        return sorted(ids, key=self.spellings.__getitem__)

    @cached_property
    def _folded(self) -> list[str]:
        return [spelling.decode(errors="replace").casefold() for spelling in self.spellings]

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self.spellings))

"""Matches replies against their constraints."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import TYPE_CHECKING

import numpy as np

from kodkod.errors import KodkodError
from kodkod.protocol.types import Constraint
from kodkod.text.constraints.compiler import Compiler, Spellings, forcing_fault, is_forced, summary
from kodkod.text.tokenizer import Tokenizer
from kodkod.text.vocabulary import Mask, Vocabulary

if TYPE_CHECKING:  # imported where it is used, so that the engine runs without it
    from llguidance import LLMatcher

_KEPT = 16
"""Compiled constraints that are kept for the next request."""

_BY_ID = re.compile(r"<\[\^?[\d,*-]+\]>")


class DeadEnd(KodkodError):
    """A reply cannot go on under its constraints."""


@dataclass(frozen=True)
class _Compiled:
    start: LLMatcher  # only ever copied
    named: frozenset[int]  # the added tokens whose text is in the source
    by_id: bool  # it names tokens by their ids
    forced: bool  # llguidance follows its text that has no alternative


class Grammars:
    """Compiles constraints for the first `size` ids of one tokenizer. Threads may share one."""

    def __init__(self, tokenizer: Tokenizer, size: int | None = None) -> None:
        self.vocabulary = Vocabulary(tokenizer, size)
        self._lock = threading.Lock()
        self._compiler: Compiler | None = None
        self._find = lru_cache(_KEPT)(self._compile)

    def matcher(self, constraints: Iterable[Constraint]) -> Matcher:
        """A new reply's matcher, or `KodkodError` if no reply can start. It may take seconds, so use a thread."""
        groups: dict[bool, list[_Compiled]] = {}
        for constraint in constraints:
            groups.setdefault(constraint.instead, []).append(self._find(constraint))
        return Matcher([_Branch(group, self.vocabulary) for group in groups.values()], self.vocabulary)

    def _compile(self, constraint: Constraint) -> _Compiled:
        vocabulary, tokenizer = self.vocabulary, self.vocabulary.tokenizer
        with self._lock:
            if self._compiler is None:
                self._compiler = Compiler(Spellings(vocabulary.spellings, tokenizer.eos_ids), vocabulary.spell)
        translation, start = self._compiler.compile(constraint)
        source = constraint.source.replace("\\", "").encode(errors="replace")
        by_id = constraint.kind in ("gbnf", "lark") and bool(_BY_ID.search(translation))
        named = (token for token in tokenizer.added_ids if by_id or tokenizer.token_bytes(token) in source)
        return _Compiled(start, named=frozenset(named), by_id=by_id, forced=is_forced(translation))


class Matcher:
    """How far one reply has come. It has to meet all constraints of any one branch."""

    def __init__(self, branches: list[_Branch], vocabulary: Vocabulary) -> None:
        self.tokens: list[int] = []
        self._branches, self._vocabulary = branches, vocabulary

    @property
    def _open(self) -> list[_Branch]:
        return [branch for branch in self._branches if len(branch.tokens) == len(self.tokens)]

    @property
    def accepting(self) -> bool:
        """Whether the reply may end here."""
        return any(branch.accepting for branch in self._open)

    def mask(self, *, any_spelling: bool = False) -> Mask:
        """The tokens that may come next, which may be none.

        Of text that has no alternative, llguidance allows only the tokenizer's own spelling, unless `any_spelling`.
        """
        return reduce(np.bitwise_or, [branch.mask(any_spelling) for branch in self._open])

    def take(self, tokens: list[int]) -> bool:
        """Move on by `tokens`, if they are all allowed."""
        length = len(self.tokens)
        for token in tokens:  # one by one, so that a branch which stays behind is open again after a rewind
            if not [branch for branch in self._open if branch.take(token)]:
                self.rewind(length)
                return False
            self.tokens.append(token)
        return True

    def rewind(self, length: int) -> None:
        """Go back to where only `length` tokens were taken."""
        del self.tokens[length:]
        for branch in self._branches:
            branch.rewind(length)

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Undo the tokens that are taken inside, and any failure that they cause. Earlier ones must stay."""
        length = len(self.tokens)
        with ExitStack() as stack:
            for branch in self._open:
                stack.enter_context(branch.trying())
            try:
                yield
            finally:
                del self.tokens[length:]

    def accepts_without(self, count: int) -> bool:
        """Whether the reply could have ended `count` bytes ago."""
        length, tail = len(self.tokens), b""
        while length and len(tail) < count:
            length -= 1
            tail = self._vocabulary.spellings[self.tokens[length]] + tail
        if len(tail) < count:
            return False
        undone = self.tokens[length:]
        self.rewind(length)
        accepted = self.take(self._vocabulary.spell(tail[: len(tail) - count])) and self.accepting
        self.rewind(length)
        restored = self.take(undone)
        assert restored
        return accepted


class _Branch:
    """Constraints that all hold. It stays behind at the first token that one of them refuses."""

    def __init__(self, compiled: list[_Compiled], vocabulary: Vocabulary) -> None:
        self.tokens: list[int] = []
        self._vocabulary = vocabulary
        self._compiled = compiled
        self._parts = [each.start.deep_copy() for each in compiled]
        # Some Lark options rule a rollback out, and it miscounts the bytes of a token that was named by its id.
        self._stubborn = {index for index, each in enumerate(compiled) if each.by_id}
        named = {token for each in compiled for token in each.named}
        self._text = vocabulary.everything & ~vocabulary.mask(vocabulary.controls - named)
        spellings = ((vocabulary.tokenizer.token_bytes(token), token) for token in named)
        self._tags = sorted(((text, token) for text, token in spellings if text.strip()), reverse=True)

    @property
    def accepting(self) -> bool:
        return all(part.is_accepting() for part in self._parts)

    def mask(self, any_spelling: bool) -> Mask:
        mask = self._text
        for part, compiled in zip(self._parts, self._compiled, strict=True):
            allowed = self._allowed(part)
            _raise_if_failed(part, forcing_fault(part) if compiled.forced else "")
            if part.is_stopped():
                pass
            elif any_spelling and compiled.forced:
                allowed = allowed | self._vocabulary.mask(self._vocabulary.prefixes_of(part.compute_ff_bytes()))
            elif self._tags and not any_spelling:
                # llguidance would allow a tag in pieces too, if some token could straddle its end.
                forced = part.compute_ff_bytes() if compiled.forced else self._forced_tag(part, allowed)
                if whole := [token for text, token in self._tags if forced.startswith(text)]:
                    allowed = allowed & self._vocabulary.mask(whole[:1])
            mask = mask & allowed
        return mask

    def _allowed(self, part: LLMatcher) -> Mask:
        return np.frombuffer(part.compute_bitmask(), dtype=np.int32, count=len(self._text))

    def _forced_tag(self, part: LLMatcher, allowed: Mask) -> bytes:
        """The text that has no alternative, as far as it could be a tag. It is found a byte at a time."""
        text, probe, singles = b"", part, self._vocabulary.single_bytes
        while not probe.is_accepting():
            tokens = singles[(allowed[singles >> 5] >> (singles & 31)) & 1 == 1].tolist()
            if len({self._vocabulary.spellings[token] for token in tokens}) != 1:
                break
            text += self._vocabulary.spellings[tokens[0]]
            if not any(tag.startswith(text) and tag != text for tag, _ in self._tags):
                break
            probe = part.deep_copy() if probe is part else probe
            probe.consume_token(tokens[0])
            allowed = self._allowed(probe)
        return text

    def take(self, token: int) -> bool:
        for part in self._parts:
            if part.is_stopped() or not part.validate_tokens([token]):
                _raise_if_failed(part)
                return False
        for part in self._parts:
            part.consume_token(token)
            _raise_if_failed(part)
        self.tokens.append(token)
        return True

    @contextmanager
    def trying(self) -> Iterator[None]:
        """A part that cannot roll back is copied, since it would otherwise read the whole reply again."""
        length, copies = len(self.tokens), {index: self._parts[index].deep_copy() for index in self._stubborn}
        try:
            yield
        finally:
            dropped = len(self.tokens) - length
            del self.tokens[length:]
            for index, part in enumerate(self._parts):
                if index in copies:
                    self._parts[index] = copies[index]
                elif dropped or part.is_error():
                    self._roll_back(index, dropped)

    def rewind(self, length: int) -> None:
        if (dropped := len(self.tokens) - length) > 0:
            del self.tokens[length:]
            for index in range(len(self._parts)):
                self._roll_back(index, dropped)

    def _roll_back(self, index: int, count: int) -> None:
        if index in self._stubborn or self._parts[index].is_error() or not self._parts[index].rollback(count):
            self._stubborn.add(index)
            self._parts[index] = part = self._compiled[index].start.deep_copy()
            part.consume_tokens(self.tokens)
            _raise_if_failed(part)


def _raise_if_failed(part: LLMatcher, fault: str = "") -> None:
    if fault or part.is_error():
        raise DeadEnd(f"The reply cannot go on under its constraint: {summary(fault or part.get_error())}.")

"""Constraints, compiled by llguidance. The server checks them here, and the engine matches replies against them.

llguidance sees every token as plain bytes, so a grammar spells a special token like any text. Its end token is an id
past the vocabulary: the engine decides which real tokens end a reply.
"""

from __future__ import annotations

import re
import threading
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from kodkod import limits
from kodkod.engine.dialects import translate
from kodkod.engine.tokenizer import Tokenizer
from kodkod.engine.types import Constraint
from kodkod.engine.vocabulary import Mask, Vocabulary
from kodkod.errors import KodkodError

if TYPE_CHECKING:  # imported where it is used, so that the engine runs without it
    from llguidance import LLMatcher, LLTokenizer

_KEPT = 16
"""Compiled constraints that are kept for the next request."""

_STACK_PER_CHARACTER = 2048
"""Bytes. llguidance recurses along a chain of rules, and a stack overflow would kill the process."""

_STACK_SIZE_LOCK = threading.Lock()  # the size of new threads' stacks is a setting of the process
_LONGEST_FAULT = 300
_NAMES = {"json_schema": "JSON schema", "regex": "regex", "gbnf": "GBNF grammar", "lark": "Lark grammar"}
_HINTS = {
    "oneOf constraints": "the branches of a oneOf may overlap, which cannot be enforced. Use anyOf",
    "NoExtension": "no text matches it",
    "unknown special token": 'write special tokens in quotes, as in "<tool_call>"',
}


class DeadEnd(KodkodError):
    """A reply cannot go on under its constraints."""


@dataclass(frozen=True)
class _Compiled:
    start: LLMatcher  # only ever copied
    named: frozenset[int]  # the added tokens whose text is in the source


class Grammars:
    """Compiles constraints for the first `size` ids of one tokenizer. Threads may share one."""

    def __init__(self, tokenizer: Tokenizer, size: int | None = None) -> None:
        self.vocabulary = Vocabulary(tokenizer, size)
        self._lock = threading.Lock()
        self._backend: LLTokenizer | None = None
        self._compiled: OrderedDict[Constraint, _Compiled] = OrderedDict()  # least recently used first

    def check(self, constraint: Constraint) -> None:
        """Raise `KodkodError` unless a reply can start under `constraint`. It may take a second, so use a thread."""
        self._find(constraint)

    def matcher(self, constraints: Iterable[Constraint]) -> Matcher:
        return Matcher([self._find(constraint) for constraint in constraints], self.vocabulary)

    def _find(self, constraint: Constraint) -> _Compiled:
        with self._lock:
            if self._backend is None:
                self._backend = _build_backend(self.vocabulary)
            if constraint in self._compiled:
                self._compiled.move_to_end(constraint)
                return self._compiled[constraint]
        start = _compile(constraint, self._backend)
        tokenizer = self.vocabulary.tokenizer
        source = constraint.source.replace("\\", "").encode(errors="replace")
        by_id = constraint.kind == "lark" and re.search(rb"<\[[\d,-]+\]>", source)
        named = (token for token in tokenizer.added_ids if by_id or tokenizer.token_bytes(token) in source)
        compiled = _Compiled(start, frozenset(named))
        with self._lock:
            self._compiled[constraint] = compiled
            if len(self._compiled) > _KEPT:
                self._compiled.popitem(last=False)
        return compiled


class Matcher:
    """How far one reply has come in all of its constraints."""

    def __init__(self, compiled: list[_Compiled], vocabulary: Vocabulary) -> None:
        self.tokens: list[int] = []
        self._vocabulary = vocabulary
        self._starts = [each.start for each in compiled]
        self._parts = [start.deep_copy() for start in self._starts]
        named = {token for each in compiled for token in each.named}
        self._text = vocabulary.everything & ~vocabulary.mask(vocabulary.controls - named)
        spellings = ((vocabulary.tokenizer.token_bytes(token), token) for token in named)
        self._tags = sorted(((text, token) for text, token in spellings if text.strip()), reverse=True)

    @property
    def accepting(self) -> bool:
        """Whether the reply may end here."""
        return all(part.is_accepting() for part in self._parts)

    def mask(self, *, any_spelling: bool = False) -> Mask:
        """The tokens that may come next, which may be none.

        Of text that has no alternative, llguidance allows only the tokenizer's own spelling, unless `any_spelling`.
        """
        mask = self._text
        for part in self._parts:
            allowed = np.frombuffer(part.compute_bitmask(), dtype=np.int32, count=len(mask))
            _raise_if_failed(part)
            if any_spelling and not part.is_stopped():
                allowed = allowed | self._vocabulary.mask(self._vocabulary.prefixes_of(part.compute_ff_bytes()))
            elif self._tags and not part.is_stopped():
                # llguidance would allow a tag in pieces too, if some token could straddle its end.
                forced = part.compute_ff_bytes()
                if whole := [token for text, token in self._tags if forced.startswith(text)]:
                    allowed = allowed & self._vocabulary.mask(whole[:1])
            mask = mask & allowed
        return mask

    def take(self, tokens: list[int]) -> bool:
        """Move on by `tokens`, if every constraint allows them all."""
        for part in self._parts:
            if tokens and (part.is_stopped() or part.validate_tokens(tokens) < len(tokens)):
                _raise_if_failed(part)
                return False
        for part in self._parts:
            part.consume_tokens(tokens)
            _raise_if_failed(part)
        self.tokens += tokens
        return True

    def rewind(self, length: int) -> None:
        """Go back to where only `length` tokens were taken."""
        if not (dropped := len(self.tokens) - length):
            return
        del self.tokens[length:]
        for index, part in enumerate(self._parts):
            if not part.rollback(dropped):  # some Lark options rule it out
                self._parts[index] = part = self._starts[index].deep_copy()
                part.consume_tokens(self.tokens)
                _raise_if_failed(part)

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


class _Speller:
    """A vocabulary in the shape that llguidance asks for."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens = [*vocabulary.spellings, b"<end>"]
        self.eos_token_id = vocabulary.size
        # No grammar's text matches these.
        self.special_token_ids = [token for token in vocabulary.tokenizer.eos_ids if 0 <= token < vocabulary.size]
        self.special_token_ids.append(self.eos_token_id)
        self._vocabulary = vocabulary

    def __call__(self, text: bytes | str) -> list[int]:
        return self._vocabulary.spell(text.encode() if isinstance(text, str) else text)


def _build_backend(vocabulary: Vocabulary) -> LLTokenizer:
    try:
        from llguidance import LLTokenizer, TokenizerWrapper
    except ImportError as error:
        raise KodkodError("Constraints need the llguidance package. Install it with pip.") from error
    return LLTokenizer(TokenizerWrapper(_Speller(vocabulary)))


def _compile(constraint: Constraint, backend: LLTokenizer) -> LLMatcher:
    """Compile on a thread whose stack is deep enough for any source of this length."""
    name, length = _NAMES[constraint.kind], len(constraint.source)
    if length > limits.GRAMMAR_LENGTH:
        raise KodkodError(f"The {name} has {length} characters. Shorten it to {limits.GRAMMAR_LENGTH}.")
    with ThreadPoolExecutor(1) as thread:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size((8 + length * _STACK_PER_CHARACTER // 2**20) * 2**20)
            try:
                start = thread.submit(_start, constraint, backend)
            except RuntimeError as error:  # the stack is only reserved, but `ulimit -v` counts it
                raise KodkodError(f"There is no memory to compile a {name} of this length. Shorten it.") from error
            finally:
                threading.stack_size(usual)
        return start.result()


def _start(constraint: Constraint, backend: LLTokenizer) -> LLMatcher:
    from llguidance import LLMatcher, LLParserLimits

    try:
        start = LLMatcher(backend, translate(constraint), log_level=0, limits=LLParserLimits(verbose_errors=False))
        start.compute_bitmask()  # some faults show only now, and the copies inherit the work
        fault = start.get_error()
    except ValueError as error:
        fault = str(error)
    except RecursionError:
        fault = "it is nested too deeply"
    if fault:
        raise KodkodError(f"The {_NAMES[constraint.kind]} cannot be used: {_summary(fault)}.")
    return start


def _raise_if_failed(part: LLMatcher) -> None:
    if part.is_error():
        raise DeadEnd(f"The reply cannot go on under its constraint: {_summary(part.get_error())}.")


def _summary(fault: str) -> str:
    """llguidance's message on one line, without its listing of the grammar."""
    for sign, hint in _HINTS.items():
        if sign in fault.partition("\n")[0]:
            return hint
    fault = fault.partition("<backtrace>")[0]
    lines = [line.strip() for line in fault.splitlines() if not re.match(r"\s*(\d*\s*\||\^+$|<non-verbose)", line)]
    text = " ".join(filter(None, lines)).rstrip(".")
    return text if len(text) <= _LONGEST_FAULT else f"{text[: _LONGEST_FAULT // 2]} ... {text[-_LONGEST_FAULT // 2 :]}"

"""Compiles each kind of constraint.

llguidance sees every token as plain bytes, so a grammar spells a special token like any text. Its end token is an id
past the vocabulary: the engine decides which real tokens end a reply.
"""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kodkod.errors import KodkodError
from kodkod.protocol import limits
from kodkod.protocol.types import Constraint
from kodkod.text.constraints import gbnf
from kodkod.text.constraints.gbnf_lark import to_lark
from kodkod.text.constraints.schemas import prepared

if TYPE_CHECKING:  # imported where it is used, so that the engine runs without it
    from llguidance import LLMatcher

LABELS = {"json_schema": "JSON schema", "regex": "regex", "gbnf": "GBNF grammar", "lark": "Lark grammar"}

_STACK_PER_CHARACTER = 2048
"""Bytes. llguidance recurses along a chain of rules, and a stack overflow would kill the process."""

_GBNF_ITEMS = 2_000_000
"""Parser items for one mask. Where each character is a lexeme, llguidance's 50,000 do not cover a vocabulary."""

_SPELLED = 1024
"""Bytes of forced text that are tokenized. llguidance asks for all of it at every token, and uses only the first."""

_NO_FORCING = '\n%llguidance {"no_forcing": true}'
"""Before a mask, llguidance follows all text that has no alternative. A lexeme that can never be left, as in
`/a+/ "a"`, makes that text endless, and none of its limits applies. So only grammars without one are forced."""

_STACK_SIZE_LOCK = threading.Lock()  # the size of new threads' stacks is a setting of the process
_LONGEST_FAULT = 300
_HINTS = {
    "oneOf constraints": "the branches of a oneOf may overlap, which cannot be enforced. Use anyOf",
    "NoExtension": "no text matches it",
    "unknown special token": 'write special tokens in quotes, as in "<tool_call>"',
}
# Strings, comments and regexes are matched only so that a "%json" inside one is passed over. One that is not closed
# matches too, or each quote in it would start another scan to the end of the line.
_LARK_PARTS = re.compile(r'"(?:\\.|[^"\\\n])*"?|(?://|#).*|/(?:\\.|[^/\\\n])+/?|(%json\s*)(?=\{)')
_OWN_SPACING = re.compile(r'"(?:whitespace_pattern|item_separator|key_separator)"')


@dataclass(frozen=True)
class Spellings:
    tokens: Sequence[bytes]  # by id
    ends: frozenset[int]  # no grammar's text matches these

    def id_of(self, token: int | str) -> int:
        """A token that a grammar names by its id or by its text. Raises `ValueError` if it cannot be asked for."""
        if isinstance(token, str):
            if (text := token.encode(errors="replace")) not in self.tokens:
                raise ValueError(f"{token!r:.80} is not one token of this model. Write it in quotes")
            return self.tokens.index(text)
        if token >= len(self.tokens):
            raise ValueError(f"it names token {token}, but this model's ids end at {len(self.tokens) - 1}")
        return token


class Compiler:
    """Compiles constraints for one vocabulary. `spell` gives tokens whose bytes are a text. Threads may share one."""

    def __init__(self, spellings: Spellings, spell: Callable[[bytes], list[int]]) -> None:
        try:
            from llguidance import LLTokenizer, TokenizerWrapper
        except ImportError as error:
            raise KodkodError("Constraints need the llguidance package. Install it with pip.") from error
        self._spellings = spellings
        self._backend = LLTokenizer(TokenizerWrapper(_Speller(spellings, spell)))

    def compile(self, constraint: Constraint) -> tuple[str, LLMatcher]:
        """The constraint's translation, and a matcher at its start. Only `trial.py` bounds the time and the memory."""
        check_length(constraint)
        with ThreadPoolExecutor(1) as thread:
            with _STACK_SIZE_LOCK:
                usual = threading.stack_size(stack_size(constraint))
                try:
                    start = thread.submit(self._start, constraint)
                except RuntimeError as error:  # the stack is only reserved, but `ulimit -v` counts it
                    message = f"There is no memory to compile a {LABELS[constraint.kind]} of this length. Shorten it."
                    raise KodkodError(message) from error
                finally:
                    threading.stack_size(usual)
            return start.result()

    def _start(self, constraint: Constraint) -> tuple[str, LLMatcher]:
        from llguidance import LLMatcher, LLParserLimits

        bounds = LLParserLimits(step_max_items=_GBNF_ITEMS if constraint.kind == "gbnf" else None, verbose_errors=False)
        try:
            translation = constraint.translation or self._translate(constraint)
            start = LLMatcher(self._backend, translation, log_level=0, limits=bounds)
            start.compute_bitmask()  # some faults show only now, and the copies inherit the work
            fault = start.get_error() or (forcing_fault(start) if is_forced(translation) else "")
        except ValueError as error:
            fault = str(error)
        except RecursionError:
            fault = "it is nested too deeply"
        if fault:
            raise KodkodError(f"The {LABELS[constraint.kind]} cannot be used: {summary(fault)}.")
        return translation, start

    def _translate(self, constraint: Constraint) -> str:
        from llguidance import LLMatcher

        source = constraint.source
        match constraint.kind:
            case "regex":
                return LLMatcher.grammar_from_regex(source)
            case "json_schema":
                schema = json.loads(source)
                if not _OWN_SPACING.search(json.dumps(schema)):
                    return LLMatcher.grammar_from_json_schema(prepared(schema))
                lark = f"start: %json {prepared(schema)}{_NO_FORCING}"
            case "gbnf":
                lark, one_lexeme = to_lark(gbnf.parse(source, self._spellings.id_of))
                lark += "" if one_lexeme else _NO_FORCING
            case "lark":
                lark = _with_prepared_schemas(source) + ("" if constraint.own or _is_finite(source) else _NO_FORCING)
        return LLMatcher.grammar_from_lark(lark)


class _Speller:
    """A vocabulary in the shape that llguidance asks for."""

    bos_token_id = None

    def __init__(self, spellings: Spellings, spell: Callable[[bytes], list[int]]) -> None:
        self.tokens = [*spellings.tokens, b"<end>"]
        self.eos_token_id = size = len(spellings.tokens)
        self.special_token_ids = [*(token for token in spellings.ends if 0 <= token < size), size]
        self._spell = spell

    def __call__(self, text: bytes | str) -> list[int]:
        data = text.encode() if isinstance(text, str) else text
        end = next((at for at in range(_SPELLED, len(data)) if data[at] & 0xC0 != 0x80), None)  # between characters
        return self._spell(data[:end])


def check_length(constraint: Constraint) -> None:
    if (length := len(constraint.source)) > limits.GRAMMAR_LENGTH:
        name = LABELS[constraint.kind]
        raise KodkodError(f"The {name} has {length} characters. Shorten it to {limits.GRAMMAR_LENGTH}.")


def stack_size(constraint: Constraint) -> int:
    """The bytes of a stack that is deep enough for any source of this length."""
    return (8 + len(constraint.source) * _STACK_PER_CHARACTER // limits.MB) * limits.MB


def is_forced(translation: str) -> bool:
    """Whether it is safe to ask a matcher for the text that has no alternative."""
    return "no_forcing" not in translation


def forcing_fault(matcher: LLMatcher) -> str:
    """Why the forced text is too long, if it is. llguidance builds all of it, and a regex can ask for gigabytes."""
    if matcher.is_stopped() or len(matcher.compute_ff_bytes()) <= limits.FORCED_TEXT:
        return ""
    return f"it leaves no choice for over {limits.FORCED_TEXT:,} bytes on end. Lower its counts"


def summary(fault: str) -> str:
    """llguidance's message on one line, without its listing of the grammar."""
    for sign, hint in _HINTS.items():
        if sign in fault.partition("\n")[0]:
            return hint
    fault = fault.partition("<backtrace>")[0]
    lines = [line.strip() for line in fault.splitlines() if not re.match(r"\s*(\d*\s*\||\^+$|<non-verbose)", line)]
    text = " ".join(filter(None, lines)).rstrip(".")
    return text if len(text) <= _LONGEST_FAULT else f"{text[: _LONGEST_FAULT // 2]} ... {text[-_LONGEST_FAULT // 2 :]}"


def _is_finite(lark: str) -> bool:
    """Whether nothing but the grammar's strings holds a sign that could make a lexeme of any length."""
    return not re.search("[+*{~%]", _LARK_PARTS.sub(lambda part: "" if part[0][0] == '"' else part[0], lark))


def _with_prepared_schemas(lark: str) -> str:
    parts, copied, at = [], 0, 0
    while found := _LARK_PARTS.search(lark, at):
        at = found.end()
        if found[1]:
            schema, end = json.JSONDecoder().raw_decode(lark, at)
            parts += [lark[copied:at], prepared(schema)]
            copied = at = end
    return "".join(parts) + lark[copied:]

"""From the engine's events for one sequence to pieces of a reply, in no particular dialect."""

import codecs
from collections import deque
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from kodkod.chat.splitter import Markup, Piece, Splitter, Text
from kodkod.chat.tools.format import CallPiece
from kodkod.protocol.types import EndCause, Finished, FinishReason, Output, PromptScored, TokenLogprob
from kodkod.text.tokenizer import Tokenizer

LOGPROB_FLOOR = -9999.0  # JSON has no infinity


@dataclass(frozen=True)
class Candidate:
    token: int
    data: bytes
    logprob: float


@dataclass(frozen=True)
class ScoredToken:
    token: int
    data: bytes
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    top: tuple[Candidate, ...]
    offset: int  # in the choice's text, in UTF-16 units, as JavaScript clients cut it


@dataclass(frozen=True)
class Ending:
    reason: FinishReason | Literal["tool_calls"]
    cause: EndCause | None
    stop_text: str | None


@dataclass(slots=True)  # one is made for each token, and freezing would double the cost
class Delta:
    index: int
    text: str = ""
    tokens: tuple[ScoredToken, ...] = ()
    thought: str = ""
    call: CallPiece | None = None
    ending: Ending | None = None
    cut_call: bool = False  # the text is that of a call which a limit cut, after its first pieces were sent


class Choice:
    """One of a reply's choices, as it grows. All its text is answer."""

    def __init__(self, index: int, tokenizer: Tokenizer, prompt: tuple[int, ...], echo: str) -> None:
        self._index = index
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._echo = echo
        self._offset = _units(echo)

    def deltas(self, event: PromptScored | Output | Finished) -> list[Delta]:
        echo, self._echo = self._echo, ""
        if isinstance(event, PromptScored):
            return [Delta(self._index, echo, self._score_prompt(event.logprobs))]
        deltas = [Delta(self._index, echo)] if echo else []
        if isinstance(event, Finished):
            deltas.append(Delta(self._index, ending=Ending(event.reason, event.cause, event.stop_text)))
        elif event.text or event.logprobs:
            # With logprobs on, the engine sends each token in an event of its own, which is how clients want them.
            tokens = tuple(self._scored(entry, self._offset) for entry in event.logprobs)
            deltas.append(Delta(self._index, event.text, tokens))
            self._offset += _units(event.text)
        return deltas

    def _score_prompt(self, entries: tuple[TokenLogprob, ...]) -> tuple[ScoredToken, ...]:
        pieces = [self._tokenizer.token_bytes(token) for token in self._prompt]
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        widths = [_units(decoder.decode(piece)) for piece in pieces]
        # The tokens may spell more than the text: a BOS or a leading space that the tokenizer added.
        offset = min(0, self._offset - sum(widths))
        tokens = [ScoredToken(self._prompt[0], pieces[0], None, (), 0)]
        for entry, previous_width in zip(entries, widths[:-1], strict=True):
            offset += previous_width
            tokens.append(self._scored(entry, max(0, offset)))
        return tuple(tokens)

    def _scored(self, entry: TokenLogprob, offset: int) -> ScoredToken:
        spell = self._tokenizer.token_bytes
        top = tuple(Candidate(token, spell(token), _finite(logprob)) for token, logprob in entry.top)
        return ScoredToken(entry.token, spell(entry.token), _finite(entry.logprob), top, offset)


@dataclass(slots=True)
class _Span:
    """Where in the reply an event's text lies. A token that is only the start of a character has no width."""

    start: int
    end: int
    tokens: tuple[ScoredToken, ...]


class SplitChoice(Choice):
    """A choice that may hold thoughts and calls. Only the answer's tokens keep logprobs, each beside its text."""

    def __init__(self, index: int, tokenizer: Tokenizer, markup: Markup, scored: bool) -> None:
        super().__init__(index, tokenizer, (), "")
        self._splitter = Splitter(markup)
        self._spans: deque[_Span] | None = deque() if scored else None
        self._length = 0
        self._partial = ""  # the answer's share of the first span so far
        self._called = False
        self._in_call = False

    def deltas(self, event: PromptScored | Output | Finished) -> list[Delta]:
        plain = super().deltas(event)
        if not plain or (self._splitter.done and not self._spans and not self._called):
            return plain
        (delta,) = plain
        if (ending := delta.ending) is None:
            if self._spans is not None:
                self._spans.append(_Span(self._length, self._length + len(delta.text), delta.tokens))
                self._length += len(delta.text)
            deltas = self._deltas(self._splitter.feed(delta.text))
            if self._in_call and deltas and deltas[-1].call is None:
                self._in_call = False  # its syntax broke
            return deltas
        cut = ending.reason == "length"
        deltas = self._deltas(self._splitter.finish(cut)) + self._flush()
        if cut and self._in_call:
            for each in takewhile(lambda each: each.call is None, reversed(deltas)):
                each.cut_call = True
        if self._called and ending.reason == "stop":
            ending = replace(ending, reason="tool_calls")
        return [*deltas, Delta(self._index, ending=ending)]

    def _deltas(self, pieces: list[Piece]) -> list[Delta]:
        deltas = []
        for piece in pieces:
            if not isinstance(piece, Text):
                self._called |= piece.last
                self._in_call = not piece.last
                deltas += [*self._flush(), Delta(self._index, call=piece)]
            elif piece.thought:
                deltas.append(Delta(self._index, thought=piece.text))
            elif self._spans is None:
                deltas.append(Delta(self._index, piece.text))
            else:
                deltas += self._aligned(piece, self._spans)
        return deltas

    def _aligned(self, piece: Text, spans: deque[_Span]) -> list[Delta]:
        deltas, end = [], piece.at + len(piece.text)
        while spans and spans[0].start < end:
            span = spans[0]
            self._partial += piece.text[max(span.start - piece.at, 0) : max(span.end - piece.at, 0)]
            if span.end > end:
                break
            if self._partial or span.start >= piece.at:
                deltas.append(Delta(self._index, self._partial, span.tokens))
            self._partial = ""
            spans.popleft()
        return deltas

    def _flush(self) -> list[Delta]:
        if not self._partial or not self._spans:
            return []
        span = self._spans[0]
        delta, self._partial, span.tokens = Delta(self._index, self._partial, span.tokens), "", ()
        return [delta]


def _finite(logprob: float) -> float:
    return logprob if logprob > LOGPROB_FLOOR else LOGPROB_FLOOR


def _units(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2

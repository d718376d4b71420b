"""A choice whose text holds thoughts or tool calls besides its answer."""

from collections import deque
from dataclasses import dataclass, replace

from kodkod.chat.deltas import Choice, Delta, ScoredToken
from kodkod.chat.splitter import Markup, Piece, Splitter, Text
from kodkod.protocol.types import Finished, Output, PromptScored
from kodkod.text.tokenizer import Tokenizer


@dataclass(slots=True)
class _Span:
    """Where in the reply an event's text lies. A token that is only the start of a character has no width."""

    start: int
    end: int
    tokens: tuple[ScoredToken, ...]


class SplitChoice(Choice):
    """Logprobs are kept for the tokens that have a part in the answer, each in an event with that part."""

    def __init__(self, index: int, tokenizer: Tokenizer, markup: Markup, scored: bool) -> None:
        super().__init__(index, tokenizer, (), "")
        self._splitter = Splitter(markup)
        self._spans: deque[_Span] | None = deque() if scored else None
        self._length = 0
        self._partial = ""  # the answer's share of the first span so far
        self._called = False

    def deltas(self, event: PromptScored | Output | Finished) -> list[Delta]:
        plain = super().deltas(event)
        if not plain or (self._splitter.done and not self._spans and not self._called):
            return plain
        (delta,) = plain
        if (ending := delta.ending) is None:
            if self._spans is not None:
                self._spans.append(_Span(self._length, self._length + len(delta.text), delta.tokens))
                self._length += len(delta.text)
            return self._deltas(self._splitter.feed(delta.text))
        cut = ending.reason == "length"
        deltas = self._deltas(self._splitter.finish(cut)) + self._flush()
        if self._called and ending.reason == "stop":
            ending = replace(ending, reason="tool_calls")
        return [*deltas, Delta(self._index, ending=ending)]

    def _deltas(self, pieces: list[Piece]) -> list[Delta]:
        deltas = []
        for piece in pieces:
            if not isinstance(piece, Text):
                self._called |= piece.last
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

"""Cuts a reply into thoughts, answer and tool calls while it is being written."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby

from kodkod.engine.types import ANSWER_GAP, Reasoning
from kodkod.server.chat.reader import Mismatch, Reader, Steps
from kodkod.server.chat.tools.calls import CallPiece, Calls
from kodkod.server.chat.tools.format import Format
from kodkod.server.chat.tools.schema import Tool


@dataclass(frozen=True)
class Markup:
    """What to look for in a reply."""

    reasoning: Reasoning | None = None
    format: Format | None = None  # None looks for no calls
    tools: Mapping[str, Tool] = field(default_factory=dict)
    parallel: bool = True  # otherwise calls after the first are dropped
    calls_in_thought: bool = True
    constrained: bool = False  # the answer is held to a grammar, so it is passed on whole, and no call follows it
    resumed: bool = False  # the reply continues a text, so its first whitespace counts


@dataclass(slots=True)
class Text:
    """A stretch of the reply, unchanged."""

    thought: bool
    text: str
    at: int  # characters of the reply before it


Piece = Text | CallPiece


class _Channel:
    """The thoughts or the answer. Whitespace waits for what follows it, since beside a tag it is only layout."""

    def __init__(self, thought: bool, reader: Reader, pieces: list[Piece]) -> None:
        self.begun = False
        self._thought, self._reader, self._pieces = thought, reader, pieces
        self._space: list[Text] = []

    def say(self, text: str) -> None:
        """Add the text that the reader has just consumed."""
        at, body = self._reader.position - len(text), text.rstrip()
        if body:
            self.begun = True
            self.release()
            self._pieces.append(Text(self._thought, body, at))
        if len(body) < len(text):
            self._space.append(Text(self._thought, text[len(body) :], at + len(body)))

    def release(self) -> None:
        self._pieces += self._space
        self.discard()

    def discard(self) -> None:
        self._space = []


class Splitter:
    """However the reply is cut into chunks, the pieces add up to the same thoughts, answer and calls."""

    def __init__(self, markup: Markup) -> None:
        self.done = False  # all further text is answer
        self._markup = markup
        self._reader = Reader()
        self._pieces: list[Piece] = []
        self._calls = Calls(markup.tools, markup.parallel, self._reader, self._pieces.append)
        self._steps = self._split()

    def feed(self, text: str) -> list[Piece]:
        self._reader.feed(text)
        return self._resume()

    def finish(self, cut: bool) -> list[Piece]:
        """End the reply. `cut` means that the model had more to say."""
        self._calls.cut = cut
        self._reader.end()
        return self._resume()

    def _resume(self) -> list[Piece]:
        self.done = next(self._steps, True) is True
        if self.done and (rest := self._reader.advance()):
            self._pieces.append(Text(False, rest, self._reader.position - len(rest)))
        pieces = self._pieces.copy()
        self._pieces.clear()
        return pieces if len(pieces) < 2 else _joined(pieces)

    def _split(self) -> Steps[None]:
        reader, markup = self._reader, self._markup
        answer = _Channel(False, reader, self._pieces)
        space = yield from reader.space()
        if markup.reasoning and (markup.reasoning.open or (yield from reader.ahead(markup.reasoning.start))):
            yield from self._think(markup.reasoning, space)
            space = yield from reader.space()
            if markup.constrained:
                space = space[:ANSWER_GAP].lstrip("\n") + space[ANSWER_GAP:]
            else:
                space = space.lstrip(" ").rpartition("\n")[2]  # an indent belongs to the answer
        answer.say(space)
        if markup.format is None:
            answer.release()
            return
        openers, called = markup.format.openers, False
        if markup.format.bare and (yield from reader.peek()) == "{":
            called = yield from self._call(markup.format, answer)
        while (yield from reader.peek()):
            if markup.constrained and not (yield from reader.ahead(*openers)):
                break
            before = reader.position
            if (yield from reader.copy_until(openers, answer.say)):
                called = yield from self._call(markup.format, answer)
            elif reader.position > before:
                called = False
        if not called:
            answer.release()

    def _think(self, reasoning: Reasoning, space: str) -> Steps[None]:
        reader, markup = self._reader, self._markup
        thoughts = _Channel(True, reader, self._pieces)
        if markup.resumed:
            thoughts.say(space)
        elif (yield from reader.take(reasoning.start)):
            yield from reader.space()
        form = markup.format if markup.calls_in_thought else None
        markers = (reasoning.end, *(form.openers if form else ()))
        while (marker := (yield from reader.copy_until(markers, thoughts.say))) != reasoning.end:
            if not marker or not form:
                return
            yield from self._call(form, thoughts)
        reader.advance(len(reasoning.end))

    def _call(self, form: Format, channel: _Channel) -> Steps[bool]:
        """Read what starts like a call. If it turns out to be none, it is ordinary text."""
        self._reader.record()
        try:
            yield from self._reader.take(*form.openers)
            yield from form.read(self._reader, self._calls)
        except Mismatch:
            channel.say(self._reader.recording())
            return False
        self._reader.recording()
        yield from self._reader.space()
        if not channel.begun:
            channel.discard()
        return True


def _joined(pieces: list[Piece]) -> list[Piece]:
    """One piece for each run of neighbours, so that a chunk seldom makes more than one event."""
    joined: list[Piece] = []
    length = 0

    def run(piece: Piece) -> object:
        nonlocal length
        if isinstance(piece, CallPiece):
            return piece.index
        skipped, length = piece.at - length, length + len(piece.text)
        return piece.thought, skipped

    for _, group in groupby(pieces, run):
        first, *rest = group
        text = first.text + "".join(piece.text for piece in rest)
        if isinstance(first, Text):
            joined.append(Text(first.thought, text, first.at))
        else:
            last = any(isinstance(piece, CallPiece) and piece.last for piece in (first, *rest))
            joined.append(CallPiece(first.index, text, first.name, last))
    return joined

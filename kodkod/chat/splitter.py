"""Cuts a reply into thoughts, answer and tool calls while it is being written."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby

from kodkod.chat.quotes import Quotes
from kodkod.chat.reader import Mismatch, Reader, Steps, TextSink
from kodkod.chat.tools.format import CallPiece, Calls, ToolFormat
from kodkod.chat.tools.lone import read_lone_calls
from kodkod.chat.tools.schema import Tool
from kodkod.protocol.types import ANSWER_GAP, Reasoning


@dataclass(frozen=True)
class Markup:
    """The thoughts and tool calls to look for in a reply."""

    reasoning: Reasoning | None = None
    format: ToolFormat | None = None  # None looks for no calls
    tools: Mapping[str, Tool] = field(default_factory=dict)
    parallel: bool = True  # otherwise calls after the first are dropped
    calls_in_thought: bool = True
    shown_thoughts: Reasoning | None = None  # a block that stays in the answer, though its calls are thoughts' calls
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
    """Splits a reply into thoughts, answer and calls, which are the same however it is cut into chunks."""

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
        if not (yield from self._answer(markup.format, answer)):
            answer.release()

    def _answer(self, form: ToolFormat, answer: _Channel) -> Steps[bool]:
        """Read the answer and the calls in it. Returns whether it ends with a call."""
        reader, constrained, quotes = self._reader, self._markup.constrained, Quotes()

        def say(text: str) -> None:
            quotes.feed(text)
            answer.say(text)

        shown = self._markup.shown_thoughts
        if shown and not constrained and (shown.open or (yield from reader.ahead(shown.start))):
            if (yield from self._aside(form, answer, (shown.end,))):
                return True
            answer.say((yield from reader.take(shown.end)))
            answer.say((yield from reader.space()))
        called = yield from self._open(form, answer, say)
        while (yield from reader.peek()):
            if constrained and not (yield from reader.ahead(*form.openers)):
                break
            before = reader.position
            opener = yield from reader.copy_until(form.openers, say)
            called &= reader.position == before
            if not opener:
                break
            quotes.settle()
            if quotes.in_code:
                called = yield from self._quote(form, answer, quotes)
            elif quotes.cited:
                say(reader.advance(len(opener)))
            elif called := (yield from self._call(form, answer, say)):
                quotes.feed("\n")
        return called

    def _open(self, form: ToolFormat, answer: _Channel, say: TextSink) -> Steps[bool]:
        """Read any call that the answer begins with. There it may be in another notation than `form`'s."""
        reader, markup = self._reader, self._markup
        if form.bare or (yield from reader.ahead(*form.openers)):
            failed: list[str] = []
            if (yield from self._call(form, answer, failed.append)):
                return True
            if self._calls.announced:
                say(failed[0])
                return False
            reader.unread(failed[0])
        return not (markup.constrained or markup.resumed) and (yield from read_lone_calls(reader, self._calls))

    def _quote(self, form: ToolFormat, answer: _Channel, quotes: Quotes) -> Steps[bool]:
        """Read from an opener to the end of the code that it is in. Returns whether calls ended the reply instead."""
        reader = self._reader
        quotes.span_lines()
        reader.mark()
        while quotes.in_code and (yield from reader.peek()):
            quotes.feed(reader.advance(1))
        quotes.settle()
        if not quotes.in_code:
            answer.say(reader.marked())
            return False
        reader.unread(reader.marked())
        return (yield from self._aside(form, answer, ()))

    def _think(self, reasoning: Reasoning, space: str) -> Steps[None]:
        reader, markup = self._reader, self._markup
        thoughts = _Channel(True, reader, self._pieces)
        if markup.resumed:
            thoughts.say(space)
        elif (yield from reader.take(reasoning.start)):
            yield from reader.space()
        if markup.format and markup.calls_in_thought:
            yield from self._aside(markup.format, thoughts, (reasoning.end,))
        else:
            yield from reader.copy_until((reasoning.end,), thoughts.say)
        yield from reader.take(reasoning.end)

    def _aside(self, form: ToolFormat, channel: _Channel, ends: tuple[str, ...]) -> Steps[bool]:
        """Read thoughts or code up to one of `ends`. Returns whether the reply ends with calls, as only those count."""
        reader = self._reader
        while (marker := (yield from reader.copy_until((*ends, *form.openers), channel.say))) and marker not in ends:
            reader.mark()
            self._calls.hold()
            last = yield from self._calls_to_the_end(form)
            text = reader.marked()
            length = min((_length_before(text, end) for end in ends), default=len(text))
            if last and length == len(text):
                self._calls.release()
                return True
            self._calls.drop()
            reader.unread(text[length:])
            channel.say(text[:length])
        return False

    def _calls_to_the_end(self, form: ToolFormat) -> Steps[bool]:
        reader = self._reader
        try:
            while (yield from reader.take(*form.openers)):
                yield from form.read(reader, self._calls)
                yield from reader.space()
        except Mismatch:
            return False
        return reader.exhausted and not self._calls.cut

    def _call(self, form: ToolFormat, channel: _Channel, otherwise: TextSink) -> Steps[bool]:
        """Read what starts like a call. If it turns out to be none, `otherwise` gets its text."""
        self._reader.record()
        try:
            yield from self._reader.take(*form.openers)
            yield from form.read(self._reader, self._calls)
        except Mismatch:
            otherwise(self._reader.recording())
            return False
        self._reader.recording()
        yield from self._reader.space()
        if not channel.begun:
            channel.discard()
        return True


def _length_before(text: str, tag: str) -> int:
    """The characters of `text` before `tag`, or before a beginning of `tag` that it ends with. At least one."""
    if (at := text.find(tag, 1)) >= 0:
        return at
    return next(at for at in range(max(len(text) - len(tag), 1), len(text) + 1) if tag.startswith(text[at:]))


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

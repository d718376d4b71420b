"""Cuts a reply into thoughts, answer and tool calls while it is being written."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import groupby

from kodkod.chat.framing import ROLE, Framing
from kodkod.chat.quotes import Quotes
from kodkod.chat.reader import Mismatch, Reader, Steps, TextSink
from kodkod.chat.tools.format import CallPiece, Calls, ToolFormat
from kodkod.chat.tools.lone import read_lone_calls
from kodkod.chat.tools.schema import Tool
from kodkod.protocol.types import ANSWER_GAP, Reasoning

_MOST_CLOSERS = 3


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
    framing: Framing | None = None


@dataclass(slots=True)
class Text:
    """A stretch of the reply, unchanged."""

    thought: bool
    text: str
    at: int  # characters of the reply before it


Piece = Text | CallPiece


class _Next(Enum):
    """What follows the marks between two parts of a framed reply."""

    THOUGHT = auto()
    ANSWER = auto()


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
        self._content, self._thoughts = (_Channel(thought, self._reader, self._pieces) for thought in (False, True))
        framing = markup.framing
        self._marks = (*framing.marks, *framing.unclosed_headers(markup.tools)) if framing else ()
        self._steps = self._split() if framing is None else self._split_parts(framing)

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
        reader, markup, answer = self._reader, self._markup, self._content
        space = yield from reader.space()
        if markup.reasoning and (markup.reasoning.open or (yield from reader.ahead(markup.reasoning.start))):
            yield from self._think(markup.reasoning, space)
            space = yield from self._gap()
        answer.say(space)
        if markup.format is None:
            answer.release()
            return
        shown = markup.shown_thoughts
        if shown and not markup.constrained and (shown.open or (yield from reader.ahead(shown.start))):
            if (yield from self._aside(markup.format, answer, (shown.end,))):
                return
            answer.say((yield from reader.take(shown.end)))
            answer.say((yield from reader.space()))
        yield from self._answer()

    def _gap(self) -> Steps[str]:
        """Read the whitespace between a tag and the answer. Returns the end of it that belongs to the answer."""
        space = yield from self._reader.space()
        if self._markup.constrained:
            return space[:ANSWER_GAP].lstrip("\n") + space[ANSWER_GAP:]
        return space.lstrip(" ").rpartition("\n")[2]  # an indent

    def _split_parts(self, framing: Framing) -> Steps[None]:
        """Read a framed reply, in which thoughts, answers and calls may follow each other in any order."""
        reader, markup = self._reader, self._markup
        block = markup.reasoning or markup.shown_thoughts
        thoughts = self._content if markup.shown_thoughts else self._thoughts
        part = None if markup.resumed else (yield from self._next_part(framing, due=True))
        fresh = part is not None or (framing.addressed and not markup.resumed)  # a header has just been read
        part = part or (_Next.THOUGHT if block and block.open else _Next.ANSWER)
        while part is not None:
            channel = thoughts if part is _Next.THOUGHT else self._content
            if fresh and channel.begun and framing.addressed and not markup.shown_thoughts:
                channel.discard()
                channel.say("\n\n")  # in place of the header
            if part is _Next.THOUGHT:
                space = yield from reader.space()
                channel.say(space if channel.begun or (markup.resumed and not fresh) else "")
                part = yield from self._think_in_part(framing, channel, block.end if block else framing.tags.end)
            else:
                channel.say((yield from self._gap() if fresh and not channel.begun else reader.space()))
                part = yield from self._answer(framing)
            fresh = True
            if part is not None and not (yield from reader.peek()):
                return

    def _next_part(self, framing: Framing, shown: bool = False, due: bool = False) -> Steps[_Next | None]:
        """Read the marks before a part, and any calls that are parts. If there are none, nothing is consumed.

        They are content if they are `shown`, or open a thought that is. A header is `due` if a part has just ended.
        """
        reader, form = self._reader, self._markup.format
        reader.mark()
        yield from reader.space()
        closed = False
        for _ in range(_MOST_CLOSERS):
            closed |= bool((yield from reader.take(*framing.closers)))
            yield from reader.space()
        text = reader.marked()
        if form and form.bare and form.framing is framing:
            failed: list[str] = []
            if (yield from self._call(form, self._content, failed.append)):
                return _Next.ANSWER
            reader.unread(failed[0])
        part, header = yield from self._header(framing.read_header)
        if part is None and framing.read_damaged and (due or closed):
            part, header = yield from self._header(framing.read_damaged)
        text += header
        if part is _Next.ANSWER and "<" not in text and not (self._calls.cut and text.startswith(" to")):
            part = None  # an answer, such as "a", that only begins like a header
        elif part is None:
            text += yield from reader.take(ROLE if closed else "")
            ends = closed and (reader.exhausted or (form and (yield from reader.ahead(*form.openers))))
            part = _Next.ANSWER if ends else None
        if part is None:
            reader.unread(text)
        elif shown or (part is _Next.THOUGHT and self._markup.shown_thoughts):
            self._content.say(text)
        return part

    def _header(self, read: Callable[[Reader], Steps[bool]]) -> Steps[tuple[_Next | None, str]]:
        """What a header opens, and its text. If `read` finds none, nothing is consumed."""
        self._reader.mark()
        try:
            thought = yield from read(self._reader)
        except Mismatch:
            self._reader.unread(self._reader.marked())
            return None, ""
        return _Next.THOUGHT if thought else _Next.ANSWER, self._reader.marked()

    def _think_in_part(self, framing: Framing, channel: _Channel, end: str) -> Steps[_Next | None]:
        reader, markup, shown = self._reader, self._markup, channel is self._content
        call = markup.reasoning.call_start if markup.reasoning else ""
        ends = end, *self._marks, *filter(None, [call])
        while True:
            if markup.format and markup.calls_in_thought:
                yield from self._aside(markup.format, channel, ends)
            else:
                yield from reader.copy_until(ends, channel.say)
            if not (yield from reader.peek()):
                return None
            if call and (yield from reader.ahead(call)):
                return _Next.ANSWER
            if closer := (yield from reader.take(end)):
                channel.say(closer if shown else "")
                return (yield from self._next_part(framing, shown, due=True)) or _Next.ANSWER
            if markup.constrained:  # the engine's grammar starts only after `end`
                yield from reader.allow(end)
            elif part := (yield from self._next_part(framing, shown)):
                return part
            channel.say(reader.advance(1))

    def _answer(self, framing: Framing | None = None) -> Steps[_Next | None]:
        """Read the answer and the calls in it, up to the reply's end or past the header of its next part."""
        reader, form, answer, quotes = self._reader, self._markup.format, self._content, Quotes()
        marks, openers = self._marks, form.openers if form else ()

        def say(text: str) -> None:
            quotes.feed(text)
            answer.say(text)

        if framing and form and self._markup.constrained and (part := (yield from self._next_part(framing))):
            return part  # the grammar allows calls, with headers of their own, after the answer's header too
        is_part = framing and (yield from reader.ahead(*marks))
        called = bool(form and not is_part and (yield from self._open(form, answer, say)))
        while (yield from reader.peek()):
            if self._markup.constrained and not (yield from reader.ahead(*openers, *(marks if called else ()))):
                break
            before = reader.position
            opener = yield from reader.copy_until((*marks, *openers), say)
            called &= reader.position == before
            if not opener:
                break
            quotes.settle()
            if quotes.in_code and (yield from self._quote(answer, quotes)):
                called = False
            elif framing and opener in marks:
                if part := (yield from self._next_part(framing)):
                    return part
                called, quotes = False, Quotes() if quotes.in_code else quotes
                say(reader.advance(len(opener)))
            elif form and quotes.in_code:
                called = yield from self._aside(form, answer, marks)
            elif quotes.cited:
                say(reader.advance(len(opener)))
            elif form and (called := (yield from self._call(form, answer, say))):
                quotes.feed("\n")
        if not called:
            answer.release()
        return None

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

    def _quote(self, answer: _Channel, quotes: Quotes) -> Steps[bool]:
        """Read from an opener to the end of the code that it is in. If the code never ends, nothing is consumed."""
        reader = self._reader
        quotes.span_lines()
        reader.mark()
        while quotes.in_code and (yield from reader.peek()):
            quotes.feed(reader.advance(1))
        quotes.settle()
        (reader.unread if quotes.in_code else answer.say)(reader.marked())
        return not quotes.in_code

    def _think(self, reasoning: Reasoning, space: str) -> Steps[None]:
        reader, markup, thoughts = self._reader, self._markup, self._thoughts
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

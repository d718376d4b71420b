"""A cursor over text that is still arriving, for parsers written as generators.

A method yields when it needs more text, so a parser reads as if all of it were there, and cannot tell how it was cut.
The cursor waits on no more than a marker's length of text, and no text is unread more than a few times, so parsing
takes linear time.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeVar

_Result = TypeVar("_Result")
Steps = Generator[None, None, _Result]
TextSink = Callable[[str], object]

_SPACE = re.compile(r"[ \t\r\n]*")


class Mismatch(Exception):
    """The text is not what the parser took it for."""


class Reader:
    def __init__(self) -> None:
        self.position = 0  # characters consumed since the start
        self._text = ""
        self._at = 0
        self._ended = False
        self._recorded: list[str] | None = None
        self._marked: list[str] | None = None

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def end(self) -> None:
        self._ended = True

    @property
    def exhausted(self) -> bool:
        return self._ended and self._at == len(self._text)

    def record(self) -> None:
        """Keep what is consumed from here on, and forget what was kept before."""
        self._recorded = []

    def recording(self) -> str:
        """Stop recording, and return what was kept."""
        text, self._recorded = "".join(self._recorded or ()), None
        return text

    def mark(self) -> None:
        """Keep what is consumed from here on, however often the recording starts again."""
        self._marked = []

    def marked(self) -> str:
        """Remove the mark, and return what was consumed since."""
        text, self._marked, self._recorded = "".join(self._marked or ()), None, None
        return text

    def unread(self, text: str) -> None:
        """Put back the text that was consumed last."""
        self.position -= len(text)
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def advance(self, count: int | None = None) -> str:
        """Consume characters that have arrived: by default, all of them."""
        text = self._text[self._at : None if count is None else self._at + count]
        self._at += len(text)
        self.position += len(text)
        if self._recorded is not None:
            self._recorded.append(text)
        if self._marked is not None:
            self._marked.append(text)
        return text

    def peek(self) -> Steps[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def ahead(self, *literals: str) -> Steps[str]:
        """Whichever of `literals` comes next, or nothing."""
        while True:
            for literal in literals:
                if self._text.startswith(literal, self._at):
                    return literal
            if self._ended or not self._may_begin(literals, self._at):
                return ""
            yield

    def take(self, *literals: str) -> Steps[str]:
        """Consume whichever of `literals` comes next, if any."""
        return self.advance(len((yield from self.ahead(*literals))))

    def expect(self, literal: str) -> Steps[None]:
        """Consume any whitespace, then `literal`."""
        yield from self.space()
        if not (yield from self.take(literal)):
            raise Mismatch

    def allow(self, literal: str) -> Steps[None]:
        """Consume any whitespace, then `literal` if it is there, or as much of it as the text ends with."""
        yield from self.space()
        if not (yield from self.take(literal)) and self._may_begin([literal], self._at):
            self.advance()

    def copy(self, run: re.Pattern[str], sink: TextSink) -> Steps[None]:
        """Pass on the characters that `run` matches as they arrive. It must be one repeated character class."""
        while True:
            if (match := run.match(self._text, self._at)) and match[0]:
                sink(self.advance(len(match[0])))
            if self._at < len(self._text) or self._ended:
                return
            yield

    def read(self, run: re.Pattern[str]) -> Steps[str]:
        parts: list[str] = []
        yield from self.copy(run, parts.append)
        return "".join(parts)

    def space(self) -> Steps[str]:
        return self.read(_SPACE)

    def copy_until(self, markers: tuple[str, ...], sink: TextSink) -> Steps[str]:
        """Pass on text up to the first marker, and return that without consuming it; or nothing, at the end."""
        whole, initials, longest = _search_for(markers)
        while True:
            text, match = self._text, whole.search(self._text, self._at)
            stop = match.start() if match else len(text)
            if not match and not self._ended:
                doubtful = range(max(self._at, stop - longest + 1), stop)
                stop = next((at for at in doubtful if text[at] in initials and self._may_begin(markers, at)), stop)
            if stop > self._at:
                sink(self.advance(stop - self._at))
            if match or self._ended:
                return match[0] if match else ""
            yield

    def _may_begin(self, literals: Sequence[str], at: int) -> bool:
        left = len(self._text) - at
        return any(left < len(literal) and literal.startswith(self._text[at:]) for literal in literals)


@lru_cache(maxsize=32)
def _search_for(markers: tuple[str, ...]) -> tuple[re.Pattern[str], str, int]:
    """A pattern for the markers, their first characters, and the length of the longest."""
    initials = "".join(marker[0] for marker in markers)
    return re.compile("|".join(map(re.escape, markers))), initials, max(map(len, markers))

"""Finds where a reply's answer begins, after any thoughts, any header, and the whitespace that follows them."""

from enum import Enum, auto

from kodkod.protocol.types import Reasoning

_SPACE = " \t\r\n"


class _Phase(Enum):
    OPENING = auto()
    THINKING = auto()
    GAP = auto()
    ANSWER = auto()


class AnswerFinder:
    def __init__(self, reasoning: Reasoning) -> None:
        self.answered = 0  # the latest characters that are answer
        self._start, self._end = reasoning.start.lstrip(_SPACE), reasoning.end
        self._header = reasoning.answer_header.strip(_SPACE)
        self._closed = False  # a block has ended
        self._phase = _Phase.THINKING if reasoning.open else _Phase.OPENING
        self._tail = ""  # what may be the beginning of a tag
        self._length = 0

    @property
    def undecided(self) -> bool:
        """Whether the text so far may yet turn out to be either a tag or the answer."""
        return self._phase is _Phase.OPENING

    def push(self, text: str) -> None:
        self._length += len(text)
        while text and self._phase in (_Phase.OPENING, _Phase.THINKING):
            text = self._open(text) if self._phase is _Phase.OPENING else self._think(text)
        if self._phase is _Phase.GAP and (text := text.lstrip(_SPACE)):
            self._phase = _Phase.ANSWER
        if self._phase is _Phase.ANSWER:
            self.answered += len(text)

    def _open(self, text: str) -> str:
        text, self._tail = (self._tail + text).lstrip(_SPACE), ""
        for tag, phase in ((self._start, _Phase.THINKING), (self._header, _Phase.GAP)):
            if tag and text.startswith(tag):
                self._phase = phase
                return text[len(tag) :]
        if self._start.startswith(text) or self._header.startswith(text):
            self._tail = text
        else:
            self._phase, self.answered = _Phase.ANSWER, len(text) if self._closed else self._length
        return ""

    def _think(self, text: str) -> str:
        thought, closed, text = (self._tail + text).partition(self._end)
        self._tail = "" if closed else thought[-len(self._end) :]
        if closed:
            self._phase, self._closed = _Phase.OPENING if self._header else _Phase.GAP, True
        return text

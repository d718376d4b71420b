"""Finds where a reply's answer begins, after any block of thought and the whitespace that follows it."""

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
        self._reasoning = reasoning
        self._phase = _Phase.THINKING if reasoning.open else _Phase.OPENING
        self._tail = ""  # what may be the beginning of a tag
        self._length = 0

    @property
    def undecided(self) -> bool:
        """Whether the text so far may yet turn out to be either the start tag or the answer."""
        return self._phase is _Phase.OPENING

    def push(self, text: str) -> None:
        start, end = self._reasoning.start, self._reasoning.end
        self._length += len(text)
        if self._phase is _Phase.OPENING:
            text, self._tail = (self._tail + text).lstrip(_SPACE), ""
            if text.startswith(start):
                self._phase, text = _Phase.THINKING, text[len(start) :]
            elif start.startswith(text):
                self._tail = text
            else:
                self._phase, self.answered = _Phase.ANSWER, self._length
                return
        if self._phase is _Phase.THINKING:
            thought, closed, text = (self._tail + text).partition(end)
            self._phase, self._tail = _Phase.GAP if closed else _Phase.THINKING, thought[-len(end) :]
        if self._phase is _Phase.GAP and (text := text.lstrip(_SPACE)):
            self._phase = _Phase.ANSWER
        if self._phase is _Phase.ANSWER:
            self.answered += len(text)

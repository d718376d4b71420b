"""Ending a suggestion where its block ends, or when the editor will wait no longer."""

import time
from collections.abc import Callable

from kodkod.server.generation.stopping import Stopper


class LineLimits(Stopper):
    """After the first line break, stops before a line with fewer than `indent` spaces and tabs, or once `seconds` have
    passed since the first text. 0 turns either off. A blank line has no indent to judge, so the next one decides."""

    outcome = "finished"

    def __init__(self, indent: int, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._indent, self._seconds, self._clock = indent, seconds, clock
        self._started: float | None = None
        self._has_lines = False
        self._held: list[str] | None = None  # the white space since a line break, if nothing else has followed it
        self._depth = 0  # of the last line in `_held`

    def read(self, text: str) -> str:
        now = self._clock()
        self._started = now if self._started is None else self._started
        self._has_lines |= "\n" in text
        sent = self._within_block(text) if self._indent else text
        if self._has_lines and 0 < self._seconds < now - self._started:
            self.stop()
        return sent

    def rest(self) -> str:
        return "".join(self._held or ())

    def _within_block(self, text: str) -> str:
        sent: list[str] = []
        for char in text:
            if self._held is None:
                sent.append(char)
                if char == "\n":
                    self._held, self._depth = [], 0
            elif char in " \t\r\n":
                self._held.append(char)
                self._depth = 0 if char in "\r\n" else self._depth + 1
            elif self._depth < self._indent:
                self.stop()
                break
            else:
                sent += [*self._held, char]
                self._held = None
        return "".join(sent)

"""Follows Markdown's code fences, code spans and block quotes through an answer, since a call in one is an example."""

import re

_PARTS = re.compile(r"`+|~+|\n|[^`~\n]+")
_FENCE = 3


class Quotes:
    """Tracks quoting more loosely than CommonMark, as models write it: a fence may open or close at a line's end."""

    def __init__(self) -> None:
        self._mark, self._length = "", 0  # the run of backticks or tildes that is open
        self._fenced = False  # the run's own line has ended
        self._may_fence = False
        self._began_line = False
        self._closing = False  # the line so far ends with a run that would close the fence
        self._run, self._run_length = "", 0  # the latest characters, while they may yet grow
        self._lead = ""  # the line's first two characters that are not blank

    @property
    def in_code(self) -> bool:
        return bool(self._mark)

    @property
    def cited(self) -> bool:
        """Whether the line so far is only the sign of a block quote."""
        return self._lead == ">"

    def feed(self, text: str) -> None:
        for part in _PARTS.findall(text):
            if part[0] != self._run:
                self._end_run()
            if part[0] in "`~":
                self._run, self._run_length = part[0], self._run_length + len(part)
            elif part == "\n":
                self._end_line()
            else:
                self._may_fence &= self._began_line or " " not in part
                self._closing &= part.isspace()
                self._lead = (self._lead + "".join(part.split()))[:2]

    def settle(self) -> None:
        """Decide what the text so far leaves open. A call may follow a closing fence without a line break."""
        self._end_run()
        if self._closing:
            self._end_line()

    def _end_run(self) -> None:
        run, length, self._run, self._run_length = self._run, self._run_length, "", 0
        if not run:
            return
        if self._fenced:
            self._closing = run == self._mark and length >= self._length
        elif (run, length) == (self._mark, self._length):
            self._mark = ""
        elif not self._mark and (run == "`" or (length >= _FENCE and not self._lead)):
            self._mark, self._length = run, length
            self._may_fence, self._began_line = length >= _FENCE, not self._lead
        self._lead = (self._lead + run)[:2]

    def span_lines(self) -> None:
        """Let an open code span go on past the end of its line, as one around a call does."""
        self._may_fence = self._began_line = True

    def _end_line(self) -> None:
        self._fenced = bool(self._mark) and not self._closing and (self._fenced or self._may_fence)
        self._mark = self._mark if self._fenced else ""
        self._closing, self._lead = False, ""

"""Notices a reply that only repeats itself."""


class LoopDetector:
    """A loop is `window` tokens that repeat a run of at most half as many, after the first `start` tokens."""

    def __init__(self, window: int, start: int) -> None:
        self.due = start + window  # no shorter list of tokens can end in a loop
        self._window = window
        self._first = self.due

    def found(self, tokens: list[int]) -> bool:
        """Whether `tokens`, which are at least `due`, end in a loop."""
        window, half, quarter = self._window, self._window // 2, self._window // 4
        text = "".join(map(chr, tokens[-window:]))  # for the sake of str.find
        if quarter and text.find(text[-quarter:], window - quarter - half, window - 1) < 0:
            # A loop's second half is all repeats, so it must begin after the start of this quarter, which is not.
            self.due = len(tokens) + quarter
            return False
        period = text.find(text[: window - half], 1)
        return period > 0 and text[period:] == text[:-period]

    def rewind(self) -> None:
        """Look again from the start, since some tokens were taken back."""
        self.due = self._first

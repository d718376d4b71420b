"""A sequence's tokens as an array on the host, for the samplers that look at where a token was used."""

import numpy as np
from numpy.typing import NDArray


class History:
    """Follows a list of tokens that only grows. A step costs the same at any length."""

    def __init__(self, limit: int) -> None:
        self._buffer = np.empty(limit, dtype=np.int64)  # filled from its end
        self._length = 0

    def newest_first(self, tokens: list[int], guesses: tuple[int, ...] = ()) -> NDArray[np.int64]:
        """The tokens and then the `guesses`, which are not kept, in reverse. It is valid until the next call."""
        start = len(self._buffer) - len(tokens) - len(guesses)
        assert start >= 0 and len(tokens) >= self._length
        self._buffer[start : len(self._buffer) - self._length] = [*tokens[self._length :], *guesses][::-1]
        self._length = len(tokens)
        return self._buffer[start:]

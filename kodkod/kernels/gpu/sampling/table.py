"""Each row's parameters, as the host packs them into int32 words and as the kernels read them.

The table has `WORDS` words for each row, and after those the masks, biases and guesses that the rows point to. A row
of zeros is padding.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from kodkod.protocol.types import LONGEST_DRAFT
from kodkod.system.units import ceil_div

MOST_BIASES = 1024
"""Of one row."""

WORDS = tl.constexpr(19)
LIVE, COUNTS, NEWEST, MASK, BIAS, BIASES, GUESS, GUESSES, SALT, MULTIPLIER = map(tl.constexpr, range(10))
TOP_K, TOP_P, MIN_P, TEMPERATURE, LAST_TEMPERATURE, NOISE = map(tl.constexpr, range(10, 16))
REPETITION, FREQUENCY, PRESENCE = map(tl.constexpr, range(16, 19))
_ROW = struct.Struct("<11i8f")


class Settings(NamedTuple):
    """What stays the same for a request. The defaults are greedy: only the best tokens pass, and the first wins."""

    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 1.0
    temperature: float = 1.0  # before the cuts
    last_temperature: float = 1.0  # after them
    noise: float = 0.0  # 1 to draw
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0


class Row(NamedTuple):
    settings: Settings
    salts: Sequence[int] = (0, 1)  # of its noise: an int32 to xor, and an odd one to multiply by
    counts: int = -1  # its row of the token counts, if it is penalized
    newest: int = -1  # a token to count first. No other row may then have the same `counts`
    mask: NDArray[np.int32] | None = None  # bit id % 32 of word id // 32 allows a token
    bias: NDArray[np.int32] | None = None  # [2, n]: distinct known tokens, and the bits of the float32 to add to each
    guesses: Sequence[int] = ()  # up to `LONGEST_DRAFT` tokens that count for this row alone


def table_words(rows: int, known: int) -> int:
    """The size of a table for up to so many rows."""
    return rows * (_ROW.size // 4 + ceil_div(known, 32) + 2 * MOST_BIASES + LONGEST_DRAFT)


def pack(rows: Sequence[Row], padded: int, known: int) -> bytearray:
    """The start of a table for a launch of `padded` rows."""
    table, mask_words = bytearray(padded * _ROW.size), ceil_div(known, 32)

    def append(words: NDArray[np.int32]) -> int:
        table.extend(words.tobytes())
        return len(table) // 4 - words.size

    for index, (settings, salts, counts, newest, mask, bias, guesses) in enumerate(rows):
        masked = 0 if mask is None else append(mask[:mask_words])
        biased = (0, 0) if bias is None else (append(bias), bias.shape[1])
        guessed = (append(np.array(guesses, dtype=np.int32)), len(guesses)) if guesses else (0, 0)
        _ROW.pack_into(table, index * _ROW.size, 1, counts, newest, masked, *biased, *guessed, *salts, *settings)
    return table


@triton.jit
def integer(table, WORD: tl.constexpr):
    """A parameter of this program's row."""
    return tl.load(table + tl.program_id(1) * WORDS + WORD)


@triton.jit
def real(table, WORD: tl.constexpr):
    return integer(table, WORD).to(tl.float32, bitcast=True)

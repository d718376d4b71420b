"""The text to score: how much of a file is read, and which tokens it gives."""

from pathlib import Path

from kodkod.errors import KodkodError
from kodkod.system.files import read_opening
from kodkod.text.tokenizer import Tokenizer

ROWS, LENGTH = 4, 512

_MOST_TOKENS = 2**22
_LONGEST_TOKEN = 256  # bytes, which no text reaches on average
_MARGIN = 256  # tokens before a cut in the text, which the cut may have changed


def check_shape(rows: int, length: int) -> None:
    if rows < 1:
        raise KodkodError(f"--rows is {rows}, but it must be at least 1. Leave it out to get {ROWS}.")
    if length < 2:
        raise KodkodError(f"--length is {length}, but a row needs at least 2 tokens. Leave it out to get {LENGTH}.")
    if rows * length > _MOST_TOKENS:
        raise KodkodError(f"{rows} rows of {length} are more than {_MOST_TOKENS} tokens. Lower --rows or --length.")


def read_enough(path: Path, tokens: int) -> str:
    return read_opening(path, (tokens + _MARGIN) * _LONGEST_TOKEN, "--text")


def first_tokens(tokenizer: Tokenizer, text: str, count: int) -> list[int]:
    """Up to `count` ids, with no special token added. Little more of the text is encoded than they need."""
    size = 6 * (count + _MARGIN)
    while len(ids := tokenizer.encode(text[:size], add_bos=False)) < count + _MARGIN and size < len(text):
        size *= 2
    return ids[:count]


def cut_rows(tokenizer: Tokenizer, text: str, rows: int, length: int) -> list[list[int]]:
    ids = first_tokens(tokenizer, text, rows * length)
    if len(ids) < rows * length:
        smaller = ""
        if len(ids) >= 2:
            smaller = f", or use --rows {max(len(ids) // length, 1)} --length {min(length, len(ids))}"
        raise KodkodError(
            f"The text is too short: it has {len(ids)} tokens, and --rows {rows} --length {length} needs "
            f"{rows * length}. Give a longer text{smaller}."
        )
    return [ids[start : start + length] for start in range(0, len(ids), length)]

"""The text to score: how much of a file is read, and which tokens it gives."""

import codecs
from pathlib import Path

from kodkod.engine.tokenizer import Tokenizer
from kodkod.errors import KodkodError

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


def read_opening(path: Path, tokens: int) -> str:
    """Enough of a file for so many tokens, so that it may be a whole corpus or a pipe."""
    limit = (tokens + _MARGIN) * _LONGEST_TOKEN
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(limit)
    except (OSError, RuntimeError) as error:  # the second is for an unknown ~user
        cause = error.strerror if isinstance(error, OSError) else "No such home directory"
        raise KodkodError(f"The text {path} cannot be read: {cause}. Give --text a UTF-8 text file.") from error
    fix = "Save it as plain UTF-8 text, or give --text another file."
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(data, final=len(data) < limit)
    except UnicodeDecodeError as error:
        raise KodkodError(f"{path} is not UTF-8 text: byte {error.start} is invalid. {fix}") from error
    if "\0" in text:
        raise KodkodError(f"{path} is not UTF-8 text: it holds zero bytes, as UTF-16 and binary files do. {fix}")
    return text.removeprefix("\ufeff")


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

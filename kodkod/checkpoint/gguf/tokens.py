"""A GGUF's list of tokens."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # it imports NumPy
    from kodkod.checkpoint.gguf.keys import Keys

NORMAL, UNKNOWN, CONTROL, ADDED, UNUSED, BYTE = range(1, 7)
NOT_PIECES = (UNKNOWN, CONTROL, ADDED, UNUSED)


@dataclass(frozen=True)
class Tokens:
    texts: list[str]
    kinds: list[int]


def read_tokens(file: "Keys") -> Tokens:
    keys = file.under("tokenizer.ggml.")
    texts = keys.texts("tokens")
    kinds = keys.numbers("token_type", len(texts)) or [NORMAL] * len(texts)
    if len(kinds) != len(texts):
        raise keys.wrong("token_type", f"a type for each of the {len(texts)} tokens")
    return Tokens(texts, kinds)

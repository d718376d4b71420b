"""A vocabulary for a synthetic model, which needs neither a file nor the tokenizers package."""

from collections.abc import Sequence

from kodkod.checkpoint.reader import Checkpoint
from kodkod.text.tokenizer import Tokenizer


class _Numerals(Tokenizer):
    """A tokenizer that spells a token as a space and its id, reads a byte as a token, and has no EOS."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.special_tokens, self.added_texts = {}, {}
        self.folds_added_tokens, self.misfits = False, ()
        self.eos_ids = self.special_ids = self.added_ids = frozenset()

    def encode(self, text: str, add_bos: bool | None = None, *, parse_special: bool = True) -> list[int]:
        return list(text.encode(errors="replace"))

    def decode(self, ids: Sequence[int], *, skip_special: bool = False) -> str:
        return b"".join(map(self.token_bytes, ids)).decode()

    def token_bytes(self, token: int) -> bytes:
        return b" %d" % token if 0 <= token < self.size else b""


def synthetic_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    return _Numerals(checkpoint.config["vocab_size"])

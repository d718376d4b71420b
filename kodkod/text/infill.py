"""Prompts that ask a model for the text between a prefix and a suffix (arXiv 2207.14255)."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kodkod.text.tokenizer import Tokenizer

_MARKERS = (  # before the prefix, before the suffix, and before the middle
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
)
_REPOSITORY = ("<|repo_name|>", "<|reponame|>", "<|fim_repo|>", "<repo_name>", "<reponame>", "<fim-repo>")
_FILE = ("<|file_sep|>", "<|filename|>", "<|file_separator|>", "<file_sep>", "<filename>")
_ENDS = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|endoftext|>", "▁<EOT>", "<|EOT|>")
_CONTROL = re.compile(r"<[|\uff5c].*[|\uff5c]>")  # Qwen and DeepSeek do not mark all of theirs as special
_PREFIX_SHARE = 0.75  # of the room, if neither side fits


@dataclass(frozen=True)
class InfillPrompt:
    tokens: tuple[int, ...]
    truncated: bool


@dataclass(frozen=True)
class Infill:
    """Writes such prompts in one vocabulary. A caller's text never becomes a control token."""

    tokenizer: Tokenizer
    markers: tuple[int, ...]
    repository: int | None
    file: int | None
    stops: tuple[int, ...]  # tokens that end the middle, besides the model's own end tokens
    controls: frozenset[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Infill | None":
        """None if the vocabulary has no tokens for it."""

        def known(texts: Iterable[str]) -> list[int]:
            return [token for token in map(tokenizer.token_id, texts) if token is not None]

        markers = next((found for found in map(known, _MARKERS) if len(found) == 3), None)
        if markers is None:
            return None
        repositories, files = known(_REPOSITORY), known(_FILE)
        ends = known([*_ENDS, tokenizer.special_tokens.get("pad_token", _ENDS[0])])
        stops = {*markers, *repositories, *files, *ends}
        tags = {token for token, text in tokenizer.added_texts.items() if _CONTROL.fullmatch(text)}
        controls = tokenizer.special_ids.union(stops, tags)
        repository, file = next(iter(repositories), None), next(iter(files), None)
        return cls(tokenizer, tuple(markers), repository, file, tuple(sorted(stops)), controls)

    def prompt(
        self,
        prefix: str | Sequence[int],
        suffix: str,
        room: int,
        add_bos: bool | None = None,
        files: Sequence[tuple[str, str]] = (),
    ) -> InfillPrompt:
        """A prompt of at most `room` tokens, after the names and texts of other `files`. If it would be longer, the
        last files go first, and then the prefix's start and the suffix's end."""
        opening = self.tokenizer.encode("", add_bos)
        room = max(room - len(opening) - len(self.markers), 0)
        if isinstance(prefix, str):  # Code Llama's prefix opens as a text does, with a space
            prefix = self.tokenizer.encode_plain(prefix, self.controls, room + 1, keep_end=True, opens=True)
        after = self._encode(suffix, room)
        context, whole = self._context(files, room - len(prefix) - len(after))
        kept = min(len(prefix), max(room - len(after), int(room * _PREFIX_SHARE)))
        first, second, third = self.markers
        tokens = (*opening, *context, first, *prefix[len(prefix) - kept :], second, *after[: room - kept], third)
        return InfillPrompt(tokens, not whole or len(prefix) + len(after) > room)

    def _context(self, files: Sequence[tuple[str, str]], room: int) -> tuple[list[int], bool]:
        """The first files, as many as fit whole, and whether that is all. Their order keeps them cached."""
        separator = [] if self.file is None else [self.file]
        head = [] if self.repository is None else [self.repository, *self._encode("project\n", room)]
        tail = separator and [*separator, *self._encode("untitled\n", room)]
        tokens: list[int] = []
        for name, text in files:
            left = room - len(head) - len(tokens) - len(tail)
            entry = separator + self._encode(f"{name}\n{text}" + ("" if separator else "\n\n"), left)
            if len(entry) > left:
                return tokens and head + tokens + tail, False
            tokens += entry
        return tokens and head + tokens + tail, True

    def _encode(self, text: str, room: int) -> list[int]:
        """A text's tokens, up to one more than there is room for."""
        return self.tokenizer.encode_plain(text, self.controls, max(room, 0) + 1)

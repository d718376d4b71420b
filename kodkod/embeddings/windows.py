"""Cutting a text into windows that an embedding model reads whole."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from kodkod.errors import KodkodError

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

_UNBOUNDED = 2**20  # tokenizers state a huge length where they have none
_CHARACTERS = 8  # for each token, in a first look at what follows
UNCUT = {"text": {"truncation": False, "max_length": None, "verbose": False}}


class TextWindow(NamedTuple):
    text: str
    tokens: int  # without the special tokens and the prompt, which each window gets


def count_tokens(features: dict[str, Any]) -> int:
    """The tokens in a batch of the model's inputs, without padding."""
    if "attention_mask" in features:
        return int(features["attention_mask"].sum())
    return int(features["input_ids"].numel()) if "input_ids" in features else 0


class Cutter:
    """Cuts texts into windows, measured with the model's own preparation, so that a prompt or a template counts."""

    def __init__(self, model: "SentenceTransformer") -> None:
        self._model = model
        self._prompt = model.prompts.get(model.default_prompt_name or "")
        self._limit = self._added = 0
        if (stated := model.max_seq_length or _UNBOUNDED) < _UNBOUNDED:
            self._limit = count_tokens(model.preprocess(["a " * stated], self._prompt))  # its settings may cut sooner
            self._added = self._length("")
            if self._added >= self._limit:
                raise KodkodError("The embedding model has no room for a text. Raise its max_seq_length.")
        elif stop_cutting := getattr(getattr(model[0], "tokenizer", None), "no_truncation", None):
            stop_cutting()  # a table of vectors takes any length, whatever tokenizer.json says

    def windows(self, text: str) -> Iterator[TextWindow]:
        """Windows that join to `text`: one, if it fits. Only about a window is tokenized at a time."""
        if not self._limit:
            yield TextWindow(text, 1)
            return
        yield (window := self._first(text, 0))
        start = 0
        while (start := start + len(window.text)) < len(text):
            yield (window := self._first(text, start))

    def _first(self, text: str, start: int) -> TextWindow:
        span = _CHARACTERS * self._limit
        while (length := self._length(piece := text[start : start + span])) <= self._limit:
            if start + span >= len(text):
                return TextWindow(piece, max(length - self._added, 1))
            span *= 2
        piece = piece[: self._end(piece)]
        while (length := self._length(piece)) > self._limit and len(piece) > 1:  # a cut can change the tokens at it
            piece = piece[: max(len(piece) * (self._limit - self._added) // (length - self._added), 1)]
        return TextWindow(piece, max(length - self._added, 1))

    def _end(self, piece: str) -> int:
        """Where a full window ends: between two words, unless that would waste half of it."""
        tokenizer, room = self._model.tokenizer, self._limit - self._added
        if not getattr(tokenizer, "is_fast", False):
            return len(piece)
        encoded = tokenizer(piece, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts: list[int] = [start for start, _ in encoded["offset_mapping"][room // 2 : room + 1] if start]
        words = [start for start in starts if any(map(str.isspace, piece[start - 1 : start + 1]))]
        return (words or starts or [len(piece)])[-1]

    def _length(self, text: str) -> int:
        return count_tokens(self._model.preprocess([text], self._prompt, processing_kwargs=UNCUT))

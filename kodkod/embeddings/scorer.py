"""How well each document answers a query, by a cross-encoder, a turn at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kodkod.embeddings.messages import QueryTooLong, Scored
from kodkod.embeddings.network import choose_device, load_cross_encoder, reserving
from kodkod.embeddings.windows import UNCUT, count_tokens
from kodkod.errors import KodkodError
from kodkod.text.tokenizer import without_lone_surrogates

_BATCH_PAIRS, _BATCH_TOKENS = 32, 8192  # that pass the model together, as one turn
_LONGEST = 2**15  # tokens of a pair, since tokenizers state a huge length where they have none
_CHARACTERS = 8  # for each token, in a first look at a text
_ADDED_TOKENS = 128  # an allowance for special tokens and a template


class Scorer:
    def __init__(self, folder: Path, device: str) -> None:
        self.device, self._name = choose_device(device), folder.name
        self._model = load_cross_encoder(folder, self.device)
        self._limit: int = min(self._model.max_seq_length or _LONGEST, _LONGEST)
        # A template's text is one sequence, which the library cuts before the template's end.
        templated = "message" in self._model.modalities
        self._cut = {"text": {"truncation": True if templated else "only_second", "max_length": self._limit}}
        self._tokens = 0
        self._model[0].register_forward_pre_hook(self._count)
        self._scores("a", ["a"])

    def score(self, query: str, documents: Sequence[str], most: int | None) -> Iterator[Scored | QueryTooLong | None]:
        """Yields None after each turn, and then the scores. A document is cut to fit, and to `most` tokens."""
        query = without_lone_surrogates(query)
        opening = self._opening(query, self._limit)
        if count_tokens(self._model.preprocess([(opening, "a")], self._prompt, processing_kwargs=UNCUT)) > self._limit:
            yield QueryTooLong(self._limit)
            return
        scores, tokens, start = np.zeros(len(documents)), 0, 0
        order = sorted(range(len(documents)), key=lambda index: -len(documents[index]))  # for less padding
        while start < len(order):
            if start:
                yield None
            longest = len(query.encode()) + 4 * len(documents[order[start]]) + _ADDED_TOKENS  # a token has a byte
            turn = order[start : start + self._batch_size(longest)]
            texts = [self._shortened(without_lone_surrogates(documents[index]), most) for index in turn]
            self._tokens = 0
            scores[turn] = self._scores(query, texts)
            tokens, start = tokens + self._tokens, start + len(turn)
        yield Scored(tuple(scores.tolist()), tokens)

    def reserve(self) -> None:
        """Runs the largest batch. Torch keeps its memory on a GPU, so a model that is placed later does not take it."""
        tokens = min(self._limit, _BATCH_TOKENS)
        texts = ["a " * tokens] * self._batch_size(tokens)
        with reserving(self._name, "rerank_model_name"):
            self._scores("a", texts if len(texts) == 1 else [*texts[1:], "a"])  # padding takes a mask

    @property
    def _prompt(self) -> str | None:
        prompt: str | None = self._model.prompts.get(self._model.default_prompt_name or "")
        return prompt

    def _batch_size(self, tokens: int) -> int:
        return min(max(_BATCH_TOKENS // min(tokens, self._limit), 1), _BATCH_PAIRS)

    def _scores(self, query: str, texts: list[str]) -> Any:
        pairs = [(query, text) for text in texts]
        scores = self._model.predict(pairs, batch_size=len(pairs), show_progress_bar=False, processing_kwargs=self._cut)
        if not np.isfinite(scores).all():
            raise KodkodError(f"{self._name} gave values that are not finite. Download it again, or use another model.")
        return scores

    def _shortened(self, text: str, most: int | None) -> str:
        text = self._opening(text, self._limit)
        if most is None or most >= self._limit:
            return text
        spans = self._encoded(text, return_offsets_mapping=True)["offset_mapping"]
        return text[: spans[most - 1][1]] if len(spans) > most else text

    def _opening(self, text: str, tokens: int) -> str:
        """A start of `text` with well over so many tokens, or all of it, so that a book is not tokenized whole."""
        span = _CHARACTERS * tokens
        while span < len(text) and len(self._encoded(text[:span])["input_ids"]) < tokens + _ADDED_TOKENS:
            span *= 2
        return text[:span]

    def _encoded(self, text: str, **options: Any) -> Any:
        return self._model.tokenizer(text, add_special_tokens=False, verbose=False, **options)

    def _count(self, module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        self._tokens += count_tokens(arguments[0])

"""Texts of any length into vectors, a turn at a time, with a count of the tokens that the model reads."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kodkod.embeddings.messages import Embedded
from kodkod.embeddings.network import choose_device, load_network, reserving
from kodkod.embeddings.windows import Cutter, TextWindow, count_tokens
from kodkod.errors import KodkodError
from kodkod.text.tokenizer import without_lone_surrogates

_BATCH_TEXTS, _BATCH_TOKENS = 32, 8192  # that pass the model together, which bounds its working memory
_TURN_WINDOWS, _TURN_TOKENS = 64, 16384  # after which other requests get their turn
_ADDED_TOKENS = 64  # an allowance for special tokens and a prompt


class Encoder:
    def __init__(self, folder: Path, device: str) -> None:
        self.device, self._name = choose_device(device), folder.name
        self._model = load_network(folder, self.device)
        self._cutter = Cutter(self._model)
        self._normalizes = any(type(module).__name__ == "Normalize" for module in self._model.modules())
        self._tokens = 0
        self._model[0].register_forward_pre_hook(self._count)
        self.dimensions: int = self._vectors(["a"]).shape[1]

    def embed(self, texts: Sequence[str]) -> Iterator[Embedded | None]:
        """Yields None after each turn, and then the vectors. A text's is the mean of its windows', by their tokens."""
        sums = np.zeros((len(texts), self.dimensions))
        norms, weights, tokens = np.zeros(len(texts)), np.zeros(len(texts)), 0
        for number, turn in enumerate(self._turns(texts)):
            if number:
                yield None
            self._tokens = 0
            vectors = self._vectors([window.text for _, window in turn]).astype(np.float64)
            tokens += self._tokens
            for (index, window), vector in zip(turn, vectors, strict=True):
                sums[index] += window.tokens * vector
                norms[index] += window.tokens * np.linalg.norm(vector)
                weights[index] += window.tokens
        if self._normalizes:  # a mean is shorter than its parts
            sums *= (norms / np.linalg.norm(sums, axis=1).clip(1e-30))[:, None]
        yield Embedded((sums / weights[:, None]).astype(np.float32), tokens)

    def reserve(self) -> None:
        """Runs the largest batch. Torch keeps its memory on a GPU, so a model that is placed later does not take it."""
        tokens = min(self._model.max_seq_length or _BATCH_TOKENS, _BATCH_TOKENS)
        texts = ["a " * tokens] * self._batch_size(tokens)
        with reserving(self._name, "embedding_model_name"):
            self._vectors(texts if len(texts) == 1 else [*texts[1:], "a"])  # padding takes a mask

    def _turns(self, texts: Sequence[str]) -> Iterator[list[tuple[int, TextWindow]]]:
        """The windows of each turn, each with the index of its text."""
        turn: list[tuple[int, TextWindow]] = []
        for index, text in enumerate(texts):
            for window in self._cutter.windows(without_lone_surrogates(text)):
                turn.append((index, window))
                if len(turn) == _TURN_WINDOWS or sum(each.tokens for _, each in turn) >= _TURN_TOKENS:
                    yield turn
                    turn = []
        if turn:
            yield turn

    def _vectors(self, texts: list[str]) -> NDArray[np.float32]:
        tokens = max(len(text.encode()) for text in texts) + _ADDED_TOKENS  # a token has at least a byte
        encoded = self._model.encode(texts, batch_size=self._batch_size(tokens), show_progress_bar=False)
        if not np.isfinite(vectors := np.asarray(encoded, dtype=np.float32)).all():
            raise KodkodError(f"{self._name} gave values that are not finite. Download it again, or use another model.")
        return vectors

    def _batch_size(self, tokens: int) -> int:
        read = min(tokens, self._model.max_seq_length or tokens)
        return min(max(_BATCH_TOKENS // read, 1), _BATCH_TEXTS)

    def _count(self, module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        self._tokens += count_tokens(arguments[0])

"""A sentence-transformers model, with a count of the tokens that it reads."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from kodkod.embeddings.messages import Embedded
from kodkod.engine.devices import why_no_gpu
from kodkod.errors import KodkodError

logger = logging.getLogger(__name__)

_BATCH_TEXTS, _BATCH_TOKENS = 32, 8192  # that pass the model together, which bounds its working memory
_ADDED_TOKENS = 64  # an allowance for special tokens and a prompt


class Encoder:
    def __init__(self, folder: Path, device: str) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise KodkodError(f"The embedding model cannot use cuda: {why_no_gpu()} Or set embeddings_device to cpu.")
        self.device = "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"
        self._name = folder.name
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile a plan for each shape of batch, and keep it
        self._model = SentenceTransformer(
            str(folder),
            device=self.device,
            local_files_only=True,
            trust_remote_code=False,
            model_kwargs={"use_safetensors": True},
        )
        # Such a model takes a text that looks like a URL or a path for the thing that it names, and opens it.
        if media := [kind for kind in ("image", "audio", "video") if kind in self._model.modalities]:
            raise KodkodError(f"{folder} also embeds {media[0]}, which kodkod does not support. Use a text model.")
        self._tokens = 0
        self._warned = False
        self._model[0].register_forward_pre_hook(self._count)

    def embed(self, texts: Sequence[str]) -> Embedded:
        # A client that cuts text by UTF-16 units leaves half of a pair at the cut, which no tokenizer takes.
        texts = [text.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for text in texts]
        self._tokens = 0
        vectors = np.asarray(self._encode(texts), dtype=np.float32)
        if not np.isfinite(vectors).all():
            raise KodkodError(f"{self._name} gave values that are not finite. Download it again, or use another model.")
        self._warn_if_cut(texts)
        return Embedded(vectors, self._tokens)

    def reserve(self) -> None:
        """Runs the largest batch. Torch keeps its memory on a GPU, so a model that is placed later does not take it."""
        tokens = min(self._model.max_seq_length or _BATCH_TOKENS, _BATCH_TOKENS)
        texts = ["a " * tokens] * self._batch_size(tokens)
        try:
            self._encode(texts if len(texts) == 1 else [*texts[1:], "a"])  # padding takes a mask
        except torch.OutOfMemoryError:
            logger.warning(
                f"{self._name} has too little memory for long texts. Set embeddings_device to cpu, or name it under "
                "embedding_model_name, so that it loads before the language model."
            )

    def _encode(self, texts: list[str]) -> Any:
        tokens = max(len(text.encode()) for text in texts) + _ADDED_TOKENS  # a token has at least a byte
        return self._model.encode(texts, batch_size=self._batch_size(tokens), show_progress_bar=False)

    def _batch_size(self, tokens: int) -> int:
        read = min(tokens, self._model.max_seq_length or tokens)
        return min(max(_BATCH_TOKENS // read, 1), _BATCH_TEXTS)

    def _count(self, module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        features = arguments[0]
        if "attention_mask" in features:
            self._tokens += int(features["attention_mask"].sum())
        elif "input_ids" in features:  # joined without padding
            self._tokens += features["input_ids"].numel()

    def _warn_if_cut(self, texts: list[str]) -> None:
        limit = self._model.max_seq_length
        if self._warned or limit is None or self._tokens < limit:
            return
        longest = max(map(len, self._model.tokenizer(texts, truncation=False, verbose=False)["input_ids"]))
        if longest > limit:
            self._warned = True
            logger.warning(
                f"A text of {longest} tokens was cut to the {limit} that {self._name} reads, as later ones will be. "
                "Lower the chunk size in the client, or use an embedding model with a longer context."
            )

"""A model to score, and all that can be known or refused of it before its weights are read."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from kodkod.checkpoint.folder import check_folder, weight_paths
from kodkod.checkpoint.reader import Checkpoint
from kodkod.commands.eval.text import first_tokens
from kodkod.engine.devices.budgets import device_names
from kodkod.engine.formats.registry import find_linear, has_linear
from kodkod.engine.formats.views import architecture_of
from kodkod.engine.layers.stored_model import StoredModel
from kodkod.errors import KodkodError
from kodkod.kernels.ops.tuning import tuning_of
from kodkod.protocol.types import MAX_SCORED_ROWS, LoadOptions
from kodkod.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class EvalSubject:
    options: LoadOptions
    checkpoint: Checkpoint
    stored: StoredModel
    step_rows: int  # the tokens in a step

    @classmethod
    def open(cls, options: LoadOptions, length: int) -> "EvalSubject":
        """Check that the model can score rows of `length` tokens."""
        names = device_names(options)  # refuses devices that are not there
        check_folder(options.folder)
        checkpoint = Checkpoint(options.folder)
        architecture = architecture_of(checkpoint, replace(options, max_seq_len=length, cache_size=None).rope)
        if length > (positions := architecture.positions):
            raise KodkodError(
                f"--length is {length}, but the context of {options.folder} is {positions} tokens. "
                f"Use --length {positions} or less."
            )
        # A step must pass the prefill threshold to get a prompt's products, such as int8. The highest threshold needs
        # one row more than `MAX_SCORED_ROWS`, and that is free, since no token is sampled.
        threshold = max(tuning_of(torch.device(name)).direct_rows for name in names)
        assert threshold <= MAX_SCORED_ROWS
        return cls(options, checkpoint, StoredModel(checkpoint, architecture), max(MAX_SCORED_ROWS, threshold + 1))

    @property
    def folder(self) -> Path:
        return self.options.folder

    @property
    def vocab_size(self) -> int:
        return self.stored.architecture.vocab_size

    @property
    def head_bits(self) -> float:
        """Bits per weight of the head, or of the embedding if the two are tied."""
        checkpoint, head = self.checkpoint, self.stored.architecture.head
        if has_linear(checkpoint, head.name):
            linear = find_linear(checkpoint, head.name, head.in_features, head.out_features)
            return 8 * linear.stored_bytes / linear.stored_weights
        prefix = f"{self.stored.architecture.embedding}."
        return 8 * sum(checkpoint.info(name).nbytes for name in checkpoint if name.startswith(prefix)) / head.size

    @property
    def file_bytes(self) -> int:
        return sum(path.stat().st_size for path in weight_paths(self.folder))

    def check_ids(self, ids: list[int]) -> None:
        if (largest := max(ids)) >= self.vocab_size:
            raise KodkodError(
                f"The text has token {largest}, but the weights of {self.folder} have only {self.vocab_size} tokens. "
                "Restore the model's own tokenizer.json, or take the added tokens out of the text."
            )


def check_same_tokens(folder: Path, other: Path, tokenizer: Tokenizer, text: str, ids: list[int]) -> None:
    """Refuses a `folder` whose ids mean something else than those of `other`, whose `tokenizer` made `ids` of `text`.

    Added tokens may differ unless the text has them, since fine-tunes rename and append those.
    """
    own = Tokenizer(folder)
    added = own.added_ids | tokenizer.added_ids
    ordinary = (token for token in range(max(own.size, tokenizer.size)) if token not in added)
    if (odd := next((t for t in ordinary if own.token_bytes(t) != tokenizer.token_bytes(t)), None)) is not None:
        fault = f"their vocabularies differ at token {odd}"
    elif first_tokens(own, text, len(ids)) != ids:
        fault = "they cut the text into different tokens"
    else:
        return
    raise KodkodError(
        f"{folder} and {other} have different tokenizers: {fault}. "
        "Compare a model only with one of the same tokenizer, such as the model that it was quantized from."
    )

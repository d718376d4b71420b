"""Loading an embedding model or a reranker with the libraries' own code, and refusing one that it does not match."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import CONFIG_MAPPING, PreTrainedModel

from kodkod.embeddings.folder import own_code_refusal, types_with_own_code
from kodkod.engine.devices.budgets import why_no_gpu
from kodkod.errors import KodkodError

logger = logging.getLogger(__name__)

Network = TypeVar("Network", SentenceTransformer, CrossEncoder)


def choose_device(device: str) -> str:
    """cpu or cuda, for the setting's cpu, cuda or auto."""
    if device == "cuda" and not torch.cuda.is_available():
        raise KodkodError(f"The embedding model cannot use cuda: {why_no_gpu()} Or set embeddings_device to cpu.")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile a plan for each shape of batch, and keep it
    return "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"


@contextmanager
def reserving(name: str, key: str) -> Iterator[None]:
    """Warn if the batch that reserves a GPU's memory does not fit. `key` is the setting that can name the model."""
    try:
        yield
    except torch.OutOfMemoryError:
        logger.warning(
            f"{name} has too little memory for long texts. Set embeddings_device to cpu, or name it under {key}, so "
            "that it loads before the language model."
        )


def load_network(folder: Path, device: str) -> SentenceTransformer:
    # Many are saved without BERT's pooler, whose output no pooling module reads.
    return _load(SentenceTransformer, folder, device, unread="pooler")


def load_cross_encoder(folder: Path, device: str) -> CrossEncoder:
    """Its scores lie from 0 to 1, also where its files ask for raw logits."""
    model: CrossEncoder = _load(CrossEncoder, folder, device, activation_fn=torch.nn.Sigmoid())
    if model.num_labels != 1:
        raise KodkodError(
            f"{folder} sorts texts into {model.num_labels} classes, and gives no single score. "
            "Use a reranker, such as cross-encoder/ms-marco-MiniLM-L6-v2."
        )
    return model


def _load(kind: type[Network], folder: Path, device: str, unread: str | None = None, **options: Any) -> Network:
    """Load a folder without any code that it brings. Under a known model_type, that code may yet be another network."""
    kinds = types_with_own_code(folder)
    if unknown := [name for name in kinds if name not in CONFIG_MAPPING]:
        raise own_code_refusal(folder, f"transformers has no model_type '{unknown[0]}'")
    with _noting_missing_weights() as missing:
        model: Network = kind(
            str(folder),
            device=device,
            local_files_only=True,
            trust_remote_code=False,
            model_kwargs={"use_safetensors": True},
            **options,
        )
    if needed := sorted(name for name in missing if unread not in name.split(".")):
        if kinds:
            raise own_code_refusal(folder, f"it lacks {needed[0]}, which transformers' {kinds[0]} has")
        raise KodkodError(f"{folder} lacks weights, such as {needed[0]}. Download the model's whole folder again.")
    # Such a model takes a text that looks like a URL or a path for the thing that it names, and opens it.
    if media := [name for name in ("image", "audio", "video") if name in model.modalities]:
        raise KodkodError(f"{folder} also embeds {media[0]}, which kodkod does not support. Use a text model.")
    return model


@contextmanager
def _noting_missing_weights() -> Iterator[list[str]]:
    """Collect the weights that transformers fills with random numbers, which sentence-transformers does not report."""
    missing: list[str] = []
    original = vars(PreTrainedModel)["from_pretrained"]

    def noting(kind: type, *arguments: Any, **options: Any) -> Any:
        model, found = original.__func__(kind, *arguments, **options | {"output_loading_info": True})
        missing.extend(found["missing_keys"])
        return (model, found) if options.get("output_loading_info") else model

    PreTrainedModel.from_pretrained = classmethod(noting)  # type: ignore[method-assign, assignment]
    try:
        yield missing
    finally:
        PreTrainedModel.from_pretrained = original  # type: ignore[method-assign]

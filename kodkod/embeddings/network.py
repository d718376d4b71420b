"""Loading an embedding model with the libraries' own code, and refusing one that this code does not match."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer
from transformers import CONFIG_MAPPING, PreTrainedModel

from kodkod.embeddings.folder import own_code_refusal, types_with_own_code
from kodkod.errors import KodkodError


def load_network(folder: Path, device: str) -> SentenceTransformer:
    """Load a folder without any code that it brings. Under a known model_type, that code may yet be another network."""
    kinds = types_with_own_code(folder)
    if unknown := [kind for kind in kinds if kind not in CONFIG_MAPPING]:
        raise own_code_refusal(folder, f"transformers has no model_type '{unknown[0]}'")
    with _noting_missing_weights() as missing:
        model = SentenceTransformer(
            str(folder),
            device=device,
            local_files_only=True,
            trust_remote_code=False,
            model_kwargs={"use_safetensors": True},
        )
    # Many are saved without BERT's pooler, whose output no pooling module reads.
    if needed := sorted(name for name in missing if "pooler" not in name.split(".")):
        if kinds:
            raise own_code_refusal(folder, f"it lacks {needed[0]}, which transformers' {kinds[0]} has")
        raise KodkodError(f"{folder} lacks weights, such as {needed[0]}. Download the model's whole folder again.")
    # Such a model takes a text that looks like a URL or a path for the thing that it names, and opens it.
    if media := [kind for kind in ("image", "audio", "video") if kind in model.modalities]:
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

"""Weight formats. Checkpoints mix them, so each tensor's own names say which one it is in."""

from collections.abc import Callable

from kodkod.engine.checkpoint import Checkpoint
from kodkod.engine.formats import dense, exl2, exl3, gptq
from kodkod.engine.formats.embedding import StoredEmbedding, find_embedding
from kodkod.engine.formats.stored import Layer, StoredLinear
from kodkod.errors import KodkodError
from kodkod.kernels.weights import Linear

__all__ = ["Linear", "StoredEmbedding", "StoredLinear", "find_embedding", "find_linear", "has_linear"]

_FORMATS: dict[str, Callable[[Layer], StoredLinear]] = {
    "q_weight": exl2.find,
    "trellis": exl3.find,
    "qweight": gptq.find,
    "weight": dense.find,
}


def has_linear(checkpoint: Checkpoint, name: str) -> bool:
    return any(f"{name}.{suffix}" in checkpoint for suffix in _FORMATS)


def find_linear(checkpoint: Checkpoint, name: str, in_features: int, out_features: int) -> StoredLinear:
    """Recognises the layer and checks its tensors' types and shapes, without reading its weights."""
    layer = Layer(checkpoint, name, in_features, out_features)
    for suffix, find in _FORMATS.items():
        if layer.has(suffix):
            return find(layer)
    if has_linear(checkpoint, f"{name}.slice.0"):
        raise KodkodError(
            f"{checkpoint.folder} stores {name} in slices, as the EXL3 converter does for the very widest models. "
            "kodkod does not load those yet: use an EXL2 or 4-bit GPTQ version of the model."
        )
    raise KodkodError(
        f"{checkpoint.folder} has no weights for {name}. A .safetensors shard is probably missing: "
        "download the model again."
    )

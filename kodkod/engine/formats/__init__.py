"""Weight formats. Checkpoints mix them, so each tensor's own names say which one it is in."""

from collections.abc import Callable, Sequence

from kodkod.engine.checkpoint import Checkpoint
from kodkod.engine.formats import dense, exl2, exl3, gptq
from kodkod.engine.formats.dense import StoredDense
from kodkod.engine.formats.embedding import StoredEmbedding, find_embedding
from kodkod.engine.formats.stored import Layer, StoredQuantized
from kodkod.errors import KodkodError
from kodkod.kernels.projection import OnlyMatrix, Projection, Separate
from kodkod.kernels.tiers import Kernels

__all__ = [
    "StoredEmbedding",
    "StoredLinear",
    "find_embedding",
    "find_linear",
    "has_linear",
    "load_projection",
    "projection_scratch",
]

StoredLinear = StoredDense | StoredQuantized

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


def load_projection(linears: Sequence[StoredLinear], kernels: Kernels) -> Projection:
    """Reads matrices that share an input."""
    quantized = [linear for linear in linears if isinstance(linear, StoredQuantized)]
    plain = [linear for linear in linears if isinstance(linear, StoredDense)]
    if len(linears) > 1 and (not kernels.keeps_packed or (quantized and plain)):
        return Separate([OnlyMatrix(load_projection([linear], kernels)) for linear in linears])
    if quantized:
        return kernels.projection([linear.read(kernels.device) for linear in quantized])
    weights, biases = zip(*(linear.read(kernels) for linear in plain), strict=True)
    return kernels.dense(weights, biases)


def projection_scratch(linears: Sequence[StoredLinear], kernels: Kernels, rows: int) -> int:
    return kernels.scratch_bytes(linears[0].layer.in_features, [linear.layer.out_features for linear in linears], rows)

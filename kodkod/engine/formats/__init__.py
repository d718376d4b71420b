"""Weight formats. Checkpoints mix them, so each tensor's own names say which one it is in."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.formats import dense, exl2, exl3, gptq
from kodkod.engine.formats.cut import Cut, Scattered
from kodkod.engine.formats.dense import StoredDense
from kodkod.engine.formats.embedding import StoredEmbedding, find_embedding
from kodkod.engine.formats.stored import LayerTensors, StoredQuantized
from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.costs import Costs, unpacking_bytes
from kodkod.kernels.ops.projection import OnlyMatrix, Projection, Separate, Trimmed
from kodkod.kernels.ops.weights import HADAMARD_BLOCK

__all__ = [
    "StoredEmbedding",
    "StoredLinear",
    "cut_linear",
    "deal_inputs",
    "find_embedding",
    "find_linear",
    "has_linear",
    "is_permuted",
    "load_projection",
    "loading_scratch",
    "product_scratch",
    "streaming_scratch",
    "units_of",
]

StoredLinear = StoredDense | StoredQuantized

_FORMATS: dict[str, Callable[[LayerTensors], StoredLinear]] = {
    "q_weight": exl2.find,
    "trellis": exl3.find,
    "qweight": gptq.find,
    "weight": dense.find,
}


def has_linear(checkpoint: Checkpoint, name: str) -> bool:
    return any(f"{name}.{suffix}" in checkpoint for suffix in _FORMATS)


def find_linear(checkpoint: Checkpoint, name: str, in_features: int, out_features: int) -> StoredLinear:
    """Recognises the layer and checks its tensors' types and shapes, without reading its weights."""
    layer = LayerTensors(checkpoint, name, in_features, out_features)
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


def cut_linear(linear: StoredLinear, cut: Cut) -> StoredLinear:
    """Any run of outputs can be cut, and any run of inputs unless they are permuted: see `deal_inputs`."""
    layer = replace(linear.layer, cut=cut)
    if linear.format == "EXL3" and not (isinstance(cut.inputs, range) and isinstance(cut.outputs, range)):
        raise KodkodError(
            f"{layer.name} in {layer.checkpoint.folder} is EXL3, but feeds a matrix in another format, so it cannot "
            "be shared between devices. Turn tensor_parallel off."
        )
    return next(find(layer) for suffix, find in _FORMATS.items() if layer.has(suffix))


def is_permuted(linear: StoredLinear) -> bool:
    """Whether its inputs are stored in an order of its own, so that a run of them is no part of the matrix."""
    return linear.format == "EXL2" or (linear.format == "GPTQ" and gptq.is_permuted(linear.layer))


def deal_inputs(linear: StoredLinear, counts: Sequence[int], rank: int) -> Scattered:
    """A rank's inputs of a permuted matrix, when each rank takes its count of them."""
    deal = exl2.deal if linear.format == "EXL2" else gptq.deal
    return Scattered(counts[rank], functools.cache(lambda: deal(linear.layer, counts, rank)))


def units_of(linear: StoredLinear) -> tuple[int, int]:
    """Cuts at multiples of the first waste no memory. The second is the least that its inputs can be cut at."""
    return HADAMARD_BLOCK if linear.format == "EXL3" else 1, exl2.RUN if linear.format == "EXL2" else 8


def load_projection(linears: Sequence[StoredLinear], kernels: Kernels) -> Projection:
    """Reads matrices that share an input."""
    quantized = [linear for linear in linears if isinstance(linear, StoredQuantized)]
    plain = [linear for linear in linears if isinstance(linear, StoredDense)]
    if len(linears) > 1 and (not kernels.keeps_packed or (quantized and plain)):
        return Separate([OnlyMatrix(load_projection([linear], kernels)) for linear in linears])
    if quantized:
        projection = kernels.projection([linear.read(kernels.device) for linear in quantized])
        margins = quantized[0].margins[0], tuple(linear.margins[1] for linear in quantized)
        return Trimmed(projection, *margins) if margins[0] or any(margins[1]) else projection
    weights, biases = zip(*(linear.read(kernels) for linear in plain), strict=True)
    return kernels.dense(weights, biases)


def loading_scratch(linears: Sequence[StoredLinear], costs: Costs) -> int:
    """What `load_projection` needs for a moment: the file's layout beside the kernels' own."""
    sizes, largest = [linear.nbytes(costs) for linear in linears], max(math.prod(each.shape) for each in linears)
    if all(isinstance(linear, StoredDense) for linear in linears):
        return sum(sizes) * (len(sizes) > 1) if costs.on_gpu else 2 * max(sizes)
    # Of act-order GPTQ, a rank reads words that it shares with others.
    shared = max(each.layer.in_features * each.shape[1] // 2 * (each.format == "GPTQ") for each in linears)
    return unpacking_bytes(largest) + (sum(sizes) + shared if costs.packed else 2 * max(sizes))


def streaming_scratch(linear: StoredLinear, costs: Costs, rows: int) -> int:
    """On a GPU that borrows it: the packed copy, that copy widened to bytes, the temporaries in between, and the
    results of the two matrices beside it."""
    weights = math.prod(linear.shape)
    held = linear.nbytes(costs) + 2 * weights + 3 * rows * max(linear.shape) * costs.item
    return held + max(product_scratch([linear], costs, rows), unpacking_bytes(weights))


def product_scratch(linears: Sequence[StoredLinear], costs: Costs, rows: int) -> int:
    if all(isinstance(linear, StoredDense) for linear in linears):
        return 0
    return costs.product_bytes(linears[0].shape[0], [linear.shape[1] for linear in linears], rows)

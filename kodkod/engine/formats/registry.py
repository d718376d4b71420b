"""Recognises a matrix's format. Checkpoints mix formats, so each matrix's own tensors decide."""

from collections.abc import Iterable

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.formats.dense import BF16, FP16, FP32
from kodkod.engine.formats.exl2 import EXL2
from kodkod.engine.formats.exl3 import EXL3
from kodkod.engine.formats.gguf.matrices import GGUF
from kodkod.engine.formats.packers.awq import AWQ
from kodkod.engine.formats.packers.compressed import COMPRESSED, COMPRESSED_BYTES
from kodkod.engine.formats.packers.fp4 import FP4
from kodkod.engine.formats.packers.fp8 import FP8
from kodkod.engine.formats.packers.gptq import GPTQ, GPTQ_ANY_WIDTH
from kodkod.engine.formats.stored import LayerTensors, StoredLinear, WeightFormat
from kodkod.errors import KodkodError
from kodkod.models.specs import MatrixSpec

FORMATS = (EXL2, EXL3, AWQ, GPTQ, GPTQ_ANY_WIDTH, *FP4, COMPRESSED, COMPRESSED_BYTES, FP8, FP32, BF16, FP16, *GGUF)
"""The known formats. The first that matches a matrix wins."""


def format_of(layer: LayerTensors) -> WeightFormat | None:
    return next((each for each in FORMATS if layer.has(each.tensors[0]) and each.matches(layer)), None)


def has_linear(checkpoint: Checkpoint, name: str) -> bool:
    return any(f"{name}.{each.tensors[0]}" in checkpoint for each in FORMATS)


def find_linear(checkpoint: Checkpoint, name: str, in_features: int, out_features: int) -> StoredLinear:
    """Recognises a matrix and checks its tensors' types and shapes, without reading its weights."""
    layer = LayerTensors(checkpoint, name, in_features, out_features)
    if format := format_of(layer):
        return StoredLinear(format, layer, format.check(layer))
    if has_linear(checkpoint, f"{name}.slice.0"):
        raise KodkodError(
            f"{checkpoint.folder} stores {name} in slices, as the EXL3 converter does for the very widest models. "
            "kodkod does not load those yet: use an EXL2, GGUF or GPTQ version of the model."
        )
    raise KodkodError(
        f"{checkpoint.folder} has no weights for {name}. A .safetensors shard is probably missing: "
        "download the model again."
    )


def find_linears(checkpoint: Checkpoint, matrices: Iterable[MatrixSpec]) -> list[StoredLinear]:
    return [find_linear(checkpoint, matrix.name, matrix.in_features, matrix.out_features) for matrix in matrices]

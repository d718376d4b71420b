"""Plain FP16, BF16 and FP32 matrices."""

from dataclasses import dataclass

from kodkod.engine.formats.stored import FLOATS, Layer, round_up
from kodkod.kernels.tiers import Kernels
from kodkod.kernels.weights import HADAMARD_BLOCK, Linear


@dataclass(frozen=True)
class StoredDense:
    format: str
    layer: Layer

    def nbytes(self, kernels: Kernels) -> int:
        return self.layer.in_features * self.layer.out_features * kernels.dtype.itemsize

    def load(self, kernels: Kernels) -> Linear:
        layer = self.layer
        weight = layer.read("weight", kernels.device)[: layer.out_features, : layer.in_features]
        return kernels.dense(weight.contiguous(), layer.read_bias(kernels.device, kernels.dtype))


def find(layer: Layer) -> StoredDense:
    shape = (layer.out_features, layer.in_features)
    padded = (round_up(shape[0], HADAMARD_BLOCK), round_up(shape[1], HADAMARD_BLOCK))
    if layer.shape("weight") == padded:  # EXL3's converter pads even the layers that it leaves at 16 bits
        shape = padded
    layer.require("weight", FLOATS, *shape)
    layer.require_bias(shape[0])
    dtype = layer.checkpoint.info(f"{layer.name}.weight").dtype
    return StoredDense(("FP16", "BF16", "FP32")[FLOATS.index(dtype)], layer)

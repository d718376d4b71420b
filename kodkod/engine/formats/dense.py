"""Plain FP16, BF16 and FP32 matrices."""

from dataclasses import dataclass

from torch import Tensor

from kodkod.engine.formats.cut import index_of
from kodkod.engine.formats.stored import FLOATS, LayerTensors, round_up
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.costs import Costs
from kodkod.kernels.ops.weights import HADAMARD_BLOCK


@dataclass(frozen=True)
class StoredDense:
    format: str
    layer: LayerTensors

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.layer.part.inputs), len(self.layer.part.outputs)

    def nbytes(self, costs: Costs) -> int:
        inputs, outputs = self.shape
        item = costs.plain_item(self.layer.dtype("weight").itemsize)
        return (inputs * item + self.layer.has("bias") * costs.item) * outputs

    def read(self, kernels: Kernels) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias."""
        layer = self.layer
        via = kernels.device if self.format == "FP16" else "cpu"  # a card would hold both types for a moment
        weight = layer.read_part("weight", index_of(layer.part.outputs), index_of(layer.part.inputs), via)
        weight = weight.to(kernels.plain_dtype(weight.dtype))
        return weight.to(kernels.device), layer.read_bias(kernels.device, kernels.dtype)


def find(layer: LayerTensors) -> StoredDense:
    shape = (layer.out_features, layer.in_features)
    padded = (round_up(shape[0], HADAMARD_BLOCK), round_up(shape[1], HADAMARD_BLOCK))
    if layer.shape("weight") == padded:  # EXL3's converter pads even the layers that it leaves at 16 bits
        shape = padded
    layer.require("weight", FLOATS, *shape)
    layer.require_bias(shape[0])
    return StoredDense(("FP16", "BF16", "FP32")[FLOATS.index(layer.dtype("weight"))], layer)

"""A block's tensors in float32, and the record of what each of its matrices multiplies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.engine.layers.mlp import read_activation
from kodkod.kernels.ops.projection import rms_norm
from kodkod.kernels.reference.pointwise import activated
from kodkod.models.specs import BlockSpec, MatrixSpec, MlpSpec, NormSpec
from kodkod.quantize.source import SourceModel, expert_sets

ReadMatrix = Callable[[MatrixSpec], Tensor]
"""Reads a matrix's weight [out_features, in_features], of any float type and on any device."""


@dataclass(frozen=True)
class LinearActivations:
    """One input [rows, tokens, in_features], and the output of each matrix that takes it."""

    inputs: Tensor
    outputs: Mapping[MatrixSpec, Tensor]
    # The size [rows, tokens, 1] beside which an error in the outputs counts. A few tokens, such as the first, have a
    # residual hundreds of times the usual size, and would otherwise be all that the calibration sees.
    magnitude: Tensor | float = 1.0


class PlainWeights:
    """A block's tensors in float32. Experts are read at each use, since one block's can exceed a GPU's memory."""

    def __init__(self, source: SourceModel, spec: BlockSpec, device: torch.device, read: ReadMatrix) -> None:
        self.checkpoint, self.device, self._read = source.checkpoint, device, read
        experts = {matrix for alike in expert_sets(spec) for matrix in alike}
        self._held = {matrix: read(matrix).to(device).float() for matrix in spec.matrices if matrix not in experts}
        biases = {matrix: source.bias(matrix) for matrix in spec.matrices}
        self._biases = {matrix: bias.to(device).float() for matrix, bias in biases.items() if bias is not None}
        self.norms = {norm: norm_weight(source, norm, device) for norm in spec.norms}
        self.plain = {name: source.checkpoint.read(name, device).float() for name in spec.plain}

    def matrix(self, matrix: MatrixSpec) -> Tensor:
        return self._held[matrix] if matrix in self._held else self._read(matrix).to(self.device).float()

    def multiply(self, x: Tensor, *matrices: MatrixSpec) -> LinearActivations:
        return LinearActivations(x, {matrix: self._linear(x, matrix) for matrix in matrices})

    def unquantized(self, x: Tensor, matrix: MatrixSpec) -> Tensor:
        weight = self.plain[f"{matrix.name}.weight"][: matrix.out_features, : matrix.in_features]
        return F.linear(x, weight, self.plain.get(f"{matrix.name}.bias"))

    def norm(self, x: Tensor, spec: NormSpec) -> Tensor:
        return rms_norm(x, self.norms[spec] if spec.weighted else x.new_tensor(spec.factor), spec.eps, spec.centred)

    def widen(self, x: Tensor, mlp: MlpSpec) -> tuple[LinearActivations, Tensor]:
        """The gate's and up's product, and the input of `mlp.down`."""
        product = self.multiply(x, *mlp.entry)
        return product, activated(list(product.outputs.values()), read_activation(self.checkpoint, mlp.activation))

    def _linear(self, x: Tensor, matrix: MatrixSpec) -> Tensor:
        if matrix in self._held:
            return F.linear(x, self._held[matrix], self._biases.get(matrix))
        y: Tensor = _Rereading.apply(x, partial(self.matrix, matrix))  # type: ignore[no-untyped-call]
        return y + self._biases[matrix] if matrix in self._biases else y


class _Rereading(torch.autograd.Function):
    """A product that does not keep its weight for the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, read: Callable[[], Tensor]) -> Tensor:
        context.read = read
        return F.linear(x, read())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] @ context.read(), None


def norm_weight(source: SourceModel, spec: NormSpec, device: torch.device) -> Tensor:
    return (source.plain(spec.name).to(device).float() + spec.offset) * spec.factor

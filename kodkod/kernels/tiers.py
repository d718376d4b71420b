"""The kernels of one device: which tier runs each operation."""

import torch
from torch import Tensor

from kodkod.kernels.paged import Attend, AttentionSpec, HeadNorms, Rotary
from kodkod.kernels.reference import pointwise
from kodkod.kernels.reference.attention import ReferenceAttention
from kodkod.kernels.reference.dequantize import dequantize
from kodkod.kernels.reference.linear import BlockedLinear, DenseLinear
from kodkod.kernels.weights import Linear, Weights


class Kernels:
    def __init__(self, device: torch.device, choice: str) -> None:
        self.device = device
        self.dtype = torch.float32
        self.capturable = True
        self.keeps_packed = False

    def describe(self) -> str:
        return "reference"

    def scratch_bytes(self, in_features: int, out_features: int, rows: int) -> int:
        return 4 * in_features * out_features

    def dense(self, weight: Tensor, bias: Tensor | None) -> Linear:
        weight, bias = weight.to(self.dtype), None if bias is None else bias.to(self.dtype)
        return BlockedLinear(weight, bias) if BlockedLinear.available() else DenseLinear(weight, bias)

    def linear(self, weights: Weights) -> Linear:
        return self.dense(dequantize(weights), weights.bias)

    def add_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        return pointwise.add_norm(residual, delta, weight, eps, self.dtype)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return pointwise.swiglu(gate, up)

    def attention(self, spec: AttentionSpec, pages: int, rotary: Rotary, norms: HeadNorms | None) -> Attend:
        return ReferenceAttention(spec, pages, rotary, norms)

"""What a tier provides, and the reference's way of providing it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from kodkod.kernels.paged import Attend, AttentionSpec, HeadNorms, Rotary
from kodkod.kernels.reference import pointwise
from kodkod.kernels.reference.attention import ReferenceAttention
from kodkod.kernels.reference.dequantize import dequantize
from kodkod.kernels.reference.linear import DequantizingLinear, dense_linear
from kodkod.kernels.weights import Linear, Weights


@dataclass(frozen=True)
class Backend:
    name: str
    linear: Callable[[Weights], Linear]
    attention: Callable[[AttentionSpec, int, Rotary, HeadNorms | None], Attend]
    add_norm: Callable[[Tensor, Tensor | None, Tensor, float], tuple[Tensor, Tensor]]
    swiglu: Callable[[Tensor, Tensor], Tensor]


def reference_backend(dtype: torch.dtype) -> Backend:
    """With float32 activations, which only a CPU uses, weights are dequantized once."""
    linear = _dequantize_once if dtype == torch.float32 else DequantizingLinear
    return Backend("reference", linear, ReferenceAttention, partial(pointwise.add_norm, dtype=dtype), pointwise.swiglu)


def _dequantize_once(weights: Weights) -> Linear:
    return dense_linear(dequantize(weights), None if weights.bias is None else weights.bias.float())

"""Matrix products on plain weights."""

from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.ops.weights import Linear, Weights, column_blocks
from kodkod.kernels.reference.dequantize import dequantize, dequantize_columns
from kodkod.kernels.reference.padded import padded_linear

_DEPTH = 512


def reference_linear(matrix: Weights | Tensor, dtype: torch.dtype) -> Linear:
    """With float32 activations, which only a CPU uses, weights are dequantized once, and otherwise in every call."""
    if isinstance(matrix, Tensor):
        return dense_linear(matrix.to(dtype), None)
    if dtype == torch.float32:
        return dense_linear(dequantize(matrix), None if matrix.bias is None else matrix.bias.float())
    return DequantizingLinear(matrix)


def dense_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """The library's product, with `weight` [out_features, in_features] in the activation dtype."""
    if weight.dtype == torch.float32 and weight.is_cpu and BlockedLinear.available():
        return BlockedLinear(weight, bias)
    return partial(padded_linear if weight.dtype == torch.float16 else F.linear, weight=weight, bias=bias)


class BlockedLinear:
    """A float32 product on the CPU whose rows come out the same, to the bit, whichever rows share the call.

    BLAS changes its order of summation with the row count. A quantized cache turns those last-bit differences into
    different codes, and so a reply would depend on who else is being served. oneDNN keeps one order for weights in
    its blocked layout, from two rows up, and over as many as `_DEPTH` inputs. So a matrix is cut to that depth.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        parts = torch.split(weight, _DEPTH, 1)
        self._parts = [torch.ops.mkldnn._reorder_linear_weight(part.contiguous(), None) for part in parts]
        self._bias = bias

    @staticmethod
    def available() -> bool:
        return hasattr(torch.ops.mkldnn, "_reorder_linear_weight") and hasattr(torch.ops.mkldnn, "_linear_pointwise")

    def __call__(self, x: Tensor) -> Tensor:
        rows = len(x)
        padded = F.pad(x, (0, 0, 0, 2 - rows)) if rows < 2 else x
        products = (
            torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), part, None if at else self._bias, "none", [], "")
            for at, (inputs, part) in enumerate(zip(torch.split(padded, _DEPTH, 1), self._parts, strict=True))
        )
        y: Tensor = reduce(Tensor.add_, products)
        return y[:rows]


class DequantizingLinear:
    """Leaves the weights packed and decodes them in every call: slow, but it needs no more memory than a kernel."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def __call__(self, x: Tensor) -> Tensor:
        weights, wide = self._weights, x.float()
        y = wide.new_empty(len(x), weights.columns)
        for columns in column_blocks(weights.in_features, weights.columns):
            y[:, columns] = wide @ dequantize_columns(weights, columns)
        y = y[:, : weights.out_features]
        return saturate(y if weights.bias is None else y + weights.bias, x.dtype)


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Narrows without overflowing to infinity."""
    limit = torch.finfo(dtype).max
    return x.clamp(-limit, limit).to(dtype).contiguous()

"""Matrix products on plain weights."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.reference.dequantize import dequantize_columns
from kodkod.kernels.weights import Linear, Weights, column_blocks


def dense_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """The library's product, with `weight` [out_features, in_features] in the activation dtype."""
    if weight.dtype == torch.float32 and weight.is_cpu and BlockedLinear.available():
        return BlockedLinear(weight, bias)
    return partial(F.linear, weight=weight, bias=bias)


class BlockedLinear:
    """A float32 product on the CPU whose rows come out the same, to the bit, whichever rows share the call.

    BLAS changes its order of summation with the row count. A quantized cache turns those last-bit differences into
    different codes, and so a reply would depend on who else is being served. oneDNN keeps one order for weights in
    its blocked layout, from two rows up.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)
        self._bias = bias

    @staticmethod
    def available() -> bool:
        return hasattr(torch.ops.mkldnn, "_reorder_linear_weight") and hasattr(torch.ops.mkldnn, "_linear_pointwise")

    def __call__(self, x: Tensor) -> Tensor:
        rows = len(x)
        padded = F.pad(x, (0, 0, 0, 2 - rows)) if rows < 2 else x.contiguous()
        y: Tensor = torch.ops.mkldnn._linear_pointwise(padded, self._weight, self._bias, "none", [], "")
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

"""The reference backend's table of operations."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from kodkod.kernels.ops.activations import Activation
from kodkod.kernels.ops.alike import ALIKE_ROWS
from kodkod.kernels.ops.attention import Cache
from kodkod.kernels.ops.backend import Backend
from kodkod.kernels.ops.projection import Product, Projection, Residual, RmsNorm, Separate, Stacked, kept
from kodkod.kernels.ops.recurrent import Beside
from kodkod.kernels.ops.weights import Weights
from kodkod.kernels.reference import pointwise, streams
from kodkod.kernels.reference.attention import ReferenceAttention
from kodkod.kernels.reference.experts import ReferenceExperts, add_shared
from kodkod.kernels.reference.latent import ReferenceLatent
from kodkod.kernels.reference.linear import BlockedLinear, dense_linear, reference_linear
from kodkod.kernels.reference.recurrent import ReferenceRecurrence
from kodkod.kernels.reference.sparse import ReferenceSparse


def reference_backend(dtype: torch.dtype) -> Backend:
    def projection(weights: Sequence[Weights]) -> Projection:
        return Separate([reference_linear(matrix, dtype) for matrix in weights])

    dense = partial(library_dense, dtype=dtype)
    return Backend(
        "reference",
        dtype,
        projection=projection,
        dense=dense,
        attention=ReferenceAttention,
        latent_attention=partial(ReferenceLatent, dtype=dtype),
        sparse_attention=partial(ReferenceSparse, dtype=dtype),
        experts=partial(ReferenceExperts, dtype=dtype),
        shared_adder=lambda: add_shared,
        recurrent_entry=partial(Beside.of, dense=dense),
        recurrence=partial(ReferenceRecurrence, dtype=dtype),
        add_norm=partial(_add_norm, dtype=dtype),
        swiglu=_swiglu,
        mix_streams=partial(streams.mix_streams, dtype=dtype),
        add_ngrams=streams.add_ngrams,
        attend=Cache.between,
        alike_rows=ALIKE_ROWS if dtype == torch.float32 and BlockedLinear.available() else 1,
    )


def library_dense(weights: Sequence[Tensor], biases: Sequence[Tensor | None], dtype: torch.dtype) -> Projection:
    weights = [weight.to(dtype) for weight in weights]
    biases = [None if bias is None else bias.to(dtype) for bias in biases]
    present = [bias for bias in biases if bias is not None]
    if len(weights) == 1 or dtype == torch.float32 or 0 < len(present) < len(biases):
        return Separate([dense_linear(*pair) for pair in zip(weights, biases, strict=True)])
    stack = dense_linear(torch.cat(weights), torch.cat(present) if present else None)
    return Stacked(stack, [len(weight) for weight in weights])


def _add_norm(
    residual: Residual, delta: Product | None, norm: RmsNorm, then: Projection, dtype: torch.dtype
) -> tuple[Residual, Product]:
    added = None if delta is None else delta.values()[0]
    before, seen = kept(residual.total, delta), residual.total if norm.lags else None
    total, x = pointwise.add_norm(before, added, norm.weight, norm.eps, dtype, centred=norm.centred, seen=seen)
    return Residual(total), then.start(x)


def _swiglu(gate_up: Product, then: Projection, activation: Activation = "silu") -> Product:
    return then.start(pointwise.swiglu(gate_up.values(), activation))

"""A backend: one implementation of every operation. `Kernels` chooses among them, and describes each operation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from kodkod.kernels.ops.activations import Activation
from kodkod.kernels.ops.attention import AttentionSpec, Cache, HeadNorms, PagedStep, Rotary
from kodkod.kernels.ops.experts import AddShared, Expert, Experts, Routing
from kodkod.kernels.ops.latent import LatentCache, LatentSpec, LatentWeights
from kodkod.kernels.ops.projection import MakeDense, Product, Projection, Residual, RmsNorm
from kodkod.kernels.ops.recurrent import Recurrence, RecurrentWeights
from kodkod.kernels.ops.sparse import IndexWeights, SparseCache
from kodkod.kernels.ops.streams import AddNgrams, MixStreams
from kodkod.kernels.ops.tuning import Tuning
from kodkod.kernels.ops.weights import Weights


class Gating(Protocol):
    def __call__(self, gate_up: Product, then: Projection, activation: Activation = "silu") -> Product: ...


@dataclass(frozen=True, eq=False)
class Backend:
    name: str  # for messages and reports alone
    dtype: torch.dtype  # of activations
    # These build a layer's parts as it loads.
    projection: Callable[[Sequence[Weights]], Projection]  # of matrices of one family
    dense: MakeDense
    attention: Callable[[AttentionSpec, int, Rotary, HeadNorms | None], Cache]
    latent_attention: Callable[[LatentSpec, int, Rotary, LatentWeights], LatentCache]
    sparse_attention: Callable[[AttentionSpec, int, Rotary, HeadNorms | None, IndexWeights], SparseCache]
    experts: Callable[[Routing, Sequence[Expert]], Experts]
    shared_adder: Callable[[], AddShared]
    recurrent_entry: Callable[[Projection, Tensor, Tensor], Projection]
    recurrence: Callable[[RecurrentWeights, int], Recurrence]
    # The fused operations, which run between two projections in every step.
    add_norm: Callable[[Residual, Product | None, RmsNorm, Projection], tuple[Residual, Product]]
    swiglu: Gating
    mix_streams: MixStreams
    add_ngrams: AddNgrams
    attend: Callable[[Cache, Product, PagedStep, Projection], Product]
    direct_rows: int = Tuning.direct_rows
    alike_rows: int = 1  # see `ops.alike`
    fallback: str = "reference"  # the `--kernels` to advise after a fault that the GPU does not survive

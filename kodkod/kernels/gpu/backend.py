"""The two Triton tiers. Importing this imports Triton."""

from collections.abc import Sequence
from functools import partial

import torch

from kodkod.kernels.gpu import fused_ops
from kodkod.kernels.gpu.attention import TritonAttention
from kodkod.kernels.gpu.linear import PackedMatrices, PackedProjection
from kodkod.kernels.gpu.portable.matmul import PortableMatrices
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.kernels.gpu.tuned.grouped import TunedGrouped
from kodkod.kernels.gpu.tuned.trellis import TunedTrellis
from kodkod.kernels.ops.attention import Attend, PagedStep
from kodkod.kernels.ops.backend import Backend
from kodkod.kernels.ops.projection import Product, Projection
from kodkod.kernels.ops.weights import GroupedWeights, TrellisWeights, Weights
from kodkod.kernels.reference.backend import attend_plainly, library_dense


def triton_backend(name: str, target: Target) -> Backend:
    tuned = name == "tuned"
    return Backend(
        name,
        projection=lambda weights: PackedProjection(weights, packed_matrices(name, weights, target), target),
        dense=partial(library_dense, dtype=torch.float16),
        attention=partial(TritonAttention, target=target, tuned=tuned),
        add_norm=partial(fused_ops.add_norm, tails=tuned),
        swiglu=partial(fused_ops.swiglu, tails=tuned),
        attend=_attend,
        direct_rows=target.tuning.direct_rows,
    )


def packed_matrices(tier: str, weights: Sequence[Weights], target: Target) -> PackedMatrices:
    assert len({matrix.family for matrix in weights}) == 1
    if tier == "portable":
        return PortableMatrices(weights, target)
    if grouped := [matrix for matrix in weights if isinstance(matrix, GroupedWeights)]:
        return TunedGrouped(grouped, target)
    return TunedTrellis([matrix for matrix in weights if isinstance(matrix, TrellisWeights)], target)


def _attend(cache: Attend, qkv: Product, step: PagedStep, then: Projection) -> Product:
    if isinstance(cache, TritonAttention):
        return cache.between(qkv, step, then)
    return attend_plainly(cache, qkv, step, then)

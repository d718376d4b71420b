"""The two Triton tiers. Importing this imports Triton."""

from collections.abc import Sequence
from functools import partial

import torch

from kodkod.kernels import junctions
from kodkod.kernels.backends import Backend, attend_plainly, library_dense
from kodkod.kernels.launch import Target
from kodkod.kernels.packed_linear import PackedMatrices, PackedProjection
from kodkod.kernels.paged import Attend, PagedStep
from kodkod.kernels.portable.matmul import PortableMatrices
from kodkod.kernels.projection import Product, Projection
from kodkod.kernels.slab_attention import SlabAttention
from kodkod.kernels.tuned.grouped import TunedGrouped
from kodkod.kernels.tuned.trellis import TunedTrellis
from kodkod.kernels.weights import GroupedWeights, TrellisWeights, Weights


def triton_backend(name: str, target: Target) -> Backend:
    tuned = name == "tuned"
    return Backend(
        name,
        projection=lambda weights: PackedProjection(weights, packed_matrices(name, weights, target), target),
        dense=partial(library_dense, dtype=torch.float16),
        attention=partial(SlabAttention, target=target, tuned=tuned),
        add_norm=partial(junctions.add_norm, tails=tuned),
        swiglu=partial(junctions.swiglu, tails=tuned),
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
    if isinstance(cache, SlabAttention):
        return cache.between(qkv, step, then)
    return attend_plainly(cache, qkv, step, then)

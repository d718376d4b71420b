"""The two Triton backends' tables of operations. Importing this imports Triton."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from kodkod.kernels.gpu import fused_ops, streams
from kodkod.kernels.gpu.attention import TritonAttention
from kodkod.kernels.gpu.experts import triton_experts
from kodkod.kernels.gpu.latent.cache import TritonLatent
from kodkod.kernels.gpu.linear import PackedMatrices, PackedProjection
from kodkod.kernels.gpu.portable.matmul import PortableMatrices
from kodkod.kernels.gpu.prefill.dense import chosen_dense
from kodkod.kernels.gpu.recurrent import triton_recurrence
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.kernels.gpu.side_projection import SideProjection
from kodkod.kernels.gpu.sparse.cache import TritonSparse
from kodkod.kernels.gpu.tuned.candidates import ContestedGrouped, ContestedTrellis, contested
from kodkod.kernels.ops.alike import ALIKE_ROWS
from kodkod.kernels.ops.attention import Cache, PagedStep
from kodkod.kernels.ops.backend import Backend
from kodkod.kernels.ops.projection import Product, Projection
from kodkod.kernels.ops.recurrent import Beside
from kodkod.kernels.ops.weights import Weights
from kodkod.kernels.reference.backend import library_dense
from kodkod.kernels.reference.experts import add_shared

_dense = partial(library_dense, dtype=torch.float16)


def triton_backend(name: str, target: Target) -> Backend:
    """`name` is the user's choice: tuned or portable."""
    tuned = name == "tuned"
    return Backend(
        name,
        torch.float16,
        projection=partial(_projection, target=target, tuned=tuned),
        dense=partial(chosen_dense, chooser=target.chooser) if tuned and not target.turing else _dense,
        attention=partial(TritonAttention, target=target, tuned=tuned),
        latent_attention=partial(TritonLatent, target=target),
        sparse_attention=partial(TritonSparse, target=target),
        experts=partial(triton_experts, target=target, tuned=tuned),
        shared_adder=lambda: add_shared,
        recurrent_entry=_recurrent_entry,
        recurrence=partial(triton_recurrence, target=target),
        add_norm=partial(fused_ops.add_norm, fuse=tuned),
        swiglu=partial(fused_ops.swiglu, fuse=tuned),
        mix_streams=partial(streams.mix_streams, swiglu=partial(fused_ops.swiglu, fuse=False)),
        add_ngrams=streams.add_ngrams,
        attend=_attend,
        direct_rows=target.tuning.direct_rows,
        alike_rows=min(ALIKE_ROWS, target.tuning.direct_rows),
        fallback="portable" if tuned else "reference",
    )


def packed_matrices(weights: Sequence[Weights], target: Target, *, tuned: bool) -> PackedMatrices:
    assert len({matrix.family for matrix in weights}) == 1
    return contested(weights, target) if tuned else PortableMatrices(weights, target)


def _projection(weights: Sequence[Weights], target: Target, tuned: bool) -> PackedProjection:
    matrices = packed_matrices(weights, target, tuned=tuned)
    projection = PackedProjection(weights, matrices, target)
    if isinstance(matrices, ContestedGrouped | ContestedTrellis) and not target.turing:
        for rows, offers in matrices.offers().items():
            projection.choose(target.chooser, matrices.shape, rows, offers)
    return projection


def _recurrent_entry(main: Projection, strength: Tensor, decay: Tensor) -> Projection:
    if isinstance(main, PackedProjection):
        return SideProjection(main, torch.cat([strength, decay]))
    return Beside.of(main, strength, decay, _dense)


def _attend(cache: Cache, qkv: Product, step: PagedStep, then: Projection) -> Product:
    return cache.between(qkv, step, then)

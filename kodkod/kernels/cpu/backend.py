"""The CPU backend's table of operations. Importing this imports numba."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from kodkod.kernels.cpu import streams
from kodkod.kernels.cpu.attention.cache import CpuAttention
from kodkod.kernels.cpu.attention.latent import CpuLatent
from kodkod.kernels.cpu.attention.sparse import CpuSparse
from kodkod.kernels.cpu.experts import CpuExperts, SharedAdder
from kodkod.kernels.cpu.jit.isa import Isa, best_isa
from kodkod.kernels.cpu.matmul import streamed
from kodkod.kernels.cpu.matmul.dense import DenseMatrix
from kodkod.kernels.cpu.matmul.projection import CpuProjection, cpu_matrix
from kodkod.kernels.cpu.pointwise import FusedOps
from kodkod.kernels.cpu.recurrent import CpuRecurrence
from kodkod.kernels.ops.alike import ALIKE_ROWS
from kodkod.kernels.ops.attention import Cache
from kodkod.kernels.ops.backend import Backend
from kodkod.kernels.ops.projection import Projection
from kodkod.kernels.ops.recurrent import Beside
from kodkod.kernels.ops.weights import Weights
from kodkod.kernels.reference.backend import library_dense

Lend = Callable[[streamed.Movable], Projection]


def cpu_backend(isa: Isa | None = None, lend: Lend = lambda projection: projection) -> Backend:
    """The backend for an instruction set, by default the best. `lend` wraps each projection that a GPU could borrow."""
    chosen = isa or best_isa()
    fused_ops = FusedOps(chosen)

    def projection(weights: Sequence[Weights]) -> Projection:
        return lend(CpuProjection([cpu_matrix(matrix, chosen) for matrix in weights]))

    def dense(weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Projection:
        if all(weight.element_size() == 2 for weight in weights):
            return lend(CpuProjection([DenseMatrix(*pair, chosen) for pair in zip(weights, biases, strict=True)]))
        return library_dense(weights, biases, torch.float32)

    return Backend(
        chosen.name,
        torch.float32,
        projection=projection,
        dense=dense,
        attention=partial(CpuAttention, isa=chosen),
        latent_attention=partial(CpuLatent, isa=chosen),
        sparse_attention=partial(CpuSparse, isa=chosen),
        experts=partial(CpuExperts, isa=chosen),
        shared_adder=partial(SharedAdder, chosen),
        recurrent_entry=partial(Beside.of, dense=dense),
        recurrence=partial(CpuRecurrence, isa=chosen),
        add_norm=fused_ops.add_norm,
        swiglu=partial(streamed.swiglu, otherwise=fused_ops.swiglu),
        mix_streams=partial(streams.mix_streams, isa=chosen, swiglu=fused_ops.swiglu),
        add_ngrams=partial(streams.add_ngrams, isa=chosen),
        attend=Cache.between,
        alike_rows=ALIKE_ROWS,
    )

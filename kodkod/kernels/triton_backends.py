"""The two Triton tiers. Importing this imports Triton."""

from functools import partial

from kodkod.kernels.backends import Backend
from kodkod.kernels.launch import Target
from kodkod.kernels.packed_linear import PackedLinear
from kodkod.kernels.portable.matmul import PortableMatrix
from kodkod.kernels.portable.pointwise import add_norm, swiglu
from kodkod.kernels.slab_attention import SlabAttention
from kodkod.kernels.tuned.grouped import TunedGrouped
from kodkod.kernels.tuned.trellis import TunedTrellis
from kodkod.kernels.weights import GroupedWeights, Linear, Weights


def triton_backend(name: str, target: Target) -> Backend:
    def linear(weights: Weights) -> Linear:
        if name == "portable":
            return PackedLinear(PortableMatrix(weights, target))
        if isinstance(weights, GroupedWeights):
            return PackedLinear(TunedGrouped(weights, target))
        return PackedLinear(TunedTrellis(weights, target))

    return Backend(name, linear, partial(SlabAttention, target=target, tuned=name == "tuned"), add_norm, swiglu)

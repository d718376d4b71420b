"""The cases on which each Triton backend is held to the reference. A case raises if the backend is wrong."""

from collections.abc import Callable
from functools import partial

import torch

from kodkod.kernels.checks import dense
from kodkod.kernels.checks.experts import (
    CLAMPED,
    RELU2,
    SWIGLU,
    ExpertDesign,
    MakeExpertMatrix,
    check_experts,
    random_experts,
    sigmoid_routing,
    unquantized,
)
from kodkod.kernels.checks.latent import check_latent
from kodkod.kernels.checks.random_weights import LayerWeights, MakeMatrix, blocks, in_turn, mixed, trellis
from kodkod.kernels.checks.recurrent import RandomLayer, check_random_layer
from kodkod.kernels.checks.sparse import check_sparse
from kodkod.kernels.checks.streams import check_streams
from kodkod.kernels.ops.attention import AttentionSpec
from kodkod.kernels.ops.backend import Backend
from kodkod.kernels.ops.blocks.schemes import SCHEMES, Scheme, integers
from kodkod.kernels.ops.expert_costs import variant_rows
from kodkod.kernels.ops.experts import Routing
from kodkod.kernels.ops.latent import LatentSpec
from kodkod.kernels.ops.recurrent import RecurrentShape
from kodkod.kernels.ops.sparse import IndexShape
from kodkod.kernels.ops.weights import moved

Case = Callable[[Backend, torch.device], None]

_REPEATS = 200  # of a layer, to show a race between its programs


def _product(make: MakeMatrix, depth: int, width: int) -> Case:
    return lambda backend, device: dense.check_projection(backend, [moved(make(depth, width), device)], device)


def _block_product(depth: int, width: int, *schemes: Scheme) -> Case:
    """One launch, with a matrix in each scheme."""

    def check(backend: Backend, device: torch.device) -> None:
        dense.check_projection(backend, [moved(blocks(scheme)(depth, width), device) for scheme in schemes], device)

    return check


def _attention(
    heads: int, kv_heads: int, width: int, bits: tuple[int, int], window: int | None, normed: bool, bias: bool = False
) -> Case:
    spec = AttentionSpec(heads, kv_heads, width, width**-0.5, window, *bits, 64, bias)
    return lambda backend, device: dense.check_attention(backend, spec, normed, device)


def _sparse(backend: Backend, device: torch.device) -> None:
    spec = AttentionSpec(24, 2, 256, 1 / 16, None, 6, 6, 64, halved=32, gated=True)
    check_sparse(backend, spec, IndexShape(4, 128, 32, 4, 512), True, device)


def _latent(spec: LatentSpec) -> Case:
    return lambda backend, device: check_latent(backend, spec, device)


def _layer(make: MakeMatrix, hidden: int, inner: int, heads: tuple[int, int, int], counts: tuple[int, ...]) -> Case:
    """The case of a whole block. heads: the counts of the queries' heads and of the keys', and their width."""

    def check(backend: Backend, device: torch.device) -> None:
        spec = AttentionSpec(*heads, heads[2] ** -0.5, None, 16, 16, 64)
        weights = LayerWeights.random(make, spec, hidden, inner)
        dense.check_layer(backend, weights, device, counts, _REPEATS)

    return check


def _experts(
    make: MakeExpertMatrix,
    routing: Routing,
    hidden: int,
    inner: int,
    *,
    one_order: bool = True,
    design: ExpertDesign = SWIGLU,
) -> Case:
    def check(backend: Backend, device: torch.device) -> None:
        experts = random_experts(make, len(routing.held), hidden, inner, device, one_order=one_order, design=design)
        counts = variant_rows(routing)
        x = torch.randn(max(counts), hidden).half().to(device)
        check_experts(backend, routing, experts, x, counts, _REPEATS)

    return check


def _recurrent(make: MakeMatrix, shape: RecurrentShape, hidden: int) -> Case:
    def check(backend: Backend, device: torch.device) -> None:
        layer = RandomLayer(backend, make, shape, hidden, device)
        check_random_layer(layer, backend, (1, 19), _REPEATS // 4)

    return check


_EXL2, _EXL3 = mixed((5, 0.1, 32), (4, 1, 128)), partial(trellis, "mul1", 4)

CASES: dict[str, Case] = {
    "EXL2 experts, 32 of 128, 2048x768": _experts(_EXL2, Routing(128, 8, True, range(32, 64)), 2048, 768),
    "EXL3 experts, 8, 4096x2048": _experts(_EXL3, Routing(8, 2, True, range(8)), 4096, 2048),
    "MXFP4 experts, 8, 960x576": _experts(blocks(SCHEMES["MXFP4"]), Routing(8, 2, True, range(8)), 960, 576),
    "GPTQ experts, 12, 608x352": _experts(
        mixed((4, 1, 32), zero_offset=1), Routing(12, 3, False, range(12)), 608, 352, one_order=False
    ),
    "EXL2 experts, clamped and biased": _experts(_EXL2, Routing(4, 2, True, range(4)), 160, 160, design=CLAMPED),
    "EXL2 experts, sigmoids, no gate": _experts(_EXL2, sigmoid_routing(6, 3, range(6), (3, 2)), 128, 96, design=RELU2),
    "EXL3 delta-net, 16/32 heads of 128": _recurrent(_EXL3, RecurrentShape(16, 32, 128, 128, 4), 4096),
    "EXL2 delta-net, 16/48 heads of 128": _recurrent(mixed((4, 1, 128)), RecurrentShape(16, 48, 128, 128, 4), 5120),
    "EXL3 Mamba-2, 64 heads of 64": _recurrent(_EXL3, RecurrentShape(8, 64, 128, 64, 4, mamba=True), 2688),
    "attention Q4, 32/8 heads of 128": _attention(32, 8, 128, (4, 4), None, False),
    "attention Q4, 28/4 heads of 128, key bias": _attention(28, 4, 128, (4, 4), None, False, bias=True),
    "attention FP16, 8/8 heads of 128": _attention(8, 8, 128, (16, 16), None, False),
    "attention Q8, 4/2 heads of 256, norms": _attention(4, 2, 256, (8, 8), None, True),
    "attention 5,3, 9/3 heads of 80, window": _attention(9, 3, 80, (5, 3), 37, True),
    "attention Q6, 2/1 heads of 32": _attention(2, 1, 32, (6, 6), None, False),
    "sparse attention Q6, 24/2 heads of 256": _sparse,
    "4 residual streams of 2560": lambda backend, device: check_streams(backend, 4, 2560, 320, device),
    "latent attention Q6, 20 heads on 512": _latent(LatentSpec(20, 512, 768, 192, 64, 256, 1 / 16, True, 6, 64)),
    "EXL2 4-bit, 4096x1024": _product(mixed((4, 1, 128)), 4096, 1024),
    "EXL2 8/6/5-bit, 608x199": _product(mixed((8, 0.05, 32), (6, 0.4, 128), (5, 1, 64)), 608, 199),
    "EXL2 3/2-bit, 160x96": _product(mixed((3, 0.6, 32), (2, 1, 64)), 160, 96),
    "GPTQ, 1056x352": _product(mixed((4, 1, 128), zero_offset=1), 1056, 352),
    "IQ4, IQ3 and IQ1, 768x200": _block_product(768, 200, SCHEMES["IQ4_XS"], SCHEMES["IQ3_S"], SCHEMES["IQ1_M"]),
    "AWQ, FP8 and NVFP4, 2880x96": _block_product(
        2880, 96, integers(4, 128, zeros=True), SCHEMES["FP8"], SCHEMES["NVFP4"]
    ),
    "EXL3 mul1 4-bit, 4096x1024": _product(partial(trellis, "mul1", 4), 4096, 1024),
    "EXL3 mul1 2.5-bit, 352x608": _product(partial(trellis, "mul1", 2.5), 352, 608),
    "EXL3 mul1 3-bit, 128x128": _product(partial(trellis, "mul1", 3), 128, 128),
    "EXL3 mcg 6-bit, 1152x384": _product(partial(trellis, "mcg", 6), 1152, 384),
    "EXL3 3inst 5-bit, 640x128": _product(partial(trellis, "3inst", 5), 640, 128),
    "EXL2 layer, 4096 wide": _layer(mixed((5, 0.1, 32), (4, 1, 128)), 4096, 4096, (32, 8, 128), (1, 19)),
    "EXL3 layer, 4096 wide": _layer(partial(trellis, "mul1", 4), 4096, 4096, (32, 8, 128), (1, 19)),
    "Q4_K and Q6_K layer, 4096 wide": _layer(
        in_turn(*(SCHEMES[f"Q{bits}_K"] for bits in "4464446")), 4096, 4096, (32, 8, 128), (1, 19)
    ),
    "EXL2 layer, 160 wide, heads of 80": _layer(mixed((6, 0.2, 32), (3, 1, 64)), 160, 224, (2, 1, 80), (3,)),
    "EXL3 layer, 576 wide, heads of 64": _layer(partial(trellis, "mul1", 4), 576, 1100, (9, 3, 64), (3, 70)),
    "FP16 experts, 3 of 4, 200x72": _experts(unquantized, Routing(4, 2, True, range(1, 4)), 200, 72),
}

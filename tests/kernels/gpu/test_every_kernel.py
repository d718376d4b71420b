"""Every kernel as compiled, against the reference. CI runs this on the oldest Triton too."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from kodkod.kernels.checks import dense
from kodkod.kernels.checks.comparison import Tolerance, compare
from kodkod.kernels.checks.experts import check_experts, random_experts, unquantized
from kodkod.kernels.checks.latent import check_latent
from kodkod.kernels.checks.random_weights import LayerWeights, in_turn, mixed, trellis
from kodkod.kernels.checks.recurrent import RandomLayer, check_random_layer
from kodkod.kernels.checks.sparse import check_sparse
from kodkod.kernels.checks.streams import check_streams
from kodkod.kernels.choice.chooser import Chooser
from kodkod.kernels.choice.lossless import lossless
from kodkod.kernels.cpu.backend import cpu_backend
from kodkod.kernels.cpu.viterbi import CpuSearch
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.gpu.portable.viterbi import TritonSearch
from kodkod.kernels.offload.product import multiply
from kodkod.kernels.offload.staging import Staging
from kodkod.kernels.offload.table import PinnedTable
from kodkod.kernels.ops.attention import AttentionSpec
from kodkod.kernels.ops.blocks.schemes import SCHEMES
from kodkod.kernels.ops.experts import Routing
from kodkod.kernels.ops.latent import LatentSpec
from kodkod.kernels.ops.recurrent import RecurrentShape
from kodkod.kernels.ops.sparse import IndexShape
from kodkod.kernels.ops.tuning import Tuning
from kodkod.kernels.ops.weights import moved
from kodkod.kernels.reference.dequantize import codebook_values
from kodkod.kernels.reference.linear import DequantizingLinear
from tests.engine.sampling.test_fused import assert_same_draws
from tests.kernels.compiling.test_ahead_of_time import kernel_names
from tests.kernels.device import DEVICE, WIDE, target

pytestmark = WIDE
EXL2, GPTQ, EXL3 = mixed((6, 0.2, 32), (3, 1, 64)), mixed((4, 1, 32), zero_offset=1), partial(trellis, "mul1", 4)


def choosing(candidates):
    return replace(target(), chooser=Chooser(DEVICE, candidates))


def layer(backend_name, make, counts=(2, 9)):
    """9 rows take the path of a prefill."""
    weights = LayerWeights.random(make, AttentionSpec(2, 1, 64, 0.125, None, 16, 16, 64), 128, 128)
    dense.check_layer(triton_backend(backend_name, target(Tuning(direct_rows=8))), weights, DEVICE, counts)


def block_product(backend_name):
    """Three loops in one launch, and a prefill."""
    make, x = in_turn(SCHEMES["Q4_K"], SCHEMES["IQ3_S"], SCHEMES["MXFP4"]), torch.randn(9, 96).half()
    weights, backend = [make(96, 64) for _ in range(3)], triton_backend(backend_name, target(Tuning(direct_rows=8)))
    for matrices, rows in (weights, 2), (weights[2:], 9):
        products = backend.projection([moved(matrix, DEVICE) for matrix in matrices]).start(x[:rows].to(DEVICE))
        for got, matrix in zip(products.values(), matrices, strict=True):
            compare(got.cpu(), DequantizingLinear(matrix)(x[:rows]), Tolerance())


def chosen(name):
    """Its contests check it too."""
    card = choosing([name])
    backend, weights = triton_backend("tuned", card), [moved(EXL3(128, 128), DEVICE)]
    with lossless():
        dense.check_projection(backend, weights, DEVICE)


def attention(backend_name, *candidates):
    spec = AttentionSpec(2, 1, 64, 0.125, None, 4, 4, 64)
    dense.check_attention(triton_backend(backend_name, choosing(candidates)), spec, False, DEVICE)


def sparse():
    spec = AttentionSpec(2, 1, 32, 0.2, None, 4, 4, 64, halved=4, gated=True)
    check_sparse(triton_backend("tuned", target()), spec, IndexShape(2, 16, 4, 4, 17), False, DEVICE)


def streams():
    check_streams(triton_backend("tuned", target()), 4, 128, 32, DEVICE)


def latent():
    check_latent(triton_backend("tuned", target()), LatentSpec(3, 128, 96, 24, 16, 32, 0.15, True, 4, 64), DEVICE)


def experts(make):
    routing, x = Routing(4, 2, True, range(4)), torch.randn(3, 128).half().to(DEVICE)
    weights = random_experts(make, 4, 128, 128, DEVICE)
    check_experts(triton_backend("tuned", target()), routing, weights, x, (1, 3))


def delta_net(*candidates):
    backend = triton_backend("portable", choosing(candidates))
    check_random_layer(RandomLayer(backend, EXL2, RecurrentShape(1, 2, 16, 16, 4), 128, DEVICE), backend, (2,), 1)


def mamba():
    backend, shape = triton_backend("portable", target()), RecurrentShape(1, 2, 16, 16, 4, mamba=True)
    check_random_layer(RandomLayer(backend, EXL2, shape, 128, DEVICE), backend, (2,), 1)


def visitors():
    for make in (EXL2, EXL3):
        matrix, x = make(128, 128), torch.randn(2, 128).half()
        (got,) = multiply(Staging(DEVICE), x.to(DEVICE)[None], cpu_backend().projection([matrix]).layouts())
        compare(got, DequantizingLinear(matrix)(x), Tolerance())


def search():
    values, tiles = codebook_values("mul1", torch.device("cpu")), torch.randn(1, 256)
    found = TritonSearch(values.to(DEVICE), (8, 8))(tiles.to(DEVICE)).cpu(), CpuSearch(values, (8, 8))(tiles)
    error, expected = (float((values[states.long()] - tiles).square().sum()) for states in found)
    assert error == pytest.approx(expected, rel=0.01)


CHECKS = {
    "exl2": (partial(layer, "tuned", EXL2), "grouped_matmul grouped_expand repack_words repack_nibbles gather_inputs"),
    "blocks": (partial(block_product, "tuned"), "grouped_matmul grouped_expand repack_words"),
    "portable blocks": (partial(block_product, "portable"), "portable_matmul portable_expand"),
    "exl3": (partial(layer, "tuned", EXL3), "trellis_matmul trellis_expand epilogue_rows"),
    "fp16-sums": (partial(chosen, "fp16-sums"), "scale_rows batch_matmul tile_matmul"),
    "int8": (partial(chosen, "int8"), "round_rows trellis_int8 tile_matmul"),
    "portable": (partial(layer, "portable", EXL3), "portable_matmul portable_expand portable_decode"),
    "attention": (partial(attention, "tuned"), "append_tokens gather_kv_tiles tuned_decode merge_splits"),
    "latent": (latent, "append_latents absorb_queries attend_latents merge_latents project_values gather_latents"),
    "sparse": (sparse, "append_index score_blocks choose_blocks decode_chosen merge_chosen prefill_chosen"),
    "streams": (streams, "norm_streams mix_normed gate_ngrams convolve_ngrams"),
    "mamba": (mamba, "advance_mamba prepare_mamba scan_mamba norm_groups"),
    "packed and fused": (partial(attention, "tuned", "packed-prefill", "fused-attention"), "attend_pages fused_decode"),
    "gptq experts": (partial(experts, GPTQ), "route_rows tuned_experts mix_rows"),
    "exl3 experts": (partial(experts, EXL3), "tuned_experts"),
    "plain experts": (partial(experts, unquantized), "portable_experts gate_picks"),
    "delta-net": (delta_net, "advance_rows prepare_chunks scan_chunks finish_chunks"),
    "visitors": (visitors, "expand_sections expand_arcs rotate_blocks"),
    "sampling": (partial(assert_same_draws, 0, 8, 4500, 2), "adjust_scores bracket_cuts draw_tokens"),
    "split states": (partial(delta_net, "split-state"), "prepare_rows advance_columns"),
    "table": (lambda: PinnedTable(torch.randn(100, 48)).check(DEVICE), "table_rows"),
    "search": (search, "viterbi"),
}


def test_each_kernel_has_a_check():
    assert {name for _, names in CHECKS.values() for name in names.split()} == kernel_names()


@pytest.mark.parametrize("name", CHECKS)
def test_a_check_passes_and_launches_its_kernels(name, monkeypatch):
    from triton.runtime.jit import JITFunction

    (check, kernels), launched, run = CHECKS[name], set(), JITFunction.run
    monkeypatch.setattr(JITFunction, "run", lambda self, *a, **k: launched.add(self.fn.__name__) or run(self, *a, **k))
    torch.manual_seed(0)
    check()
    assert launched >= set(kernels.split())


@pytest.mark.parametrize(
    "generation",
    [pytest.param(card, marks=pytest.mark.gpu(cards=card, virtual=True)) for card in ("2080ti", "h100", "5090")],
)
@pytest.mark.parametrize("make", [EXL2, EXL3], ids=["exl2", "exl3"])
def test_a_decode_step_on_other_generations(generation, make):
    torch.manual_seed(0)
    layer("tuned", make, (2,))

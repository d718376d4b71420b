"""The Triton kernels of block-quantized matrices, against the reference decoder."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from kodkod.kernels.checks.dense import check_layer
from kodkod.kernels.checks.experts import check_experts
from kodkod.kernels.checks.random_weights import LayerWeights, block_fields, blocks, in_turn, random_rows
from kodkod.kernels.choice.chooser import Chooser
from kodkod.kernels.choice.overlap import DEPENDENT_LAUNCH, PREFETCH
from kodkod.kernels.gpu.backend import packed_matrices, triton_backend
from kodkod.kernels.gpu.portable.matmul import expand_blocks
from kodkod.kernels.gpu.tuned import grouped
from kodkod.kernels.ops.attention import AttentionSpec
from kodkod.kernels.ops.expert_costs import variant_rows
from kodkod.kernels.ops.experts import Expert, Routing
from kodkod.kernels.ops.tuning import Tuning
from kodkod.kernels.ops.weights import moved
from kodkod.kernels.reference.blocks import decode_fields
from kodkod.kernels.reference.dequantize import dequantize
from tests.kernels.blocks.schemes import EVERY_SCHEME
from tests.kernels.device import DEVICE, SLOW_IF_VIRTUAL, WIDE, marked, slow_if_virtual, target

pytestmark = WIDE
CPU, NAMES = torch.device("cpu"), list(EVERY_SCHEME)
CARDS = {"2080ti": PREFETCH, "h100": DEPENDENT_LAUNCH}
SAMPLE = "Q2_K", "IQ4_XS", "FP8", "asymmetric INT3"  # with the products below, they run nearly all of the decoder


def error(got, expected):
    """The worst row's, relative to its norm."""
    return float(((got.float().cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max())


@pytest.mark.parametrize(
    ("backend_name", "name"),
    [("portable", name) for name in NAMES]
    + [("tuned", name) if name in SAMPLE else slow_if_virtual("tuned", name) for name in NAMES],
)
def test_every_scheme_expands(backend_name, name):
    weights = blocks(EVERY_SCHEME[name])(608, 72)
    matrices = packed_matrices([moved(weights, DEVICE)], target(), tuned=backend_name == "tuned")
    plain = torch.full((matrices.columns[0], weights.depth), torch.nan, dtype=torch.float16, device=DEVICE)
    matrices.expand(0, 0, plain)
    assert error(plain[:72], dequantize(weights)) < 1e-3
    assert plain.isfinite().all()


def tuned(*candidates, **tuning):
    return triton_backend("tuned", replace(target(Tuning(**tuning)), chooser=Chooser(DEVICE, candidates)))


def mixing(*names, permuted=False):
    return in_turn(*map(EVERY_SCHEME.get, names), permuted=permuted)


def check_product(backend, matrices, counts):
    x, projection = random_rows(max(counts), matrices[0].in_features, CPU), backend.projection(on_card(matrices))
    for rows in counts:
        for got, matrix in zip(projection.start(x[:rows].to(DEVICE)).values(), matrices, strict=True):
            assert error(got, x[:rows].float() @ dequantize(matrix).T) < 2e-3


def on_card(matrices):
    return [moved(matrix, DEVICE) for matrix in matrices]


def test_three_schemes_take_one_launch(monkeypatch):
    matrices = [blocks(EVERY_SCHEME[name])(600, n) for name, n in (("Q4_K", 96), ("IQ2_S", 64), ("NVFP4", 40))]
    launch = mock.Mock(wraps=grouped.launch)
    monkeypatch.setattr(grouped, "launch", launch)
    check_product(tuned(), matrices, (3,))
    assert launch.call_count == 1


@pytest.mark.parametrize("names", [slow_if_virtual(NAMES[at : at + 3]) for at in range(0, len(NAMES), 3)], ids=str)
def test_every_scheme_multiplies(names):
    check_product(tuned(), [blocks(EVERY_SCHEME[name])(2880, 96) for name in names], (1,))


@marked(SLOW_IF_VIRTUAL)
@pytest.mark.parametrize("name", ["FP8", "INT4", "MXFP4"])
def test_scales_below_the_range_of_fp16_lose_nothing(name):
    fields = block_fields(EVERY_SCHEME[name], 256, 64)
    if name == "MXFP4":
        fields = replace(fields, steps=fields.steps - 20)
    else:
        fields = replace(fields, scales=(fields.scales.float() / 2**20).bfloat16())
    x = random_rows(2, 256, CPU) * 4096
    (got,) = tuned().projection(on_card([fields.pack()])).start(x.to(DEVICE)).values()
    assert error(got, x.float() @ decode_fields(fields).T) < 1e-3


@marked(SLOW_IF_VIRTUAL)
def test_real_magnitudes_in_a_mix_keep_their_values_and_each_rows_bits():
    """Q6_K's scales are subnormal, as in most files. MXFP4 has blocks of zeros, whose exponent is the least."""
    small, holed = (block_fields(EVERY_SCHEME[name], 576, 67) for name in ("Q6_K", "MXFP4"))
    small.scales.div_(8).clamp_(-(2**-15), 2**-15)
    holed.steps[:, ::3] = 0
    matrices = [small.pack(), holed.pack(), blocks(EVERY_SCHEME["NVFP4"])(576, 67)]
    check_product(tuned(), matrices, (3, 65))
    x, projection = random_rows(16, 576, DEVICE), tuned().projection(on_card(matrices))
    for rows in (slice(0, 1), slice(11, 14)):
        for alone, together in zip(projection.start(x[rows]).values(), projection.start(x).values(), strict=True):
            assert torch.equal(alone, together[rows])


@pytest.mark.parametrize("card", [pytest.param(c, marks=pytest.mark.gpu(cards=c, virtual=True)) for c in CARDS])
@pytest.mark.slow
def test_a_decode_step_on_other_generations(card):
    weights = LayerWeights.random(mixing("Q6_K"), AttentionSpec(2, 1, 64, 0.125, None, 16, 16, 64), 320, 128)
    check_layer(tuned(CARDS[card]), weights, DEVICE, (2,))


@pytest.mark.parametrize("backend_name", ["tuned", "portable"])
@marked(SLOW_IF_VIRTUAL)
def test_a_layer_that_mixes_schemes(backend_name):
    make = mixing("Q4_K", "Q4_K", "Q6_K", "MXFP4", "IQ4_XS", "FP8", "IQ3_S", permuted=True)
    weights = LayerWeights.random(make, AttentionSpec(2, 1, 64, 0.125, None, 16, 16, 64), 160, 288)
    check_layer(triton_backend(backend_name, target()), weights, DEVICE, (2, 9, 65))


@marked(SLOW_IF_VIRTUAL)
def test_fp16_sums():
    matrices = [blocks(EVERY_SCHEME[name])(576, 160) for name in ("Q5_K", "NVFP4")]
    check_product(tuned("fp16-sums"), matrices, (17, 65, 129))


@pytest.mark.parametrize("backend_name", ["tuned", "portable"])
@pytest.mark.parametrize("names", [("IQ2_XS", "IQ2_S", "MXFP4"), slow_if_virtual(("Q4_K", "Q4_K", "IQ1_M", "FP8"))])
def test_experts_of_several_schemes(backend_name, names):
    """With four names, the experts of one stack differ too."""
    routing, make = Routing(4, 2, True, range(4)), mixing(*names)
    experts = [Expert(*on_card([make(160, 96), make(160, 96), make(96, 160)])) for _ in range(4)]
    counts = (1, 3) if len(names) == 3 else variant_rows(routing)
    x = random_rows(max(counts), 160, DEVICE)
    check_experts(triton_backend(backend_name, target()), routing, experts, x, counts)


def test_offloaded_weights_expand_in_the_order_of_their_inputs():
    weights = blocks(EVERY_SCHEME["asymmetric INT3"], permuted=True)(150, 40)
    out = torch.zeros(150, 128, dtype=torch.float16, device=DEVICE)
    expand_blocks(moved(weights, DEVICE), out)
    assert error(out[:, :40].T, dequantize(weights)) < 1e-3 and not out[:, 40:].any()

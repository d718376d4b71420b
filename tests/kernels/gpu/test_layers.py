"""Whole layers on the Triton backends, with their small operations fused into the products, against the reference."""

import dataclasses
import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from kodkod.kernels.checks import dense
from kodkod.kernels.checks.random_weights import LayerWeights, grouped, mixed, trellis
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.ops.attention import AttentionSpec
from kodkod.kernels.ops.projection import Identity, Ready, Residual, RmsNorm
from kodkod.kernels.ops.tuning import Tuning
from kodkod.kernels.ops.weights import Section, moved
from kodkod.kernels.reference.backend import reference_backend
from kodkod.kernels.reference.dequantize import dequantize
from tests.kernels.device import DEVICE, WIDE, slow_if_virtual, target
from tests.vectors import relative_error

pytestmark = WIDE
EXL2, GPTQ = mixed((6, 0.2, 32), (3, 1, 64)), mixed((4, 1, 64), zero_offset=1)
MUL1, MCG = partial(trellis, "mul1", 4), partial(trellis, "mcg", 3)


@pytest.fixture(autouse=True)
def fresh_memory_is_poisoned(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills empty tensors with NaN
    yield
    torch.use_deterministic_algorithms(False)


def backend(chosen="tuned", **settings):
    return triton_backend(chosen, target(Tuning(**settings)))


def layer(make, heads=2, kv_heads=1, head_dim=32, bits=16, hidden=96, inner=160):
    spec = AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, None, bits, bits, 64)
    return LayerWeights.random(make, spec, hidden, inner, normed=head_dim == 64)


def project(chosen, *weights):
    return chosen.projection([moved(matrix, DEVICE) for matrix in weights])


def exact(x, weights):
    return F.linear(
        x.double().cpu(), dequantize(weights).double(), None if weights.bias is None else weights.bias.double()
    )


@pytest.mark.parametrize(
    ("make", "shape", "rows"),
    [
        (EXL2, {"head_dim": 80}, 2),
        (GPTQ, {"bits": 8}, 1),
        slow_if_virtual(MUL1, {"head_dim": 128, "heads": 1}, 1),
        (MUL1, {"head_dim": 64, "heads": 3, "bits": 8}, 2),
        slow_if_virtual(MUL1, {"head_dim": 80, "bits": 8}, 1),
        slow_if_virtual(MCG, {"head_dim": 16}, 2),
        slow_if_virtual(MUL1, {"heads": 1}, 5),
    ],
)
def test_a_tuned_layer(make, shape, rows):
    dense.check_layer(backend(), layer(make, **shape), DEVICE, [rows])


@pytest.mark.parametrize(
    ("make", "chosen", "settings"),
    [
        slow_if_virtual(EXL2, "portable", {}),
        (MUL1, "portable", {}),
        (EXL2, "tuned", {"fuse_tails": False}),
        slow_if_virtual(MUL1, "tuned", {"fuse_tails": False}),
        (EXL2, "tuned", {"direct_rows": 1}),
        slow_if_virtual(MUL1, "tuned", {"direct_rows": 1}),
    ],
)
def test_a_layer_without_fused_epilogues(make, chosen, settings):
    dense.check_layer(backend(chosen, **settings), layer(make), DEVICE, [2])


@pytest.mark.gpu(real=True)
@pytest.mark.parametrize("make", [EXL2, MUL1])
def test_a_full_card_gives_the_same_bits_every_time(make):
    weights = layer(make, heads=32, kv_heads=8, head_dim=128, hidden=4096, inner=14336)
    dense.check_layer(backend(), weights, DEVICE, [1, 32], repeats=500)


def rates(*values):
    return [trellis("mul1", rate, 200, width) for rate, width in zip(values, (130, 64, 40), strict=True)]


def widths(*mixes):
    sections = [tuple(Section(*section) for section in mix) for mix in mixes]
    return [grouped(mix, columns) for mix, columns in zip(sections, (96, 32, 64), strict=True)]


@pytest.mark.parametrize(
    "build",
    [
        lambda: rates(4, 2.5, 8),
        lambda: widths([(8, 32, 32), (2, 128, 64)], [(5, 160, 16)], [(6, 64, 32), (4, 32, 32), (3, 64, 128)]),
        lambda: widths([(3, 96, 32), (4, 64, 64)], [(4, 32, 32), (4, 128, 128)], [(2, 160, 32)]),
    ],
    ids=["rates", "widths", "rising widths"],
)
def test_one_launch_takes_matrices_that_differ(build):
    weights = build()
    x = torch.randn(5, weights[0].in_features).half()
    projection = project(backend(), *weights)
    for rows in (1, 5):
        for got, matrix in zip(projection.start(x[:rows].to(DEVICE)).values(), weights, strict=True):
            assert relative_error(got, exact(x[:rows], matrix)) < 2e-3


@pytest.mark.parametrize(("make", "rows"), [(GPTQ, 19), slow_if_virtual(EXL2, 19), slow_if_virtual(MUL1, 2)])
def test_the_tail_runs_last_in_whatever_order_the_programs_do(make, rows):
    gate, up, down = make(544, 160), make(544, 160), make(160, 32)
    chosen = backend(matmul_warps=4)
    gate_up, then, x = project(chosen, gate, up), project(chosen, down), torch.randn(rows, 544).half()
    assert gate_up.multiply(gate_up.start(x[:1].to(DEVICE)))[1] > 1  # splits
    for inputs in (x, -x):  # the first launch must leave its tickets at zero
        (got,) = chosen.swiglu(gate_up.start(inputs.to(DEVICE)), then).values()
        assert relative_error(got, exact(F.silu(exact(inputs, gate)) * exact(inputs, up), down)) < 3e-3


@pytest.mark.parametrize("make", [EXL2, MUL1, MCG])
def test_a_deferred_norm_survives_a_residual_that_leaps_or_collapses(make):
    """Rows: an ordinary one; a tiny one that gets a massive activation; all zeros; one that shrinks a hundredfold."""
    chosen, source, then = backend(), make(128, 256), make(256, 64)
    weight = torch.randn(256) * 0.02
    x = (torch.randn(4, 128) * torch.tensor([1, 5000, 1, 100])[:, None]).half()
    delta = project(chosen, source).start(x.to(DEVICE))
    (added,) = delta.values()
    before = torch.randn(4, 256) * torch.tensor([1, 0.002, 0, 1])[:, None]
    before[3] -= added[3].cpu()
    norm = RmsNorm.of(weight.to(DEVICE), 1e-6)
    residual, _ = chosen.add_norm(Residual(before.to(DEVICE)), None, norm, Identity())
    after, product = chosen.add_norm(residual, delta, norm, project(chosen, dataclasses.replace(then, bias=None)))
    assert product.divisor
    assert relative_error(after.total, before + added.cpu()) < 1e-3
    expected = exact(
        F.rms_norm(after.total.cpu().double(), [256], weight.double(), 1e-6), dataclasses.replace(then, bias=None)
    )
    assert max(map(relative_error, product.values()[0], expected)) < 5e-3


@pytest.mark.parametrize("backends", list(itertools.permutations(["tuned", "portable", "reference"])))
def test_any_backends_can_meet_at_a_fused_operation(backends):
    first, fused_op, second = (reference_backend(torch.float16) if t == "reference" else backend(t) for t in backends)
    gate, up, down, x = EXL2(64, 64), EXL2(64, 64), MUL1(64, 32), torch.randn(1, 64).half()
    (got,) = fused_op.swiglu(project(first, gate, up).start(x.to(DEVICE)), project(second, down)).values()
    assert relative_error(got, exact(F.silu(exact(x, gate)) * exact(x, up), down)) < 3e-3


def test_outputs_of_one_stacked_matrix_are_read_in_place():
    gate, up = torch.randn(3, 200).half().to(DEVICE).split(100, dim=1)
    (got,) = backend().swiglu(Ready((gate, up)), Identity()).values()
    assert relative_error(got, F.silu(gate.float()) * up) < 1e-3

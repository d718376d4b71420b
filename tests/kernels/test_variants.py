"""What the newer families add to attention and to the fused operations, on each backend against the reference."""

from dataclasses import replace

import pytest
import torch

from kodkod.kernels.checks import dense
from kodkod.kernels.cpu.backend import cpu_backend
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.ops.attention import AttentionSpec
from kodkod.kernels.ops.projection import Identity, Normed, Ready, Residual, RmsNorm
from kodkod.kernels.reference.backend import reference_backend
from tests.kernels.compiling.test_ahead_of_time import output_of
from tests.kernels.device import DEVICE, WIDE, marked, target, wide
from tests.vectors import relative_error

SPEC = AttentionSpec(2, 1, 64, 0.2, 50, 16, 16, 64)
VARIANTS = {
    "capped": replace(SPEC, softcap=1.5),
    "capped, Q4": replace(SPEC, softcap=1.5, key_bits=4, value_bits=4),
    "interleaved, Q4": replace(SPEC, halved=0, key_bits=4, value_bits=4),
    "partial, 96 wide": replace(SPEC, head_dim=96, halved=12),
}


@pytest.mark.slow
@pytest.mark.parametrize("backend_name", ["tuned", "portable"])
@pytest.mark.parametrize("variant", VARIANTS)
@marked(WIDE)
def test_attention_matches_the_reference(backend_name, variant):
    dense.check_attention(triton_backend(backend_name, target()), VARIANTS[variant], True, DEVICE, gains=True)


@pytest.fixture(params=[wide("tuned"), "cpu"])
def on_backend(request):
    if request.param == "cpu":
        return cpu_backend(), torch.device("cpu"), torch.float32
    return triton_backend("tuned", target()), DEVICE, torch.float16


def test_the_gate_may_be_a_gelu(on_backend):
    backend, device, dtype = on_backend
    gate, up = (torch.randn(2, 3, 200, generator=torch.Generator().manual_seed(0)) * 3).to(device, dtype)
    gate[0, :2] = torch.tensor([300, -300])
    (got,) = backend.swiglu(Ready((gate, up)), Identity(), "gelu_tanh").values()
    torch.testing.assert_close(
        got.float(), torch.nn.functional.gelu(gate.float(), approximate="tanh") * up, atol=1e-3, rtol=2e-3
    )


def test_a_normed_result_may_pass_the_range_of_fp16(on_backend):
    backend, device, dtype = on_backend
    before, delta, weight = torch.randn(3, 3, 200, generator=torch.Generator().manual_seed(0)).to(device)
    delta, large, norm = delta.to(dtype), RmsNorm.of(1e5 * weight[0], 1e-6), RmsNorm.of(weight[1], 1e-6)
    total = before + torch.nn.functional.rms_norm(delta.float(), (200,), large.weight, 1e-6)
    for each in (backend, reference_backend(dtype)):
        after, product = each.add_norm(Residual(before), Normed(Ready((delta,)), large), norm, Identity())
        assert relative_error(after.total, total) < 1e-5
        assert relative_error(product.values()[0], torch.nn.functional.rms_norm(total, (200,), norm.weight)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["75", "86", "120"])
def test_the_variants_compile_without_faults(capability):
    lines = set(output_of("tests.kernels.compiling.compile_variants", capability).splitlines())
    assert {"append_tokens", "tuned_decode", "portable_decode", "epilogue_rows", "grouped_matmul"} <= lines
    assert not any(":" in line for line in lines)

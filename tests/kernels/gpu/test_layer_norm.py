"""LayerNorm and parallel halves on the Triton backends, against torch's LayerNorm in float64."""

import dataclasses
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from benchmarks.ahead_of_time import recording
from kodkod.kernels.checks import dense
from kodkod.kernels.checks.random_weights import mixed, trellis
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.gpu.linear import PackedProjection
from kodkod.kernels.ops.attention import AttentionSpec
from kodkod.kernels.ops.projection import MeanResponse, Residual, RmsNorm
from kodkod.kernels.ops.tuning import Tuning
from kodkod.kernels.ops.weights import moved
from kodkod.kernels.reference.dequantize import dequantize
from kodkod.protocol.types import CacheMode
from tests import families
from tests.engine.forward import load, logits
from tests.kernels.device import DEVICE, WIDE, slow_if_virtual, target
from tests.models.test_family_serving import TOKENS, assert_near
from tests.vectors import relative_error

pytestmark = WIDE
GPTQ, MUL1 = mixed((4, 1, 64), zero_offset=1), partial(trellis, "mul1", 4)
HIDDEN, INNER, EPS = 192, 128, 0.01


def biased(matrix, mean):
    return dataclasses.replace(matrix, bias=(mean + torch.randn(matrix.out_features) / 4).half())


def exact(x, matrix):
    return F.linear(x.double(), dequantize(matrix).double(), matrix.bias.double())


def chain(backend, entries, exit_, weight, centred):
    """The three norms from one block's first to the next one's, as a function of the residual and `exit_`'s input."""
    entry, exit_ = (backend.projection([moved(each, DEVICE) for each in group]) for group in (entries, [exit_]))
    norm = dataclasses.replace(RmsNorm.of(weight.to(DEVICE), EPS), centred=centred)
    first = dataclasses.replace(norm, response=MeanResponse.of(entry, norm.weight, torch.float16))

    def run(hidden, x):
        residual, before = backend.add_norm(Residual(hidden.to(DEVICE)), None, first, entry)
        lagging = dataclasses.replace(norm, lags=True)
        residual, beside = backend.add_norm(residual, exit_.start(x.to(DEVICE)), lagging, entry)
        residual, after = backend.add_norm(residual, exit_.start(x.to(DEVICE)), first, entry)
        return residual.total, (before, beside, after)

    return run


@pytest.mark.parametrize(
    ("make", "fused", "centred"),
    [
        (GPTQ, True, True),
        *(slow_if_virtual(*each) for each in [(GPTQ, False, True), (GPTQ, True, False), (MUL1, True, True)]),
    ],
)
def test_parallel_halves_whose_results_move_the_mean(make, fused, centred):
    torch.manual_seed(0)
    entries, exit_ = [biased(make(HIDDEN, width), 0) for width in (128, 96)], biased(make(INNER, HIDDEN), 2)
    if make is GPTQ:
        entries[1] = dataclasses.replace(entries[1], order=entries[0].order)
    weight, x = 1 + torch.randn(HIDDEN) / 4, torch.randn(2, INNER).half()
    hidden = torch.randn(2, HIDDEN) + torch.tensor([[3.0], [-300.0]])
    run = chain(triton_backend("tuned", target(Tuning(fuse_tails=fused))), entries, exit_, weight, centred)

    total, products = run(hidden, x)
    expected = hidden + 2 * exact(x, exit_)
    assert relative_error(total.cpu() - hidden, expected - hidden) < 2e-3
    assert bool(products[-1].divisor) == fused
    norm = partial(F.layer_norm if centred else F.rms_norm, normalized_shape=(HIDDEN,), weight=weight.double(), eps=EPS)
    for product, seen in zip(products, (hidden, hidden, expected), strict=True):
        for got, matrix in zip(product.values(), entries, strict=True):
            assert relative_error(got.cpu(), exact(norm(seen.double()), matrix)) < 3e-3

    if fused:
        with recording() as launches:
            run(hidden, x)
        assert len(launches) == 1 + 2 * 2  # the first norm, and for each product its inputs and itself


@pytest.mark.slow
@pytest.mark.parametrize(("chosen", "head_dim", "bits"), [("tuned", 80, 16), ("portable", 32, 8)])
def test_heads_under_a_layer_norm(chosen, head_dim, bits):
    spec = AttentionSpec(2, 1, head_dim, 0.3, None, bits, bits, 64, halved=0, centred=True)
    dense.check_attention(triton_backend(chosen, target(Tuning())), spec, True, DEVICE)


@pytest.mark.slow
def test_command_r_decodes_with_both_norms_fused(tmp_path, monkeypatch, caplog):
    folder, multiply, lagging = families.quantized(tmp_path, "cohere", "exl2"), PackedProjection.multiply, set()

    def noting(self, pending, epilogue=None):
        lagging.update(bool(norm.lags) for norm in (epilogue.norm if epilogue else ()))
        return multiply(self, pending, epilogue)

    model = load(folder, devices=(str(DEVICE),), max_seq_len=128, kernels="tuned", cache_mode=CacheMode(8, 8))
    monkeypatch.setattr(PackedProjection, "multiply", noting)
    got = logits(model, TOKENS[:70], chunk=68, decodes=2)
    assert_near(got[-2:], families.expected_logits(folder / "twin", TOKENS[:70])[-2:], "cohere")
    assert lagging == {False, True} and "slower" not in caplog.text

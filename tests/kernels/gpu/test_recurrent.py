"""The gated delta rule in Triton."""

import itertools
import logging
from dataclasses import replace
from functools import partial

import pytest
import torch

from kodkod.engine.runner.graphs import recorder_for
from kodkod.kernels.checks.comparison import Disagreement
from kodkod.kernels.checks.dense import row_counts
from kodkod.kernels.checks.random_weights import mixed, trellis
from kodkod.kernels.checks.recurrent import RandomLayer, check_random_layer, state_step
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.gpu import recurrent
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.gpu.recurrent import TritonRecurrence
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.kernels.ops.projection import Identity
from kodkod.kernels.ops.recurrent import RecurrentShape, Run
from kodkod.kernels.reference.recurrent import ReferenceRecurrence
from tests.engine.layers.delta_nets import (
    ODD,
    REAL,
    STORY_SLOTS,
    STORY_TOKENS,
    Sample,
    assert_drafts_change_no_bits,
    assert_nans_stay_in_their_sequence,
    fill,
    run,
    story,
)
from tests.engine.layers.targets import load_target
from tests.kernels.device import DEVICE, SLOW_IF_VIRTUAL, WIDE, marked, slow_if_virtual, target

ONE_HEAD = RecurrentShape(1, 1, 16, 16, 4)
EXL2, EXL3 = mixed((4, 1, 32)), partial(trellis, "mul1", 4)
REFERENCE = partial(ReferenceRecurrence, dtype=torch.float16)
pytestmark = WIDE


def load(sample, backend_name="portable"):
    layer = sample.stored().load(load_target(Kernels(DEVICE, backend_name, self_check=False), slots=STORY_SLOTS))
    assert isinstance(layer.recurrence, TritonRecurrence)
    return layer


@pytest.mark.parametrize(
    ("shape", "format", "capability"),
    [
        slow_if_virtual(ODD._replace(value_heads=1), "dense", 86),
        slow_if_virtual(ODD._replace(value_heads=2), "dense", 75),
        slow_if_virtual(REAL, "gptq", 86),
        slow_if_virtual(RecurrentShape(2, 2, 128, 128, 4), "exl3", 86),
    ],
)
def test_every_kind_of_step_gives_the_results_of_transformers(tmp_path, monkeypatch, shape, format, capability):
    if capability == 75:
        monkeypatch.setattr(Target, "of", lambda *_: Target(capability, 1))
    sample = Sample(tmp_path, shape, format)
    x = sample.inputs(STORY_TOKENS)
    got, tokens = story(load(sample), x)
    errors = (got - sample.expected(x)[tokens]).abs().amax(1)
    assert errors.median() < 0.003 and errors.max() < 0.02  # the norm magnifies the rounding of a faint head


def test_a_decode_continues_a_prefill_of_two_chunks(tmp_path):
    sample = Sample(tmp_path, ONE_HEAD._replace(value_heads=2))
    layer, x = load(sample), sample.inputs(20)
    got = torch.cat([run(layer, x[:19], prefills=[(0, 2, 19)]), run(layer, x[19:], [(2, 2)])])
    torch.testing.assert_close(got, sample.expected(x), atol=0.01, rtol=0)


@pytest.mark.parametrize("backend_name", ["portable", slow_if_virtual("tuned")])
def test_a_decode_reads_one_product_and_feeds_the_next(tmp_path, backend_name):
    sample = Sample(tmp_path, REAL._replace(value_heads=1), "exl3")
    x = sample.inputs(2)
    torch.testing.assert_close(
        run(load(sample, backend_name), x, [Run(0, 1, recorded=range(1))]), sample.expected(x), atol=0.01, rtol=0
    )


@pytest.mark.parametrize(
    ("shape", "format", "backend_name", "split"),
    [
        (ONE_HEAD._replace(value_heads=2), "dense", "portable", False),
        slow_if_virtual(ONE_HEAD._replace(value_heads=2), "dense", "portable", True),
        slow_if_virtual(REAL._replace(value_heads=1), "gptq", "tuned", False),
        slow_if_virtual(REAL._replace(value_heads=1), "gptq", "tuned", True),
    ],
)
def test_drafts_change_no_bits(tmp_path, shape, format, backend_name, split):
    sample = Sample(tmp_path, shape, format)
    layer = load(sample, backend_name)
    layer = replace(layer, recurrence=TritonRecurrence(layer.recurrence.weights, 2, split=split))
    assert_drafts_change_no_bits(layer, sample.inputs(13))


@marked(SLOW_IF_VIRTUAL)
def test_a_nan_stays_in_its_sequence(tmp_path):
    sample = Sample(tmp_path, ONE_HEAD)
    assert_nans_stay_in_their_sequence(load(sample), sample.inputs(9))


@marked(SLOW_IF_VIRTUAL)
@pytest.mark.parametrize("capability", [75, 86])
@pytest.mark.parametrize("case", ["one token repeated", "extreme gates", "faint values"])
def test_chunks_stay_accurate(tmp_path, monkeypatch, case, capability):
    """Equal keys at full strength make the triangle as ill-conditioned as it can be."""
    if capability == 75:
        monkeypatch.setattr(Target, "of", lambda *_: Target(capability, 1))
    recurrence, generator, rows = load(Sample(tmp_path, ONE_HEAD)).recurrence, torch.Generator().manual_seed(0), 100
    qkv, gate, strength, decay = (torch.randn(rows, width, generator=generator) for width in (48, 16, 1, 1))
    if case == "one token repeated":
        qkv, strength, decay = qkv[:1] + qkv / 100, strength + 9, decay - 9
    elif case == "extreme gates":
        levels = torch.tensor([-6e4, -90, -14, -12, -3, 3, 90, 6e4])
        strength, decay = levels[torch.randint(len(levels), (2, rows, 1), generator=generator)]
        recurrence.weights.rates.fill_(-3e4)
    else:
        qkv[:, 32:] /= 1000
    inputs = [x.to(DEVICE, torch.float16) for x in (qkv, gate, strength, decay)]
    step = state_step([], [(0, 1, rows)], inputs[0])
    expected = ReferenceRecurrence(recurrence.weights, 1, torch.float16)(*inputs, step)
    torch.testing.assert_close(recurrence(*inputs, step), expected, atol=0.005 * float(expected.abs().max()), rtol=0)


@marked(SLOW_IF_VIRTUAL)
@pytest.mark.parametrize("make", [EXL2, EXL3], ids=["exl2", "exl3"])
def test_between_norms_that_run_in_fused_epilogues(make):
    backend = triton_backend("tuned", target())
    layer = RandomLayer(backend, make, REAL._replace(value_heads=1), 128, DEVICE)
    entry, both = layer.entry(2), [make(layer.weights, 2) for make in (TritonRecurrence, REFERENCE)]
    assert entry.divisor
    x = layer.ends.entry.weights
    got, expected = (
        each.between(entry, state_step([Run(0, 1, recorded=range(1))], [], x), Identity()).values()[0] for each in both
    )
    torch.testing.assert_close(got, expected, atol=0.01, rtol=0)
    layer.backend = triton_backend("portable", target())  # whose norms are exact
    torch.testing.assert_close(entry.values(), layer.entry(2).values(), atol=0.01, rtol=0)


@marked(SLOW_IF_VIRTUAL)
def test_the_doctors_check_passes_and_notices_a_race(monkeypatch):
    backend = triton_backend("portable", target())
    layer = RandomLayer(backend, EXL2, RecurrentShape(1, 1, 16, 32, 4), 32, DEVICE)
    monkeypatch.setattr("kodkod.kernels.checks.recurrent.CHUNK", 1)  # for a shorter prefill
    check_random_layer(layer, backend, (2,), repeats=1)
    launch = recurrent.launch

    def unsteady(kernel, grid, first, *arguments, **options):
        launch(kernel, grid, first, *arguments, **options)
        if kernel is recurrent.advance_rows:
            first.mul_(1 + 1e-3 * next(calls))

    calls = itertools.count()
    monkeypatch.setattr(recurrent, "launch", unsteady)
    with pytest.raises(Disagreement, match="different results in two runs"):
        check_random_layer(layer, backend, (2,), repeats=1)


@marked(SLOW_IF_VIRTUAL)
def test_a_wrong_kernel_is_replaced_by_the_reference(tmp_path, monkeypatch, caplog):
    stored = Sample(tmp_path, ONE_HEAD).stored()
    launch, kernels = recurrent.launch, partial(Kernels, DEVICE, "auto")
    monkeypatch.setattr("kodkod.kernels.checks.recurrent.row_counts", lambda _: (3,))

    def without_history(kernel, grid, *arguments, **options):
        launch(kernel, grid, *arguments, **options)
        if kernel is recurrent.finish_chunks:
            arguments[5].history.zero_()

    assert isinstance(stored.load(load_target(kernels(), slots=1)).recurrence, TritonRecurrence)
    monkeypatch.setattr(recurrent, "launch", without_history)
    with caplog.at_level(logging.WARNING):
        assert isinstance(stored.load(load_target(kernels(), slots=1)).recurrence, ReferenceRecurrence)
    assert "The portable recurrent state failed its check" in caplog.text


@pytest.mark.gpu(real=True)
@pytest.mark.parametrize("backend_name", ["tuned", "portable"])
@pytest.mark.parametrize("make", [EXL2, EXL3], ids=["exl2", "exl3"])
@pytest.mark.parametrize("value_heads", [16, 48])
def test_real_sizes_match_the_reference_and_have_no_race(backend_name, make, value_heads):
    backend = triton_backend(backend_name, target())
    layer = RandomLayer(backend, make, RecurrentShape(16, value_heads, 128, 128, 4), 5120, DEVICE)
    check_random_layer(layer, backend, row_counts(backend.direct_rows), repeats=100)


@marked(SLOW_IF_VIRTUAL)
def test_a_cuda_graph_reads_its_slots_and_a_prefill_does_not_wait(tmp_path):
    sample = Sample(tmp_path, REAL, "exl3")
    layer, x = load(sample, "tuned"), sample.inputs(302).to(DEVICE).half()
    given, results, step = x[300:].clone(), torch.zeros_like(x[:2]), state_step([(0, 0)] * 2, [], x)
    replay = recorder_for(DEVICE).capture(lambda: results.copy_(layer(layer.entry.start(given), step).values()[0]))
    prefill = state_step([], [(0, 1, 300)], x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(layer.entry.start(x[:300]), prefill)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    fill(step, Run(1, 2, 300, recorded=range(1)))
    replay()
    torch.testing.assert_close(results.float().cpu(), sample.expected(x.float().cpu())[300:], atol=0.01, rtol=0)

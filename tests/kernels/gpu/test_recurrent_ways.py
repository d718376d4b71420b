"""The delta-net's split states, and its steps whose prefills are read on the device."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks.ahead_of_time import target_of
from kodkod.engine.runner.graphs import recorder_for
from kodkod.kernels.checks.random_weights import mixed, trellis
from kodkod.kernels.checks.recurrent import RandomLayer, check_random_layer
from kodkod.kernels.choice.chooser import Chooser
from kodkod.kernels.gpu import recurrent
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.gpu.recurrent import TritonRecurrence
from kodkod.kernels.ops.recurrent import RecurrentShape, RecurrentWeights, Run, state_step
from kodkod.kernels.reference.recurrent import ReferenceRecurrence
from tests.kernels.device import DEVICE, SLOW_IF_VIRTUAL, WIDE, marked, slow_if_virtual, target, unlaunched

SMALL, ODD, REAL = RecurrentShape(1, 2, 16, 16, 4), RecurrentShape(2, 4, 24, 40, 3), RecurrentShape(1, 2, 128, 128, 4)


def weights_of(shape, device):
    generator = torch.Generator().manual_seed(0)
    filters, rates, offsets, norm = (
        torch.randn(size, generator=generator).to(device)
        for size in ((shape.taps, shape.channels), shape.value_heads, shape.value_heads, shape.value_dim)
    )
    return RecurrentWeights(shape, filters / 2, -rates.abs() / 8, offsets, 1 + norm / 4, 1e-6)


def inputs_of(shape, rows, seed, device=DEVICE):
    generator, widths = torch.Generator().manual_seed(seed), (shape.channels, shape.width, *[shape.value_heads] * 2)
    return [torch.randn(rows, width, generator=generator).half().to(device) for width in widths]


def assert_same(got, expected, layer, reference):
    torch.testing.assert_close(got, expected, atol=0.02, rtol=0.01)
    torch.testing.assert_close(layer.states, reference.states, atol=0.003, rtol=0)
    assert torch.equal(layer.history, reference.history)
    torch.testing.assert_close(layer.records, reference.records, atol=0.003, rtol=0)


@marked(WIDE)
@pytest.mark.parametrize("shape", [SMALL, slow_if_virtual(ODD), slow_if_virtual(REAL)])
def test_split_states_match_the_reference(shape):
    weights = weights_of(shape, DEVICE)
    layer, reference = TritonRecurrence(weights, 4, split=True), ReferenceRecurrence(weights, 4, torch.float16)
    for each in (layer, reference):
        each.allocate_records(8)
    steps = [
        [(0, 1)],
        [Run(1, 1, 1, recorded=range(5), snapshot=(2, 4)), (0, 0)],  # a draft longer than the convolution
        [(4, 0), (4, 0), Run(1, 1, 6, range(4), range(5, 7)), Run(4, 2, 5, range(2, 3))],
        [(2, 2), Run(1, 3, 8, range(5, 6))],
    ]
    for seed, decodes in enumerate(steps):
        step = state_step(decodes, [], layer.states)
        inputs = inputs_of(shape, step.decodes, seed)
        assert_same(layer(*inputs, step), reference(*inputs, step), layer, reference)


@marked(WIDE)
@pytest.mark.parametrize("split", [False, True])
def test_a_slow_decay_is_not_rounded_away_and_a_large_state_saturates(split):
    weights, tokens = weights_of(SMALL, DEVICE), 170
    weights.rates.fill_(-1e-4)
    weights.offsets.zero_()
    layer = TritonRecurrence(weights, 1, split=split)
    layer.allocate_records(15)
    start = torch.randn(layer.states.shape, generator=torch.Generator().manual_seed(0)).half().to(DEVICE)
    layer.states.copy_(start)
    qkv, gate, strength, decay = inputs_of(SMALL, 16, 0)
    idle = qkv, gate, torch.full_like(strength, -100), torch.ones_like(decay)  # whose softplus is 1.3133
    for position in range(0, tokens, 17):
        layer(*idle, state_step([Run(1, 1, position, recorded=range(15))], [], qkv))
        layer(*(x[:1] for x in idle), state_step([Run(1, 1, position + 16, range(15))], [], qkv))
    lost = 1 - float(layer.states.float().norm() / start.float().norm())
    assert lost == pytest.approx(tokens * 1.3133e-4, rel=0.05)
    layer.states.copy_(65504 * start.sign())
    layer(6e4 * qkv[:1].sign(), gate[:1], strength[:1] + 20, decay[:1], state_step([(1, 1)], [], qkv))
    assert layer.states.isfinite().all() and layer.states.abs().max() == 65504


@marked(SLOW_IF_VIRTUAL)
@pytest.mark.parametrize("make", [mixed((4, 1, 32)), partial(trellis, "mul1", 4)], ids=["exl2", "exl3"])
def test_split_states_read_one_product_and_feed_the_next(make):
    backend = replace(triton_backend("portable", target()), recurrence=partial(TritonRecurrence, split=True))
    check_random_layer(RandomLayer(backend, make, REAL, 128, DEVICE), backend, (5,), repeats=1)


@marked(WIDE)
def test_split_states_are_used_only_once_they_pass_their_contest(monkeypatch):
    launched, launch, spoiled = set(), recurrent.launch, False

    def noting(kernel, grid, first, *arguments, **options):
        launched.add(kernel)
        launch(kernel, grid, first, *arguments, **options)
        if spoiled and kernel is recurrent.advance_columns:
            first.mul_(1.1)

    def load():
        return TritonRecurrence(
            weights_of(SMALL, DEVICE), 1, replace(target(), chooser=Chooser(DEVICE, ["split-state"]))
        )

    monkeypatch.setattr(recurrent, "launch", noting)
    layer = load()
    launched.clear()
    layer(*inputs_of(SMALL, 1, 0), state_step([(0, 1)], [], layer.states))
    assert launched == {recurrent.prepare_rows, recurrent.advance_columns}
    spoiled = True
    with pytest.raises(ArithmeticError, match="is off by"):
        load()


@pytest.mark.parametrize("multiprocessors", [82, 128, 132, 170])
def test_the_27bs_states_load_the_multiprocessors_evenly(monkeypatch, multiprocessors):
    shape, cpu, grids = RecurrentShape(16, 48, 128, 128, 4), torch.device("cpu"), {}
    monkeypatch.setattr(recurrent, "launch", lambda kernel, grid, *_, **__: grids.update({kernel: grid}))
    with unlaunched():
        card = replace(target_of(86), multiprocessors=multiprocessors)
        layer = TritonRecurrence(weights_of(shape, cpu), 1, card, split=True)
        layer(*inputs_of(shape, 1, 0, cpu), state_step([(1, 1)], [], layer.states))
    parts, heads, rows = grids[recurrent.advance_columns]
    assert (heads, rows) == (48, 1) and 128 % parts == 0
    assert -(-48 * parts // multiprocessors) <= 1.15 * 48 * parts / multiprocessors


@marked(WIDE)
@pytest.mark.parametrize("capability", [86, slow_if_virtual(75)])
def test_one_graph_serves_any_prompts_that_fit(capability):
    weights, rows = weights_of(SMALL, DEVICE), 56
    layer = TritonRecurrence(weights, 4, replace(target(), capability=capability))
    reference, given = ReferenceRecurrence(weights, 4, torch.float16), inputs_of(SMALL, rows, 0)
    bounds, result = torch.ones(4, dtype=torch.int32, device=DEVICE), torch.empty_like(given[1])
    step = replace(state_step([(0, 0)] * 4, [], bounds), decodes=1, bounds=bounds)
    assert layer.reads_bounds
    replay = recorder_for(DEVICE).capture(lambda: result.copy_(layer(*given, step)))
    steps = [
        ((0, 0), [(0, 1, 17), (0, 2, 1), (0, 3, 33)]),
        ((2, 2), [(1, 4, 2)]),
        ((4, 4), [(3, 3, 16), (1, 1, 39)]),
    ]
    for seed, (decode, prompts) in enumerate(steps):
        spare = [(0, 2, 0)] * (3 - len(prompts))  # whose target must be left alone
        for place, values in zip(step.states, state_step([decode], prompts + spare, bounds).states, strict=True):
            place.copy_(values)
        ends = torch.tensor([1, *(count for *_, count in prompts + spare)]).cumsum(0)
        bounds.copy_(ends)
        for place, x in zip(given, inputs_of(SMALL, rows, seed), strict=True):
            place.copy_(x)
        replay()
        filled = int(ends[-1])
        expected = reference(*(x[:filled] for x in given), state_step([decode], prompts, bounds))
        assert_same(result[:filled], expected, layer, reference)
        assert not result[filled:].any()

"""Mamba-2 and interleaved delta-nets on the Triton kernels, against the reference."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from kodkod.engine.runner.graphs import recorder_for
from kodkod.kernels.checks.random_weights import mixed, random_rows, trellis
from kodkod.kernels.checks.recurrent import RandomLayer, check_random_layer
from kodkod.kernels.choice.chooser import Chooser
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.ops.projection import Identity, Ready
from kodkod.kernels.ops.recurrent import RecurrentShape, Run, state_step
from kodkod.kernels.reference.recurrent import ReferenceRecurrence
from tests.kernels.device import DEVICE, WIDE, target
from tests.vectors import relative_error

pytestmark = WIDE
EXL2, EXL3 = mixed((4, 1, 32)), partial(trellis, "mul1", 4)
# Heads fill no block and take two of a prefill's programs. The second group lies in two of the norm's.
ODD = RecurrentShape(2, 16, 24, 40, 4, mamba=True)
SMALL = RecurrentShape(1, 2, 16, 16, 4, mamba=True)
SLOW = pytest.mark.slow


def layer_of(shape, make=EXL2, name="portable", candidates=()):
    torch.manual_seed(0)
    backend = triton_backend(name, replace(target(), chooser=Chooser(DEVICE, candidates)))
    return RandomLayer(backend, make, shape, 128, DEVICE)


@pytest.mark.parametrize(
    ("shape", "make", "name", "candidates"),
    [
        pytest.param(ODD, EXL2, "portable", (), id="odd"),
        pytest.param(RecurrentShape(2, 4, 128, 64, 4, mamba=True), EXL3, "tuned", (), id="exl3", marks=SLOW),
        pytest.param(RecurrentShape(1, 4, 128, 80, 3, mamba=True), EXL2, "tuned", (), id="exl2", marks=SLOW),
        pytest.param(RecurrentShape(2, 4, 16, 24, 4, interleaved=True), EXL2, "portable", (), id="interleaved"),
        pytest.param(
            RecurrentShape(2, 4, 128, 128, 4, interleaved=True),
            EXL3,
            "portable",
            ("split-state",),
            id="interleaved blocks",
            marks=SLOW,
        ),
    ],
)
def test_prefills_decodes_and_drafts_match_the_reference(shape, make, name, candidates):
    layer = layer_of(shape, make, name, candidates)
    check_random_layer(layer, layer.backend, (3, 2))


@SLOW
@pytest.mark.parametrize(
    "card", [pytest.param(card, marks=pytest.mark.gpu(cards=card, virtual=True)) for card in ("2080ti", "h100", "5090")]
)
def test_other_generations_match_the_reference(card):
    layer = layer_of(RecurrentShape(1, 2, 24, 48, 4, mamba=True))
    check_random_layer(layer, layer.backend, (3, 2))


@SLOW
def test_a_draft_changes_no_bits():
    layer = layer_of(SMALL)
    x = random_rows(6, *SMALL.projected, DEVICE)

    def results(*runs):
        recurrence = layer.backend.recurrence(layer.weights, 1)
        recurrence.allocate_records(4)
        steps = [(Ready((x[run.position :][: 1 + len(run.recorded)],)), state_step([run], [], x)) for run in runs]
        rows = [recurrence.between(*step, Identity()).values()[0] for step in steps]
        return torch.cat(rows).cpu(), recurrence.states.cpu()

    alone, state = results(*(Run(min(at, 1), 1, at) for at in range(4)))
    drafted, after = results(Run(0, 1, 0, recorded=range(4)), Run(1, 1, 3, applied=range(2)))
    assert torch.equal(drafted[[0, 1, 2, 5]], alone) and torch.equal(after, state)


@SLOW
def test_a_captured_prefill_serves_other_prompts():
    layer, x = layer_of(SMALL), random_rows(56, *SMALL.projected, DEVICE)
    own, reference = layer.backend.recurrence(layer.weights, 4), ReferenceRecurrence(layer.weights, 4, torch.float16)
    bounds, result = torch.ones(4, dtype=torch.int32, device=DEVICE), x.new_empty(len(x), SMALL.width)
    step = replace(state_step([(0, 0)] * 4, [], x), decodes=1, bounds=bounds)
    replay = recorder_for(DEVICE).capture(lambda: result.copy_(*own.between(Ready((x,)), step, Identity()).values()))
    for decode, prompts in [((0, 0), [(0, 1, 17), (0, 2, 1), (0, 3, 33)]), ((2, 2), [(1, 4, 2), (3, 3, 16)])]:
        spare = [(0, 2, 0)] * (3 - len(prompts))  # whose target must be left alone
        for place, values in zip(step.states, state_step([decode], prompts + spare, x).states, strict=True):
            place.copy_(values)
        bounds.copy_(ends := torch.tensor([1, *(count for *_, count in prompts + spare)]).cumsum(0))
        replay()
        filled = int(ends[-1])
        (expected,) = reference.between(Ready((x[:filled],)), state_step([decode], prompts, x), Identity()).values()
        assert relative_error(result[:filled].float().cpu(), expected.float().cpu()) < 3e-3
        assert relative_error(own.states.cpu(), reference.states.cpu()) < 3e-3
        assert not result[filled:].any()

"""The gated delta rule on the CPU's own kernels."""

from dataclasses import replace

import pytest
import torch

from kodkod.engine.runner.graphs import Tape
from kodkod.kernels.cpu.jit.recording import Recording
from kodkod.kernels.cpu.recurrent import CpuRecurrence, HeadShape, advance
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.recurrent import Run, state_step
from kodkod.kernels.reference.recurrent import ReferenceRecurrence
from tests.engine.layers.delta_nets import (
    CPU,
    ODD,
    REAL,
    SMALL,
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
from tests.kernels.cpu.isas import every_isa
from tests.kernels.cpu.test_other_processors import assembly


def load(sample):
    layer = sample.stored().load(load_target(Kernels(CPU, "auto"), slots=STORY_SLOTS))
    assert isinstance(layer.recurrence, CpuRecurrence)
    return layer


@every_isa
@pytest.mark.parametrize("shape", [REAL, pytest.param(ODD, marks=pytest.mark.slow)], ids=["real", "odd"])
def test_every_kind_of_step_gives_the_same_bits_and_the_results_of_transformers(tmp_path, isa, shape):
    sample = Sample(tmp_path, shape)
    layer, x = load(sample), sample.inputs(STORY_TOKENS)
    layer = replace(layer, recurrence=CpuRecurrence(layer.recurrence.weights, STORY_SLOTS, isa))
    got, tokens = story(layer, x)
    torch.testing.assert_close(got, sample.expected(x)[tokens], atol=1e-4, rtol=0)
    assert torch.equal(got, run(layer, x, prefills=[(0, 0, STORY_TOKENS)])[tokens])


@pytest.mark.slow
@pytest.mark.parametrize("format", ["exl2", "exl3", "gptq"])
def test_packed_matrices(tmp_path, format):
    sample = Sample(tmp_path, SMALL, format, torch.bfloat16)
    layer, x = load(sample), sample.inputs(STORY_TOKENS)
    got, tokens = story(layer, x)
    expected = sample.expected(x)[tokens]
    assert (got - expected).norm() < 0.02 * expected.norm()  # the products round their inputs
    reference = ReferenceRecurrence(layer.recurrence.weights, STORY_SLOTS, torch.float32)
    inputs = *layer.entry.start(x).values(), state_step([], [(0, 0, STORY_TOKENS)], x)
    torch.testing.assert_close(layer.recurrence(*inputs), reference(*inputs), atol=1e-4, rtol=0)
    assert torch.equal(got, run(layer, x, prefills=[(0, 0, STORY_TOKENS)])[tokens])


def test_threads_do_not_change_the_bits(tmp_path):
    sample, threads = Sample(tmp_path, REAL), torch.get_num_threads()
    layer, x, results = load(sample), sample.inputs(STORY_TOKENS), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(story(layer, x)[0])
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


def test_drafts_change_no_bits(tmp_path):
    sample = Sample(tmp_path, REAL)
    assert_drafts_change_no_bits(load(sample), sample.inputs(13))


def test_a_nan_stays_in_its_sequence(tmp_path):
    sample = Sample(tmp_path, REAL)
    assert_nans_stay_in_their_sequence(load(sample), sample.inputs(9))


def test_extreme_strengths_and_decays(tmp_path):
    recurrence = load(Sample(tmp_path, REAL)).recurrence
    generator = torch.Generator().manual_seed(0)
    recurrence.weights.rates[0] = -3e4
    qkv, gate = (30 * torch.randn(40, width, generator=generator) for width in (REAL.channels, REAL.width))
    levels = torch.tensor([-1e4, -90, -20, -12, -3, 0, 3, 25, 90, 1e4])
    strength, decay = levels[torch.randint(len(levels), (2, 40, 2), generator=generator)]
    inputs = qkv, gate, strength, decay, state_step([], [(0, 1, 40)], qkv)
    expected = ReferenceRecurrence(recurrence.weights, 1, torch.float32)(*inputs)
    torch.testing.assert_close(recurrence(*inputs), expected, atol=2e-3, rtol=1e-3)


def test_a_decode_step_replays_with_no_torch_operation(tmp_path):
    sample = Sample(tmp_path, REAL)
    layer, x, recording = load(sample), sample.inputs(4), Recording()
    given, step, tape = x[:2].clone(), state_step([(0, 0)] * 2, [], x), Tape(recording.cut)
    with recording.active(), tape:
        (result,) = layer(layer.entry.start(given), step).values()
    (program,) = recording.cut()
    assert tape._steps == []
    for decodes, tokens in [([Run(0, 1, recorded=range(1))], [0, 1]), ([Run(1, 2, 2, range(1)), (1, 0)], [2, 1])]:
        fill(step, *decodes)
        given.copy_(x[tokens])
        program()
        torch.testing.assert_close(result, sample.expected(x)[tokens], atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "triple", "processor", "instruction"),
    [("avx2", "x86_64-linux-gnu", "haswell", "vfmadd231ps"), ("neon-dot", "aarch64-linux-gnu", "neoverse-n1", "fmla")],
)
def test_other_processors_use_vectors_and_call_no_library(name, triple, processor, instruction):
    code = assembly(advance, {"head": HeadShape(128, 128, 4)}, name, triple, processor)
    assert instruction in code
    assert not [line for line in code.splitlines() if line.startswith(("\tcall", "\tbl\t"))]

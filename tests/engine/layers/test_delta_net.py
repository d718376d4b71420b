"""The gated delta-net layer on the reference kernels: against transformers, in graphs, in shares, from bad files."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.formats.registry import find_linear
from kodkod.engine.layers.interface import Workload
from kodkod.engine.runner.graphs import CpuRecorder
from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.costs import Costs
from kodkod.kernels.ops.recurrent import RecurrentShape, Run, state_step
from kodkod.kernels.reference.dequantize import dequantize
from kodkod.kernels.reference.recurrent import dithered
from tests import tiny
from tests.cases import crossed
from tests.engine.layers.delta_nets import (
    CPU,
    FORMATS,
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
from tests.engine.loading.test_footprint import Peak, held_bytes
from tests.engine.parallel.threads import ThreadCollectives
from tests.kernels.device import DEVICE, unlaunched, wide


def load(sample, slots=STORY_SLOTS):
    return sample.stored().load(load_target(Kernels(CPU, "reference"), slots=slots))


@pytest.mark.parametrize(
    ("shape", "format", "plain"),
    [
        *((SMALL, format, torch.float16) for format in FORMATS),
        (ODD, "dense", torch.bfloat16),
        (REAL, "exl3", torch.float32),
    ],
)
def test_every_kind_of_step_gives_the_results_of_transformers(tmp_path, shape, format, plain):
    sample = Sample(tmp_path, shape, format, plain)
    x = sample.inputs(STORY_TOKENS)
    got, tokens = story(load(sample), x)
    torch.testing.assert_close(got, sample.expected(x)[tokens], atol=1e-4, rtol=0)


def test_a_token_has_the_same_bits_in_every_kind_of_step(tmp_path):
    sample = Sample(tmp_path)
    layer, x = load(sample), sample.inputs(STORY_TOKENS)
    got, tokens = story(layer, x)
    assert torch.equal(got, run(layer, x, prefills=[(0, 0, STORY_TOKENS)])[tokens])


def test_drafts_change_no_bits(tmp_path):
    sample = Sample(tmp_path)
    assert_drafts_change_no_bits(load(sample), sample.inputs(13))


def test_a_nan_stays_in_its_sequence(tmp_path):
    sample = Sample(tmp_path)
    assert_nans_stay_in_their_sequence(load(sample), sample.inputs(9))


@pytest.mark.parametrize("prefilled", [False, True])
def test_a_recorded_step_reads_its_slots_from_the_tensors(tmp_path, prefilled):
    sample = Sample(tmp_path)
    layer, x = load(sample), sample.inputs(9)
    step = state_step([(0, 0)], [(0, 0, 2)], x) if prefilled else state_step([(0, 0)] * 3, [], x)
    given, results = torch.zeros_like(x[:3]), torch.zeros_like(x[:3])
    layer.recurrence.allocate_records(4)
    replay = CpuRecorder().capture(lambda: results.copy_(layer(layer.entry.start(given), step).values()[0]))
    if prefilled:
        moves = [
            ([(0, 1)], [(0, 2, 2)], [0, 0, 1]),
            ([(1, 1)], [(2, 3, 2)], [1, 2, 3]),
            ([(3, 0)], [(1, 0, 2)], [4, 2, 3]),
        ]
    else:
        moves = [
            ([Run(0, 1, 0, recorded=range(2))], [], [0, 1, 2]),
            ([Run(1, 2, 3, range(2), range(2, 3)), (1, 0)], [], [3, 4, 1]),
            ([Run(2, 0, 5, range(2, 3)), (2, 0), (0, 0)], [], [5, 4, 0]),
        ]
    for decodes, prefills, tokens in moves:
        fill(step, *decodes, prefills=prefills)
        given.copy_(x[tokens])
        replay()
        torch.testing.assert_close(results, sample.expected(x)[tokens], atol=1e-4, rtol=0)


@pytest.mark.parametrize("choice", ["reference", *(pytest.param(c, marks=pytest.mark.slow) for c in ("auto", "tuned"))])
def test_the_footprint_covers_what_is_held_and_what_a_step_needs(tmp_path, request, choice):
    if choice == "tuned":
        request.addfinalizer((stack := contextlib.ExitStack()).close)
        stack.enter_context(unlaunched())
    sample, kernels = Sample(tmp_path, REAL), Kernels(CPU, choice)
    layer, footprint = (
        sample.stored().load(load_target(kernels, slots=3)),
        sample.stored().footprint(Workload(kernels.costs, 200, 1)),
    )
    assert sum(x.nbytes for x in layer.recurrence.records) == footprint.record
    assert layer.recurrence.states.nbytes + layer.recurrence.history.nbytes == 3 * footprint.state
    assert held_bytes(layer) == pytest.approx(footprint.weights + 3 * footprint.state + footprint.record, rel=0.01)
    x = sample.inputs(200).to(kernels.device, kernels.dtype)
    with Peak() as peak:
        layer(layer.entry.start(x), state_step([(0, 1)], [(0, 2, 199)], x))
    assert footprint.scratch / 2 < peak.bytes <= footprint.scratch


def shared_story(sample, split, choice, x, story=story):
    barrier, turn, table = threading.Barrier(len(split)), threading.Lock(), [None] * len(split)
    collectives = [ThreadCollectives(rank, table, barrier, turn) for rank in range(len(split))]
    kernels = partial(Kernels, DEVICE if choice == "portable" else CPU, choice, self_check=False)
    layers = [
        sample.stored(each.rank, split).load(load_target(kernels(), each, slots=STORY_SLOTS)) for each in collectives
    ]

    def in_turn(layer):
        with turn:
            try:
                return story(layer, x)
            except BaseException:
                barrier.abort()
                raise

    with ThreadPoolExecutor(len(split)) as pool:
        return list(pool.map(in_turn, layers))


SHARES = [
    (RecurrentShape(3, 6, 16, 32, 4), (1, 1)),
    (RecurrentShape(3, 3, 128, 128, 4), (1, 4)),
    (RecurrentShape(2, 4, 48, 32, 4), (1, 4, 2)),  # more ranks than key heads
]


@pytest.mark.parametrize(("format", "share"), crossed(FORMATS, SHARES), ids=str)
def test_shares_add_up_to_the_whole(tmp_path, format, share):
    shape, split = share
    sample = Sample(tmp_path, shape, format)
    x = sample.inputs(STORY_TOKENS)
    expected = sample.expected(x)
    for got, tokens in shared_story(sample, split, "reference", x):
        torch.testing.assert_close(got, expected[tokens], atol=1e-4, rtol=0)
    whole = sample.stored().footprint(Workload(Costs(), 8, 1))
    shares = [sample.stored(rank, split).footprint(Workload(Costs(), 8, 1)) for rank in range(len(split))]
    assert sum(share.state for share in shares) == whole.state
    assert shape.key_dim < 128 or sum(share.weights for share in shares) < 1.02 * whole.weights


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choice", "format", "share"),
    [
        ("auto", "exl3", 0),
        ("auto", "exl3", 1),
        ("auto", "exl2", 2),
        wide("portable", "exl3", 0),
        wide("portable", "exl2", 1),
    ],
)
def test_shares_add_up_on_the_other_kernels(tmp_path, choice, format, share):
    shape, split = SHARES[share]
    sample = Sample(tmp_path, shape, format)
    x = sample.inputs(4)

    def short(layer, x):
        return torch.cat([run(layer, x[:3], prefills=[(0, 1, 3)]), run(layer, x[3:], [(1, 1)])])

    got, expected = shared_story(sample, split, choice, x, short)[0], sample.expected(x)
    assert (got - expected).norm() < (0.02 if choice == "auto" else 0.003) * expected.norm()


def test_too_many_ranks_are_refused(tmp_path):
    with pytest.raises(KodkodError, match="cannot be shared between 5 devices, since it has only 4"):
        Sample(tmp_path).stored(0, (1,) * 5)


QUANTIZED = tiny._exl3_linear(128, 4, torch.ones(4), torch.Generator())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"A_log": tiny.ABSENT}, "lacks the tensor 'layer.A_log'"),
        ({"dt_bias": torch.zeros(5)}, r"its dt_bias has shape \[5\] where \[4\] is expected"),
        ({"A_log": torch.zeros(4, dtype=torch.int32)}, "its A_log holds torch.int32"),
        ({"conv1d.weight": torch.zeros(192, 1, 3)}, r"its conv1d.weight has shape \[192, 1, 3\] where \[192, 1, 4\]"),
        ({"conv1d.bias": torch.zeros(192)}, "layer.conv1d has a bias"),
        ({"norm.weight": torch.zeros(16)}, r"layer.norm.weight.* implies floats of shape \[32\]"),
        ({"in_proj_b.weight": torch.zeros(2, 128)}, r"layer.in_proj_b .* has shape \[2, 128\]"),
    ],
)
def test_bad_tensors_are_named(tmp_path, changes, message):
    sample = Sample(tmp_path)
    tiny.edit_tensors(tmp_path, {f"layer.{name}": x for name, x in changes.items()})
    with pytest.raises(KodkodError, match=message):
        sample.stored()


@pytest.mark.parametrize("shape", [SMALL._replace(value_heads=3), SMALL._replace(taps=1)])
def test_impossible_sizes_are_refused(tmp_path, shape):
    with pytest.raises(KodkodError, match="must be a multiple of the key heads, and the convolution at least 2 long"):
        Sample(tmp_path, shape).stored()


def test_dithering_gives_fp16_values_and_keeps_a_slow_decay():
    start = torch.randn(3, 2000, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1e-4], [1.0], [1e4]])
    state, kept = start.half().float(), 1 - 1e-4
    assert torch.equal((state * kept).half(), state.half())  # rounding to the nearest would forget nothing
    for position in range(5000):
        state = dithered(state * kept, position)
    assert torch.equal(state.half().float(), state)
    assert ((state - start * kept**5000).norm(dim=1) < 0.01 * start.norm(dim=1)).all()


def test_quantized_decays_are_decoded(tmp_path):
    sample = Sample(tmp_path)
    tiny.edit_tensors(tmp_path, {f"layer.in_proj_a.{name}": x for name, x in QUANTIZED.items()})
    linear = find_linear(Checkpoint(tmp_path), "layer.in_proj_a", sample.hidden, SMALL.value_heads)
    sample.tensors["in_proj_a.weight"], x = dequantize(linear.read(CPU)), sample.inputs(9)
    torch.testing.assert_close(run(load(sample), x, prefills=[(0, 1, 9)]), sample.expected(x), atol=1e-4, rtol=0)

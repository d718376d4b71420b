"""Tuned products that overlap with the launch before them."""

import contextlib
import dataclasses
import re
from functools import partial
from unittest import mock

import pytest
import torch

from benchmarks.ahead_of_time import target_of
from benchmarks.kernel_costs import measure
from kodkod.engine.batch import Batch
from kodkod.engine.loading.loader import load_model
from kodkod.kernels.checks import dense
from kodkod.kernels.checks.random_weights import mixed, trellis
from kodkod.kernels.checks.recurrent import RandomLayer, check_random_layer
from kodkod.kernels.choice.chooser import PIN_VARIABLE, Chooser
from kodkod.kernels.choice.overlap import DEPENDENT_LAUNCH, PREFETCH, Overlap
from kodkod.kernels.gpu.backend import packed_matrices, triton_backend
from kodkod.kernels.gpu.fusion.epilogue import epilogue_rows
from kodkod.kernels.gpu.linear import PackedProjection
from kodkod.kernels.gpu.recurrent import TritonRecurrence
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.kernels.gpu.tuned.grouped import grouped_matmul
from kodkod.kernels.ops.recurrent import RecurrentShape
from kodkod.kernels.ops.weights import moved
from kodkod.protocol.types import PAGE_SIZE, LoadOptions
from tests.kernels.compiling.test_ahead_of_time import CEILINGS
from tests.kernels.device import DEVICE, target
from tests.kernels.gpu.test_layers import EXL2, GPTQ, MCG, MUL1, layer
from tests.vectors import VECTORS
from tests.virtual_gpu.faults import Hazard, planted

pytestmark = pytest.mark.wide
WAYS = {"2080ti": PREFETCH, "3090": PREFETCH, "h100": DEPENDENT_LAUNCH, "5090": DEPENDENT_LAUNCH}


def on(card, *values, slow=False):
    marks = [pytest.mark.gpu(cards=card, virtual=True), *[pytest.mark.slow] * slow]
    return pytest.param(WAYS[card], *values, marks=marks)


def backend(way, others=()):
    card = dataclasses.replace(target(), chooser=Chooser(DEVICE, others))
    card.overlap.way = way
    return dataclasses.replace(triton_backend("tuned", card), recurrence=partial(TritonRecurrence, target=card))


def check_layer(way, make, rows, others=()):
    torch.manual_seed(0)
    dense.check_layer(backend(way, others), layer(make), DEVICE, [rows], repeats=1)


@contextlib.contextmanager
def edited(kernel, pattern, replacement):
    from tests.virtual_gpu.cuda import driver

    def read(facts, original=driver.read_ptx):
        return re.sub(pattern, replacement, original(facts)) if facts.name == kernel.fn.__name__ else original(facts)

    kernel.device_caches.clear()
    try:
        with mock.patch.object(driver, "read_ptx", read):
            yield
    finally:
        kernel.device_caches.clear()


@pytest.mark.parametrize(
    ("way", "make", "rows"),
    [
        *(on(card, make, 2) for card, make in (("h100", GPTQ), ("3090", GPTQ), ("3090", MUL1))),
        on("5090", MUL1, 2, slow=True),
        *(on(card, make, 19, slow=True) for card, make in (("5090", EXL2), ("h100", MCG), ("2080ti", EXL2))),
    ],
)
def test_a_layer(way, make, rows):
    check_layer(way, make, rows)


@pytest.mark.parametrize("way", [on("h100", slow=True), on("3090", slow=True)])
def test_with_the_other_candidates_of_a_decode_step(way):
    from tests.virtual_gpu.cuda.driver import launched

    others, before = ["equal-spans", "fused-attention", "split-state"], launched.copy()
    check_layer(way, GPTQ, 2, others)
    chosen = backend(way, others)
    check_random_layer(RandomLayer(chosen, GPTQ, RecurrentShape(1, 2, 128, 128, 4), 128, DEVICE), chosen, (2,), 1)
    assert {"fused_decode", "advance_columns"} <= set(launched - before)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [90, 120])
def test_a_dependent_launch_stays_under_the_ceilings(capability):
    card = dataclasses.replace(target_of(capability), overlap=Overlap())
    card.overlap.way = DEPENDENT_LAUNCH
    for name, cost in measure([name for name in CEILINGS if name.startswith("exl")], card).items():
        assert (cost.spill_bytes, cost.late_loads) == (0, 0), name
        assert cost.registers <= 128 and cost.instructions_per_weight <= CEILINGS[name], name


@pytest.mark.gpu(cards="h100", virtual=True)
@pytest.mark.parametrize(
    ("pattern", "replacement", "problem"),
    [(r"griddepcontrol\.wait\s*;", "", "early"), (r"ld\.global\.v4\.b32", "ld.global.nc.v4.b32", "stale")],
)
def test_a_product_needs_its_wait_and_its_coherent_loads(pattern, replacement, problem):
    with edited(grouped_matmul, pattern, replacement), planted(), pytest.raises(Hazard, match=f"{problem} in grouped"):
        check_layer(DEPENDENT_LAUNCH, GPTQ, 2)


@pytest.mark.gpu(cards="3090", virtual=True)
@pytest.mark.parametrize("way", [PREFETCH, "standard"])
@pytest.mark.parametrize(
    "makers",
    [[mixed((8, 0.2, 32), (4, 1, 32)), mixed((4, 1, 32))], [lambda *shape: trellis("mul1", 4, *shape)] * 2],
    ids=["exl2", "exl3"],
)
def test_what_is_prefetched_is_what_the_first_programs_read_first(way, makers):
    """Each prefetch is turned into a store, and decoding shows which trips it spoiled. Five multiprocessors hold ten
    programs: both splits of four strips, which are 1,024 rows each."""
    torch.manual_seed(0)
    card, weights = Target(86, 5), [moved(make(2048, 128), DEVICE) for make in makers]
    matrices = packed_matrices(weights, card, tuned=True)
    card.overlap.way = way

    def decoded():
        out = torch.empty(2, 128, 2048, dtype=torch.float16, device=DEVICE)
        for index in range(2):
            matrices.expand(index, 0, out[index])
        return out.view(4, 64, 32, 64).cpu()

    before = decoded()
    with edited(epilogue_rows, r"prefetch\.global\.L2 (\[.*?\]);", r"st.global.b32 \1, 0x12345678;"):
        PackedProjection(weights, matrices, card).start(torch.zeros(2, 2048).half().to(DEVICE))
    spoiled = (decoded() != before).any(3).any(1)
    # 16 KB are 8 trips at 4 bits, and 4 at the 8 bits with which the first EXL2 matrix starts.
    expected = (torch.arange(32) % 16 < 8).repeat(4, 1)
    expected[:2, 4:8] = makers[0] is makers[1]
    assert torch.equal(spoiled, expected & (way == PREFETCH))


@pytest.mark.parametrize("way", [on("h100", slow=True), on("3090", slow=True)])
def test_a_load_takes_the_pinned_way_and_gives_the_same_bits(way, monkeypatch):
    monkeypatch.setenv(PIN_VARIABLE, way)
    options = LoadOptions(VECTORS / "exl2" / "tiny-llama", 64, 64, chunk_size=4, max_batch_size=2, devices=("cuda:0",))
    (segment,) = load_model(options).segments
    overlap, row = segment.blocks[0].mlp.kernels.overlap, torch.arange(2, dtype=torch.int32, device=DEVICE)
    assert overlap.way == way
    batch = Batch(row + 7, dense.synthetic_step(2, 0, PAGE_SIZE, DEVICE), row)
    overlapped, overlap.way = segment(None, batch), "standard"
    assert torch.equal(overlapped, segment(None, batch))


def test_a_way_that_changes_a_result_fails_its_check():
    overlap = Overlap()
    overlap.offer(PREFETCH, 1, "a shape")
    with pytest.raises(ArithmeticError):
        overlap.choose(Chooser(torch.device("cpu"), [PREFETCH]), lambda: [torch.tensor(float(overlap.way == PREFETCH))])
    assert overlap.way == "standard"

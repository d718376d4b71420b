"""The Triton backends' experts, against float64 arithmetic on the dequantized weights."""

import dataclasses
import itertools
import math
import random
import weakref
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

from benchmarks.tracing import TorchLaunches
from kodkod.errors import KodkodError
from kodkod.kernels.checks.experts import CLAMPED, RELU2, checked_experts, random_experts, sigmoid_routing, unquantized
from kodkod.kernels.checks.random_weights import mixed, trellis
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.gpu.experts import triton_experts
from kodkod.kernels.gpu.fusion.expert_stacks import Stacker
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.kernels.ops.expert_costs import most_blocks, scratch_bytes, variant_rows
from kodkod.kernels.ops.experts import Routing
from kodkod.kernels.ops.tuning import Tuning
from kodkod.kernels.reference.dequantize import dequantize
from tests.kernels.device import DEVICE, SLOW_IF_VIRTUAL, WIDE, marked, slow_if_virtual, target

pytestmark = WIDE
EXL2, GPTQ = mixed((6, 0.2, 32), (3, 1, 64)), mixed((4, 1, 32), zero_offset=1)
MUL1, MCG = partial(trellis, "mul1", 3), partial(trellis, "mcg", 4)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def launched(monkeypatch):
    """The kernels' names, in place of their launches."""
    names = []
    monkeypatch.setattr(JITFunction, "run", lambda self, *_, **__: names.append(self.fn.__name__))
    return names


def in_turn(*makes):
    turns = itertools.cycle(makes)
    return lambda depth, width: next(turns)(depth, width)


def exact(routing, experts, x, scores):
    plain = [
        [(m if isinstance(m, torch.Tensor) else dequantize(m)).cpu().double() for m in e.matrices] for e in experts
    ]
    out = torch.zeros(x.shape, dtype=torch.float64)
    for total, row, own in zip(out, x.cpu().double(), scores.tolist(), strict=True):
        chosen = sorted(range(routing.total), key=lambda index: -own[index])[: routing.active]
        counted = [own[index] for index in chosen] if routing.normalised else own
        for index in set(chosen) & set(routing.held):
            gate, up, down = plain[index - routing.held.start]
            weight = math.exp(own[index] - max(own)) / sum(math.exp(score - max(own)) for score in counted)
            total += weight * down @ (F.silu(gate @ row) * (up @ row))
    return out


def assert_close(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, torch.float16)
    assert ((got.cpu() - expected).norm(dim=1) <= 4e-3 * expected.norm(dim=1)).all()


def inputs(routing, rows, hidden):
    return (torch.randn(rows, width).half().to(DEVICE) for width in (hidden, routing.total))


def check(make, routing, hidden, inner, counts, *, tuned=True, card=None, one_order=True):
    experts = random_experts(make, len(routing.held), hidden, inner, DEVICE, one_order=one_order)
    layer = triton_experts(routing, experts, card or target(), tuned=tuned)
    for rows in counts:
        x, scores = inputs(routing, rows, hidden)
        scores[:, routing.held[-1]] += 4  # its list takes several blocks
        assert_close(layer(x, scores), exact(routing, experts, x, scores))


def test_a_lone_row_through_both_fused_epilogues():
    check(GPTQ, Routing(3, 2, True, range(2, 3)), 64, 64, [1])


@pytest.mark.parametrize("normalised", [True, slow_if_virtual(False)])
def test_ties_signs_and_rows_that_are_not_numbers(normalised):
    routing = Routing(5, 3, normalised, range(1, 4))
    experts = random_experts(unquantized, 3, 24, 8, DEVICE)
    table = [
        [-0.0, -0.0, -0.0, 0.0, 0.0],
        [-3.0, -2.5, -2.0, -1.0, -math.inf],
        [60000.0, 60000.0, 1.0, -60000.0, 60000.0],
        [math.nan] * 5,
    ]
    scores = F.pad(torch.tensor(table), (0, 1), value=9).half().to(DEVICE)[:, :5]
    x = torch.randn(4, 24).half().to(DEVICE)
    got = triton_experts(routing, experts, target(), tuned=True)(x, scores)
    assert_close(got[:3], exact(routing, experts, x[:3], scores[:3]))


FORMATS = {
    "exl2": (EXL2, 96, 160, True),
    "gptq with an order for each": (GPTQ, 64, 96, False),
    "exl3 mul1": (MUL1, 128, 96, True),
    "exl3 mcg": (MCG, 100, 128, True),
    "fp16": (unquantized, 72, 40, True),
}


@pytest.mark.parametrize(
    ("name", "tuned"),
    [slow_if_virtual(name, True) for name in FORMATS] + [slow_if_virtual(n, False) for n in ("exl2", "exl3 mcg")],
)
def test_every_size_of_block(name, tuned):
    """The larger steps give one expert more picks than a block of 16, and then of 32, holds."""
    make, hidden, inner, one_order = FORMATS[name]
    check(make, Routing(2, 1, False, range(2)), hidden, inner, [1, 4, 18, 35], tuned=tuned, one_order=one_order)


UNEVEN = {
    "exl2": lambda: in_turn(EXL2, mixed((4, 1, 32)), mixed((8, 0.5, 32), (2, 1, 32)), mixed((5, 1, 128))),
    "exl3": lambda: in_turn(*(partial(trellis, "mul1", rate) for rate in (2.5, 4, 4, 4))),
    "a format for each projection": lambda: in_turn(MUL1, MUL1, GPTQ),
}


@pytest.mark.parametrize(
    ("name", "tuned"), [*(slow_if_virtual(name, True) for name in UNEVEN), slow_if_virtual("exl3", False)]
)
def test_experts_that_are_packed_differently(name, tuned):
    check(UNEVEN[name](), Routing(2, 2, True, range(2)), 128, 64, [2], tuned=tuned)


@pytest.mark.parametrize("tuning", [slow_if_virtual(Tuning(matmul_warps=4, fuse_tails=False))])
def test_turing_without_fused_epilogues(tuning):
    check(GPTQ, Routing(4, 3, True, range(3, 4)), 64, 64, [1, 2], card=Target(75, 68, tuning))


@pytest.mark.parametrize("tuned", [slow_if_virtual(True), slow_if_virtual(False)])
@pytest.mark.parametrize(("hidden", "inner"), [(1088, 64), (64, 320)])
def test_a_depth_in_several_splits(tuned, hidden, inner):
    check(GPTQ, Routing(2, 2, True, range(1)), hidden, inner, [1], tuned=tuned)


@marked(SLOW_IF_VIRTUAL)
def test_the_order_of_programs_changes_no_bit():
    routing = Routing(8, 2, True, range(1, 3))
    layer = triton_experts(routing, random_experts(GPTQ, 2, 64, 64, DEVICE), target(), tuned=True)
    x, scores = inputs(routing, 11, 64)
    scores[:, 1] += 4
    expected = [layer(x[:rows], scores[:rows]) for rows in (11, 1)]
    for wanted in expected:
        assert wanted.any() and torch.equal(layer(x[: len(wanted)], scores[: len(wanted)]), wanted)


@pytest.mark.slow
def test_an_expert_beyond_32_bit_offsets(monkeypatch):
    """The experts lie 2^30 words apart."""
    take = Stacker.take

    def spread(self, codes, *, tabled):
        stack, gap = take(self, codes, tabled=tabled), 1 << 30
        words, size = stack.parts[0], stack.sizes[0]
        far = words.new_empty(2 * gap + size)
        far.as_strided((3, size), (gap, 1)).copy_(words.view(3, size))
        return stack._replace(parts=(far, *stack.parts[1:]), sizes=(gap, *stack.sizes[1:]))

    monkeypatch.setattr(Stacker, "take", spread)
    check(GPTQ, Routing(3, 1, True, range(3)), 64, 64, [1])


@pytest.mark.parametrize(("make", "expected"), [(GPTQ, [3, 4, 5]), (unquantized, [5, 5, 5])])
@pytest.mark.parametrize("total", [4, 64])
def test_launches_do_not_depend_on_the_number_of_experts(make, expected, total, launched):
    routing, counts = Routing(total, 2, True, range(total)), []
    layer = triton_experts(routing, random_experts(make, total, 64, 64, DEVICE), target(), tuned=True)
    for rows in (1, 24, 2048):
        x, scores = inputs(routing, rows, 64)
        launched.clear()
        with TorchLaunches() as others:
            layer(x, scores)
        counts.append(len(launched) + others.count)
    assert counts == expected


class Peak(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.most, self._live = 0, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self._live.add(result.untyped_storage())
            self.most = max(self.most, sum(storage.nbytes() for storage in self._live))
        return result


@pytest.mark.parametrize("routing", [Routing(8, 2, True, range(1)), Routing(128, 8, True, range(1))])
def test_scratch_bytes_bounds_what_a_step_allocates(routing, launched):
    for tuned in (True, False):
        layer = triton_experts(routing, random_experts(MUL1, 1, 1024, 384, DEVICE), target(), tuned=tuned)
        most = 0
        for rows in (1, 8, 32, 64, 256, 257, 2048):
            x, scores = (torch.empty(rows, n, dtype=torch.float16, device=DEVICE) for n in (1024, routing.total))
            with Peak() as peak:
                layer(x, scores)
            most = max(most, peak.most)
            assert most <= scratch_bytes(routing, 1024, 384, rows)
        assert most > 0.9 * scratch_bytes(routing, 1024, 384, 2048)


def test_no_choice_of_experts_needs_more_blocks_than_a_launch_has():
    source = random.Random(0)
    for _ in range(500):
        total, rows, block = source.randint(1, 12), source.randint(2, 40), source.choice([4, 8, 16])
        routing = Routing(total, source.randint(1, total), True, range(source.randrange(total), total))
        lengths = Counter(index for _ in range(rows) for index in source.sample(range(total), routing.active))
        assert sum(math.ceil(lengths[index] / block) for index in routing.held) <= most_blocks(routing, rows, block)


@marked(SLOW_IF_VIRTUAL)
@pytest.mark.parametrize(
    ("make", "routing", "design"),
    [
        (GPTQ, sigmoid_routing(6, 3, range(1, 5), (3, 2)), RELU2),
        (in_turn(GPTQ, unquantized, GPTQ), Routing(3, 2, False, range(1, 3), scales=(1.0, 2.0, 3.0)), CLAMPED),
    ],
)
def test_other_kinds_of_experts_pass_the_self_check_under_every_load(make, routing, design):
    experts = random_experts(make, len(routing.held), 64, 96, DEVICE, design=design)
    checked_experts(triton_backend("tuned", target()), routing, experts, DEVICE)


def test_no_rows_and_no_experts():
    routing = Routing(2, 1, True, range(1))
    layer = triton_experts(routing, random_experts(unquantized, 1, 8, 8, DEVICE), target(), tuned=True)
    assert layer(*inputs(routing, 0, 8)).shape == (0, 8)
    nothing = triton_experts(dataclasses.replace(routing, held=range(0)), [], target(), tuned=True)
    assert nothing(*inputs(routing, 2, 8)).tolist() == [[0] * 8] * 2


def test_what_cannot_share_a_launch_is_refused():
    routing = Routing(1, 1, True, range(1))
    with pytest.raises(KodkodError, match=r"one launch .* EXL3 mul1.* EXL3 mcg.*--kernels reference"):
        triton_experts(routing, random_experts(in_turn(MUL1, MCG), 1, 128, 128, DEVICE), target(), tuned=True)


@pytest.mark.gpu(real=True)
@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize("make", [EXL2, MUL1, unquantized])
def test_a_graph_follows_new_scores(make, tuned):
    routing = Routing(32, 8, True, range(4, 32))
    experts = random_experts(make, len(routing.held), 2048, 256, DEVICE)
    layer = triton_experts(routing, experts, target(), tuned=tuned)
    for rows in variant_rows(routing):
        (x, scores), graph = inputs(routing, rows, 2048), torch.cuda.CUDAGraph()
        layer(x, scores)
        with torch.cuda.graph(graph):
            out = layer(x, scores)
        for _ in range(50):
            x.normal_()
            scores.normal_()
            graph.replay()
            assert torch.equal(out, layer(x, scores))
        assert_close(out, exact(routing, experts, x, scores))

"""Weights of the CPU that visit a GPU through the staging."""

import itertools
import logging
from dataclasses import replace
from functools import partial

import pytest
import torch

from kodkod.kernels.checks.experts import CLAMPED, RELU2, random_experts, sigmoid_routing, unquantized
from kodkod.kernels.checks.random_weights import blocks, mixed, trellis
from kodkod.kernels.choice.chooser import Chooser
from kodkod.kernels.cpu.backend import cpu_backend
from kodkod.kernels.cpu.offloaded_experts import OffloadedExperts
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.offload.experts import ExpertVisit
from kodkod.kernels.offload.product import multiply
from kodkod.kernels.offload.staging import Parcel, Staging
from kodkod.kernels.ops.blocks.schemes import SCHEMES
from kodkod.kernels.ops.costs import STREAMED_ROWS
from kodkod.kernels.ops.experts import Routing
from kodkod.kernels.ops.recording.capture import CudaRecorder
from kodkod.kernels.reference.dequantize import dequantize
from kodkod.kernels.reference.experts import ReferenceExperts
from tests.kernels.blocks.schemes import EVERY_SCHEME
from tests.kernels.cpu.isas import every_isa
from tests.kernels.device import DEVICE, WIDE
from tests.vectors import relative_error

pytestmark = WIDE
CPU, SMALL_SLOT = torch.device("cpu"), 96 << 10
virtual = pytest.mark.gpu(virtual=True)

EVERY_WIDTH = mixed((8, 0.1, 32), (6, 0.1, 32), (5, 0.1, 32), (4, 0.2, 64), (3, 0.1, 32), (2, 1, 128))
GPTQ = mixed((4, 1, 32), zero_offset=1)
Q4_K, Q6_K = blocks(SCHEMES["Q4_K"]), blocks(SCHEMES["Q6_K"])


def in_turn(*makers):
    cycle = itertools.cycle(makers)
    return lambda *shape: next(cycle)(*shape)


def helper(*names):
    return Kernels(DEVICE, "portable", self_check=False, chooser=Chooser(DEVICE, names))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def parcels(monkeypatch):
    """The bytes of each parcel that is sent."""
    sizes, sent = [], Staging.sent
    monkeypatch.setattr(Staging, "sent", lambda self, parcel: sizes.append(parcel.nbytes) or sent(self, parcel))
    return sizes


def assert_multiplies(matrices, backend=None):
    layouts = [(backend or cpu_backend()).projection([matrix]).layouts()[0] for matrix in matrices]
    x = torch.randn(len(matrices), 5, matrices[0].in_features).half()
    results = multiply(Staging(DEVICE, SMALL_SLOT), x.to(DEVICE), layouts).cpu()
    for matrix, given, got in zip(matrices, x, results, strict=True):
        expected = given.float() @ dequantize(matrix).T + (0 if matrix.bias is None else matrix.bias)
        assert relative_error(got.float(), expected) < 2e-3


MATRICES = {
    "exl2": lambda: [EVERY_WIDTH(352, 400), mixed((4, 1, 32))(352, 400)],
    "gptq": lambda: [mixed((bits, 1, size), zero_offset=bits % 2)(256, 400) for bits, size in ((3, 16), (8, 128))],
    "q6_k": lambda: [Q6_K(288, 400) for _ in range(2)],
    "mixed formats": lambda: [blocks(SCHEMES["Q4_K"], permuted=True)(288, 400), GPTQ(288, 400), Q4_K(288, 400)],
    "mul1": lambda: [trellis("mul1", rate, 200, 400) for rate in (1, 2.5, 3, 8)],
    "mcg": lambda: [trellis("mcg", rate, 200, 400) for rate in (4, 5)],
    "3inst": lambda: [trellis("3inst", rate, 200, 400) for rate in (2, 6)],
}


@pytest.mark.parametrize("name", MATRICES)
def test_matrices_larger_than_a_slot_arrive_in_blocks(name, parcels):
    assert_multiplies(MATRICES[name]())
    assert len(parcels) > 1


@pytest.mark.slow
@every_isa
def test_panels_of_every_width(isa):
    assert_multiplies([EVERY_WIDTH(352, 40)], cpu_backend(isa))
    assert_multiplies([Q6_K(352, 41), Q6_K(352, 41)], cpu_backend(isa))


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY_SCHEME)
def test_every_scheme_arrives(name):
    assert_multiplies([replace(blocks(EVERY_SCHEME[name])(288, 40), bias=torch.randn(40).half())])


@pytest.mark.parametrize("name", ["standard", "pinned-uploads"])
def test_a_long_prefill_of_mixed_schemes_runs_on_the_gpu(name):
    matrices, x = [Q4_K(256, 64), Q6_K(256, 64)], torch.randn(STREAMED_ROWS, 256)
    product = Kernels(CPU, "auto", helper=helper(name)).projection(matrices).start(x)
    for there, got, matrix in zip(product.outputs, product.values(), matrices, strict=True):
        assert there.device == DEVICE and relative_error(got, x @ dequantize(matrix).T) < 2e-3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_unquantized_matrix_saturates_and_has_its_bias(dtype):
    weight, bias, x = torch.randn(300, 200).to(dtype), torch.randn(300), torch.randn(1, 3, 200).half()
    x[0, 2] = 60000
    layouts = cpu_backend().dense([weight], [bias]).layouts()
    (got,) = multiply(Staging(DEVICE, SMALL_SLOT), x.to(DEVICE), layouts).cpu()
    expected = (x[0].float() @ weight.float().T + bias).clamp(-65504, 65504)
    assert max(map(relative_error, got.float(), expected)) < 2e-3


def test_it_works_where_no_memory_can_be_pinned(monkeypatch, caplog):
    def empty(*size, pin_memory=False, allocate=torch.empty, **options):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return allocate(*size, **options)

    monkeypatch.setattr(torch, "empty", empty)
    with caplog.at_level(logging.INFO):
        assert_multiplies(MATRICES["exl2"]())
    assert "pageable memory" in caplog.text


def counted(work):
    """The host's waits for a stream, the uploads, and those that may run beside other work."""
    from tests.virtual_gpu.cuda import streams

    def totals():
        return torch.tensor([streams.waits.total(), streams.counts["uploads"], streams.counts["overlapping uploads"]])

    before = totals()
    work()
    return (totals() - before).tolist()


@virtual
@pytest.mark.parametrize("make", [mixed((6, 0.2, 32), (3, 1, 32)), partial(trellis, "mul1", 4)], ids=["exl2", "exl3"])
def test_each_upload_but_the_first_overlaps_the_product_before_it(make, record_property):
    matrices, x, found = [make(128, 128) for _ in range(3)], torch.randn(STREAMED_ROWS, 128), {}
    for name in ("standard", "pinned-uploads"):
        projection = Kernels(CPU, "auto", helper=helper(name)).projection(matrices)
        found[name] = counted(partial(projection.visit, x.half().to(DEVICE)))
    record_property("waits, uploads and overlapping uploads", found)
    waits, uploads, overlapping = found["standard"]
    assert waits >= uploads > 3 and overlapping == 0 and found["pinned-uploads"] == [0, 3, 2]


@virtual
def test_the_host_waits_only_for_the_upload_before_last(monkeypatch):
    staging, uploads, awaited = Staging(DEVICE, 64), [], []
    record, synchronize = staging._copies.record_event, torch.cuda.Event.synchronize
    monkeypatch.setattr(staging._copies, "record_event", lambda: uploads.append(record()) or uploads[-1])
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda e: awaited.append(uploads.index(e)) or synchronize(e))
    total = torch.zeros(4, device=DEVICE)
    for number in range(5):
        parcel = Parcel()
        place = parcel.add(torch.full((4,), 10.0**number))
        with staging.sent(parcel) as arrived:
            total += place.within(arrived)
        assert awaited == list(range(number - 1))
    assert total.tolist() == [11111] * 4


EXPERTS = {
    "exl2": lambda: in_turn(mixed((5, 0.3, 32), (3, 1, 32)), mixed((4, 1, 64))),
    "gptq": lambda: GPTQ,
    "q4_k and q6_k": lambda: in_turn(Q4_K, Q4_K, Q6_K),
    "exl3": lambda: in_turn(partial(trellis, "mul1", 4), partial(trellis, "mul1", 2.5)),
    "unquantized": lambda: unquantized,
}


@pytest.mark.parametrize("name", EXPERTS)
def test_chosen_experts_visit_in_groups_and_repeat_to_the_bit(name):
    routing, visitors = Routing(8, 3, name != "gptq", range(8)), []
    experts = random_experts(EXPERTS[name](), 8, 160, 96, CPU, one_order=False)
    layouts = cpu_backend().experts(routing, experts).layouts
    visit = ExpertVisit(routing, lambda expert: visitors.append(expert) or layouts(expert), Staging(DEVICE, 48 << 10))
    x, scores = torch.randn(21, 160).half(), torch.randn(21, 8).half()
    scores[:, [0, 5]] -= 20
    scores[:, 6] += 20
    given, visitors[:] = (x.to(DEVICE), scores.to(DEVICE)), []
    got = visit(*given)
    assert sorted(visitors) == [1, 2, 3, 4, 6, 7]
    expected = ReferenceExperts(routing, experts, torch.float32)(x.float(), scores.float())
    assert max(map(relative_error, got.cpu().float(), expected)) < 3e-3
    assert torch.equal(visit(*given), got)


@pytest.mark.slow
@pytest.mark.parametrize("design", [CLAMPED, RELU2], ids=["clamped", "relu2"])
@pytest.mark.parametrize("make", [GPTQ, unquantized], ids=["gptq", "unquantized"])
def test_any_kind_of_expert_and_routing_passes_its_check_and_visits(make, design, parcels):
    routing, experts = sigmoid_routing(12, 2, range(12), (3, 2)), random_experts(make, 12, 128, 128, CPU, design=design)
    layer = helper("visiting-experts").offloaded_experts(routing, experts, Kernels(CPU, "auto"))
    x, scores = torch.randn(160, 128).half(), torch.randn(160, 12)
    parcels.clear()
    got = layer(x.to(DEVICE), scores.to(DEVICE)).cpu().float()
    assert parcels and relative_error(got, ReferenceExperts(routing, experts, torch.float32)(x.float(), scores)) < 5e-3


@virtual
def test_a_layer_of_experts_makes_the_host_wait_twice(parcels):
    routing = Routing(8, 2, True, range(8))
    layouts = cpu_backend().experts(routing, random_experts(GPTQ, 8, 128, 128, CPU)).layouts
    visit = ExpertVisit(routing, layouts, Staging(DEVICE, 24 << 10))
    given = torch.randn(64, 128).half().to(DEVICE), torch.randn(64, 8).half().to(DEVICE)
    assert counted(partial(visit, *given)) == [2, 1 + 12, 12] and len(parcels) == 12


@pytest.mark.parametrize("whole_layer", [False, True])
def test_experts_visit_from_the_size_of_step_at_which_they_win(whole_layer, parcels):
    routing, experts = Routing(20, 2, True, range(20)), random_experts(GPTQ, 20, 128, 128, CPU)
    x, scores = torch.randn(160, 128).half(), torch.randn(160, 20).half()
    expected = ReferenceExperts(routing, experts, torch.float32)(x.float(), scores.float())
    if whole_layer:
        layer = Kernels(CPU, "auto", helper=helper("visiting-experts")).experts(routing, experts)
        x, scores = x.float(), scores.float()
    else:
        assert isinstance(helper().offloaded_experts(routing, experts, Kernels(CPU, "auto")), OffloadedExperts)
        layer = helper("visiting-experts").offloaded_experts(routing, experts, Kernels(CPU, "auto"))
        x, scores = x.to(DEVICE), scores.to(DEVICE)
    for rows in (159, 160):  # 16 for each expert
        parcels.clear()
        got = layer(x[:rows], scores[:rows])
        assert (got.dtype, got.device, bool(parcels)) == (x.dtype, x.device, rows == 160)
        assert relative_error(got.cpu().float(), expected[:rows]) < 1e-2


def test_a_captured_step_stays_on_the_cpu(parcels):
    routing, experts = Routing(4, 2, True, range(4)), random_experts(GPTQ, 4, 128, 128, CPU)
    layer = helper("visiting-experts").offloaded_experts(routing, experts, Kernels(CPU, "auto"))
    x, scores = (torch.randn(STREAMED_ROWS, width).half().to(DEVICE) for width in (128, 4))
    out = torch.zeros_like(x)
    replay = CudaRecorder(DEVICE).capture(lambda: out.copy_(layer(x, scores)))
    parcels.clear()
    replay()
    assert not parcels and torch.equal(out, layer.at_home(x, scores))


@virtual
@pytest.mark.slow
@pytest.mark.parametrize(("seconds_a_visit", "least_rows"), [(0.2, 640), (9, None)])
def test_the_card_finds_where_visits_begin_to_pay(tmp_path, monkeypatch, caplog, seconds_a_visit, least_rows):
    """The CPU takes a millisecond a row. A contest has 8 of the 20 experts: 64 rows give each 16, and 256 rows 64."""
    from tests.virtual_gpu.cuda.graphs import spend

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    at_home, visit = OffloadedExperts.__call__, ExpertVisit.__call__
    monkeypatch.setattr(OffloadedExperts, "__call__", lambda self, x, s: spend(len(x) / 1000) or at_home(self, x, s))
    monkeypatch.setattr(ExpertVisit, "__call__", lambda *given: spend(seconds_a_visit) or visit(*given))
    kernels = Kernels(DEVICE, "portable", self_check=False, chooser=Chooser(DEVICE))
    routing, experts = Routing(20, 2, True, range(20)), random_experts(GPTQ, 20, 128, 128, CPU)
    layer = kernels.offloaded_experts(routing, experts, Kernels(CPU, "auto"))
    assert getattr(layer, "least_rows", None) == least_rows and not caplog.records

"""The products with FP16 sums and in int8, against ExLlama's layers and against float64 arithmetic."""

import dataclasses
from functools import partial

import pytest
import torch
from triton.runtime.jit import JITFunction

from kodkod.kernels.checks.dense import check_layer
from kodkod.kernels.checks.experts import random_experts, unquantized
from kodkod.kernels.checks.random_weights import LayerWeights, RandomBlock, mixed, trellis
from kodkod.kernels.choice.chooser import Chooser
from kodkod.kernels.choice.lossless import lossless
from kodkod.kernels.gpu.backend import packed_matrices, triton_backend
from kodkod.kernels.gpu.prefill.contest import RowRange
from kodkod.kernels.gpu.prefill.rows import largest_weight, rounded_rows, scaled_rows
from kodkod.kernels.gpu.prefill.tiles import multiply_tile
from kodkod.kernels.gpu.tuned.candidates import int8_steps
from kodkod.kernels.ops.attention import AttentionSpec
from kodkod.kernels.ops.costs import Costs
from kodkod.kernels.ops.expert_costs import scratch_bytes
from kodkod.kernels.ops.experts import Routing
from kodkod.kernels.ops.recording.capture import CudaRecorder
from kodkod.kernels.ops.recording.dry_run import dry_run
from kodkod.kernels.ops.tuning import Tuning
from kodkod.kernels.ops.weights import moved
from kodkod.kernels.reference.dequantize import dequantize
from tests.kernels.device import DEVICE, SLOW_IF_VIRTUAL, WIDE, marked, slow_if_virtual, target
from tests.kernels.gpu import test_experts as moe
from tests.vectors import Vector

pytestmark = WIDE
EXL2, GPTQ, MUL1 = mixed((6, 0.2, 32), (3, 1, 64)), mixed((4, 1, 32), zero_offset=1), partial(trellis, "mul1", 4)
TOLERANCES = {"fp16-sums": 2e-3, "int8": 2.5e-2}


@pytest.fixture(autouse=True)
def setting(monkeypatch):
    torch.manual_seed(0)
    for module in ("prefill.contest", "experts"):  # a pinned candidate's timed work runs once, to no purpose here
        monkeypatch.setattr(f"kodkod.kernels.gpu.{module}.TIMED_ROWS", 1)
    if target().turing:
        pytest.skip("Turing is not offered these products")


@pytest.fixture
def launched(monkeypatch):
    names, run = [], JITFunction.run
    monkeypatch.setattr(JITFunction, "run", lambda self, *a, **k: names.append(self.fn.__name__) or run(self, *a, **k))
    return names


def pinned(name, card=None):
    return triton_backend("tuned", dataclasses.replace(card or target(), chooser=Chooser(DEVICE, [name])))


def assert_close(got, expected, tolerance):
    """Row by row. The smallest results are subnormal."""
    errors = (got.cpu().double() - expected).norm(dim=1)
    assert (errors <= tolerance * expected.norm(dim=1) + 2.0**-24 * got.shape[1] ** 0.5).all()


def gemma_rows(rows, width, tiny=2.0**-12):
    """Values near FP16's limit, huge outlier channels beside small ones, tiny rows and a row of zeros."""
    x = torch.randn(rows, width)
    x[0::4] = (x[0::4] * 20000).clamp(-65504, 65504)
    x[1::4, [3, 5, width - 2]] = torch.tensor([60000.0, -65504.0, 9000.0])
    x[2::4] *= tiny
    x[3] = 0
    return x.half()


def quiet(matrix):
    """Whose results for such rows stay within FP16."""
    if hasattr(matrix, "scales"):
        return dataclasses.replace(matrix, scales=matrix.scales / 2)
    return dataclasses.replace(matrix, input_scales=matrix.input_scales / 4, bias=None)


@pytest.mark.parametrize(
    ("name", "make", "depth"),
    [
        ("fp16-sums", GPTQ, 800),
        ("fp16-sums", MUL1, 640),
        ("int8", MUL1, 1100),
        slow_if_virtual("fp16-sums", EXL2, 800),
        slow_if_virtual("fp16-sums", moe.in_turn(*(partial(trellis, "mcg", k) for k in (3, 5, 3))), 640),
        slow_if_virtual("int8", partial(trellis, "3inst", 2), 256),
    ],
    ids=["gptq", "mul1", "mul1 in int8", "exl2", "mcg at two rates", "3inst in int8"],
)
def test_three_matrices_on_gemmas_activations(name, make, depth, launched):
    weights = [quiet(make(depth, width)) for width in (160, 64, 96)]
    if hasattr(weights[0], "order"):
        weights[2] = dataclasses.replace(weights[2], order=weights[0].order)
    projection = pinned(name).projection([moved(matrix, DEVICE) for matrix in weights])
    products = {35: "batch_matmul", 70: "batch_matmul"} if name == "fp16-sums" else {70: "tile_matmul"}
    for rows, kernel in (products | {131: "tile_matmul"}).items():
        x = gemma_rows(rows, depth, 2.0**-6 if hasattr(weights[0], "tiles") else 2.0**-12)  # EXL3's scales add 2^-7
        product = projection.start(x.to(DEVICE))
        launched.clear()
        results = product.values()
        assert kernel in launched
        for got, again, matrix in zip(results, product.values(), weights, strict=True):
            assert_close(got, x.double() @ dequantize(matrix).double().T, TOLERANCES[name])
            assert torch.equal(got, again)


@pytest.mark.parametrize(
    "layer",
    [
        "exl3/mul1_k4_in256_out384_bias",
        *map(slow_if_virtual, ["exl2/mix_6_5_bias", "gptq/v2_g32_actorder_bias", "exl3/mul1_k2p5", "exl3/mcg_k3"]),
    ],
)
def test_exllamas_layers(layer, tmp_path):
    vector = Vector.open(layer)
    projection = pinned("fp16-sums").projection([vector.stored(tmp_path).read(DEVICE)])
    for rows in (17, 128, 129):
        x, expected, tolerance = vector.product(rows)
        assert_close(projection.start(x.to(DEVICE)).values()[0], expected, tolerance)


@pytest.mark.parametrize("layer", ["exl3/mul1_k4_in256_out384_bias", slow_if_virtual("exl3/mcg_k3")])
def test_int8_tiles_are_the_nearest_steps(layer, tmp_path):
    vector = Vector.open(layer)
    weights = vector.stored(tmp_path).read(DEVICE)
    tile = torch.zeros(weights.columns - 64, weights.depth, dtype=torch.int8, device=DEVICE)
    packed_matrices([weights], target(), tuned=True).expand_int8(0, 64, tile)
    expected = (vector.tensors["expected_inner"].T[64:].double() * int8_steps(weights.codebook)).round()
    assert torch.equal(tile.cpu().double(), expected) and expected.abs().max() > 110


@pytest.mark.parametrize("make", [GPTQ, slow_if_virtual(mixed((8, 1, 32)))], ids=["gptq", "exl2"])
def test_the_largest_sums_do_not_overflow(make):
    """Every weight is its format's largest, and the inputs cancel only after each sign has filled whole flushes."""
    matrix = make(256, 64)
    scales = torch.full_like(matrix.scales, 2.0**-10 if matrix.zero_offset is None else 2.0)
    codes = {"words": torch.zeros_like(matrix.words), "nibbles": torch.full_like(matrix.nibbles, -1)}
    matrix = dataclasses.replace(matrix, scales=scales, order=torch.arange(256).int(), **codes)
    assert (dequantize(matrix) == -32).all() and largest_weight(matrix) == 32
    projection = pinned("fp16-sums").projection([moved(matrix, DEVICE)])
    for rows in (17, 129):
        x = (torch.linspace(1, 65504, rows)[:, None] * torch.tensor([1, -1]).repeat_interleave(128)).half()
        assert not projection.start(x.to(DEVICE)).values()[0].any()


def test_subnormal_rows_keep_their_precision_in_split_sums():
    """As the inputs under a deferred norm may be."""
    matrix, x = GPTQ(800, 64), (torch.randn(17, 800) * 2.0**-20).half()
    product = packed_matrices([moved(matrix, DEVICE)], target(), tuned=True).offers()[RowRange(17, 64)]["fp16-sums"]
    sums = torch.empty(product.splits(17), 17, 64, device=DEVICE)
    product.multiply([x[:, matrix.order].to(DEVICE)], sums, disposable=False)
    assert len(sums) > 1
    assert_close(sums.sum(0) * 2**20, 2**20 * x.double() @ dequantize(matrix).double().T, 1e-3)


def test_several_tiles_and_groups_of_rows():
    weights, x = MUL1(128, 384), torch.randn(9 * 128 + 1, 128).half()
    matrices = packed_matrices([moved(weights, DEVICE)], target(), tuned=True)
    inner = torch.empty(384, 128, dtype=torch.float16, device=DEVICE)
    matrices.expand(0, 0, inner)
    for name, product in matrices.offers()[RowRange(129)].items():
        sums = inner.new_empty(1, len(x), 384)
        dataclasses.replace(product, tile_weights=256 * 128).multiply([x.to(DEVICE)], sums, disposable=False)
        assert_close(sums[0], x.double() @ inner.cpu().double().T, TOLERANCES[name])


@pytest.mark.parametrize(
    "generation",
    [
        pytest.param(card, marks=[pytest.mark.gpu(cards=card, virtual=True), *[pytest.mark.slow] * (card != "3090")])
        for card in ("3090", "h100", "5090")
    ],
)
def test_tiles_saturate_and_keep_a_nan_to_its_row(generation):
    x, tile = torch.randn(5, 256).half(), torch.randint(-127, 128, (48, 256))
    x[1, 7], x[2] = torch.nan, 60000
    expected, numbers = (x.double() @ tile.double().T).clamp(-65504, 65504), [0, 2, 3, 4]
    halves, whole = scaled_rows(x.to(DEVICE), 127, in_place=False), rounded_rows(x.to(DEVICE), 1.0)
    for name, inputs in (("fp16-sums", halves), ("int8", whole)):
        out = torch.empty(5, 48, dtype=torch.float16, device=DEVICE)
        multiply_tile(inputs, tile.to(DEVICE, inputs.values.dtype), out)
        assert out[1].isnan().all()
        assert_close(out.cpu()[numbers], expected[numbers], TOLERANCES[name])


def test_unquantized_matrices(launched):
    weights, biases = [unquantized(528, n) / 4 for n in (496, 32)], [torch.randn(n).half() for n in (496, 32)]
    projection = pinned("fp16-sums").dense(*([each.to(DEVICE) for each in some] for some in (weights, biases)))
    for rows, kernels in ((128, []), (129, ["scale_rows", "tile_matmul"])):
        x = gemma_rows(rows, 528)
        given = x.to(DEVICE)
        launched.clear()
        for got, weight, bias in zip(projection.start(given).values(), weights, biases, strict=True):
            assert_close(got, x.double() @ weight.double().T + bias, 2e-3)
        assert launched == kernels and torch.equal(given.cpu(), x)


@pytest.mark.parametrize(
    ("make", "hidden", "one_order"),
    [
        (GPTQ, 96, True),
        *(slow_if_virtual(*case) for case in [(unquantized, 72, True), (EXL2, 96, False), (MUL1, 128, True)]),
    ],
    ids=["gptq", "fp16", "exl2 with an order for each", "exl3"],
)
def test_experts(make, hidden, one_order, launched):
    routing = Routing(4, 2, True, range(1, 4))
    experts = random_experts(make, 3, hidden, 160, DEVICE, one_order=one_order)
    layer, (x, scores) = pinned("fp16-sums").experts(routing, experts), moe.inputs(routing, 70, hidden)
    x[::3] /= 8
    x[1::3, 5] = 100
    launched.clear()
    moe.assert_close(layer(x, scores), moe.exact(routing, experts, x, scores))
    assert "scale_rows" in launched


@pytest.mark.parametrize(("name", "rows"), [("fp16-sums", 24), ("int8", 96)])
def test_a_graph_replays_with_new_inputs(name, rows):
    weights = MUL1(256, 128)
    projection, x = pinned(name).projection([moved(weights, DEVICE)]), torch.ones(rows, 256).half().to(DEVICE)
    out = x.new_empty(rows, 128)
    replay = CudaRecorder(DEVICE).capture(lambda: out.copy_(projection.start(x).values()[0]))
    x.copy_(torch.randn(rows, 256) * 100)
    replay()
    assert_close(out, x.cpu().double() @ dequantize(weights).double().T + weights.bias, TOLERANCES[name])


def test_a_self_check_sees_no_int8():
    weights, x = moved(MUL1(256, 128), DEVICE), torch.randn(65, 256).half().to(DEVICE)
    with lossless():
        rounding, standard = (pinned(name).projection([weights]) for name in ("int8", "standard"))
        assert torch.equal(rounding.start(x).values()[0], standard.start(x).values()[0])
    assert not torch.equal(rounding.start(x).values()[0], standard.start(x).values()[0])


def test_a_wrong_candidate_fails_its_check(monkeypatch):
    monkeypatch.setattr("kodkod.kernels.gpu.prefill.rows._LARGEST_SUM", 2.0**24)
    with pytest.raises(ArithmeticError, match="off by"):
        pinned("fp16-sums").projection([moved(MUL1(256, 128), DEVICE)])


@pytest.mark.parametrize(
    ("rates", "capability", "direct_rows", "expected"),
    [
        ((4, 5), 86, 64, {"17 to 64 rows": "standard", "65 to 128 rows": "int8", "129 rows or more": "int8"}),
        ((4, 6), 86, 128, {"17 to 128 rows": "standard", "129 rows or more": "standard"}),
        ((4, 4), 90, 256, {"17 to 128 rows": "standard", "257 rows or more": "int8"}),
        ((4, 4), 75, 64, {}),
    ],
)
def test_where_int8_is_offered(rates, capability, direct_rows, expected, monkeypatch):
    monkeypatch.setattr(JITFunction, "run", lambda *_, **__: None)
    monkeypatch.setattr("kodkod.kernels.gpu.linear.check_candidate", lambda *_: None)
    chooser = Chooser(DEVICE, ["int8"])
    card = dataclasses.replace(target(Tuning(direct_rows=direct_rows)), capability=capability, chooser=chooser)
    triton_backend("tuned", card).projection([moved(trellis("mul1", rate, 128, 128), DEVICE) for rate in rates])
    chosen = {operation: name for (operation, _), name in chooser.chosen.items() if operation.startswith("product")}
    assert chosen == {f"product of {rows}": name for rows, name in expected.items()}


@marked(SLOW_IF_VIRTUAL)
@pytest.mark.parametrize(("name", "make"), [("fp16-sums", GPTQ), ("fp16-sums", MUL1), ("int8", MUL1)])
def test_the_estimates_bound_what_a_step_allocates(name, make, monkeypatch):
    monkeypatch.setattr(JITFunction, "run", lambda *_, **__: None)
    routing, depth = Routing(8, 2, True, range(1)), 1024
    with dry_run():
        layer = pinned(name).experts(routing, random_experts(make, 1, depth, 384, DEVICE))
        plain = pinned(name).dense([unquantized(depth, 512).to(DEVICE)], [None])
        shapes = [(128,), (128, 128, 128), (1024, 256)]
        packed = {widths: pinned(name).projection([moved(make(depth, n), DEVICE) for n in widths]) for widths in shapes}

    def peak(work, *arguments):
        with moe.Peak() as mode:
            work(*arguments)
        return mode.most

    for rows in (17, 64, 128, 129, 2048):
        x, scores = (torch.empty(rows, n, dtype=torch.float16, device=DEVICE) for n in (depth, routing.total))
        assert peak(layer, x, scores) <= scratch_bytes(routing, depth, 384, rows)
        assert peak(plain.start, x) <= 2 * rows * 512 + Costs().dense_bytes(depth, [512], rows)
        for widths, projection in packed.items():
            used = peak(lambda p, rows=rows: p.multiply(p.pending(rows)), projection)
            assert used <= Costs().product_bytes(depth, widths, rows), (widths, rows)


@marked(SLOW_IF_VIRTUAL)
def test_a_block_with_its_fused_operations(launched):
    weights = LayerWeights.random(GPTQ, AttentionSpec(2, 1, 64, 0.125, None, 16, 16, 64), 128, 128)
    backend = pinned("fp16-sums")
    RandomBlock(weights, backend, 2, DEVICE)  # holds the contests, which launch the standard products
    launched.clear()
    check_layer(backend, weights, DEVICE, (19, 70, 131), repeats=1)
    assert {name for name in launched if name.endswith("_matmul")} == {"batch_matmul", "tile_matmul"}

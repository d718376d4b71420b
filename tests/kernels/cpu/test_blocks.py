"""The CPU's products with block-quantized matrices, against the reference's decoding."""

from dataclasses import replace

import pytest
import torch

from kodkod.kernels.checks.random_weights import block_fields, blocks
from kodkod.kernels.cpu.backend import cpu_backend
from kodkod.kernels.cpu.experts import CpuExperts
from kodkod.kernels.cpu.matmul.projection import rows_of
from kodkod.kernels.ops.blocks.schemes import SCHEMES
from kodkod.kernels.ops.experts import Expert, Routing
from kodkod.kernels.reference.dequantize import dequantize
from kodkod.kernels.reference.experts import ReferenceExperts
from tests.kernels.blocks.schemes import EVERY_SCHEME
from tests.kernels.cpu.isas import BEST, every_isa
from tests.kernels.cpu.test_products import CPU, exact_inputs, product
from tests.vectors import relative_error

QUICK = ("Q4_K", "Q6_K", "IQ2_S", "FP8")
every_scheme = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.wide] * (name not in QUICK)) for name in EVERY_SCHEME]
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def biased(weights):
    return replace(weights, bias=torch.randn(weights.out_features).half())


def worst(got, expected):
    assert got.shape == expected.shape
    return max(map(relative_error, got.double(), expected))


@every_isa
@every_scheme
def test_every_scheme_is_exact_keeps_its_size_and_goes_back_to_a_gpu(isa, name):
    """The last block and the last panel are short, and the count of runs is odd."""
    weights = biased(blocks(EVERY_SCHEME[name])(544, 300))
    x, plain, projection = exact_inputs(weights, 5), dequantize(weights), cpu_backend(isa).projection([weights])
    assert worst(projection.start(x).values()[0], x.double() @ plain.double().T + weights.bias) < 2e-5
    (layout,), (sent,) = projection.layouts(), projection.on(CPU)
    column = sum(tensor.nbytes for tensor in weights.by_column.values()) // 300
    assert sum(tensor.nbytes for tensor in layout.tensors) == column * (300 + -300 % isa.panel)
    assert torch.equal(dequantize(sent), plain) and torch.equal(sent.bias, weights.bias)


@every_isa
@pytest.mark.parametrize("name", ["Q4_K", "FP8"])
def test_a_permuted_row_is_the_same_to_the_bit_in_any_batch_and_on_any_threads(isa, name, monkeypatch):
    weights, x = blocks(SCHEMES[name], permuted=True)(500, 1100), torch.randn(131, 510)[:, 3:503]
    projection = cpu_backend(isa).projection([weights])
    alone = torch.cat([projection.start(row[None]).values()[0] for row in x])
    assert relative_error(alone, x @ dequantize(weights).T) < (1e-5 if name == "FP8" else 7e-3)
    assert torch.equal(dequantize(*projection.on(CPU)), dequantize(weights))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    for rows in (0, 2, 7, 131):
        assert torch.equal(projection.start(x[:rows]).values()[0], alone[:rows])


@pytest.mark.slow
@every_isa
@pytest.mark.parametrize(("name", "code"), [("Q8_0", 255), ("Q6_K", 63), ("IQ4_NL", 15), ("MXFP4", 7)])
def test_the_largest_levels_saturate_on_no_processor(isa, name, code):
    fields = block_fields(SCHEMES[name], 64, 32)
    weights = replace(fields, codes=torch.full_like(fields.codes, code)).pack()
    x = exact_inputs(weights, 3)[:2]
    assert worst(product(isa, weights, x), x.double() @ dequantize(weights).double().T) < 2e-5


@pytest.mark.slow
@every_isa
@pytest.mark.parametrize(("name", "size"), [("FP8", 16), ("Q4_K", 32), ("IQ2_S", 32)])
def test_the_smaller_blocks_of_a_shard(isa, name, size):
    weights = blocks(replace(SCHEMES[name], group=min(SCHEMES[name].group, size), block=size))(96, 40)
    x = exact_inputs(weights, 5)
    assert worst(product(isa, weights, x), x.double() @ dequantize(weights).double().T) < 2e-5


@every_isa
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "Q4_K")) for n in EVERY_SCHEME])
def test_a_tied_embedding_reads_the_heads_rows(isa, name):
    ids = torch.tensor([69, 0, 33, 33, 7], dtype=torch.int32)
    for weights in (blocks(EVERY_SCHEME[name])(288, 70), blocks(EVERY_SCHEME[name], permuted=True)(280, 70)):
        got = rows_of(cpu_backend(isa).projection([biased(weights)]))(ids)
        assert worst(got, dequantize(weights)[ids].double()) < 1e-6


def test_the_matrices_of_a_projection_may_differ_in_scheme_and_order():
    makers = [blocks(SCHEMES[name]) for name in (*QUICK, "Q4_K")] + [blocks(SCHEMES["Q4_K"], permuted=True)] * 2
    matrices, x = [make(256, 40) for make in makers], torch.randn(3, 256)
    for got, weights in zip(cpu_backend().projection(matrices).start(x).values(), matrices, strict=True):
        assert relative_error(got, x @ dequantize(weights).T) < 1e-2


@pytest.mark.parametrize("names", [("Q4_K", "Q4_K", "Q6_K"), ("IQ2_S", "FP8", "Q4_K")], ids="+".join)
def test_the_matrices_of_an_expert_may_differ_in_scheme(names):
    gate, up, down = (blocks(SCHEMES[name]) for name in names)
    experts = [Expert(gate(256, 96), up(256, 96), down(96, 256)) for _ in range(5)]
    routing, x, scores = Routing(5, 2, True, range(5)), torch.randn(200, 256), torch.randn(200, 5)
    layer = CpuExperts(routing, experts, BEST)
    assert relative_error(got := layer(x, scores), ReferenceExperts(routing, experts, torch.float32)(x, scores)) < 2e-2
    assert torch.equal(layer(x[7:8], scores[7:8]), got[7:8])

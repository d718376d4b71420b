"""The CPU's products, against the layers that ExLlama's own routines computed."""

import pytest
import torch

from kodkod.kernels.checks.random_weights import mixed, trellis
from kodkod.kernels.cpu.backend import cpu_backend
from kodkod.kernels.cpu.jit.isa import ISAS, usable
from kodkod.kernels.reference.dequantize import dequantize
from tests.kernels.cpu.isas import BEST, OTHERS, every_isa
from tests.vectors import LAYERS, Vector, relative_error

CPU = torch.device("cpu")
EVERY_WIDTH = mixed((8, 0.1, 32), (6, 0.1, 32), (5, 0.1, 64), (4, 0.2, 128), (3, 0.1, 32), (2, 1, 64))
MAKERS = {
    "every width": EVERY_WIDTH,
    "groups of 16": mixed((4, 1, 16)),
    "gptq": mixed((4, 1, 128), zero_offset=1),
    "gptq in groups of 16": mixed((4, 1, 16), zero_offset=0),
    "exl3": lambda inputs, outputs: trellis("mul1", 2.5, inputs, outputs),
}


def product(isa, weights, x):
    return cpu_backend(isa).projection([weights]).start(x).values()[0]


def exact_inputs(weights, rows):
    """Whole numbers up to 127, which every stored run of 32 reaches, so that rounding them changes nothing."""
    x = torch.randint(-127, 128, (rows, weights.in_features), generator=torch.Generator().manual_seed(0)).float()
    x[0], x[1] = 127, -127  # the largest sums
    x[2:, weights.order.view(-1, 32).amax(1)] = 127
    return x


@every_isa
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_multiplies(isa, name, tmp_path):
    vector = Vector.open(name)
    weights = vector.stored(tmp_path).read(CPU)
    x, expected, tolerance = vector.product(5)
    if not name.startswith("exl3"):
        x, tolerance = exact_inputs(weights, 5), 1e-3
        expected = x @ vector.tensors["expected_weight"].float().T + vector.tensors.get("bias", 0)
    got = product(isa, weights, x.float())
    assert got.shape == expected.shape
    assert max(relative_error(*pair) for pair in zip(got, expected, strict=True)) < tolerance


@pytest.mark.parametrize("name", LAYERS)
def test_a_gpu_is_sent_the_same_matrix(name, tmp_path):
    weights = Vector.open(name).stored(tmp_path).read(CPU)
    (sent,) = cpu_backend().projection([weights]).on(CPU)
    assert torch.equal(dequantize(sent), dequantize(weights))
    assert sent.bias is weights.bias is None or torch.equal(sent.bias, weights.bias)


@every_isa
@pytest.mark.parametrize("name", MAKERS)
def test_a_row_is_the_same_to_the_bit_in_any_batch_and_on_any_threads(isa, name, monkeypatch):
    torch.manual_seed(0)
    weights, x = MAKERS[name](992, 200), torch.randn(131, 1000)[:, 3:995]
    projection = cpu_backend(isa).projection([weights])
    alone = torch.cat([projection.start(row[None]).values()[0] for row in x])
    expected = x @ dequantize(weights).T + (0 if weights.bias is None else weights.bias)
    assert relative_error(alone, expected) < (1e-3 if name == "exl3" else 7e-3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    for rows in (0, 2, 7, 131):
        assert torch.equal(projection.start(x[:rows]).values()[0], alone[:rows])


@pytest.mark.parametrize("isa", OTHERS, ids=lambda isa: isa.name)
def test_the_largest_codes_saturate_on_no_processor(isa):
    weights = mixed((8, 0.5, 32), (6, 1, 32))(64, 32)
    weights.words.fill_(-1)
    x = exact_inputs(weights, 5)
    assert relative_error(product(isa, weights, x), x @ dequantize(weights).T) < 1e-3


@pytest.mark.parametrize("isa", [isa for isa in OTHERS if isa.name == "avx2"], ids=lambda isa: isa.name)
def test_avx2_has_its_own_exl3_kernel(isa, tmp_path):
    test_every_layer_multiplies(isa, "exl3/mul1_k2p5", tmp_path)


@every_isa
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_plain_weights_of_any_shape_are_read_in_place(isa, dtype):
    torch.manual_seed(0)
    weights, bias, x = (
        [torch.zeros(37, 75, dtype=dtype), torch.randn(2, 75).to(dtype)],
        torch.randn(37),
        torch.randn(7, 75),
    )
    projection = cpu_backend(isa).dense(weights, [bias, None])
    weights[0].normal_()[0, :3] = torch.tensor([1e-7, -6e-5, 60000])
    expected = x.double() @ weights[0].double().T + bias, x.double() @ weights[1].double().T
    for got, wanted, alone in zip(
        projection.start(x).values(), expected, projection.start(x[5:6]).values(), strict=True
    ):
        torch.testing.assert_close(got.double(), wanted, atol=1e-4, rtol=1e-5)
        assert torch.equal(alone[0], got[5])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_rounding_hides_no_broken_input_and_keeps_zeros(value):
    x = torch.zeros(2, 64)
    x[0, 5] = value
    broken, zeros = product(BEST, MAKERS["gptq"](64, 32), x)
    assert not broken.isfinite().any() and not zeros.any()


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512vnni,+avxvnni", "avx512-vnni"),
        ("+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,-avx512vnni", "avx2"),
        ("+avx2,+fma,+f16c,-avx512f,+avxvnni", "avx-vnni"),
        ("+sse2,+avx,-avx2", "generic"),
        ("+neon,+dotprod", "neon-dot"),
        ("+neon", "generic"),
        ("", "generic"),
    ],
)
def test_the_processors_features_choose_the_instructions(features, expected):
    assert usable(features)[0].name == expected and usable(features)[-1] is ISAS[-1]

"""The formats, against layers that ExLlama's own routines computed."""

import hashlib
import logging

import pytest
import torch
from safetensors.torch import load_file

from kodkod.engine.formats import registry
from kodkod.engine.formats.embedding import find_embedding
from kodkod.engine.formats.projection import load_projection
from kodkod.engine.formats.registry import find_linear
from kodkod.engine.formats.stored import WeightFormat
from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.projection import OnlyMatrix
from kodkod.kernels.reference.dequantize import codebook_values, dequantize, trellis_inner, trellis_states
from tests.vectors import LAYERS, VECTORS, Vector, as_checkpoint, relative_error

CPU = torch.device("cpu")


def as_linear(stored):
    return OnlyMatrix(load_projection([stored], Kernels(CPU, "reference")))


@pytest.mark.parametrize("name", LAYERS)
def test_layer_decodes_to_the_bit(name, tmp_path):
    vector = Vector.open(name)
    weights = vector.stored(tmp_path).read(CPU)
    if not name.startswith("exl3"):
        assert torch.equal(dequantize(weights), vector.tensors["expected_weight"].float())
        return
    assert torch.equal(trellis_states(weights.tiles[0, 0]), vector.tensors["expected_states"].long())
    assert torch.equal(trellis_inner(weights, slice(0, weights.columns)), vector.tensors["expected_inner"])
    if "expected_weight" in vector.tensors:
        assert relative_error(dequantize(weights), vector.tensors["expected_weight"]) < 2e-3


@pytest.mark.parametrize("name", LAYERS)
def test_layer_multiplies(name, tmp_path):
    vector = Vector.open(name)
    linear = as_linear(vector.stored(tmp_path))
    x, expected, tolerance = vector.product(3)
    assert relative_error(linear(x.float()), expected) < tolerance
    assert linear(x.float()[:0]).shape == (0, expected.shape[1])


@pytest.mark.parametrize(
    ("codebook", "digest"),
    [
        ("3inst", "ad88de2dcff5bb05fff2faec37cceceb43aa1c2e8203f9d81a6fbd6dd3393eea"),
        ("mcg", "95383563929baa9d1ae5de0be22490284382673620bdd85929feea7bdbef04a9"),
        ("mul1", "bc48d02cb1c14939dc47b90f870dd689d63e3b1ab69a157e65538db68677a6c8"),
    ],
)
def test_whole_codebook(codebook, digest):
    assert hashlib.sha256(codebook_values(codebook, CPU).numpy().tobytes()).hexdigest() == digest


@pytest.mark.parametrize("rate", ["k3", "k4", "k8"])
def test_quantized_embedding_table(rate, tmp_path):
    tensors = load_file(VECTORS / "exl3/embedding_table.safetensors")
    table = find_embedding(as_checkpoint(tmp_path, tensors), rate, 4, 320).load(Kernels(CPU, "reference"))
    assert relative_error(table, tensors[f"{rate}.expected_rows"]) < 1e-3


def test_plain_layer_padded_by_the_exl3_converter(tmp_path):
    weight, bias, x = torch.randn(256, 128).half(), torch.randn(256).half(), torch.randn(2, 96)
    stored = find_linear(as_checkpoint(tmp_path, {"a.weight": weight, "a.bias": bias}), "a", 96, 200)
    expected = x @ weight[:200, :96].float().T + bias[:200]
    assert relative_error(as_linear(stored)(x), expected) < 1e-6


def test_gptq_groups_of_any_size_and_zero_point_0(tmp_path):
    torch.manual_seed(0)
    codes, zeros = torch.randint(16, (104, 24)), torch.randint(16, (5, 24))
    zeros[0, 0] = 0
    scales, group = torch.rand(5, 24).half(), torch.tensor([0, 1, 3, 4])[torch.randint(4, (104,))]
    nibbles = 4 * torch.arange(8)
    tensors = {
        "a.qweight": (codes.view(13, 8, 24) << nibbles[:, None]).sum(1).int(),
        "a.qzeros": (zeros.view(5, 3, 8) << nibbles).sum(2).int(),
        "a.scales": scales,
        "a.g_idx": group.int(),
    }
    checkpoint = as_checkpoint(tmp_path, tensors)
    (tmp_path / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    expected = (codes - zeros[group]).half() * scales[group]
    assert torch.equal(dequantize(find_linear(checkpoint, "a", 104, 24).read(CPU)), expected.T.float())


@pytest.mark.parametrize(
    ("name", "label", "advice"),
    [
        ("v1_g128_sym", "gptq", None),
        ("v2_g128_sym", "gptq_v2", None),
        ("v1_g128_sym", "gptq_v2", '"checkpoint_format": "gptq"'),
        ("v2_g128_sym", "gptq", '"checkpoint_format": "gptq_v2"'),
    ],
)
def test_p41_symmetric_zeros_outrank_the_label(name, label, advice, tmp_path, caplog):
    vector = Vector.open(f"gptq/{name}")
    vector.meta["checkpoint_format"] = label
    with caplog.at_level(logging.WARNING):
        weights = vector.stored(tmp_path).read(CPU)
    assert advice in caplog.text if advice else not caplog.text
    assert torch.equal(dequantize(weights).half(), vector.tensors["expected_weight"])


def gptq_weights(folder, vector, settings):
    tensors = {f"layer.{key}": value for key, value in vector.tensors.items()}
    checkpoint = as_checkpoint(folder, tensors, {"quantization_config": settings})
    return dequantize(find_linear(checkpoint, "layer", *vector.tensors["expected_weight"].shape[::-1]).read(CPU))


def test_an_asymmetric_model_is_read_by_its_label(tmp_path):
    vector = Vector.open("gptq/v1_g128_sym")
    weights = gptq_weights(tmp_path, vector, {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "sym": False})
    one_step = vector.tensors["scales"][vector.tensors["g_idx"].long()].T
    assert relative_error(weights, vector.tensors["expected_weight"] + one_step) < 1e-3


@pytest.mark.parametrize(
    ("name", "packing"),
    [
        ("v1_g128_sym", "auto_round:auto_gptq"),
        ("v2_g128_sym", "auto_round:auto_gptq"),
        ("v1_g32_asym_bias", "auto_round:auto_gptq"),
        ("v2_g32_actorder_bias", "auto_round"),
        ("v2_g32_actorder_bias", "auto_round:gptqmodel"),
    ],
)
def test_auto_round_is_read_as_the_gptq_of_its_packing(tmp_path, name, packing):
    vector = Vector.open(f"gptq/{name}")
    vector.tensors["scales"] *= -1  # AutoRound's symmetric scales take either sign
    weights = gptq_weights(tmp_path, vector, {"quant_method": "auto-round", "bits": 4, "packing_format": packing})
    assert torch.equal(weights.half(), -vector.tensors["expected_weight"])


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("exl2/mix_4_3", "q_weight", lambda t: t[:, :32], r"q_weight has shape \[49, 32\]"),
        ("exl2/mix_4_3", "q_weight", lambda t: t[:-3], "hold 448 inputs where 480"),
        ("exl2/mix_4_3", "q_groups", lambda t: t + 3, "not a table of EXL2 groups"),
        ("exl2/mix_4_3", "q_invperm", lambda t: t // 2, "not a permutation"),
        ("exl2/mix_4_3", "q_scale_max", lambda t: t.int(), "holds torch.int32"),
        ("exl3/mcg_k4", "mcg", lambda t: t + 2, "experimental mcg multiplier"),
        ("exl3/mcg_k4", "trellis", lambda t: t[..., :40], "no rate of 2.5 bits with the mcg"),
        ("exl3/mcg_k4", "suh", lambda t: t[:64], "suh has shape"),
        ("gptq/v1_g64_actorder", "g_idx", lambda t: t + 1, "groups that it does not have"),
        ("gptq/v1_g64_actorder", "qweight", lambda t: t.repeat(2, 1), "qzeros has shape"),
        ("gptq/v1_g64_actorder", "qweight", lambda t: t[:-1], "qweight has shape"),
    ],
)
def test_a_bad_layer_is_refused_with_its_cause(name, key, change, message, tmp_path):
    vector = Vector.open(name)
    vector.tensors[key] = change(vector.tensors[key]).contiguous()
    with pytest.raises(KodkodError, match=message):
        vector.stored(tmp_path).read(CPU)


def test_a_registered_format_may_share_a_suffix_with_another(tmp_path, monkeypatch):
    def packs_outputs(layer):
        return layer.shape("qweight")[0] == layer.in_features

    other = WeightFormat(name="Other", tensors=("qweight",), matches=packs_outputs, check=lambda layer: 7, read=None)
    monkeypatch.setattr(registry, "FORMATS", (other, *registry.FORMATS))
    checkpoint = as_checkpoint(tmp_path / "other", {"a.qweight": torch.zeros(32, 4, dtype=torch.int32)})
    assert find_linear(checkpoint, "a", 32, 32).format is other
    assert Vector.open("gptq/v1_g128_sym").stored(tmp_path / "gptq").format.name == "GPTQ"

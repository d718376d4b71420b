"""AWQ, AutoRound, GPTQ, compressed-tensors, FP8 and FP4, against the libraries that write them."""

import pytest
import torch

from kodkod.checkpoint.quantization import quantization_label
from kodkod.engine.formats.cut import Cut, Scattered, listed
from kodkod.engine.formats.embedding import find_embedding
from kodkod.engine.formats.registry import find_linears
from kodkod.engine.formats.views import add_views
from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.blocks.weights import BlockWeights
from kodkod.kernels.ops.costs import Costs
from kodkod.kernels.reference.dequantize import dequantize
from kodkod.models.specs import Fused, MatrixSpec
from tests.engine.formats.packed import CPU, LAYERS, Layer
from tests.kernels.blocks.memory import held
from tests.vectors import as_checkpoint, relative_error


def decoded(linear):
    return dequantize(linear.read(CPU))


def within(got, expected):
    """Whether every weight is right, but for the rounding of its scale to FP16."""
    return torch.allclose(got, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_shards_decode_as_their_packer_does(name, tmp_path):
    layer = Layer(name)
    weight, stored = layer.weight(tmp_path), layer.stored(tmp_path)
    picked = torch.randperm(layer.outputs)[:64]
    cuts = [range(layer.inputs), range(64, layer.inputs), range(40, 120)]
    if stored.permuted:
        cuts[1:] = [stored.deal_inputs([64, layer.inputs - 64], rank) for rank in (0, 1)]
    for inputs in cuts:
        outputs = Scattered(64, lambda: picked) if len(inputs) == layer.inputs else range(32, 96)
        part = stored.cut(Cut(inputs, outputs))
        weights = part.read(CPU)
        assert within(dequantize(weights), weight[listed(outputs)][:, listed(inputs)])
        if isinstance(weights, BlockWeights):
            assert 0.9 * part.nbytes(Costs()) <= held(weights) <= part.nbytes(Costs())


@pytest.mark.parametrize("name", LAYERS)
def test_a_fused_matrix_is_split(name, tmp_path):
    layer = Layer(name)
    layer.settings |= layer.settings.pop("extra_config", {}).get("layer", {})
    layer.tensors["bias"] = bias = torch.randn(layer.outputs).half()
    weight, checkpoint = layer.weight(tmp_path), layer.checkpoint(tmp_path)
    runs = {"a": range(32), "b": range(32, layer.outputs)}
    matrices = tuple(MatrixSpec(part, layer.inputs, len(run), Fused("layer", run.start)) for part, run in runs.items())
    if layer.outputs % 8:  # its zero points do not fill their last word
        layer.tensors.pop("weight_zero_point")
        weight, checkpoint = decoded(layer.stored(tmp_path)), layer.checkpoint(tmp_path)
    add_views(checkpoint, matrices)
    parts = find_linears(checkpoint, matrices)
    assert within(torch.cat([decoded(part) for part in parts]), weight)
    assert torch.equal(torch.cat([part.read(CPU).bias for part in parts]), bias)
    assert within(decoded(parts[1].cut(Cut(range(layer.inputs), range(16, 40)))), weight[48:72])
    assert sum(part.stored_bytes for part in parts) == pytest.approx(layer.stored(tmp_path).stored_bytes, rel=0.08)


def experts_of(checkpoint, inputs, outputs, *, step=1, transposed=False):
    """The two halves of the second expert."""
    firsts = (0, 1) if step == 2 else (0, outputs // 2)
    fused = [Fused("stack", first, 1, step=step, transposed=transposed) for first in firsts]
    matrices = tuple(MatrixSpec(f"half{each.first}", inputs, outputs // 2, each) for each in fused)
    add_views(checkpoint, matrices)
    return find_linears(checkpoint, matrices)


@pytest.mark.parametrize(
    ("name", "spell", "transposed"),
    [
        ("fp8_blocks", lambda suffix: suffix.removeprefix("weight"), False),
        ("fp8_blocks", lambda suffix: suffix.removeprefix("weight"), True),
        ("ct_fp8_ragged_blocks", lambda suffix: f".{suffix}", False),
        ("ct_fp8_tensor", lambda suffix: f".{suffix}", False),
        ("ct_w4a16_asym", lambda suffix: f".{suffix}", False),
        ("modelopt_nvfp4", lambda suffix: f"_{suffix}".removesuffix("_weight"), True),
    ],
)
def test_stacked_experts_are_split(name, spell, transposed, tmp_path):
    layer, tensors = Layer(name), {}
    for suffix, x in layer.tensors.items():
        x = x.t() if transposed else x
        tensors[f"stack{spell(suffix)}"] = torch.stack([torch.zeros_like(x), x])
    checkpoint = as_checkpoint(tmp_path / "stack", tensors, {"quantization_config": layer.settings})
    parts = experts_of(checkpoint, layer.inputs, layer.outputs, transposed=transposed)
    assert within(torch.cat([decoded(part) for part in parts]), layer.weight(tmp_path))


@pytest.mark.wide
@pytest.mark.parametrize("form", ["mxfp4", "published", "upright"])
def test_gpt_oss_interleaves_its_experts(form, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed, bias = Layer("ct_mxfp4").tensors, torch.randn(2, 64).bfloat16()
    blocks, scales = packed["weight_packed"].view(2, 64, 4, 16), packed["weight_scale"].view(2, 64, 4)
    plain = convert_moe_packed_tensors(blocks, scales)
    stack = {"stack": plain if form == "published" else plain.mT.contiguous()}
    tensors = {"stack_blocks": blocks, "stack_scales": scales} if form == "mxfp4" else stack
    checkpoint = as_checkpoint(
        tmp_path, tensors | {"stack_bias": bias}, {"quantization_config": {"quant_method": "mxfp4"}}
    )
    for first, part in enumerate(experts_of(checkpoint, 128, 64, step=2, transposed=True)):
        weight = decoded(part) if form == "mxfp4" else part.layer.read("weight").float()
        assert torch.equal(weight, plain[1, :, first::2].T.float())
        assert torch.equal(part.layer.read("bias"), bias[1, first::2])


@pytest.mark.parametrize("name", ["ct_w4a16_rows", "ct_fp8_ragged_blocks", "ct_nvfp4"])
def test_an_embedding_stays_packed(name, tmp_path):
    layer = Layer(name)
    weight, stored = (
        layer.weight(tmp_path),
        find_embedding(layer.checkpoint(tmp_path), "layer", layer.outputs, layer.inputs),
    )
    ids = torch.tensor([layer.outputs - 1, 0, 9], dtype=torch.int32)
    assert torch.equal(stored.load_for_lookup(Kernels(CPU, "reference"))(ids), weight[ids])


@pytest.mark.parametrize("factor", [2.0**-24, 2.0**30])
def test_bf16_scales_beyond_the_range_of_fp16_stay_exact(factor, tmp_path):
    layer = Layer("ct_w4a16")
    weight = layer.weight(tmp_path)
    assert layer.tensors["weight_scale"].dtype == torch.bfloat16
    layer.tensors["weight_scale"] *= factor
    assert torch.equal(decoded(layer.stored(tmp_path)), weight * factor)


def nibbles(words):
    return (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(-2)


def test_older_compressed_tensors_have_act_order_and_unpacked_zero_points(tmp_path):
    layer, order = Layer("ct_w4a16_asym"), torch.randperm(128)
    weight, tensors = layer.weight(tmp_path), layer.tensors
    tensors["weight_zero_point"] = (nibbles(tensors["weight_zero_point"].T).T - 8).to(torch.int8)
    tensors["weight_g_idx"] = torch.full((128,), -1, dtype=torch.int32)  # as it is until a quantizer fills it in
    stored = layer.stored(tmp_path)
    assert not stored.permuted and torch.equal(decoded(stored), weight)
    codes = nibbles(tensors["weight_packed"])[:, order]
    tensors["weight_packed"] = (codes.view(128, -1, 8) << torch.arange(0, 32, 4)).sum(2).int()
    tensors["weight_g_idx"] = (order // 32).int()
    stored = layer.stored(tmp_path)
    assert stored.permuted and torch.equal(decoded(stored), weight[:, order])
    inputs = stored.deal_inputs([96, 32], 1)
    assert torch.equal(decoded(stored.cut(Cut(inputs, range(128)))), weight[:, order][:, listed(inputs)])


def test_gptqmodel_writes_v1_by_subtracting_from_whole_words(tmp_path):
    layer = Layer("auto_round_2_asym")
    layer.tensors["qzeros"][:, 1] &= ~0xC  # a zero point of 0, which borrows
    weight = decoded(layer.stored(tmp_path))
    layer.tensors["qzeros"] -= 0x55555555
    layer.settings = {"quant_method": "gptq", "bits": 2, "sym": False}
    assert torch.equal(decoded(layer.stored(tmp_path)), weight)


@pytest.mark.parametrize("name", ["auto_round_3_short_last", "gptq_3_asym_actorder"])
def test_gptqmodel_has_its_own_v1_at_three_bits(name, tmp_path):
    layer = Layer(name)
    layer.settings |= {"meta": {"quantizer": ["gptqmodel:2.2.0"]}} if "asym" in name else {}
    weight, words = layer.weight(tmp_path), layer.tensors["qzeros"]
    for row in words:  # to v2, as one long number
        number = int.from_bytes(row.numpy().tobytes(), "little") + int("001" * layer.outputs, 2)
        row.copy_(torch.frombuffer(bytearray(number.to_bytes(row.nbytes, "little")), dtype=torch.int32))
    for first, pattern in enumerate(("001", "100", "010")):
        words[:, first::3] -= torch.tensor(int((pattern * 11)[:32], 2)).int()
    assert torch.equal(decoded(layer.stored(tmp_path)), weight)


def test_a_symmetric_label_does_not_hide_zero_points(tmp_path):
    layer = Layer("auto_round_8_asym")
    layer.settings = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 8, "sym": True}
    assert relative_error(layer.x @ decoded(layer.stored(tmp_path)).T, layer.expected) < 1e-3


def test_four_bits_beside_other_widths_share_their_kernels(tmp_path):
    layer = Layer("auto_round_4_asym")
    layer.settings["extra_config"]["lm_head"] = {"bits": 8}
    layer.weight(tmp_path)
    assert layer.stored(tmp_path).read(CPU).family == Layer("auto_round_8_asym").stored(tmp_path).read(CPU).family


def test_labels():
    labels = {"awq_g32": "AWQ 4bpw", "ct_w8a16": "W8A16", "ct_fp8_rows": "FP8", "ct_nvfp4": "NVFP4"}
    labels |= {"ct_mxfp4": "MXFP4", "fp8_blocks": "FP8", "modelopt_nvfp4": "NVFP4"}
    assert {name: quantization_label(Layer(name).settings) for name in labels} == labels
    assert not quantization_label({})


def poisoned(value):
    def change(x):
        x.view(-1)[-1:].view(torch.uint8).fill_(value)
        return x

    return change


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("awq_g32", "qzeros", lambda x: x[:2], "qzeros has shape"),
        ("awq_g32", "scales", poisoned(0xFF), "scales are not finite"),
        ("ct_w4a16", "weight_packed", lambda x: x[:, :26], "no width of code"),
        ("ct_w4a16", "weight_scale", lambda x: x.repeat(1, 16), "groups of 8 inputs"),
        ("ct_w4a16", "weight_scale", lambda x: x.repeat(1, 3), "fits no size of group"),
        ("ct_w4a16", "weight_scale", lambda x: x[:, :0], "fits no size of group"),
        ("ct_w4a16", "weight_scale", poisoned(0xFF), "scales are not finite"),
        ("ct_fp8_rows", "weight", poisoned(0x7F), "holds NaN"),
        ("ct_fp8_rows", "weight_scale", None, "lacks the tensor 'layer.weight_scale"),
        ("ct_fp8_rows", "weight_zero_point", lambda _: torch.ones(128, 1), "FP8 with zero points"),
        ("ct_mxfp8", "weight_scale", poisoned(0xFF), "scales are not finite"),
        ("ct_mxfp4", "weight_scale", poisoned(0xFF), "not finite"),
        ("ct_nvfp4", "weight_scale", poisoned(0x7F), "not finite"),
        ("ct_nvfp4", "weight_global_scale", torch.zeros_like, "scales are not finite"),
        ("ct_nvfp4", "weight_global_scale", None, "lacks the tensor 'layer.weight_global_scale'"),
        ("modelopt_nvfp4", "pre_quant_scale", lambda _: torch.ones(256), "pre_quant_scale"),
    ],
)
def test_a_bad_layer_is_refused_with_its_cause(name, key, change, message, tmp_path):
    layer = Layer(name)
    before = layer.tensors.pop(key, None)
    layer.tensors |= {key: change(before)} if change else {}
    with pytest.raises(KodkodError, match=message):
        layer.stored(tmp_path).read(CPU)

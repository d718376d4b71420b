"""The Qwen VL models in the layouts that they were published in, which transformers no longer saves."""

import json

import pytest
from safetensors.torch import load_file

from kodkod.quantize.exl2.fast import convert_fast
from tests import families, tiny
from tests.commands.convert.runs import divergence
from tests.engine.forward import load, logits
from tests.models.test_family_serving import TOKENS, assert_close

PROMPT = TOKENS[:70]


def transpose_experts(folder):
    """Stacks the experts as [experts, inputs, outputs]."""
    stored = load_file(folder / "model.safetensors")
    stacks = {key: x.transpose(1, 2).contiguous() for key, x in stored.items() if ".experts." in key}
    assert len(stacks) == 4
    tiny.edit_tensors(folder, stacks)


@pytest.mark.parametrize("width", [64, pytest.param(128, marks=pytest.mark.slow)], ids=["square entry", "square exit"])
def test_experts_are_stacked_with_their_inputs_first(tmp_path, width):
    folder = families.build(tmp_path / "model", "qwen3-vl-moe", moe_intermediate_size=width)
    expected = families.expected_logits(folder, PROMPT).clone()
    transpose_experts(folder)
    assert load_file(folder / "model.safetensors")["model.language_model.layers.0.mlp.experts.down_proj"].shape == (
        6,
        width,
        128,
    )
    assert_close(logits(load(folder), PROMPT), expected, "qwen3-vl-moe")
    if width == 128:
        convert_fast(folder, tmp_path / "out", 8, 8)
        assert divergence(expected, logits(load(tmp_path / "out"), PROMPT)) < 0.1


@pytest.mark.parametrize("name", [pytest.param("qwen2-vl", marks=pytest.mark.slow), "qwen2.5-vl"])
def test_a_flat_config_with_mrope_as_its_type(tmp_path, name):
    folder = families.build(tmp_path, name)
    assert "model.layers.0.self_attn.q_proj.bias" in load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    text = config.pop("text_config")
    for key in ("rope_parameters", "layer_types", "rms_norm_eps"):
        del text[key]
    rope = {"rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
    (folder / "config.json").write_text(json.dumps(text | config | rope))
    assert_close(logits(load(folder), PROMPT), families.expected_logits(folder, PROMPT), name)

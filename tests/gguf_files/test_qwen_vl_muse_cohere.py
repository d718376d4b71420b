"""GGUFs of the Qwen VL models, Muse Glimmer and Command, as llama.cpp's converter wrote them, against transformers."""

import pytest

from tests import tiny
from tests.cases import slow_but
from tests.gguf_files.samples import Sample, check, unpacked
from tests.models.test_qwen_vl import transpose_experts

_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
_FOUR_LAYERS = {"num_hidden_layers": 4, "layer_types": None}  # llama.cpp fixes Command A's pattern
SAMPLES = {
    "cohere": Sample("cohere", _HEADS | {"num_attention_heads": 4, "num_key_value_heads": 2}),
    "cohere2": Sample("cohere2", _HEADS | _FOUR_LAYERS, prepare=lambda folder: tiny.edit_config(folder, rotary_pct=1)),
    "muse-glimmer": Sample("muse-glimmer", _HEADS | {"head_dim": 32, "post_norm_eps": 1e-8}),
    "qwen2.5-vl": Sample("qwen2.5-vl", _HEADS | {"use_sliding_window": False}),
    "qwen3-vl": Sample("qwen3-vl", _HEADS),
    "qwen3-vl-moe": Sample(
        "qwen3-vl-moe", _HEADS | {"num_experts": 3, "moe_intermediate_size": 32}, prepare=transpose_experts
    ),
}


@pytest.mark.parametrize("name", slow_but(SAMPLES, "cohere", "muse-glimmer"))
def test_logits_are_those_of_the_source(tmp_path, name):
    check(name, unpacked(name, tmp_path))

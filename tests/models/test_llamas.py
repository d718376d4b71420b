"""The dense families that are close to Llama, in forms that transformers does not save."""

import pytest

from kodkod.models.registry import read_architecture
from tests import families, tiny
from tests.engine.forward import load, logits
from tests.models.test_family_loading import PROMPT, rewrite
from tests.models.test_family_serving import assert_close
from tests.models.test_refusals import read


@pytest.mark.wide
def test_hyperclovax_vision_loads_as_it_is_published(tmp_path):
    folder = families.build(tmp_path, "hyperclovax-vision")
    expected = families.expected_logits(folder, PROMPT)

    def renamed(name):
        return name if "lm_head" in name else name.replace("language_model.", "language_model.model.")

    rewrite(folder, lambda tensors: {renamed(name): tensor for name, tensor in tensors.items()})
    tiny.edit_config(folder, architectures=["HCXVisionV2ForCausalLM"], model_type="vlm")
    assert_close(logits(load(folder), PROMPT), expected, "hyperclovax-vision")


@pytest.mark.parametrize("pattern", ["LLLG", 4, None])
def test_exaones_pattern_decides_windows_and_rotation(pattern):
    layers = read("exaone4", num_hidden_layers=8, sliding_window_pattern=pattern).attentions
    assert [(each.window, bool(each.rope.frequencies)) for each in layers] == ([(4096, True)] * 3 + [(None, False)]) * 2


def test_olmos_scaling_is_only_for_full_layers_in_any_layout():
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
    kinds = {"full_attention": yarn | {"rope_theta": 1e3}, "sliding_attention": {"rope_theta": 1e3}}
    layouts = [{"rope_parameters": kinds}, {"rope_parameters": kinds["full_attention"]}]
    layouts += [{"rope_scaling": yarn, "rope_theta": 1e3}]
    assert len({read("olmo3", num_hidden_layers=4, **layout).blocks for layout in layouts}) == 1


def test_decis_widths_are_those_of_nemotron_super():
    attention = {"n_heads_in_group": 8, "no_op": False, "num_sink_tokens": None, "unshifted_sink": False}
    blocks = [{"attention": attention, "ffn": {"ffn_mult": factor, "sparsify": None}} for factor in (5.25, 2.625, 1.0)]
    sizes = {"hidden_size": 8192, "num_attention_heads": 64, "num_key_value_heads": None, "vocab_size": 128256}
    config = {"architectures": ["DeciLMForCausalLM"], "num_hidden_layers": 3, "intermediate_size": None} | sizes
    model = read_architecture(config | {"block_configs": blocks}, "Super")
    assert [block.mlp.up.out_features for block in model.blocks] == [28672, 14336, 5632]
    assert {each.kv_heads for each in model.attentions} == {8}

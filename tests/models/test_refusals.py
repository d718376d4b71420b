"""Architectures that are not known, and configs that ask for mathematics that is not built."""

import pytest
from transformers import AutoConfig

from kodkod.errors import KodkodError
from kodkod.models.registry import read_architecture
from kodkod.protocol.types import RopeScaling
from tests import families


def read(kind, **settings):
    return read_architecture(families._SIZES | {"model_type": kind} | settings, "tiny")


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("LlamaForSequenceClassification", ": LlamaForCausalLM."),
        ("Phi4MultimodalForCausalLM", ": Phi3ForCausalLM."),
        ("Gemma3nForConditionalGeneration", ": Gemma3ForCausalLM, Gemma2ForCausalLM, Gemma4ForCausalLM."),
        ("RwkvForCausalLM", "docs/reference/models.md lists."),
        pytest.param("x" * 10**6, "docs/reference/models.md lists.", id="endless"),
    ],
)
def test_an_unknown_architecture_is_told_its_nearest_families(name, ending):
    with pytest.raises(KodkodError, match=f"has the architecture '{name[:80]}'") as refusal:
        read("", architectures=[name])
    assert str(refusal.value).endswith(ending) and len(str(refusal.value)) < 300


def deci(attention):
    return {"block_configs": [{"attention": attention, "ffn": {"ffn_mult": 1.0}}] * 2}


_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}


@pytest.mark.parametrize(
    ("kind", "settings", "key"),
    [
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("mistral3", {"text_config": families._SIZES | {"is_causal": False}}, "is_causal"),
        ("llama", {"attention_chunk_size": 64}, "attention_chunk_size"),
        ("llama", {"clip_qkv": 8.0}, "clip_qkv"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "rms_norm_eps"),
        ("mistral", {"per_layer_config": {"0": {"skip": ["mlp"]}}}, "skip"),
        *((kind, _SLIDING, "layer_types") for kind in ("llama", "glm4", "granite")),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("phi3", {"rope_scaling": {"type": "longrope", "short_mscale": 1.2}}, "short_mscale"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("apertus", {"qk_norm": False}, "qk_norm"),
        ("apertus", {"post_norm": True}, "post_norm"),
        ("apertus", {"hidden_act": "silu"}, "hidden_act"),
        ("decilm", deci({"n_heads_in_group": None, "replace_with_linear": True}), "replace_with_linear"),
        ("decilm", deci({"n_heads_in_group": 2, "window_length": 64}), "window_length"),
        ("decilm", deci({"n_heads_in_group": 3}), "n_heads_in_group"),
        ("decilm", deci({"no_op": True}), "block_configs"),
        ("decilm", {"num_key_value_heads_per_layer": [2, 1]}, "num_key_value_heads_per_layer"),
        ("ernie4_5", {"compression_ratio": 2.0}, "compression_ratio"),
        ("exaone4", {"sliding_window_pattern": "LLXG"}, "sliding_window_pattern"),
        ("hyperclovax_vision_v2", {"text_config": {"model_type": "qwen2"}}, "model_type"),
        ("iquestcoder", {"use_sliding_window": True}, "use_sliding_window"),
    ],
)
def test_other_mathematics_is_refused_by_its_key(kind, settings, key):
    with pytest.raises(KodkodError, match=f"sets '{key}' to"):
        read(kind, **settings)


def test_keys_that_ask_for_nothing_are_taken():
    idle = {"is_causal": True, "clip_qkv": None, "per_layer_config": {}, "layer_types": ["full_attention"] * 2}
    assert read("llama", **idle) == read("llama")


@pytest.mark.parametrize("kind", ["apertus", "ministral3"])
def test_a_config_without_a_rope_has_transformers_scaled_one(kind):
    theirs = AutoConfig.for_model(kind).rope_parameters
    assert read(kind) == read(kind, rope_parameters=theirs) != read(kind, rope_scaling=None)


def test_gemmas_scaling_may_be_given_once_in_the_new_layout():
    linear, kinds = {"rope_type": "linear", "factor": 8.0}, {"layer_types": _SLIDING["layer_types"]}
    flat = read("gemma3_text", rope_parameters=linear, **kinds)
    assert flat == read("gemma3_text", rope_scaling=linear, **kinds) != read("gemma3_text", **kinds)


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "qwen3_moe"])
def test_a_model_with_dual_chunk_attention_ends_with_its_first_chunk(kind):
    dual = {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}
    model = read(kind, max_position_embeddings=1010000, dual_chunk_attention_config=dual, moe_intermediate_size=64)
    assert model.positions == 253952
    config = families._SIZES | {"model_type": kind, "dual_chunk_attention_config": dual}
    with pytest.raises(KodkodError, match=r"'dual_chunk_attention_config' .* max_seq_len to at most 253952"):
        read_architecture(config, "tiny", rope=RopeScaling(length=253953))

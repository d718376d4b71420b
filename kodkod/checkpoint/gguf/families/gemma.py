"""Gemma 2 and 3."""

from kodkod.checkpoint.gguf.decoder import HEAD_NORMS, Json, attention_names, decoder_config, mlp_names, top_names
from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout, in_layers, norms

NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def gemma2(keys: ModelKeys) -> Layout:
    config = decoder_config(keys, "Gemma2ForCausalLM")
    config |= {
        "sliding_window": keys.count("attention.sliding_window", 4096),
        "layer_types": layer_types(keys, 2),
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50) or None,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30) or None,
    }
    keys.only("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return _gemma(config, NORMS, layers_of_27b=46)


def gemma3(keys: ModelKeys) -> Layout:
    config, window = decoder_config(keys, "Gemma3ForCausalLM"), keys.count("attention.sliding_window", 0, minimum=0)
    near = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 1e4)}
    far = config["rope_parameters"] | {"rope_theta": keys.number("rope.freq_base", 1e6)}
    config |= {
        "sliding_window": window or None,
        "layer_types": layer_types(keys, 6 if window else 1),
        "rope_parameters": {"sliding_attention": near, "full_attention": far},
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
    }
    return _gemma(config, NORMS | HEAD_NORMS, layers_of_27b=62)


def layer_types(keys: ModelKeys, period: int) -> list[str]:
    """Which layers slide. The key lists them, or gives the period whose last layer does not."""
    key = "attention.sliding_window_pattern"
    slides = keys.counts(key, keys.layers, period)
    if not keys.is_list(key):
        slides = [not slides[0] or (layer + 1) % slides[0] for layer in range(keys.layers)]
    return ["sliding_attention" if each else "full_attention" for each in slides]


def _gemma(config: Json, block_norms: dict[str, str], layers_of_27b: int) -> Layout:
    """No key gives the scale of the queries. As in llama.cpp, the 27B's is known by its number of layers."""
    large = config["num_hidden_layers"] == layers_of_27b
    scalar = config["hidden_size"] // config["num_attention_heads"] if large else config["head_dim"]
    names = {**attention_names(config), **mlp_names(), **norms(block_norms, one_added=True)}
    return Layout(config | {"query_pre_attn_scalar": scalar}, top_names(one_added=True), in_layers(names))

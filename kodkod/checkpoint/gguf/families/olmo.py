"""OLMo 2, which also stands for Olmo 3, and EXAONE 4."""

from kodkod.checkpoint.gguf.decoder import HEAD_NORMS, Json, attention_names, decoder_config, mlp_names, top_names
from kodkod.checkpoint.gguf.families.gemma import layer_types
from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout, in_layers, norms

_NORMS = {"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}


def olmo2(keys: ModelKeys) -> Layout:
    window = keys.count("attention.sliding_window", 0, minimum=0)
    config = decoder_config(keys, "Olmo3ForCausalLM" if window else "Olmo2ForCausalLM")
    if window:
        far = config["rope_parameters"]
        near = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", far["rope_theta"])}
        config["rope_parameters"] = {"sliding_attention": near, "full_attention": far}
    return _layout(keys, config, window)


def exaone4(keys: ModelKeys) -> Layout:
    config = decoder_config(keys, "Exaone4ForCausalLM")
    keys.only("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    usual = 4096 if keys.layers == 64 else 0  # as in llama.cpp, the 32B is known by its number of layers
    return _layout(keys, config, keys.count("attention.sliding_window", usual, minimum=0))


def _layout(keys: ModelKeys, config: Json, window: int) -> Layout:
    config = config | {"sliding_window": window or None, "layer_types": layer_types(keys, 4 if window else 1)}
    names = {**attention_names(config), **mlp_names(), **norms(_NORMS | HEAD_NORMS)}
    return Layout(config, top_names(), in_layers(names))

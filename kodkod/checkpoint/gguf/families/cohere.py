"""Command R and A."""

from kodkod.checkpoint.gguf.decoder import HEAD_NORMS, Json, attention_names, decoder_config, mlp_names, top_names
from kodkod.checkpoint.gguf.families.gemma import layer_types
from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout, in_layers, norms


def command_r(keys: ModelKeys) -> Layout:
    normed = "blk.0.attn_q_norm.weight" in keys.tensors
    return _cohere(keys, "CohereForCausalLM", {"use_qk_norm": normed}, HEAD_NORMS if normed else {})


def cohere2(keys: ModelKeys) -> Layout:
    keys.only("rope.freq_base_swa", keys.number("rope.freq_base", 1e4))
    windows = {"sliding_window": keys.count("attention.sliding_window"), "layer_types": layer_types(keys, 4)}
    return _cohere(keys, "Cohere2ForCausalLM", windows, {})


def _cohere(keys: ModelKeys, architecture: str, own: Json, head_norms: dict[str, str]) -> Layout:
    config = decoder_config(keys, architecture, eps_key="attention.layer_norm_epsilon") | own
    config["layer_norm_eps"] = config.pop("rms_norm_eps")
    config["logit_scale"] = keys.number("logit_scale", 0) or 1
    names = {**attention_names(config), **mlp_names(), **norms({"attn_norm": "input_layernorm"} | head_norms)}
    return Layout(config, top_names(), in_layers(names))

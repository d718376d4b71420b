"""Muse Glimmer."""

from kodkod.checkpoint.gguf.decoder import attention_names, decoder_config, mlp_names, top_names
from kodkod.checkpoint.gguf.families.gemma import NORMS, layer_types
from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout, Matrix, in_layers, norms
from kodkod.errors import KodkodError


def muse_glimmer(keys: ModelKeys) -> Layout:
    """As in llama.cpp, only the layers with a window have a rope, and the later norms have the default epsilon."""
    config, kinds = decoder_config(keys, "MuseGlimmerForConditionalGeneration"), layer_types(keys, 4)
    rope = config["rope_parameters"]
    rope["rope_theta"] = keys.number("rope.freq_base_swa", rope["rope_theta"])
    config |= {
        "sliding_window": keys.count("attention.sliding_window"),
        "layer_types": kinds,
        "layer_rope_theta": [rope["rope_theta"] if kind == "sliding_attention" else 0 for kind in kinds],
        "qk_scale_factor": _constant(keys, "attn_q_norm") * _constant(keys, "attn_k_norm"),
        "output_multiplier": keys.number("logit_scale"),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30) or None,
    }
    names = {**attention_names(config, paired=True), **mlp_names(), **norms(NORMS, one_added=True)}
    return Layout(config, top_names(), in_layers(names | {"attn_gate": Matrix("self_attn.gate_proj")}))


def _constant(keys: ModelKeys, norm: str) -> float:
    """The converter gives weights to the norms of the heads, and keeps the queries' factor in them."""
    values = {value for layer in range(keys.layers) for value in keys.factors(f"blk.{layer}.{norm}.weight")}
    if len(values) != 1:
        raise KodkodError(
            f"The weights of '{norm}' in {keys.path} are not all equal, which kodkod does not support in this family. "
            "Use another conversion of the model."
        )
    return values.pop()

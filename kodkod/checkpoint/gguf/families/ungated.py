"""Arcee's AFM and Apertus, whose MLPs have no gate."""

from dataclasses import replace

from kodkod.checkpoint.gguf.decoder import HEAD_NORMS, decoder_config, decoder_layout
from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout, Matrix, Names, norms

_MLP: Names = {"ffn_up": Matrix("mlp.up_proj"), "ffn_down": Matrix("mlp.down_proj")}


def arcee(keys: ModelKeys) -> Layout:
    return decoder_layout(decoder_config(keys, "ArceeForCausalLM"), _MLP, paired=True)


def apertus(keys: ModelKeys) -> Layout:
    numbers: dict[str, float] = {}
    for part in ("alpha_p", "alpha_n", "beta", "eps"):
        key = f"xielu.{part}"
        values = keys.file.numbers(key) if keys.file.is_list(key) else [keys.file.number(key)] * keys.layers
        if len(values) != keys.layers:
            raise keys.file.wrong(key, f"a number for each of {keys.layers} layers")
        numbers |= {f"model.layers.{layer}.mlp.act_fn.{part}": value for layer, value in enumerate(values)}
    own = norms({"attn_norm": "attention_layernorm", "ffn_norm": "feedforward_layernorm"} | HEAD_NORMS)
    return replace(decoder_layout(decoder_config(keys, "ApertusForCausalLM"), _MLP, own), numbers=numbers)

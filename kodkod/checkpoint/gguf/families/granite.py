"""Granite 3, which also stands for Granite 4.0 without Mamba or experts."""

from kodkod.checkpoint.gguf.decoder import Json, decoder_config, decoder_layout, mlp_names
from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout


def granite(keys: ModelKeys) -> Layout:
    keys.only("rope.scaling.finetuned", True)  # here it says whether there is a rope
    config = decoder_config(keys, "GraniteForCausalLM")
    # Granite 4.0 has the keys of layers that it lacks, and its MLP is the shared expert of its larger relatives.
    keys.ignore("ssm.", "deepstack_mapping")
    config |= {
        "intermediate_size": keys.count("expert_shared_feed_forward_length", 0, 0) or config["intermediate_size"],
        **multipliers(keys, config["head_dim"]),
    }
    return decoder_layout(config, mlp_names(), paired=True)


def multipliers(keys: ModelKeys, head_dim: int) -> Json:
    return {
        "attention_multiplier": keys.number("attention.scale", 0) or head_dim**-0.5,
        "embedding_multiplier": keys.number("embedding_scale", 0) or 1,
        "residual_multiplier": keys.number("residual_scale", 0) or 1,
        "logits_scaling": keys.number("logit_scale", 1),
    }

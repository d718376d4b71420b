"""Llama, which also stands for Mistral and Mixtral; Mistral 3; SmolLM3; ERNIE 4.5; and Seed-OSS."""

from kodkod.checkpoint.gguf.decoder import decoder_config, decoder_layout, expert_names, experts_config, mlp_names
from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout, norms
from kodkod.checkpoint.gguf.rope import original_length


def llama(keys: ModelKeys) -> Layout:
    window = keys.count("attention.sliding_window", 0, minimum=0) or None
    if keys.count("expert_count", 0, minimum=0):
        config = decoder_config(keys, "MixtralForCausalLM") | experts_config(keys)
        names = expert_names(keys.count("feed_forward_length"), "block_sparse_moe", ("w1", "w3", "w2"))
    else:
        config, names = decoder_config(keys, "MistralForCausalLM" if window else "LlamaForCausalLM"), mlp_names()
    return decoder_layout(config | {"sliding_window": window}, names, paired=True)


def mistral3(keys: ModelKeys) -> Layout:
    config = decoder_config(keys, "Ministral3ForCausalLM")
    if growth := keys.number("attention.temperature_scale", 0):
        config["rope_parameters"] |= {
            "llama_4_scaling_beta": growth,
            "original_max_position_embeddings": original_length(keys),
        }
    return decoder_layout(config, mlp_names(), paired=True)


def smollm3(keys: ModelKeys) -> Layout:
    config = decoder_config(keys, "SmolLM3ForCausalLM")
    if keys.has("attention.rope_pattern"):
        config["no_rope_layers"] = keys.counts("attention.rope_pattern", keys.layers)
    return decoder_layout(config, mlp_names(), paired=True)


def ernie4_5(keys: ModelKeys) -> Layout:
    return decoder_layout(decoder_config(keys, "Ernie4_5ForCausalLM"), mlp_names())


def seed_oss(keys: ModelKeys) -> Layout:
    between = norms({"post_attention_norm": "post_attention_layernorm"})
    return decoder_layout(decoder_config(keys, "SeedOssForCausalLM"), mlp_names(), between)

"""Qwen2 and Qwen3, with or without experts."""

from kodkod.checkpoint.gguf.decoder import (
    HEAD_NORMS,
    decoder_config,
    decoder_layout,
    expert_names,
    expert_width,
    experts_config,
    mlp_names,
)
from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout, norms


def qwen2(keys: ModelKeys) -> Layout:
    return decoder_layout(decoder_config(keys, "Qwen2ForCausalLM"), mlp_names())


def qwen3(keys: ModelKeys) -> Layout:
    return decoder_layout(decoder_config(keys, "Qwen3ForCausalLM"), mlp_names(), norms(HEAD_NORMS))


def qwen3_moe(keys: ModelKeys) -> Layout:
    width = expert_width(keys)
    config = decoder_config(keys, "Qwen3MoeForCausalLM") | experts_config(keys)
    config |= {"moe_intermediate_size": width, "norm_topk_prob": True}
    return decoder_layout(config, expert_names(width), norms(HEAD_NORMS))

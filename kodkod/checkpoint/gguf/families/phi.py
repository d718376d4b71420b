"""Phi-3 and Phi-4."""

from kodkod.checkpoint.gguf.decoder import decoder_config, decoder_layout, fused_mlp_names
from kodkod.checkpoint.gguf.keys import ModelKeys
from kodkod.checkpoint.gguf.layout import Layout
from kodkod.checkpoint.gguf.rope import original_length


def phi3(keys: ModelKeys) -> Layout:
    config = decoder_config(keys, "Phi3ForCausalLM") | {
        "original_max_position_embeddings": original_length(keys),
        "sliding_window": keys.count("attention.sliding_window", 0, minimum=0) or None,
    }
    return decoder_layout(config, fused_mlp_names(keys.count("feed_forward_length")))

"""Phi-3 and Phi-4, whose own checkpoints fuse the matrices that share an input."""

from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder, fuse
from kodkod.models.specs import Architecture, BlockSpec
from kodkod.models.window import read_window


def phi3(config: Config) -> Architecture:
    lengths = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
    config = config.with_defaults(rms_norm_eps=1e-5, partial_rotary_factor=1.0, **lengths)
    parts = Decoder(config)

    def block(layer: int) -> BlockSpec:
        window = read_window(config, layer)  # the long models have one that is wider than their context
        split = parts.attention(layer, window if window and window < config.count("max_position_embeddings") else None)
        query, key, value = fuse(parts.name(layer, "self_attn.qkv_proj"), *split.qkv)
        return parts.block(layer, replace(split, query=query, key=key, value=value), parts.fused_mlp(layer))

    return parts.model("Phi-3", block)

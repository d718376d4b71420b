"""ERNIE 4.5 without experts: Llama that rotates adjacent pairs."""

from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.specs import Architecture, BlockSpec
from kodkod.models.window import require_full_attention


def ernie4_5(config: Config) -> Architecture:
    require_full_attention(config)
    config.only("compression_ratio", 1)
    sizes = {"max_position_embeddings": 131072, "head_dim": 128, "num_key_value_heads": 2}
    parts = Decoder(config.with_defaults(rms_norm_eps=1e-5, rope_theta=5e5, tie_word_embeddings=True, **sizes))

    def block(layer: int) -> BlockSpec:
        attention = parts.attention(layer)
        return parts.block(layer, replace(attention, rope=replace(attention.rope, interleaved=True)))

    return parts.model("ERNIE 4.5", block)

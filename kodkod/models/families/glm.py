"""GLM-4, which turns half of each head, in neighbouring pairs. From 0414 on, each half of a block ends in a norm."""

from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.specs import Architecture, BlockSpec


def glm(config: Config) -> Architecture:
    parts = _parts(config)
    return parts.model("GLM-4", lambda layer: _block(parts, layer))


def glm4(config: Config) -> Architecture:
    parts = _parts(config)

    def block(layer: int) -> BlockSpec:
        first, second = (parts.norm(parts.name(layer, f"post_{half}_layernorm")) for half in ("self_attn", "mlp"))
        return replace(_block(parts, layer), result_norms=(first, second))

    return parts.model("GLM-4", block)


def _parts(config: Config) -> Decoder:
    sizes = {"max_position_embeddings": 131072, "head_dim": 128, "num_key_value_heads": 2}
    return Decoder(config.with_defaults(partial_rotary_factor=0.5, rms_norm_eps=1.5625e-7, **sizes))


def _block(parts: Decoder, layer: int) -> BlockSpec:
    attention, biased = parts.attention(layer), parts.config.flag("attention_bias", True)
    rope = replace(attention.rope, interleaved=True)
    return parts.block(layer, replace(attention, rope=rope, needs_bias=biased), parts.fused_mlp(layer))

"""GLM-4, which rotates half of each head, in adjacent pairs. From 0414 on, each half of a block ends in a norm."""

from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.specs import Architecture, BlockSpec
from kodkod.models.window import require_full_attention


def glm(config: Config, *, result_norms: bool = False) -> Architecture:
    require_full_attention(config)
    sizes = {"max_position_embeddings": 131072, "head_dim": 128, "num_key_value_heads": 2}
    parts = Decoder(config.with_defaults(partial_rotary_factor=0.5, rms_norm_eps=1.5625e-7, **sizes))

    def block(layer: int) -> BlockSpec:
        attention, biased = parts.attention(layer), parts.config.flag("attention_bias", True)
        rope = replace(attention.rope, interleaved=True)
        plain = parts.block(layer, replace(attention, rope=rope, needs_bias=biased), parts.fused_mlp(layer))
        first, second = (parts.norm(parts.name(layer, f"post_{half}_layernorm")) for half in ("self_attn", "mlp"))
        return replace(plain, result_norms=(first, second)) if result_norms else plain

    return parts.model("GLM-4", block)


def glm4(config: Config) -> Architecture:
    return glm(config, result_norms=True)

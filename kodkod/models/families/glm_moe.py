"""GLM-4.5 and its like: plain attention, and after any dense layers, experts that are routed by sigmoids."""

from collections.abc import Callable
from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.moe import read_grouped_moe
from kodkod.models.specs import Architecture, BlockSpec, MatrixSpec, MtpSpec
from kodkod.models.window import read_window

_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
}


def glm4_moe(config: Config) -> Architecture:
    parts = Decoder(config.with_defaults(**_DEFAULTS, partial_rotary_factor=0.5))
    dense, normed = config.count("first_k_dense_replace", 1, minimum=0), config.flag("use_qk_norm", False)

    def block(layer: int) -> BlockSpec:
        return _block(parts, layer, dense=dense, head_norms=normed)

    return replace(parts.model("GLM-4.5", block), mtp=glm_mtp(parts, block))


def solar_open(config: Config) -> Architecture:
    parts = Decoder(config.with_defaults(**_DEFAULTS, head_dim=128, rope_theta=1e6))
    return parts.model("Solar Open", lambda layer: _block(parts, layer))


def dots1(config: Config) -> Architecture:
    config = config.with_defaults(max_position_embeddings=2048, sliding_window=4096, norm_topk_prob=False)
    parts, dense = Decoder(config), config.count("first_k_dense_replace", 0, minimum=0)

    def block(layer: int) -> BlockSpec:
        window = read_window(config, layer, slides=layer >= config.count("max_window_layers", 62, minimum=0))
        return _block(parts, layer, dense=dense, head_norms=True, window=window)

    return parts.model("dots.llm1", block)


def glm_mtp(parts: Decoder, block: Callable[[int], BlockSpec]) -> MtpSpec:
    """The MTP head that is stored as one layer past the last, which `block` must be able to describe."""
    layer = parts.config.count("num_hidden_layers")
    return MtpSpec(
        embedding_norm=parts.norm(parts.name(layer, "enorm")),
        state_norm=parts.norm(parts.name(layer, "hnorm")),
        fusion=MatrixSpec(parts.name(layer, "eh_proj"), 2 * parts.hidden, parts.hidden),
        block=block(layer),
        norm=parts.norm(parts.name(layer, "shared_head.norm")),
        promised=any(map(parts.config.values.get, ("num_nextn_predict_layers", "num_mtp_layers"))),
    )


def _block(
    parts: Decoder, layer: int, *, dense: int = 0, head_norms: bool = False, window: int | None = None
) -> BlockSpec:
    attention = parts.attention(layer, window, head_norms=head_norms)
    attention = replace(attention, needs_bias=parts.config.flag("attention_bias", False))
    return parts.block(layer, attention, None if layer < dense else read_grouped_moe(parts, layer))

"""Command R and A: one LayerNorm before both halves of a block, which are parallel, and scaled logits."""

from collections.abc import Callable
from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.specs import Architecture, BlockSpec, SelfAttentionSpec
from kodkod.models.window import read_window

# Published configs state these, and transformers builds nothing else.
_FIXED = {
    "order_of_interleaved_layers": "local_attn_first",
    "position_embedding_type": "rope_gptj",
    "rotary_pct": 1,
    "use_gated_activation": True,
    "use_parallel_block": True,
}


def cohere(config: Config) -> Architecture:
    trained = config.count("model_max_length", 1)  # the first Command R understates its max_position_embeddings

    def attention(parts: Decoder, layer: int) -> SelfAttentionSpec:
        spec = parts.attention(layer, head_norms=config.flag("use_qk_norm", False))
        rope = replace(spec.rope, interleaved=True, positions=max(spec.rope.positions, trained))
        return replace(spec, rope=rope, norms=tuple(replace(norm, centred=True) for norm in spec.norms))

    return _cohere("Command R", config.with_defaults(rope_theta=5e5), attention)


def cohere2(config: Config) -> Architecture:
    config.only("use_qk_norm", False)
    pattern = config.count("sliding_window_pattern", 4)

    def attention(parts: Decoder, layer: int) -> SelfAttentionSpec:
        spec = parts.attention(layer, read_window(parts.config, layer, slides=(layer + 1) % pattern != 0))
        rope = replace(spec.rope, interleaved=True) if spec.window else replace(spec.rope, frequencies=())
        return replace(spec, rope=rope)

    return _cohere("Command A", config.with_defaults(sliding_window=4096), attention)


def cohere2_vision(config: Config) -> Architecture:
    """transformers leaves out the text model's `logit_scale` here."""
    config.only("model_type", "cohere2")
    return cohere2(config.varied(logit_scale=1))


def _cohere(family: str, config: Config, attention: Callable[[Decoder, int], SelfAttentionSpec]) -> Architecture:
    for key, value in _FIXED.items():
        config.only(key, value)
    config = config.with_defaults(max_position_embeddings=8192, tie_word_embeddings=True)
    parts = Decoder(config.varied(rms_norm_eps=config.number("layer_norm_eps", 1e-5)))

    def block(layer: int) -> BlockSpec:
        norm = replace(parts.norm(parts.name(layer, "input_layernorm")), centred=True)
        return BlockSpec(norm, attention(parts, layer), norm, parts.mlp(layer), parallel=True)

    model = parts.model(family, block)
    return replace(model, norm=replace(model.norm, centred=True, factor=config.number("logit_scale", 0.0625)))

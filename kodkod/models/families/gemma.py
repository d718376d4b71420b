"""Gemma 2 and 3: GELU, norms of 1 + weight on both sides of each half of a block, and mostly sliding windows."""

from collections.abc import Callable
from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.rope import ropes_by_kind
from kodkod.models.specs import Architecture, BlockSpec, SelfAttentionSpec
from kodkod.models.window import layer_is, read_window

# The published text_config of Gemma 3 leaves out whatever has these values.
_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def gemma2(config: Config) -> Architecture:
    config = config.with_defaults(
        vocab_size=256000, max_position_embeddings=8192, attn_logit_softcapping=50, final_logit_softcapping=30
    )

    def attention(parts: Decoder, layer: int) -> SelfAttentionSpec:
        spec = parts.attention(layer, read_window(parts.config, layer, slides=layer % 2 == 0))
        return replace(spec, softcap=config.unless_null("attn_logit_softcapping"))

    return _gemma("Gemma 2", config, attention)


def gemma3(config: Config) -> Architecture:
    config = config.with_defaults(vocab_size=262208, max_position_embeddings=131072, rope_theta=1e6)
    config.only("attn_logit_softcapping")
    pattern, window_theta = config.count("sliding_window_pattern", 6), config.number("rope_local_base_freq", 1e4)

    def attention(parts: Decoder, layer: int) -> SelfAttentionSpec:
        slides = layer_is(parts.config, layer, "sliding_attention", otherwise=(layer + 1) % pattern != 0)
        window = read_window(parts.config, layer, slides)
        far, near = ropes_by_kind(config, parts.head_dim, window_theta)
        return parts.attention(layer, window, head_norms=True, rope=near if slides else far)

    return _gemma("Gemma 3", config, attention)


def _gemma(family: str, config: Config, attention: Callable[[Decoder, int], SelfAttentionSpec]) -> Architecture:
    config = config.with_defaults(**_DEFAULTS)
    if config.flag("use_bidirectional_attention", False):
        raise config.wrong("use_bidirectional_attention", "false in a model that generates text")
    parts = Decoder(config, norm_offset=1.0, activation_key="hidden_activation")

    def block(layer: int) -> BlockSpec:
        scaled = replace(attention(parts, layer), scale=config.number("query_pre_attn_scalar") ** -0.5)
        plain = parts.block(layer, scaled)
        before, after = (parts.norm(parts.name(layer, f"{side}_feedforward_layernorm")) for side in ("pre", "post"))
        return replace(plain, mlp_norm=before, result_norms=(plain.mlp_norm, after))

    softcap = config.unless_null("final_logit_softcapping")
    return replace(parts.model(family, block), embedding_scale=parts.hidden**0.5, softcap=softcap)

"""Olmo 2 and 3, and EXAONE 4: each half of a block has its norm after it, and queries and keys are normed."""

from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.rope import ropes_by_kind
from kodkod.models.specs import Architecture, BlockSpec, NormSpec, SelfAttentionSpec
from kodkod.models.window import layer_is, read_window, require_full_attention

_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "sliding_window": 4096}


def olmo2(config: Config) -> Architecture:
    require_full_attention(config)
    parts = Decoder(config.with_defaults(**_DEFAULTS))
    return parts.model("OLMo 2", lambda layer: _block(parts, layer, _normed_together(parts, parts.attention(layer))))


def olmo3(config: Config) -> Architecture:
    config = config.with_defaults(**_DEFAULTS, rope_theta=5e5)
    parts, theta = Decoder(config), config.section("rope_parameters").number("rope_theta", config.number("rope_theta"))
    far, near = ropes_by_kind(config, parts.head_dim, theta)

    def block(layer: int) -> BlockSpec:
        slides = layer_is(config, layer, "sliding_attention", otherwise=(layer + 1) % 4 != 0)
        attention = parts.attention(layer, read_window(config, layer, slides), rope=near if slides else far)
        return _block(parts, layer, _normed_together(parts, attention))

    return parts.model("Olmo 3", block)


def exaone4(config: Config) -> Architecture:
    """If it has a window, its full layers have no position encoding."""
    config = config.with_defaults(**_DEFAULTS)
    parts, windowed = Decoder(config), config.unless_null("sliding_window") is not None

    def block(layer: int) -> BlockSpec:
        window = read_window(config, layer, windowed and not config.has("layer_types") and _is_local(config, layer))
        attention = parts.attention(layer, window, head_norms=True)
        if windowed and window is None:
            attention = replace(attention, rope=replace(attention.rope, frequencies=(), short=None))
        return _block(parts, layer, attention)

    return parts.model("EXAONE 4", block)


def _is_local(config: Config, layer: int) -> bool:
    """The pattern is a period, or a letter for each layer of one."""
    if not isinstance(letters := config.values.get("sliding_window_pattern"), str):
        return (layer + 1) % config.count("sliding_window_pattern", 4) != 0
    if not letters or set(letters) - {"L", "G"}:
        raise config.wrong("sliding_window_pattern", "a number, or letters such as LLLG")
    return letters[layer % len(letters)] == "L"


def _normed_together(parts: Decoder, attention: SelfAttentionSpec) -> SelfAttentionSpec:
    sides = attention.query, attention.key
    norms = tuple(parts.norm(f"{side.name.removesuffix('proj')}norm", side.out_features) for side in sides)
    return replace(attention, norms=norms)


def _block(parts: Decoder, layer: int, attention: SelfAttentionSpec) -> BlockSpec:
    first, second = (parts.norm(parts.name(layer, f"post_{half}_layernorm")) for half in ("attention", "feedforward"))
    none = NormSpec.identity(parts.hidden)
    return BlockSpec(none, attention, none, parts.mlp(layer), (first, second))

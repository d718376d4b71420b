"""Muse Glimmer: Gemma's four norms, gated heads, norms without weights, and no rope in the layers that see far."""

from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.specs import Architecture, BlockSpec, MatrixSpec, NormSpec
from kodkod.models.window import read_window

_DEFAULTS = {
    "vocab_size": 202048,
    "hidden_size": 6656,
    "intermediate_size": 19968,
    "num_hidden_layers": 52,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "post_norm_eps": 1e-8,
    "sliding_window": 2048,
    "qk_scale_factor": 3.87,
    "output_multiplier": 26**-0.5,
    "final_logit_softcapping": 20.0,
}


def muse_glimmer(config: Config) -> Architecture:
    config = config.with_defaults(**_DEFAULTS)
    parts, eps = Decoder(config, norm_offset=1.0, activation_key="hidden_activation"), config.number("rms_norm_eps")
    layers = config.count("num_hidden_layers")
    near = [(layers - 1 - layer) % 4 != 0 for layer in range(layers)]
    turning = _turning(config, layers) if config.has("layer_rope_theta") else near
    head_norms = tuple(NormSpec.unweighted(parts.head_dim, eps, each) for each in (config.number("qk_scale_factor"), 1))

    def block(layer: int) -> BlockSpec:
        plain = parts.attention(layer, read_window(config, layer, near[layer]))
        attention = replace(
            plain,
            rope=plain.rope if turning[layer] else replace(plain.rope, frequencies=()),
            norms=head_norms,
            gate=MatrixSpec(parts.name(layer, "self_attn.gate_proj"), parts.hidden, plain.query.out_features),
        )
        before, between, *after = (
            parts.norm(parts.name(layer, f"{part}_layernorm"))
            for part in ("input", "pre_feedforward", "post_attention", "post_feedforward")
        )
        first, second = (replace(norm, eps=config.number("post_norm_eps")) for norm in after)
        return BlockSpec(before, attention, between, parts.mlp(layer), (first, second))

    model = parts.model("Muse Glimmer", block)
    return replace(
        model,
        embedding_norm=NormSpec.unweighted(parts.hidden, eps),
        norm=replace(model.norm, offset=0.0, factor=config.number("output_multiplier")),
        softcap=config.unless_null("final_logit_softcapping"),
    )


def _turning(config: Config, layers: int) -> list[bool]:
    """transformers documents a base for each layer, but only tells 0 from the rest. So another base is refused."""
    thetas, theta = config.numbers("layer_rope_theta"), config.number("rope_theta", 1e4)
    for key in ("rope_parameters", "rope_scaling"):
        theta = config.section(key).number("rope_theta", theta)
    if len(thetas) < layers or set(thetas) - {0, theta}:
        raise config.wrong("layer_rope_theta", f"0 or the rope_theta ({theta:g}) for each layer")
    return [bool(each) for each in thetas]

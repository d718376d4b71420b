"""Llamas whose MLP has no gate: Arcee's AFM with a squared ReLU, and Apertus with xIELU and normed heads."""

from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.specs import Architecture, BlockSpec, XieluSpec
from kodkod.models.window import require_full_attention

_LLAMA3 = {"factor": 8.0, "original_max_position_embeddings": 8192, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def arcee(config: Config) -> Architecture:
    require_full_attention(config)
    parts = Decoder(config.with_defaults(max_position_embeddings=4096, rms_norm_eps=1e-5, hidden_act="relu2"))

    def block(layer: int) -> BlockSpec:
        return parts.block(layer, parts.attention(layer), replace(parts.mlp(layer), gate=None))

    return parts.model("AFM", block)


def apertus(config: Config) -> Architecture:
    require_full_attention(config)
    for key, usual in {"hidden_act": "xielu", "qk_norm": True, "post_norm": False}.items():
        config.only(key, usual)
    config = config.with_defaults(max_position_embeddings=65536, rms_norm_eps=1e-5, rope_theta=1.2e7)
    parts = Decoder(config.with_default_scaling(1.2e7, rope_type="llama3", **_LLAMA3).varied(hidden_act=None))

    def block(layer: int) -> BlockSpec:
        before, between = (parts.norm(parts.name(layer, f"{half}_layernorm")) for half in ("attention", "feedforward"))
        mlp = replace(parts.mlp(layer), gate=None, activation=XieluSpec(parts.name(layer, "mlp.act_fn")))
        return BlockSpec(before, parts.attention(layer, head_norms=True), between, mlp)

    return parts.model("Apertus", block)

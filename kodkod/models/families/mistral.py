"""Mistral, which may have a sliding window; the text model of Mistral 3; and Mixtral, which has experts."""

from kodkod.errors import KodkodError
from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.families.deepseek import mistral4
from kodkod.models.moe import read_moe
from kodkod.models.specs import Architecture, BlockSpec
from kodkod.models.window import read_window


def mistral(config: Config) -> Architecture:
    return _dense("Mistral", config.with_defaults(max_position_embeddings=131072, sliding_window=4096))


def ministral3(config: Config) -> Architecture:
    yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16384}
    config = config.with_default_scaling(1e6, **yarn, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)
    return _dense("Ministral 3", config.with_defaults(max_position_embeddings=262144, head_dim=128, rms_norm_eps=1e-5))


def mistral3(config: Config) -> Architecture:
    families = {"mistral": mistral, "ministral3": ministral3, "mistral4": mistral4}
    if (kind := config.text("model_type", "mistral")) not in families:
        raise KodkodError(
            f"{config.where} has a text model of type '{kind}', which kodkod does not support. "
            "Use a version of Mistral Small 3 or 4, or Ministral 3."
        )
    return families[kind](config)


def mixtral(config: Config) -> Architecture:
    config = config.with_defaults(
        max_position_embeddings=131072, rope_theta=1e6, rms_norm_eps=1e-5, num_experts=8, num_experts_per_tok=2
    )
    parts = Decoder(config)

    def block(layer: int) -> BlockSpec:
        experts = read_moe(
            parts, layer, "intermediate_size", normalised=True, part="block_sparse_moe", matrices=("w1", "w3", "w2")
        )
        return parts.block(layer, parts.attention(layer, read_window(config, layer)), experts)

    return parts.model("Mixtral", block)


def _dense(family: str, config: Config) -> Architecture:
    parts = Decoder(config)
    return parts.model(family, lambda layer: parts.block(layer, parts.attention(layer, read_window(config, layer))))

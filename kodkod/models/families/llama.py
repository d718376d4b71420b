"""Llama, and the families that differ from it only in their defaults."""

from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.specs import Architecture
from kodkod.models.window import require_full_attention


def llama(config: Config) -> Architecture:
    require_full_attention(config)
    parts = Decoder(config.over_defaults(max_position_embeddings=2048))
    return parts.model("Llama", lambda layer: parts.block(layer, parts.attention(layer)))


def seed_oss(config: Config) -> Architecture:
    sizes = {"max_position_embeddings": 524288, "head_dim": 128, "num_key_value_heads": 8}
    return replace(llama(config.with_defaults(**sizes)), family="Seed-OSS")


def iquest_coder(config: Config) -> Architecture:
    config.only("use_sliding_window", False)
    sizes = {"max_position_embeddings": 131072, "head_dim": 128, "num_key_value_heads": 8}
    return replace(llama(config.with_defaults(rms_norm_eps=1e-5, **sizes)), family="IQuest-Coder")

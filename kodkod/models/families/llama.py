"""Llama, and the families that differ from it only in their defaults."""

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.specs import Architecture
from kodkod.models.window import require_full_attention


def llama(config: Config) -> Architecture:
    return _plain("Llama", config.with_defaults(max_position_embeddings=2048))


def _plain(family: str, config: Config) -> Architecture:
    require_full_attention(config)
    parts = Decoder(config)
    return parts.model(family, lambda layer: parts.block(layer, parts.attention(layer)))

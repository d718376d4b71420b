"""Llama."""

from kodkod.engine.layers.specs import Architecture
from kodkod.engine.models.config import Config
from kodkod.engine.models.decoder import Decoder


def llama(config: Config) -> Architecture:
    parts = Decoder(config.with_defaults(max_position_embeddings=2048))
    return parts.model("Llama", lambda layer: parts.block(layer, parts.attention(layer)))

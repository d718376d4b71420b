"""Llama."""

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.specs import Architecture


def llama(config: Config) -> Architecture:
    parts = Decoder(config.with_defaults(max_position_embeddings=2048))
    return parts.model("Llama", lambda layer: parts.block(layer, parts.attention(layer)))

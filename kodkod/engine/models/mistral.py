"""Mistral: Llama with an optional sliding window."""

from kodkod.engine.layers.specs import Architecture
from kodkod.engine.models.config import Config
from kodkod.engine.models.llama import decoder
from kodkod.engine.models.window import read_window


def mistral(config: Config) -> Architecture:
    return decoder(config, "Mistral", default_positions=131072, window=lambda layer: read_window(config, layer))

"""SmolLM3: Llama, but every fourth layer has no position encoding."""

from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.specs import Architecture, BlockSpec
from kodkod.models.window import read_window


def smollm3(config: Config) -> Architecture:
    config = config.with_defaults(max_position_embeddings=32768, rope_theta=2e6, tie_word_embeddings=True)
    parts, interval = Decoder(config), config.count("no_rope_layer_interval", 4)
    turning = config.numbers("no_rope_layers")  # despite its name, 1 stands for a layer with rope
    if 0 < len(turning) < config.count("num_hidden_layers"):
        raise config.wrong("no_rope_layers", "a 0 or a 1 for each layer")

    def block(layer: int) -> BlockSpec:
        turns = bool(turning[layer] if turning else (layer + 1) % interval)
        slides = config.flag("use_sliding_window", False) and not turns
        attention = parts.attention(layer, read_window(config, layer, slides))
        if not turns:
            attention = replace(attention, rope=replace(attention.rope, frequencies=()))
        return parts.block(layer, attention)

    return parts.model("SmolLM3", block)

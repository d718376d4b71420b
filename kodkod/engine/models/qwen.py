"""Qwen2 and 2.5, which bias queries, keys and values, and Qwen3, which normalises each query and key head."""

from functools import partial

from kodkod.engine.layers.specs import Architecture
from kodkod.engine.models.config import Config
from kodkod.engine.models.llama import decoder
from kodkod.engine.models.window import read_window


def qwen2(config: Config) -> Architecture:
    return decoder(config, "Qwen2", default_positions=32768, window=partial(_window, config), needs_bias=True)


def qwen3(config: Config) -> Architecture:
    return decoder(
        config, "Qwen3", default_positions=32768, default_head_dim=128, window=partial(_window, config), head_norms=True
    )


def _window(config: Config, layer: int) -> int | None:
    if not config.flag("use_sliding_window", False):
        return None
    return read_window(config, layer, first_sliding=config.count("max_window_layers", 28, minimum=0))

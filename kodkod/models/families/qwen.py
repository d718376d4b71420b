"""Qwen2 and 2.5, which bias queries, keys and values, and Qwen3, which normalises each query and key head."""

from dataclasses import replace

from kodkod.errors import KodkodError
from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.moe import read_moe
from kodkod.models.specs import Architecture, BlockSpec
from kodkod.models.window import read_window


def qwen2(config: Config) -> Architecture:
    parts = _decoder(config)

    def block(layer: int) -> BlockSpec:
        return parts.block(layer, replace(parts.attention(layer, _window(config, layer)), needs_bias=True))

    return parts.model("Qwen2", block)


def qwen3(config: Config) -> Architecture:
    parts = _decoder(config.with_defaults(head_dim=128))

    def block(layer: int) -> BlockSpec:
        return parts.block(layer, parts.attention(layer, _window(config, layer), head_norms=True))

    return parts.model("Qwen3", block)


def qwen3_moe(config: Config) -> Architecture:
    parts = _decoder(config.over_defaults(num_experts=128, num_experts_per_tok=8))
    dense, step = config.numbers("mlp_only_layers"), config.count("decoder_sparse_step", 1)

    def block(layer: int) -> BlockSpec:
        window = _window(config, layer, first_sliding=0)
        experts = None
        if layer not in dense and (layer + 1) % step == 0:
            experts = read_moe(parts, layer, "moe_intermediate_size", normalised=config.flag("norm_topk_prob", False))
        return parts.block(layer, parts.attention(layer, window, head_norms=True), experts)

    return parts.model("Qwen3-MoE", block)


def _decoder(config: Config) -> Decoder:
    """Dual chunk attention is not built. It is plain attention within its first chunk, so the model ends there."""
    length = config.count("max_position_embeddings", 32768)
    if (dual := config.section("dual_chunk_attention_config")).values:
        chunk = dual.count("chunk_size") - dual.count("local_size", minimum=0)
        if (config.rope.length or 0) > chunk:
            raise KodkodError(
                f"{config.where} has a 'dual_chunk_attention_config' for contexts beyond {chunk:,} tokens, which "
                f"kodkod does not support. Set max_seq_len to at most {chunk}."
            )
        length = min(length, chunk)
    return Decoder(config.varied(max_position_embeddings=length))


def _window(config: Config, layer: int, first_sliding: int | None = None) -> int | None:
    if not config.flag("use_sliding_window", False):
        return None
    first = config.count("max_window_layers", 28, minimum=0) if first_sliding is None else first_sliding
    return read_window(config.with_defaults(sliding_window=4096), layer, slides=layer >= first)

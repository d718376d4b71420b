"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5 with several residual streams, sparse attention, and perhaps n-grams."""

from collections.abc import Callable
from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.families.qwen3_5 import delta_net, experts, gated_attention
from kodkod.models.specs import Architecture, MatrixSpec, MlpSpec, MoeSpec
from kodkod.models.stream_parts import read_indexed, read_mixer, read_ngrams, read_stream_block
from kodkod.models.streams import StreamBlockSpec, StreamMtpSpec
from kodkod.models.window import layer_is

_DEFAULTS = {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "num_key_value_heads": 2,
    "hc_count": 4,
    "hc_lowrank": 320,
}
_INDEX = {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
_EXPERTS = {
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_SPARSE = "indexed_attention", "qwen_sparse_attention"  # published configs say full_attention


def qwen4(config: Config) -> Architecture:
    if config.numbers("ple_layer_ids"):
        raise config.wrong("ple_layer_ids", "absent in a Qwen4 without experts")
    return _hybrid("Qwen4", config.with_defaults(**_INDEX, indexer_n_heads=16, intermediate_size=12288), Decoder.mlp)


def qwen4_moe(config: Config) -> Architecture:
    return _hybrid("Qwen4-MoE", config.with_defaults(**_INDEX, **_EXPERTS, indexer_n_heads=4), _experts)


def qwen4_exp(config: Config) -> Architecture:
    return _hybrid("Qwen3.8-Flash-Next", config.with_defaults(**_EXPERTS), _experts)


def _hybrid(family: str, config: Config, mlp: Callable[[Decoder, int], MlpSpec | MoeSpec]) -> Architecture:
    kinds = ["full_attention" if kind in _SPARSE else kind for kind in config.texts("layer_types")]
    config = config.with_defaults(**_DEFAULTS, partial_rotary_factor=1.0).varied(layer_types=kinds)
    parts, interval = Decoder(config, norm_offset=1.0), config.count("full_attention_interval", 4)
    if parts.activation != "silu":
        raise config.wrong("hidden_act", "silu in this family")
    if (gate := config.text("output_gate_type", "silu")) not in ("silu", "sigmoid"):
        raise config.wrong("output_gate_type", "silu or sigmoid")
    ngrams = read_ngrams(parts)

    def block(layer: int) -> StreamBlockSpec:
        if layer_is(config, layer, "linear_attention", otherwise=(layer + 1) % interval != 0):
            mixer = replace(delta_net(parts, layer), sigmoid_gate=gate == "sigmoid")
            return replace(read_stream_block(parts, layer, mixer, mlp(parts, layer)), ngrams=ngrams.get(layer))
        if layer in ngrams:
            raise config.wrong("ple_layer_ids", "a list of linear_attention layers, counted from 1")
        return _attention_block(parts, layer, mlp)

    last = read_mixer(parts, f"{config.prefix}.hyper_connection_mixer", injects=False)
    return replace(parts.model(family, block), norm=last, streams=last.streams, mtp=_mtp(config, mlp))


def _attention_block(parts: Decoder, layer: int, mlp: Callable[[Decoder, int], MlpSpec | MoeSpec]) -> StreamBlockSpec:
    return read_stream_block(parts, layer, read_indexed(parts, layer, gated_attention(parts, layer)), mlp(parts, layer))


def _mtp(config: Config, mlp: Callable[[Decoder, int], MlpSpec | MoeSpec]) -> StreamMtpSpec:
    parts = Decoder(replace(config, prefix="mtp"), norm_offset=1.0)
    last = read_mixer(parts, "mtp.hyper_connection_mixer", injects=False)
    return StreamMtpSpec(
        embedding_norm=parts.norm("mtp.pre_fc_norm_embedding"),
        state_norm=parts.norm("mtp.pre_fc_norm_hidden", last.width),
        embedding_fusion=MatrixSpec("mtp.fc_embedding", parts.hidden, parts.hidden),
        fusion=MatrixSpec("mtp.fc_hidden", parts.hidden, parts.hidden),
        block=_attention_block(parts, 0, mlp),
        norm=last,
        promised=any(config.values.get(key) for key in ("mtp_num_hidden_layers", "num_mtp_layers")),
    )


def _experts(parts: Decoder, layer: int) -> MoeSpec:
    return replace(experts(parts, layer), normalised=parts.config.flag("norm_topk_prob", True), fp32_scores=True)

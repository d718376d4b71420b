"""Qwen3.5 and Qwen3-Next: gated delta-nets, with gated attention in every fourth layer. The MLPs may be experts."""

from collections.abc import Callable
from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.moe import read_moe
from kodkod.models.specs import (
    Architecture,
    BlockSpec,
    DeltaNetSpec,
    MatrixSpec,
    MlpSpec,
    MoeSpec,
    MtpSpec,
    SelfAttentionSpec,
)
from kodkod.models.window import layer_is


def qwen3_5(config: Config) -> Architecture:
    return _hybrid("Qwen3.5", config, Decoder.mlp)


def qwen3_5_moe(config: Config) -> Architecture:
    return _hybrid("Qwen3.5-MoE", config.with_defaults(num_experts=256, num_experts_per_tok=8), experts)


def qwen3_next(config: Config) -> Architecture:
    """`split_in_proj` is not transformers' key. The reader of a GGUF sets it."""
    config = config.with_defaults(num_experts=512, num_experts_per_tok=10, num_key_value_heads=2)
    dense, step = config.numbers("mlp_only_layers"), config.count("decoder_sparse_step", 1)

    def mlp(parts: Decoder, layer: int) -> MlpSpec | MoeSpec:
        if layer in dense or (layer + 1) % step or not config.count("num_experts", minimum=0):
            return parts.mlp(layer)
        return replace(experts(parts, layer), normalised=config.flag("norm_topk_prob", True))

    return _hybrid("Qwen3-Next", config, mlp, interleaved=not config.flag("split_in_proj", False))


def _hybrid(
    family: str, config: Config, mlp: Callable[[Decoder, int], MlpSpec | MoeSpec], *, interleaved: bool = False
) -> Architecture:
    config = config.with_defaults(max_position_embeddings=32768, head_dim=256, partial_rotary_factor=0.25)
    parts, interval = Decoder(config, norm_offset=1.0), config.count("full_attention_interval", 4)
    if parts.activation != "silu":
        raise config.wrong("hidden_act", "silu in this family")
    config.only("attn_output_gate", True)
    config.only("output_gate_type", "silu", "swish")

    def block(layer: int) -> BlockSpec:
        if layer_is(config, layer, "linear_attention", otherwise=(layer + 1) % interval != 0):
            net = delta_net(parts, layer)
            return parts.block(layer, _interleaved(net) if interleaved else net, mlp(parts, layer))
        return parts.block(layer, gated_attention(parts, layer), mlp(parts, layer))

    return replace(parts.model(family, block), mtp=_mtp(config, mlp))


def gated_attention(parts: Decoder, layer: int) -> SelfAttentionSpec:
    attention = parts.attention(layer, head_norms=True)
    query = replace(attention.query, out_features=2 * attention.query.out_features)
    return replace(attention, query=query, gated=True)


def _mtp(config: Config, mlp: Callable[[Decoder, int], MlpSpec | MoeSpec]) -> MtpSpec:
    parts = Decoder(replace(config, prefix="mtp"), norm_offset=1.0)
    return MtpSpec(
        embedding_norm=parts.norm("mtp.pre_fc_norm_embedding"),
        state_norm=parts.norm("mtp.pre_fc_norm_hidden"),
        fusion=MatrixSpec("mtp.fc", 2 * parts.hidden, parts.hidden),
        block=parts.block(0, gated_attention(parts, 0), mlp(parts, 0)),
        norm=parts.norm("mtp.norm"),
        promised=bool(config.values.get("mtp_num_hidden_layers")),
    )


def delta_net(parts: Decoder, layer: int) -> DeltaNetSpec:
    config, hidden, name = parts.config, parts.hidden, parts.name(layer, "linear_attn")
    key_heads, value_heads = config.count("linear_num_key_heads", 16), config.count("linear_num_value_heads", 32)
    key_dim, value_dim = config.count("linear_key_head_dim", 128), config.count("linear_value_head_dim", 128)
    if value_heads % key_heads:
        raise config.wrong("linear_num_key_heads", f"a divisor of linear_num_value_heads ({value_heads})")
    return DeltaNetSpec(
        name=name,
        qkv=MatrixSpec(f"{name}.in_proj_qkv", hidden, 2 * key_heads * key_dim + value_heads * value_dim),
        gate=MatrixSpec(f"{name}.in_proj_z", hidden, value_heads * value_dim),
        output=MatrixSpec(f"{name}.out_proj", value_heads * value_dim, hidden),
        strength=MatrixSpec(f"{name}.in_proj_b", hidden, value_heads),
        decay=MatrixSpec(f"{name}.in_proj_a", hidden, value_heads),
        norm=replace(parts.norm(f"{name}.norm", value_dim), offset=0.0),
        key_heads=key_heads,
        key_dim=key_dim,
        taps=config.count("linear_conv_kernel_dim", 4, minimum=2),
    )


def _interleaved(net: DeltaNetSpec) -> DeltaNetSpec:
    large = MatrixSpec(f"{net.name}.in_proj_qkvz", net.qkv.in_features, net.qkv.out_features + net.gate.out_features)
    return replace(
        net, interleaved=(large, MatrixSpec(f"{net.name}.in_proj_ba", large.in_features, 2 * net.value_heads))
    )


def experts(parts: Decoder, layer: int) -> MoeSpec:
    return replace(
        read_moe(parts, layer, "moe_intermediate_size", normalised=True),
        shared=parts.mlp(layer, "mlp.shared_expert", "shared_expert_intermediate_size"),
        shared_gate=MatrixSpec(parts.name(layer, "mlp.shared_expert_gate"), parts.hidden, 1),
    )

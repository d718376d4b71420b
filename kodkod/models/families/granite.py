"""Granite 3 and 4: Llama with four multipliers, none of which costs a launch. Granite 4 may have Mamba-2 and experts.

Granite multiplies each layer's result by `residual_multiplier`. Here the residual is kept divided by that instead. Only
RMSNorms read it, and they give the same values once their epsilon is divided by its square. `logits_scaling` divides
the last norm's weight.
"""

from collections.abc import Callable, Container
from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder, fuse
from kodkod.models.mamba import MambaKeys, read_mamba
from kodkod.models.moe import read_moe
from kodkod.models.specs import Architecture, BlockSpec, MlpSpec, MoeSpec, NormSpec
from kodkod.models.window import require_full_attention

_RESIDUAL_MULTIPLIERS = 1e-3, 1e3  # far beyond any real model's, and the residual's squares still fit FP32
_MAMBA = MambaKeys(
    "mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state", "mamba_d_conv", "mamba_conv_bias"
)
_MAMBA_KINDS = "mamba", "linear_attention"


def granite(config: Config) -> Architecture:
    require_full_attention(config)
    return _granite("Granite", config, Decoder.mlp, rotates=True)


def granite_hybrid(config: Config) -> Architecture:
    config = config.with_defaults(num_local_experts=8, num_experts_per_tok=2, shared_intermediate_size=1024)
    key = "layer_types" if config.has("layer_types") else "layers_block_type"
    kinds = config.texts(key)
    if len(kinds) != config.count("num_hidden_layers") or set(kinds) - {*_MAMBA_KINDS, "attention", "full_attention"}:
        raise config.wrong(key, "mamba or attention for each layer")
    if recurrent := [layer for layer, kind in enumerate(kinds) if kind in _MAMBA_KINDS]:
        config = config.with_defaults(mamba_n_heads=128, mamba_n_groups=1, mamba_d_state=256)
        if config.values.get("mamba_d_head") in (None, "auto"):
            width = config.count("mamba_expand", 2) * config.count("hidden_size")
            config = config.varied(mamba_d_head=width // config.count("mamba_n_heads"))
        if config.text("hidden_act", "silu") not in ("silu", "swish"):
            raise config.wrong("hidden_act", "silu beside Mamba layers")
    mlp = _experts if config.count("num_local_experts", minimum=0) else _shared_mlp
    return _granite("Granite 4", config, mlp, recurrent, rotates=config.text("position_embedding_type", "") == "rope")


def _experts(parts: Decoder, layer: int) -> MoeSpec:
    name = parts.name(layer, "block_sparse_moe")
    stacks = f"{name}.input_linear", f"{name}.output_linear"
    moe = read_moe(parts, layer, "intermediate_size", normalised=True, part="block_sparse_moe", stacks=stacks)
    return replace(moe, router=replace(moe.router, name=f"{name}.router.layer"), shared=_shared_mlp(parts, layer))


def _shared_mlp(parts: Decoder, layer: int) -> MlpSpec:
    mlp, name = parts.mlp(layer, "shared_mlp", "shared_intermediate_size"), parts.name(layer, "shared_mlp")
    gate, up = fuse(f"{name}.input_linear", *mlp.entry)
    return replace(mlp, gate=gate, up=up, down=replace(mlp.down, name=f"{name}.output_linear"))


def _granite(
    family: str,
    config: Config,
    mlp: Callable[[Decoder, int], MlpSpec | MoeSpec],
    recurrent: Container[int] = (),
    *,
    rotates: bool,
) -> Architecture:
    config = config.with_defaults(max_position_embeddings=2048)
    parts, residual = Decoder(config), config.number("residual_multiplier", 1)
    if not _RESIDUAL_MULTIPLIERS[0] <= residual <= _RESIDUAL_MULTIPLIERS[1]:
        raise config.wrong("residual_multiplier", "from {:g} to {:g}".format(*_RESIDUAL_MULTIPLIERS))

    def rescaled(norm: NormSpec) -> NormSpec:
        return replace(norm, eps=norm.eps / residual**2)

    def block(layer: int) -> BlockSpec:
        attention = replace(parts.attention(layer), scale=config.number("attention_multiplier", 1))
        if not rotates:
            attention = replace(attention, rope=replace(attention.rope, frequencies=()))
        mixer = read_mamba(parts, parts.name(layer, "mamba"), _MAMBA) if layer in recurrent else attention
        plain = parts.block(layer, mixer, mlp(parts, layer))
        return replace(plain, attention_norm=rescaled(plain.attention_norm), mlp_norm=rescaled(plain.mlp_norm))

    model = parts.model(family, block)
    return replace(
        model,
        embedding_scale=config.number("embedding_multiplier", 1) / residual,
        norm=replace(rescaled(model.norm), factor=1 / config.number("logits_scaling", 1)),
    )

"""Granite 3, and Granite 4.0 without Mamba or experts: Llama with four multipliers, none of which costs a launch.

Granite multiplies each layer's result by `residual_multiplier`. Here the residual is kept divided by that instead. Only
RMSNorms read it, and they give the same values once their epsilon is divided by its square. `logits_scaling` divides
the last norm's weight.
"""

from collections.abc import Callable
from dataclasses import replace

from kodkod.errors import KodkodError
from kodkod.models.config import Config
from kodkod.models.decoder import Decoder, fuse
from kodkod.models.specs import Architecture, BlockSpec, MlpSpec, NormSpec
from kodkod.models.window import require_full_attention

_RESIDUAL_MULTIPLIERS = 1e-3, 1e3  # far beyond any real model's, and the residual's squares still fit FP32


def granite(config: Config) -> Architecture:
    require_full_attention(config)
    return _granite("Granite", config, Decoder.mlp, rotates=True)


def granite_hybrid(config: Config) -> Architecture:
    config = config.with_defaults(num_local_experts=8, shared_intermediate_size=1024)
    kinds = config.texts("layer_types") or config.texts("layers_block_type") or ["mamba"]
    parts = {
        "Mamba layers": not set(kinds) <= {"attention", "full_attention"},
        "experts": config.count("num_local_experts", minimum=0) > 0,
    }
    if lacking := [name for name, used in parts.items() if used]:
        raise KodkodError(
            f"{config.where} describes a Granite with {' and '.join(lacking)}, which kodkod does not support. "
            "Use one without '-h' in its name, such as ibm-granite/granite-4.0-micro."
        )
    return _granite("Granite 4", config, _shared_mlp, rotates=config.text("position_embedding_type", "") == "rope")


def _shared_mlp(parts: Decoder, layer: int) -> MlpSpec:
    mlp, name = parts.mlp(layer, "shared_mlp", "shared_intermediate_size"), parts.name(layer, "shared_mlp")
    gate, up = fuse(f"{name}.input_linear", *mlp.entry)
    return replace(mlp, gate=gate, up=up, down=replace(mlp.down, name=f"{name}.output_linear"))


def _granite(family: str, config: Config, mlp: Callable[[Decoder, int], MlpSpec], *, rotates: bool) -> Architecture:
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
        plain = parts.block(layer, attention, mlp(parts, layer))
        return replace(plain, attention_norm=rescaled(plain.attention_norm), mlp_norm=rescaled(plain.mlp_norm))

    model = parts.model(family, block)
    return replace(
        model,
        embedding_scale=config.number("embedding_multiplier", 1) / residual,
        norm=replace(rescaled(model.norm), factor=1 / config.number("logits_scaling", 1)),
    )

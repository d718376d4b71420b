"""HyperCLOVA X: Granite whose logits are multiplied and not divided, and whose halves may each end in a norm."""

from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.families.granite import granite
from kodkod.models.specs import Architecture, BlockSpec


def hyperclovax(config: Config) -> Architecture:
    parts, normed = Decoder(config), config.flag("use_post_norm", True)
    config = config.with_defaults(attention_multiplier=parts.head_dim**-0.5)
    model = granite(config.varied(logits_scaling=1 / config.number("logits_scaling", 1)))

    def block(layer: int, plain: BlockSpec) -> BlockSpec:
        first, second = (parts.norm(parts.name(layer, f"post_norm{half}")) for half in (1, 2))
        return replace(plain, result_norms=(first, second)) if normed else plain

    return replace(model, family="HyperCLOVA X", blocks=tuple(block(*each) for each in enumerate(model.blocks)))


def hyperclovax_vision(config: Config) -> Architecture:
    config.only("model_type", "hyperclovax", "llama")
    return hyperclovax(config.with_defaults(use_post_norm=config.text("model_type", "") != "llama"))

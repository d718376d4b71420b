"""Finds a config's family. Free of torch, so a download can be refused from its config alone."""

from collections.abc import Callable, Mapping
from typing import Any

from kodkod.engine.layers.specs import Architecture
from kodkod.engine.models.config import Config
from kodkod.engine.models.llama import llama
from kodkod.engine.models.mistral import mistral
from kodkod.engine.models.qwen import qwen2, qwen3
from kodkod.errors import KodkodError

FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "LlamaForCausalLM": llama,
    "MistralForCausalLM": mistral,
    "Qwen2ForCausalLM": qwen2,
    "Qwen3ForCausalLM": qwen3,
}


def read_architecture(values: Mapping[str, Any], where: str) -> Architecture:
    """The layers that a config.json describes. `where` names the model in messages."""
    config = Config(values, f"The config.json of {where}")
    model_type = config.text("model_type", "")
    names = config.texts("architectures")
    # model_type alone cannot tell a language model from a classifier, so it is only the fallback.
    wanted = (names[0] if names else f"{model_type}ForCausalLM").lower()
    for name, family in FAMILIES.items():
        if name.lower() == wanted:
            return family(config)
    if not names and not model_type:
        raise KodkodError(f"{config.where} names no architecture. Restore the model's own config.json.")
    raise KodkodError(
        f"{where} has the architecture '{names[0] if names else model_type}', which kodkod does not support. "
        f"Use a model with one of: {', '.join(FAMILIES)}."
    )

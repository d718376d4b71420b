"""What an adapter_config.json says about each module's rank and scale."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kodkod.errors import KodkodError
from kodkod.models.config import LARGEST, is_number
from kodkod.system.files import is_present, read_json

MERGE_INSTEAD = "Merge it into the original model with PEFT, and quantize the result."

_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trainable tokens",
    "target_parameters": "LoRA on bare parameters",
}

# These initialisations subtract the adapter's start from the model's weights, so it fits only the changed model.
_REWRITING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")

_MAX_BACKTRACKING = 2**20  # see `_backtracking_steps`


@dataclass(frozen=True)
class ByModule:
    """A number, with exceptions for the modules whose names end in a pattern. The first match counts."""

    default: float
    exceptions: tuple[tuple[re.Pattern[str], float], ...]

    def of(self, module: str) -> float:
        return next((value for pattern, value in self.exceptions if pattern.fullmatch(module)), self.default)


@dataclass(frozen=True)
class LoraConfig:
    rank: ByModule
    alpha: ByModule
    stabilized: bool  # rsLoRA
    trained_on: str  # the model's name, or empty

    def scale(self, module: str) -> float:
        rank = self.rank.of(module)
        return self.alpha.of(module) / (math.sqrt(rank) if self.stabilized else rank)


def read_lora_config(folder: Path) -> LoraConfig:
    path = folder / "adapter_config.json"
    if not is_present(path):
        raise KodkodError(
            f"{folder} has no adapter_config.json. A LoRA must be a folder that PEFT saved, with that file and "
            "adapter_model.safetensors."
        )
    values = {key: value for key, value in read_json(path).items() if value is not None}
    if (kind := str(values.get("peft_type", "LORA"))).upper() != "LORA":
        raise KodkodError(f"{folder} is an adapter of the type {kind}, and kodkod runs only LORA. {MERGE_INSTEAD}")
    for key, name in _VARIANTS.items():
        if values.get(key):
            raise KodkodError(f"{folder} uses {name} ({key}), which kodkod does not support. {MERGE_INSTEAD}")
    if (start := str(values.get("init_lora_weights"))).lower().startswith(_REWRITING_INITS):
        raise KodkodError(
            f"{folder} was trained on weights that its initialisation changed (init_lora_weights: {start}). "
            "Have PEFT convert it to a plain LoRA as it saves, or merge it into the model."
        )
    return LoraConfig(
        rank=_by_module(path, values, "r", "rank_pattern"),
        alpha=_by_module(path, values, "lora_alpha", "alpha_pattern"),
        stabilized=bool(values.get("use_rslora")),
        trained_on=str(values.get("base_model_name_or_path", "")),
    )


def _by_module(path: Path, values: dict[str, Any], key: str, patterns_key: str) -> ByModule:
    default, patterns = values.get(key, 8), values.get(patterns_key, {})  # PEFT's defaults
    if not _is_amount(default):
        raise KodkodError(
            f"{path} sets '{key}' to {default!r:.60}, but it must be a number of a sensible size. Download it again."
        )
    if not isinstance(patterns, dict) or not all(map(_is_amount, patterns.values())):
        raise KodkodError(f"'{patterns_key}' in {path} must give a number for each module. Download it again.")
    if slow := [text for text in patterns if _backtracking_steps(text) > _MAX_BACKTRACKING]:
        raise KodkodError(
            f"'{patterns_key}' in {path} has a pattern that could take too long to match, {slow[0]!r:.60}. "
            "Name its modules one by one."
        )
    try:
        return ByModule(default, tuple((re.compile(rf"(?:.*\.)?({text})"), n) for text, n in patterns.items()))
    except (re.error, OverflowError, RecursionError) as error:
        raise KodkodError(f"'{patterns_key}' in {path} has a bad pattern: {error}. Download it again.") from error


def _is_amount(value: Any) -> bool:
    return is_number(value) and abs(value) <= LARGEST


def _backtracking_steps(pattern: str) -> float:
    """Roughly, the most ways in which the pattern can match a module's name. Python's matcher may try them all."""
    syntax = re.sub(r"\\.|(?<=[(*+])\?", "", pattern)  # without escaped characters, and marks that are no choice
    if re.search(r"\)[*+{]|\(\?[a-z]*x", pattern):
        return math.inf  # a repeated group, or free spacing that could hide one
    repeats = sum(map(syntax.count, "*+{"))
    bits = 4 * repeats + syntax.count("?") + max(syntax.count("("), 1) * math.log2(syntax.count("|") + 1)
    return 2 ** min(bits, 64)

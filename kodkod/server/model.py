"""A model being served, with everything that a request needs from it."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from kodkod.engine.checks import check_draft
from kodkod.engine.client import EngineClient
from kodkod.engine.folder import check_folder, read_config
from kodkod.engine.grammar import Grammars
from kodkod.engine.models.families import read_architecture
from kodkod.engine.tokenizer import Tokenizer
from kodkod.errors import KodkodError
from kodkod.files import read_optional_json
from kodkod.server.chat.reasoning import thought_tags
from kodkod.server.chat.template import ChatTemplate, load_template
from kodkod.server.chat.tools.formats import FORMATS, format_named
from kodkod.server.settings import Settings

logger = logging.getLogger(__name__)

# Not its lengths: they were written for a demo script, and would cut replies short.
_SUGGESTED_SAMPLERS = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


@dataclass(frozen=True)
class Target:
    """A model to load."""

    name: str
    folder: Path
    settings: Settings


@dataclass(frozen=True)
class Model:
    name: str
    tokenizer: Tokenizer
    template: ChatTemplate | None
    engine: EngineClient
    created: int
    settings: Settings = field(default_factory=Settings)  # as they apply to this model
    folder: Path = Path()
    suggested: Mapping[str, Any] = field(default_factory=dict)  # the sampler values in its generation_config.json

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer)

    @property
    def batch_size(self) -> int:
        return self.settings.load_options(self.folder).batch_size(recurrent=self.engine.info.pools.states > 0)


def read_files(target: Target) -> tuple[Tokenizer, ChatTemplate | None, dict[str, Any]]:
    """The tokenizer, the template and the suggested samplers. It finds most faults without touching a device."""
    check_folder(target.folder)
    read_architecture(read_config(target.folder), str(target.folder))
    tokenizer = Tokenizer(target.folder)
    check_draft(target.settings.load_options(target.folder))
    check_named(target.settings)
    template = load_template(target.folder, tokenizer.special_tokens, target.settings.prompt_template)
    if target.settings.prompt_template and template is not None and (fault := template.syntax_fault()):
        raise KodkodError(f"prompt_template '{template.name}' cannot be used. {fault}")
    config = read_optional_json(target.folder / "generation_config.json")
    return tokenizer, template, {name: config[name] for name in _SUGGESTED_SAMPLERS if config.get(name) is not None}


def check_named(settings: Settings) -> None:
    """Raise a `KodkodError` unless the adapters and the tool format that the settings name exist."""
    for name, _ in settings.loras:
        if not os.path.isdir(settings.lora_dir / name):
            raise KodkodError(
                f"There is no adapter '{name}' in {settings.lora_dir}. Put it there, or take it out of loras."
            )
    if (form := settings.tool_format) and form != "auto" and format_named(form) is None:
        raise KodkodError(f"tool_format '{form}' is not one of {', '.join(FORMATS)}. Remove it, and it is detected.")


def report(model: Model) -> None:
    """Log what a user should know about a model that has just been loaded."""
    if model.suggested:
        values = ", ".join(f"{name} {value!r:.20}" for name, value in model.suggested.items())
        logger.info("Where a request and the preset are silent, generation_config.json sets %s", values)
    if model.template is None:
        logger.warning("%s has no chat template, so it serves /v1/completions only. See --prompt-template.", model.name)
    elif fault := model.template.syntax_fault():
        logger.warning("%s serves /v1/completions only. %s", model.name, fault)
    elif model.settings.reasoning is False and thought_tags(model.template.source, model.tokenizer, None, None, None):
        logger.warning("%s can think, but `reasoning: false` leaves thoughts in the content. Remove it.", model.name)

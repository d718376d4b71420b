"""A model being served, with everything that a request needs from it."""

import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from kodkod.chat.controls import Controls
from kodkod.chat.endings import Endings, endings
from kodkod.chat.prompt import Writer
from kodkod.chat.reasoning import thought_tags
from kodkod.chat.template import USER_TEMPLATES, ChatTemplate, load_template
from kodkod.chat.tools.format import ToolFormat
from kodkod.chat.tools.formats import TOOL_FORMATS, format_named
from kodkod.checkpoint.folder import NAMED_TEMPLATES, check_draft, check_folder, read_config
from kodkod.checkpoint.gguf.files import gguf_at
from kodkod.checkpoint.versions import Version, has_changed, version_of
from kodkod.engine.process.client import EngineClient
from kodkod.errors import KodkodError
from kodkod.models.registry import read_architecture
from kodkod.server.http.body import Json
from kodkod.settings.schema import Settings
from kodkod.system.files import read_optional_json
from kodkod.text.constraints.compiler import Spellings
from kodkod.text.infill import Infill
from kodkod.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# Not its lengths: they were written for a demo script, and would cut replies short.
_SUGGESTED_SAMPLERS = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_SWITCHABLE = ("loras", "prompt_template")  # the settings that change without a load


@dataclass(frozen=True)
class ModelToLoad:
    """A model to load."""

    name: str
    folder: Path
    settings: Settings
    settle: Callable[[], Settings] | None = None  # works the settings out again, since the folder holds some of them
    version: Version = field(default_factory=dict)  # of the files, as they were before any was read
    switched: Mapping[str, Any] = field(default_factory=dict)  # settings that were changed after an earlier load

    @classmethod
    def of(cls, name: str, folder: Path, settle: Callable[[], Settings]) -> "ModelToLoad":
        version = version_of(folder)
        return cls(name, folder, settle(), settle, version)

    def as_on_disk(self) -> "ModelToLoad":
        """This target, with the settings and the version of the files that are on disk now."""
        version, settings = version_of(self.folder, self.folder / NAMED_TEMPLATES), self.settings
        if self.settle is not None and has_changed(self.version):
            settings = replace(self.settle(), **self.switched)
        named = [settings.lora_dir / name for name, _ in settings.loras]
        if settings.drafting and settings.drafting.folder:
            named.append(settings.drafting.folder)
        if settings.prompt_template:
            named.append(USER_TEMPLATES / f"{settings.prompt_template.removesuffix('.jinja')}.jinja")
        return replace(self, settings=settings, version=version_of(*named) | version)


@dataclass(frozen=True)
class ModelMetadata:
    """What the server itself has read of one version of a model."""

    target: ModelToLoad
    tokenizer: Tokenizer
    template: ChatTemplate | None
    suggested: Mapping[str, Any]

    @classmethod
    def of(cls, target: ModelToLoad) -> "ModelMetadata":
        target = target.as_on_disk()
        return cls(target, *read_files(target))

    def served_by(self, engine: EngineClient) -> "ServedModel":
        target, created = self.target, int(time.time())
        files = self.tokenizer, self.template
        return ServedModel(target.name, *files, engine, created, target.settings, target.folder, self.suggested, target)


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: Tokenizer
    template: ChatTemplate | None
    engine: EngineClient
    created: int
    settings: Settings = field(default_factory=Settings)  # as they apply to this model
    folder: Path = Path()
    suggested: Mapping[str, Any] = field(default_factory=dict)  # the sampler values in its generation_config.json
    origin: ModelToLoad | None = None  # as it was loaded

    @property
    def target(self) -> ModelToLoad:
        """The target that loads this model again, with the adapters and the template that it has now."""
        origin = self.origin or ModelToLoad(self.name, self.folder, self.settings)
        now = {key: getattr(self.settings, key) for key in _SWITCHABLE}
        switched = {key: value for key, value in now.items() if value != getattr(origin.settings, key)}
        return replace(origin, settings=self.settings, switched={**origin.switched, **switched})

    @property
    def is_outdated(self) -> bool:
        """Whether any of its files has changed on disk since it was read."""
        return has_changed(self.target.version)

    def with_loras(self, loras: Sequence[tuple[str, float]], read: Version) -> "ServedModel":
        """This model with other adapters. `read` is the version of their folders."""
        origin = replace(self.target, version={**self.target.version, **read})
        return replace(self, settings=replace(self.settings, loras=tuple(loras)), origin=origin)

    def prompt_writer(
        self, tools: Sequence[Json], variables: Json, warn: Callable[[str], None], form: ToolFormat | None
    ) -> Writer:
        assert self.template is not None
        configured = {**self.settings.template_vars_default, **self.settings.template_vars_force}
        return Writer(self.template, tools, variables, warn, self.controls, configured, form)

    @property
    def vocab_size(self) -> int:
        """The ids that both the tokenizer and the model have."""
        return min(self.tokenizer.size, self.engine.info.vocab_size)

    @cached_property
    def spellings(self) -> Spellings:
        """The bytes of every token, for grammars. The first use takes up to a second, so make it on a thread."""
        return Spellings(list(map(self.tokenizer.token_bytes, range(self.vocab_size))), self.tokenizer.eos_ids)

    @cached_property
    def controls(self) -> Controls:
        assert self.template is not None
        return Controls(self.tokenizer, self.template)

    @cached_property
    def endings(self) -> Endings:
        assert self.template is not None
        return endings(self.template, self.controls)

    @cached_property
    def infill(self) -> Infill | None:
        """How it fills in the middle, if it can."""
        return Infill.of(self.tokenizer)

    @property
    def batch_size(self) -> int:
        return self.engine.info.max_batch_size


def read_files(target: ModelToLoad) -> tuple[Tokenizer, ChatTemplate | None, dict[str, Any]]:
    """Read the tokenizer, template and suggested samplers. This finds most faults without touching a device."""
    check_folder(target.folder)
    read_architecture(read_config(target.folder), str(target.folder))
    tokenizer = Tokenizer(target.folder)
    check_draft(target.settings.load_options(target.folder))
    check_named(target.settings)
    template = load_template(target.folder, tokenizer.special_tokens, target.settings.prompt_template)
    if target.settings.prompt_template and template is not None and (fault := template.syntax_fault()):
        raise KodkodError(f"prompt_template '{template.name}' cannot be used. {fault}")
    gguf = gguf_at(target.folder)
    config = (gguf.samplers if gguf else {}) | read_optional_json(target.folder / "generation_config.json")
    return tokenizer, template, {name: config[name] for name in _SUGGESTED_SAMPLERS if config.get(name) is not None}


def check_named(settings: Settings) -> None:
    """Raise a `KodkodError` unless the adapters and the tool format that the settings name exist."""
    for name, _ in settings.loras:
        if not os.path.isdir(settings.lora_dir / name):
            raise KodkodError(
                f"There is no adapter '{name}' in {settings.lora_dir}. Put it there, or take it out of loras."
            )
    if (form := settings.tool_format) and form != "auto" and format_named(form) is None:
        raise KodkodError(
            f"tool_format '{form}' is not one of {', '.join(TOOL_FORMATS)}. Remove it, and it is detected."
        )


def report(model: ServedModel) -> None:
    """Log what a user should know about a model that has just been loaded."""
    if model.suggested:
        values = ", ".join(f"{name} {value!r:.20}" for name, value in model.suggested.items())
        logger.info("Where a request and the preset are silent, generation_config.json sets %s", values)
    if model.template is None:
        logger.warning("%s has no chat template, so it serves /v1/completions only. See --prompt-template.", model.name)
    elif fault := model.template.syntax_fault():
        logger.warning("%s serves /v1/completions only. %s", model.name, fault)
    elif model.settings.reasoning is False and thought_tags(model.template.source, model.tokenizer):
        logger.warning("%s can think, but `reasoning: false` leaves thoughts in the content. Remove it.", model.name)

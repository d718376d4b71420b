"""Sampler presets. A field that a request leaves out comes from the preset, or else from the model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from kodkod.errors import KodkodError
from kodkod.server.generation.bodies import GenerationBody
from kodkod.server.generation.sampler_fields import SamplerFields
from kodkod.server.generation.unsupported import is_neutral
from kodkod.server.http.errors import ApiError
from kodkod.settings import yamlfile
from kodkod.system.files import inside

FOLDER = Path("sampler_overrides")

# TabbyAPI's sample config selects this one, and its file may not have come along.
_BUILT_IN = {"safe_defaults": {"temperature": {"override": 0.8}, "top_p": {"override": 0.9}}}

_REQUEST_ONLY = GenerationBody.model_fields.keys() - SamplerFields.model_fields.keys()

Body = TypeVar("Body", bound=SamplerFields)


class _Rule(BaseModel, extra="forbid"):
    override: Any = None
    force: bool | None = None
    additive: bool | None = None


class Presets:
    """The preset in force. A change that is refused leaves the previous one."""

    def __init__(self, name: str | None) -> None:
        self.clear()
        if name:
            self.switch(name)

    def names(self) -> list[str]:
        return sorted({path.stem for suffix in ("yml", "yaml") for path in FOLDER.glob(f"*.{suffix}")})

    def clear(self) -> None:
        self.selected: str | None = None
        self.overrides: Mapping[str, Any] = {}
        self._rules: dict[str, _Rule] = {}

    def switch(self, name: str) -> None:
        if (path := _find(name)) is not None:
            self.set({field: yamlfile.plain(node) for field, node in yamlfile.read_entries(path)}, str(path))
        elif name in _BUILT_IN:
            self.set(_BUILT_IN[name], name)
        else:
            choices = ", ".join(dict.fromkeys([*self.names(), *_BUILT_IN]))
            raise KodkodError(f"There is no sampler preset '{name}' in {FOLDER}. Choose from {choices}.")
        self.selected = name.removesuffix(".yml").removesuffix(".yaml")

    def set(self, overrides: Mapping[str, Any], where: str) -> None:
        self._rules, self.overrides, self.selected = _rules(overrides, where), overrides, None

    def fill(self, body: Body, suggested: Mapping[str, Any]) -> Body:
        """The body with the preset applied, and then `suggested`, the model's own unchecked values."""
        values: dict[str, Any] = {}
        for name, value in suggested.items():
            try:
                values |= _checked(name, value)
            except ValidationError as error:
                if (main := name.replace("typical_p", "typical")) not in body.model_fields_set | self._rules.keys():
                    message = (
                        f"The model's generation_config.json sets {name} to {value!r:.40}, which is not valid. "
                        f"Correct that file, or set {main} in the request or a preset."
                    )
                    raise ApiError(400, message, param=main) from error
        values = {name: value for name, value in values.items() if name not in body.model_fields_set}
        for name, rule in self._rules.items():
            sent = getattr(body, name)
            if rule.force or name not in body.model_fields_set:
                values[name] = rule.override
            elif rule.additive and isinstance(sent, list | dict):
                values[name] = rule.override + sent if isinstance(sent, list) else rule.override | sent
        filled = body.model_copy(update=values) if values else body
        if values.keys() & {"min_tokens", "max_tokens"} and 0 < (filled.max_tokens or 0) < filled.min_tokens:
            return filled.model_copy(update={"min_tokens": filled.max_tokens})  # the client is not to blame
        return filled


def _find(name: str) -> Path | None:
    paths = [inside(FOLDER, name + suffix, "sampler preset") for suffix in (".yml", ".yaml", "")]
    return next((path for path in paths if path.is_file()), None)


def _checked(name: str, value: Any) -> dict[str, Any]:
    """A checked value under its field's main name. Empty if there is no such field."""
    fields = SamplerFields.model_validate({name: value})
    return {main: getattr(fields, main) for main in fields.model_fields_set & SamplerFields.model_fields.keys()}


def _rules(overrides: Mapping[str, Any], where: str) -> dict[str, _Rule]:
    rules: dict[str, _Rule] = {}
    for name, given in overrides.items():
        try:
            entry = _Rule.model_validate(given)
        except ValidationError as error:
            example = "{override: 0.8, force: false}"
            raise KodkodError(f"{where}: {name} takes override, force and additive, as in {example}.") from error
        if entry.override is None:
            continue
        try:
            values = _checked(name, entry.override)
        except ValidationError as error:
            raise KodkodError(f"{where}: {name}: {error.errors()[0]['msg'].removeprefix('Value error, ')}.") from error
        unset = name in _REQUEST_ONLY and not entry.override  # as TabbyAPI's sample presets have the constraints
        if not values and not unset and not is_neutral(name, entry.override):
            raise KodkodError(f"{where}: {name!r:.60} is not a field that a preset can set. Correct or remove it.")
        rules |= {main: entry.model_copy(update={"override": value}) for main, value in values.items()}
    return rules

"""Gathering settings. Weakest first: config.yml, TABBY_* variables, the file named by --config, flags."""

import difflib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from kodkod.errors import KodkodError
from kodkod.server import yamlfile
from kodkod.server.settings import KEYS, Settings, flag_for

logger = logging.getLogger(__name__)

DEFAULT_FILE = Path("config.yml")


def load_settings(flags: Mapping[str, str], environment: Mapping[str, str], file: Path | None = None) -> Settings:
    """`flags` maps key names to their text on the command line."""
    read_default = DEFAULT_FILE.exists() and not (file and file.resolve() == DEFAULT_FILE.resolve())
    layers = [
        _from_file(DEFAULT_FILE) if read_default else {},
        _from_environment(environment),
        _from_file(file) if file else {},
        {name: _parse(name, text, flag_for(name)) for name, text in flags.items() if text.strip()},
    ]
    values: dict[str, Any] = {}
    for layer in layers:
        if layer.get("model_name") not in (None, values.get("model_name")) and "model_name" in values:
            values.pop("revision", None)  # it belonged to the model that is being replaced
        values |= layer
    return Settings(**values)


def _from_file(path: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for section, body in yamlfile.read_entries(path):
        if section in ("network", "model") or isinstance(body, yaml.MappingNode):
            settings = [(section, name, node) for name, node in yamlfile.entries(body)]
        else:
            settings = [("", section, body)]
        for parent, name, node in settings:
            where = f"{yamlfile.place(node)}: {parent + '.' if parent else ''}{name}"
            if name in KEYS and not parent:
                logger.warning("%s is used, but belongs indented under '%s:'.", where, KEYS[name].section)
            elif name not in KEYS or KEYS[name].section != parent:
                match = _closest(name)
                _warn(where, match and f"'{match}', indented under '{KEYS[match].section}:'")
                continue
            if name in values:
                logger.warning("%s is set twice. This later value is used.", where)
            values[name] = _parse(name, ",".join(yamlfile.texts(node)), where)
    return values


def _from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    variables = {name: f"TABBY_{key.section}_{name}".upper() for name, key in KEYS.items()}
    names = {variable: name for name, variable in variables.items()}
    values = {}
    for variable, text in environment.items():
        if not variable.startswith("TABBY_") or not text.strip():
            continue
        if variable in names:
            values[names[variable]] = _parse(names[variable], text, variable)
        else:
            match = _closest(variable.split("_", 2)[-1]) or _closest(variable.removeprefix("TABBY_"))
            _warn(variable, match and variables[match])
    return values


def _parse(name: str, text: str, where: str) -> Any:
    try:
        return KEYS[name].parse(text)
    except KodkodError as error:
        raise KodkodError(f"{where}: {error}") from error


def _closest(name: str) -> str | None:
    # Slips rarely touch the first letter, whereas TabbyAPI's other keys (vision, draft_cache_mode) differ there.
    alike = [key for key in KEYS if key[0] == name[:1].lower()]
    return next(iter(difflib.get_close_matches(name.lower(), alike, n=1, cutoff=0.75)), None)


def _warn(where: str, suggestion: str | None) -> None:
    logger.warning("%s has no effect in kodkod.%s", where, f" Did you mean {suggestion}?" if suggestion else "")

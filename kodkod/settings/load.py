"""Gathering settings. Weakest first: config.yml, TABBY_* variables, the file named by --config, flags."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kodkod.errors import KodkodError
from kodkod.settings import sources
from kodkod.settings.ignored import IGNORED
from kodkod.settings.schema import KEYS, Settings

logger = logging.getLogger(__name__)

DEFAULT_FILE = Path("config.yml")


def load_settings(
    flags: Mapping[str, str], environment: Mapping[str, str], file: Path | None = None, *, warn_ignored: bool = True
) -> Settings:
    """Merge all sources. `flags` maps key names to their text on the command line."""
    read_default = DEFAULT_FILE.exists() and not (file and file.resolve() == DEFAULT_FILE.resolve())
    given = [
        sources.from_file(DEFAULT_FILE) if read_default else {},
        sources.from_environment(environment),
        sources.from_file(file) if file else {},
        sources.from_flags(flags),
    ]
    if warn_ignored:
        sources.review_ignored(given)
    values: dict[str, Any] = {}
    for parsed in map(sources.parse, given):
        if parsed.get("model_name") not in (None, values.get("model_name")) and "model_name" in values:
            values.pop("revision", None)  # it belonged to the model that is being replaced
        values |= parsed
    settings = Settings(**values)
    _check_use_as_default(settings.use_as_default)
    return settings


def _check_use_as_default(names: tuple[str, ...]) -> None:
    usable = [name for name, key in KEYS.items() if key.per_model]
    for name in dict.fromkeys(names):
        if name not in usable and name not in IGNORED:  # those are warned of where they are set
            advice = f"Did you mean '{match}'?" if (match := sources.closest(name, usable)) else "Remove it."
            message = f"use_as_default names '{name}', which is not a key that models can inherit. {advice}"
            if name not in KEYS and match in sources.DECISIVE:
                raise KodkodError(message)
            logger.warning("%s", message)

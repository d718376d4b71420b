"""The settings for one model. Weakest first: the config, the load request, tabby_config.yml in the model's folder."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kodkod.errors import KodkodError
from kodkod.server import layers
from kodkod.server.drafts import usable_draft
from kodkod.server.settings import KEYS, Settings
from kodkod.server.source import inside

logger = logging.getLogger(__name__)

MODEL_FILE = "tabby_config.yml"
_OF_THE_MACHINE = ("devices", "kernels")  # a model may set these, but inherits them without use_as_default
_NOT_SETTINGS = ("model_name", "name", "skip_queue")


def settings_for(
    base: Settings, folder: Path, requested: Mapping[str, Any] | None = None, *, configured: bool
) -> Settings:
    """`requested` is the body of a load request. `configured` is true for the start-up model."""
    body = {name: value for name, value in (requested or {}).items() if name not in _NOT_SETTINGS}
    file = folder / MODEL_FILE
    sources = [layers.from_json(body), layers.from_file(file) if os.path.exists(file) else {}]
    layers.warn_inert(sources)
    settings = base if configured else _inherited(base)
    for layer in sources:
        settings = _lay_over(settings, _per_model(layer, base.draft_model_dir))
    return usable_draft(settings, requested="draft_model_name" in sources[0].keys() - sources[1].keys())


def _inherited(base: Settings) -> Settings:
    kept, defaults = (*base.use_as_default, *_OF_THE_MACHINE), Settings()
    reset = {name: getattr(defaults, name) for name, key in KEYS.items() if key.per_model and name not in kept}
    return replace(base, loras=(), **reset)


def _per_model(layer: layers.Layer, draft_dir: Path) -> dict[str, Any]:
    for name, given in layer.items():
        if name in KEYS and not KEYS[name].per_model and name != "model_name":
            logger.warning("%s cannot be set for one model, and is ignored. Set it in config.yml.", given.where)
    values = layers.parse({name: given for name, given in layer.items() if name in KEYS and KEYS[name].per_model})
    # Neither a client nor a download may name any file.
    named = {"prompt_template": (Path("templates"), "template"), "draft_model_name": (draft_dir, "draft model")}
    for name, (directory, what) in named.items():
        try:
            if values.get(name):
                inside(directory, values[name], what)
        except KodkodError as error:
            raise KodkodError(f"{layer[name].where}: {error}") from error
    return values


def _lay_over(weaker: Settings, values: dict[str, Any]) -> Settings:
    """What a layer asks for is not undone by a related key that it left out."""
    implied: dict[str, Any] = {}
    length, cache = values.get("max_seq_len"), values.get("cache_size")
    if length and isinstance(weaker.cache_size, int) and length > weaker.cache_size:
        implied["cache_size"] = length
    if isinstance(cache, int) and weaker.max_seq_len and cache < weaker.max_seq_len:
        implied["max_seq_len"] = cache
    if values.get("gpu_split_auto") or values.get("devices", weaker.devices) != weaker.devices:
        implied["gpu_split"] = ()
    if values.get("draft_model_name"):
        implied["draft_mode"] = "model"
    merged: dict[str, Any] = {
        name: {**getattr(weaker, name), **value} for name, value in values.items() if KEYS[name].shape == "variables"
    }
    return replace(weaker, **(implied | values | merged))

"""The settings for one model. Weakest first: the config, the load request, tabby_config.yml in the model's folder."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kodkod.checkpoint.folder import check_folder, read_config
from kodkod.errors import KodkodError
from kodkod.models.registry import read_architecture
from kodkod.settings import sources
from kodkod.settings.schema import KEYS, Settings
from kodkod.system.files import inside

logger = logging.getLogger(__name__)

MODEL_FILE = "tabby_config.yml"
# A model may set these, but inherits them without use_as_default.
_OF_THE_MACHINE = ("devices", "kernels", "int8_prefill")
_NOT_SETTINGS = ("model_name", "name", "skip_queue")
_CHOOSE_THE_MODEL = ("model_dir", "revision")
_FOLDERS_OF = {"lora_dir": "loras", "draft_model_dir": "draft_model_name"}


def settings_for(
    base: Settings, folder: Path, requested: Mapping[str, Any] | None = None, *, configured: bool
) -> Settings:
    """The settings for the model in `folder`, given a load request's body. The start-up model is `configured`."""
    body = sources.from_json({name: value for name, value in (requested or {}).items() if name not in _NOT_SETTINGS})
    file = sources.from_file(folder / MODEL_FILE) if os.path.exists(folder / MODEL_FILE) else {}
    sources.review_ignored([body, file])
    _review_server_keys(body, base, decisive=_CHOOSE_THE_MODEL)
    _review_server_keys(file, base, decisive=())  # the file is of the model that was chosen
    settings = base if configured else _inherited(base)
    asked, own = _per_model(body, base), _per_model(file, base)
    for name in (name for name in own if asked.get(name, own[name]) != own[name] and KEYS[name].shape != "variables"):
        logger.warning("%s outranks the load request's value.", file[name].where)
    return _usable_draft(_lay_over(_lay_over(settings, asked), own))


def _inherited(base: Settings) -> Settings:
    kept, defaults = (*base.use_as_default, *_OF_THE_MACHINE), Settings()
    reset = {name: getattr(defaults, name) for name, key in KEYS.items() if key.per_model and name not in kept}
    return replace(base, **reset)


def _review_server_keys(source: sources.SettingSource, base: Settings, decisive: tuple[str, ...]) -> None:
    """A key of the whole server cannot differ for one model. That is an error where it would change the replies."""
    for name, given in source.items():
        if name not in KEYS or KEYS[name].per_model or name == "model_name":
            continue
        values = sources.parse({key: source[key] for key in (name, _FOLDERS_OF.get(name, name)) if key in source})
        if values[name] == getattr(base, name):
            continue
        if name in (*decisive, "override_preset") or values.get(_FOLDERS_OF.get(name, "")):
            raise KodkodError(f"{given.where} cannot be set for one model. Remove it, and set it in config.yml.")
        logger.warning("%s cannot be set for one model, and is ignored. Set it in config.yml.", given.where)


def _per_model(source: sources.SettingSource, base: Settings) -> dict[str, Any]:
    values = sources.parse({name: given for name, given in source.items() if name in KEYS and KEYS[name].per_model})
    # Neither a client nor a download may name any file.
    named = [
        ("prompt_template", Path("templates"), values.get("prompt_template"), "template"),
        ("draft_model_name", base.draft_model_dir, values.get("draft_model_name"), "draft model"),
        *(("loras", base.lora_dir, lora, "adapter") for lora, _ in values.get("loras", ())),
    ]
    for key, directory, name, what in named:
        try:
            if name:
                inside(directory, name, what)
        except KodkodError as error:
            raise KodkodError(f"{source[key].where}: {error}") from error
    return values


def _lay_over(weaker: Settings, values: dict[str, Any]) -> Settings:
    """Apply a stronger source's values, so that no related key that it left out undoes them."""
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


def _usable_draft(settings: Settings) -> Settings:
    """The settings without a draft model that is not used. One that is missing or cannot run is an error."""
    mode, name = settings.draft_mode, settings.draft_model_name
    if name and mode != "model":
        logger.warning("draft_model_name has no effect, since draft_mode is %s. Set that to model.", mode)
    drafting = settings.drafting
    if drafting is None or drafting.folder is None:
        return replace(settings, draft_model_name=None)
    try:
        check_folder(drafting.folder)
        read_architecture(read_config(drafting.folder), str(drafting.folder))
    except KodkodError as error:
        raise KodkodError(f"The draft model '{name}' cannot be used. {error} Or remove draft_model_name.") from error
    return settings

"""The models that clients can name, and which one a request means."""

import difflib
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kodkod.embeddings.folder import is_embedding_model
from kodkod.errors import KodkodError
from kodkod.server.errors import ApiError
from kodkod.server.layers import flattened
from kodkod.server.model import Model, Target
from kodkod.server.model_settings import settings_for
from kodkod.server.settings import KEYS, Settings
from kodkod.server.source import inside

logger = logging.getLogger(__name__)


def folder_names(directory: Path) -> list[str]:
    try:
        names = [entry.name for entry in os.scandir(directory) if entry.is_dir()]
    except OSError:
        return []
    # A name that is not text could be neither sent nor asked for.
    return sorted((name for name in names if not name.startswith(".") and name.isprintable()), key=str.casefold)


def model_names(directory: Path, embedding: bool = False) -> list[str]:
    """The folders of one kind. Both kinds share `models/` by default, and a client may pick any name that it sees."""

    def is_wanted(name: str) -> bool:
        try:
            return is_embedding_model(directory / name) == embedding
        except OSError:
            return not embedding  # loading it says what is wrong

    return list(filter(is_wanted, folder_names(directory)))


def named_folder(directory: Path, name: str, what: str, param: str) -> Path:
    """The existing folder that a client named, or a 400."""
    try:
        folder = inside(directory, name, what)
    except KodkodError as error:
        raise ApiError(400, str(error), param=param) from error
    if not os.path.isdir(folder):
        close = difflib.get_close_matches(name, folder_names(directory), n=1)
        advice = f"Did you mean '{close[0]}'?" if close else "Put it there, or download it."
        raise ApiError(400, f"There is no {what} '{name}' in {directory}. {advice}", param=param, code="not_found")
    return folder


def _is_in(model: Model | Target | None, folder: Path) -> bool:
    return model is not None and os.path.abspath(model.folder) == os.path.abspath(folder)


def unless_loaded(wanted: Target, requested: Mapping[str, Any], loaded: Model | None) -> Target | None:
    """None if that model is loaded already, and agrees on the settings that a load request named."""
    if loaded is None or not _is_in(loaded, wanted.folder):
        return wanted
    keys = flattened(requested).keys() & KEYS.keys()
    same = all(getattr(loaded.settings, key) == getattr(wanted.settings, key) for key in keys)
    return None if same else wanted


@dataclass
class Catalog:
    settings: Settings
    configured: Target | None = None  # the start-up model, which need not be under model_dir

    def names(self, loaded: Model | None, admin: bool) -> list[str]:
        """The loaded model comes before the others, since clients tend to take the first."""
        names = list(self.settings.dummy_model_names) if self.settings.use_dummy_models else []
        names += [model.name for model in (loaded, self.configured if admin else None) if model is not None]
        return list(dict.fromkeys(names + (model_names(self.settings.model_dir) if admin else [])))

    def target(self, name: str, requested: Mapping[str, Any]) -> Target:
        """What a load request asks for."""
        name, folder = self._find(name, "model_name")
        return Target(name, folder, settings_for(self.settings, folder, requested, configured=False))

    def inline(self, loaded: Model | None, name: str, admin: bool) -> Target | None:
        """The model to swap in for a generation request's `model`, or None if the loaded one serves it."""
        settings = self.settings
        dummy = settings.use_dummy_models and name in settings.dummy_model_names
        if not settings.inline_model_loading or not name or dummy or (loaded is not None and name == loaded.name):
            return None
        try:
            name, folder = self._find(name, "model")
        except ApiError as error:
            if admin and error.code != "not_found":
                raise
            if admin and loaded is None:
                raise ApiError(503, f"No model is loaded. {error}", param="model", code="model_not_loaded") from error
            if admin:
                logger.warning("There is no model %.100r, so the loaded one answers.", name)
                return None
        else:
            if _is_in(loaded, folder):
                return None
            if admin:
                if self.configured is not None and _is_in(self.configured, folder):
                    name, settings = self.configured.name, self.configured.settings
                    return Target(name, folder, settings_for(settings, folder, configured=True))
                return Target(name, folder, settings_for(settings, folder, configured=False))
        instead = f"Name the loaded one, '{loaded.name}', or send" if loaded else "Send"
        message = f"Only the admin key can load another model. {instead} the admin key."
        raise ApiError(401, message, param="model", code="admin_key_required")

    def _find(self, name: str, param: str) -> tuple[str, Path]:
        """The name to serve a model under, and its folder."""
        if self.configured is not None and name == self.configured.name:
            return name, self.configured.folder
        folder = named_folder(self.settings.model_dir, name, "model", param)
        return folder.relative_to(self.settings.model_dir).as_posix(), folder

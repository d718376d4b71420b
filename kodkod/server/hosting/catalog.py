"""The models that clients can name, and which one a request means."""

import difflib
import json
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from kodkod.checkpoint.folder import is_weights
from kodkod.checkpoint.gguf.files import first_file, gguf_files, gguf_models, has_tag
from kodkod.checkpoint.gguf.names import choices_among, is_gguf
from kodkod.embeddings.folder import is_embedding_model, is_reranker
from kodkod.errors import KodkodError
from kodkod.server.hosting.served import ModelToLoad, ServedModel
from kodkod.server.http.errors import ApiError, as_api_error
from kodkod.settings.per_model import settings_for
from kodkod.settings.schema import KEYS, Settings
from kodkod.settings.sources import flattened, present_name
from kodkod.system.files import inside

logger = logging.getLogger(__name__)

_DEEPEST = 2  # levels below a folder of model_dir in which models are listed, as in org/name/4.0bpw


def folder_names(directory: Path) -> list[str]:
    try:
        names = [entry.name for entry in os.scandir(directory) if entry.is_dir()]
    except OSError:
        return []
    # A name that is not text could be neither sent nor asked for.
    return sorted((name for name in names if not name.startswith(".") and name.isprintable()), key=str.casefold)


def model_names(directory: Path, embedding: bool = False) -> list[str]:
    """The language models in a folder, or the embedding models and rerankers. By default all share `models/`."""
    names = (name for top in folder_names(directory) for name in _models_within(directory, top, _DEEPEST) or [top])
    files = [] if embedding else [name for name in gguf_models(directory) if "/" not in name and name.isprintable()]
    return sorted([*files, *(name for name in names if _is_embedding_model(directory / name) == embedding)], key=_order)


def _order(name: str) -> list[str]:
    return name.casefold().split("/")


def _models_within(directory: Path, name: str, depth: int) -> list[str]:
    """The folder if it is a model, or else those in it that are, as when it holds one for each bitrate."""
    folder = directory / name
    if _is_embedding_model(folder) or _has_weights(folder):
        return [name]
    ggufs = [path for path in gguf_models(folder) if path.isprintable()]
    choices = [f"{name}/{choice}" if is_gguf(choice) else f"{name}:{choice}" for choice in choices_among(ggufs)]
    taken = {path.partition("/")[0] for path in ggufs}
    inner = [each for each in folder_names(folder) if each not in taken] if depth else []
    within = [found for each in inner for found in _models_within(directory, f"{name}/{each}", depth - 1)]
    return ([name] if len(ggufs) == 1 else choices) + within


def _has_weights(folder: Path) -> bool:
    try:
        return any(map(is_weights, os.listdir(folder)))
    except OSError:
        return False


def _is_embedding_model(folder: Path) -> bool:
    try:
        return is_embedding_model(folder) or is_reranker(folder)
    except OSError:
        return False  # loading it says what is wrong


def _path_of(directory: Path, name: str, what: str, param: str) -> Path:
    with as_api_error(400, param):
        return inside(directory, name, what)


def named_folder(directory: Path, name: str, what: str, param: str) -> Path:
    """The existing folder that a client named, or a 400."""
    if not os.path.isdir(folder := _path_of(directory, name, what, param)):
        close = difflib.get_close_matches(name, folder_names(directory), n=1)
        advice = f"Did you mean '{close[0]}'?" if close else "Put it there, or download it."
        raise ApiError(400, f"There is no {what} '{name}' in {directory}. {advice}", param=param, code="not_found")
    return folder


def _named_model(directory: Path, name: str, param: str) -> Path:
    """The folder or the GGUF model that a client named, or a 400."""
    if has_tag(path := _path_of(directory, name, "model", param)) or _is_gguf_model(path):
        with as_api_error(400, param):
            gguf_files(path)
        return path
    return named_folder(directory, name, "model", param)


def _is_gguf_model(path: Path) -> bool:
    """Whether it names one by its file or its bitrate, and not by its folder."""
    return not os.path.isdir(path) and first_file(path) is not None


def _is_same(one: Path, other: Path) -> bool:
    return os.path.realpath(first_file(one) or one) == os.path.realpath(first_file(other) or other)


def _holds(loaded: ServedModel, folder: Path) -> bool:
    """Whether `folder` is the loaded model. Under another name its files must be unchanged: links get moved."""
    same_name = os.path.abspath(loaded.folder) == os.path.abspath(folder)
    return same_name or (_is_same(loaded.folder, folder) and not loaded.is_outdated)


def _is_another_choice(folder: Path, loaded: ServedModel | None) -> bool:
    """Whether a request that names the folder asks for a model other than the loaded one, be it one that cannot run."""
    if loaded is None:
        return True
    if _has_weights(folder) or _is_gguf_model(folder):
        return not _holds(loaded, folder)
    if Path(os.path.abspath(folder)) in Path(os.path.abspath(first_file(loaded.folder) or loaded.folder)).parents:
        return False  # such as the folder of its bitrates
    patterns = ("config.json", "*.gguf", "*/*.gguf", "*/config.json", "*/*/config.json")
    if _holds(loaded, folder):
        return False
    return any(next(folder.glob(pattern), None) for pattern in patterns)


def unless_loaded(wanted: ModelToLoad, requested: Mapping[str, Any], loaded: ServedModel | None) -> ModelToLoad | None:
    """`wanted`, or None if it is loaded as it is on disk, with the settings that the load request named."""
    if loaded is None or not _holds(loaded, wanted.folder):
        return wanted
    keys = set(map(present_name, flattened(requested))) & KEYS.keys()
    if any(getattr(loaded.settings, key) != getattr(wanted.settings, key) for key in keys):
        return wanted
    return loaded.target if loaded.is_outdated else None


def folder_meant(directory: Path, name: str) -> Path | None:
    """The folder or GGUF in `directory` that a request's `model` means, by name or by path. Clients send any text."""
    prefixes = (f"{directory}/", f"./{directory}/", f"{os.path.abspath(directory)}/")
    for candidate in dict.fromkeys([name, *map(name.removeprefix, prefixes)]):
        with suppress(KodkodError):
            if os.path.isdir(folder := inside(directory, candidate, "model")) or _is_gguf_model(folder):
                return folder
    return None


def check_embedding_name(directory: Path, name: str, loaded: Path) -> None:
    """Refuse an embeddings request whose `model` is another embedding model than the one in the folder `loaded`."""
    folder = folder_meant(directory, name)
    if folder is not None and not _is_same(folder, loaded) and _is_embedding_model(folder):
        if is_reranker(folder):
            raise ApiError(400, f"{name!r} is a reranker, and gives no vectors. Name '{loaded.name}'.", param="model")
        fix = _how_to_load(folder, directory)
        message = f"The embedding model {name!r} is not loaded, but '{loaded.name}' is. Name that one, or send {fix}."
        raise ApiError(400, message, param="model", code="model_not_loaded")


def check_reranker_name(directory: Path, name: str, loaded: Path | None) -> None:
    """Refuse a rerank whose `model` is another cross-encoder than the one in the folder `loaded`, if there is one."""
    folder = folder_meant(directory, name)
    if folder is not None and not (loaded and _is_same(folder, loaded)) and is_reranker(folder):
        message = f"The reranker {name!r} is not loaded. Leave model out, or send {_how_to_load(folder, directory)}."
        raise ApiError(400, message, param="model", code="model_not_loaded")


def _how_to_load(folder: Path, directory: Path) -> str:
    return f"POST /v1/model/embedding/load with {json.dumps({'embedding_model_name': _name_of(folder, directory)})}"


def _name_of(folder: Path, directory: Path) -> str:
    return folder.relative_to(directory).as_posix()


@dataclass
class Catalog:
    settings: Settings
    configured: ModelToLoad | None = None  # the start-up model, which need not be under model_dir

    def configure(self, name: str, folder: Path) -> ModelToLoad:
        """Make this the start-up model."""
        self.configured = ModelToLoad.of(name, folder, partial(settings_for, self.settings, folder, configured=True))
        return self.configured

    def names(self, loaded: ServedModel | None, admin: bool) -> list[str]:
        """The names that a caller may see. Clients tend to take the first, so the loaded one precedes the rest."""
        names = list(self.settings.dummy_model_names) if self.settings.use_dummy_models else []
        names += [model.name for model in (loaded, self.configured if admin else None) if model is not None]
        return list(dict.fromkeys(names + (model_names(self.settings.model_dir) if admin else [])))

    def target(self, name: str, requested: Mapping[str, Any]) -> ModelToLoad:
        """The model and settings that a load request asks for."""
        folder = self._configured_folder(name) or _named_model(self.settings.model_dir, name, "model_name")
        return self._target(folder, requested)

    def inline(self, loaded: ServedModel | None, name: str, admin: bool) -> ModelToLoad | None:
        """The model to swap in for a generation request's `model`, or None if the loaded one serves it."""
        settings = self.settings
        dummy = settings.use_dummy_models and name in settings.dummy_model_names
        if not name or dummy or (loaded is not None and name == loaded.name):
            return None
        folder = self._configured_folder(name) or folder_meant(settings.model_dir, name)
        if folder is None or not _is_another_choice(folder, loaded):
            if admin and folder is None:
                self._review_unknown(name, loaded)
            return None
        if settings.inline_model_loading and admin:
            return self._target(folder, {})
        if settings.inline_model_loading:
            instead = f"Name the loaded one, '{loaded.name}', or send" if loaded else "Send"
            message = f"Only the admin key can load another model. {instead} the admin key."
            raise ApiError(401, message, param="model", code="admin_key_required")
        if loaded is None:
            return None  # the host says that none is loaded
        raise ApiError(
            400,
            f"The model {name!r} is not loaded, but '{loaded.name}' is. Name that one, or load this one with the admin "
            f"key: POST /v1/model/load with {json.dumps({'model_name': self._name(folder)})}. With "
            "inline_model_loading: true in config.yml, a request with the admin key loads the model that it names.",
            param="model",
            code="model_not_loaded",
        )

    def _review_unknown(self, name: str, loaded: ServedModel | None) -> None:
        """Refuse an admin's name that leads to a model outside model_dir, or that leaves no model to answer."""
        swapping = self.settings.inline_model_loading
        if os.path.isfile(self.settings.model_dir / name / "config.json"):
            if loaded is None or not _holds(loaded, self.settings.model_dir / name):
                named_folder(self.settings.model_dir, name, "model", "model")
        elif swapping and loaded is not None:
            _path_of(self.settings.model_dir, name, "model", "model")
            logger.warning("There is no model %.100r, so the loaded one answers.", name)
        elif swapping:
            try:
                named_folder(self.settings.model_dir, name, "model", "model")
            except ApiError as error:
                raise ApiError(503, f"No model is loaded. {error}", param="model", code="model_not_loaded") from error

    def _configured_folder(self, name: str) -> Path | None:
        """The start-up model's folder, if `name` is the name that it is served under or was started with."""
        if self.configured is not None and name in (self.configured.name, self.settings.model_name):
            return self.configured.folder
        return None

    def _name(self, folder: Path) -> str:
        if self.configured is not None and folder == self.configured.folder:
            return self.configured.name
        return _name_of(folder, self.settings.model_dir)

    def _target(self, folder: Path, requested: Mapping[str, Any]) -> ModelToLoad:
        """The target for a folder. The start-up model gets the config's settings, however it is asked for."""
        configured = self.configured is not None and _is_same(self.configured.folder, folder)
        settle = partial(settings_for, self.settings, folder, requested, configured=configured)
        return ModelToLoad.of(self._name(folder), folder, settle)

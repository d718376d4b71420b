"""Fetching a model into huggingface_hub's cache, or only its config and headers for a plan."""

import logging
import os
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from kodkod.checkpoint.folder import check_folder, read_headers
from kodkod.checkpoint.headers import Entry, parse_header
from kodkod.checkpoint.quantization import check_quantization
from kodkod.errors import KodkodError
from kodkod.hub.choice import config_path, files_to_load, small_files, weight_files
from kodkod.hub.client import explain, explained, file_url, first_line, list_paths, streamed
from kodkod.hub.repository import Repository
from kodkod.hub.waiting import patiently
from kodkod.models.registry import read_architecture
from kodkod.system.files import read_json

logger = logging.getLogger(__name__)

_HEADERS_AT_ONCE = 8


def fetch_model(source: Repository, admit: Callable[[int], None] | None = None) -> Path:
    """The folder of a model, downloaded unless it is cached. What cannot run is refused before its weights come.

    `admit` may refuse too, by raising. It is given the least memory that the weights could take, in bytes.
    """
    cached = _cached(source)
    try:
        commit, listed = patiently(partial(list_paths, source)) if cached is None else list_paths(source)
    except Exception as error:
        if cached is None:
            raise explain(error, source) from error
        if not isinstance(error, errors.OfflineModeIsEnabled):
            logger.warning(f"Using the cached copy of {source}, since the Hub gave no listing: {first_line(error)}")
        return cached
    paths = files_to_load(source, listed)
    if cached is not None and commit in cached.parts and all((cached / name).exists() for name in paths):
        return cached
    small, weights = ([paths[name] for name in kind(paths)] for kind in (small_files, weight_files))
    config = _checked_config(_download(source, small) / paths["config.json"], source)
    if admit is not None:
        with explained(source):
            file_bytes = sum(patiently(partial(_size, source, path)) or 0 for path in weights)
        admit(_least_memory(config, file_bytes))
    with explained(source):
        model = _gathered(_download(source, small + weights), source.folder, paths)
    check_folder(model)
    return model


def fetch_config(source: Repository) -> Path:
    download = partial(huggingface_hub.hf_hub_download, source.id, revision=source.revision)
    with explained(source):
        with suppress(errors.RemoteEntryNotFoundError):
            return Path(download("config.json", subfolder=source.folder))
        _, listed = patiently(partial(list_paths, source))
        return Path(download(config_path(source, listed)))


def fetch_headers(source: Repository) -> tuple[dict[str, Any], list[dict[str, Entry]]]:
    """A model's config and the header of each of its files, from the cache or from the first bytes of each."""
    if (cached := _cached(source)) is not None:
        return _checked_config(cached / "config.json", source), read_headers(cached)

    def header(path: str) -> dict[str, Entry]:
        size = _size(source, path) or sys.maxsize
        return parse_header(Path(source.id, path), size, partial(_first_bytes, source, path))

    with explained(source):
        _, listed = patiently(partial(list_paths, source))
        paths = files_to_load(source, listed)
        config = _checked_config(fetch_config(source), source)
        with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
            return config, list(pool.map(patiently, [partial(header, paths[name]) for name in weight_files(paths)]))


def _size(source: Repository, path: str) -> int | None:
    """A file's size, which is asked for alone since mirrors leave sizes out of their listings."""
    return huggingface_hub.get_hf_file_metadata(file_url(source, path)).size


def _first_bytes(source: Repository, path: str, count: int) -> bytes:
    """The start of a file. huggingface_hub's reader would take in all of it from a server that ignores ranges."""
    data = bytearray()
    with streamed(file_url(source, path), f"0-{count - 1}", source.token) as response:
        for piece in response.iter_bytes():
            data += piece
            if len(data) >= count:
                break
    return bytes(data[:count])


def _checked_config(path: Path, source: Repository) -> dict[str, Any]:
    config = read_json(path)
    check_quantization(str(source), config)
    read_architecture(config, str(source))
    return config


def _least_memory(config: dict[str, Any], file_bytes: int) -> int:
    """A lower bound on the weights' memory: some tensors are never loaded, a GPU halves those of 32 bits, and it may
    leave the embedding table in system memory."""
    narrow = config.get("quantization_config") or "16" in str(config.get("dtype") or config.get("torch_dtype"))
    model = read_architecture(config, "")
    return max(int(file_bytes * (0.9 if narrow else 0.45)) - 2 * model.vocab_size * model.hidden_size, 0)


def _download(source: Repository, paths: list[str]) -> Path:
    """The commit's folder in the cache, which the first file fixes. Files come one by one, since mirrors may lack the
    tree that `snapshot_download` asks for."""
    download = partial(huggingface_hub.hf_hub_download, source.id)
    with explained(source):
        snapshot = _snapshot_of(download(paths[0], revision=source.revision), paths[0])
        for path in paths[1:]:
            download(path, revision=snapshot.name)
        return snapshot


def _snapshot_of(file: str, path: str) -> Path:
    return Path(file).parents[path.count("/")]


def _gathered(snapshot: Path, folder: str, paths: Mapping[str, str]) -> Path:
    """One folder with a model's files. Where some lie outside the model's own folder, it is a folder of links."""
    if all(Path(path) == Path(folder, name) for name, path in paths.items()):
        return snapshot / folder
    links = _links_folder(snapshot, folder)
    for name, path in paths.items():
        (links / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (links / name).symlink_to(os.path.relpath(snapshot / path, (links / name).parent))
    return links


def _links_folder(snapshot: Path, folder: str) -> Path:
    """Links lie outside the snapshots, where huggingface_hub would take one for a file of the repository."""
    return snapshot.parents[1] / "gathered" / snapshot.name / folder


def _cached(source: Repository) -> Path | None:
    """The model's folder in the cache, if its download was finished."""
    for path in dict.fromkeys([f"{source.folder}/config.json".lstrip("/"), "config.json"]):
        with suppress(KodkodError, ValueError, OSError):
            config = huggingface_hub.try_to_load_from_cache(source.id, path, revision=source.revision)
            if isinstance(config, str):
                snapshot = _snapshot_of(config, path)
                links = _links_folder(snapshot, source.folder)
                check_folder(model := links if source.folder and links.is_dir() else snapshot / source.folder)
                return model
    return None

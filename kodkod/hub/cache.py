"""Fetching a model into huggingface_hub's cache, or only its config and headers for a plan."""

import logging
import os
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from kodkod.checkpoint.folder import check_folder, read_config, read_headers
from kodkod.checkpoint.gguf.header import Header
from kodkod.checkpoint.gguf.header import parse_header as parse_gguf
from kodkod.checkpoint.gguf.model import GgufModel, assemble
from kodkod.checkpoint.gguf.names import (
    bitrate_runs,
    choices_among,
    choose,
    first_part,
    is_gguf,
    models_among,
    parts_of,
)
from kodkod.checkpoint.headers import Entry, parse_header
from kodkod.checkpoint.quantization import check_quantization
from kodkod.errors import KodkodError
from kodkod.hub.choice import (
    chosen_gguf,
    config_path,
    files_to_load,
    gguf_paths,
    small_files,
    weight_files,
)
from kodkod.hub.client import explain, explained, file_url, first_line, list_paths, streamed
from kodkod.hub.repository import Repository
from kodkod.hub.waiting import patiently
from kodkod.models.registry import read_architecture
from kodkod.models.streams import StreamBlockSpec
from kodkod.system.files import read_json
from kodkod.system.units import size_text
from kodkod.text.gguf.patterns import splitting_of

logger = logging.getLogger(__name__)

_HEADERS_AT_ONCE = 8


def fetch_model(source: Repository, admit: Callable[[int], None] | None = None) -> Path:
    """A model's folder or file, downloaded unless it is cached. What cannot run is refused before its weights come.

    `admit` may refuse too, by raising. It is given the least memory that the weights could take, in bytes.
    """
    cached = _cached(source)
    if (listing := _listing(source, cached)) is None:
        assert cached is not None
        return cached
    commit, listed = listing
    if first := chosen_gguf(source, listed):
        return _fetch_gguf(source, first, commit, listed, admit)
    paths = files_to_load(source, listed)
    if cached is not None and commit in cached.parts and all((cached / name).exists() for name in paths):
        return cached
    small, weights = ([paths[name] for name in kind(paths)] for kind in (small_files, weight_files))
    config = _checked_config(_download(source, small) / paths["config.json"], source)
    if admit is not None:
        admit(_least_memory(config, _total_size(source, weights), partial(_headers, source, weights)))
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
    cached = _cached(source)
    may_be_another_bitrate = cached is None or (cached.is_file() and not source.names_gguf)
    if not (may_be_another_bitrate and (listing := _listing(source, cached))):
        assert cached is not None
        return _checked(read_config(cached), source), read_headers(cached)
    if first := chosen_gguf(source, listed := listing[1]):
        logger.info("Reading the header of %s.", first)
        model = _gguf_outline(source, first, listed)
        return model.config, [model.entries]
    with explained(source):
        paths = files_to_load(source, listed)
        config = _checked_config(fetch_config(source), source)
    return config, _headers(source, [paths[name] for name in weight_files(paths)])


def _headers(source: Repository, paths: list[str]) -> list[dict[str, Entry]]:
    def header(path: str) -> dict[str, Entry]:
        size = _size(source, path) or sys.maxsize
        return parse_header(Path(source.id, path), size, partial(_read, source, path, 0))

    with explained(source), ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
        return list(pool.map(patiently, [partial(header, path) for path in paths]))


def _listing(source: Repository, cached: Path | None) -> tuple[str | None, list[str]] | None:
    """The commit and its paths. None if the Hub does not answer, and the `cached` copy must do."""
    try:
        return patiently(partial(list_paths, source)) if cached is None else list_paths(source)
    except Exception as error:
        if cached is None:
            raise explain(error, source) from error
        if not isinstance(error, errors.OfflineModeIsEnabled):
            logger.warning(f"Using the cached copy of {source}, since the Hub gave no listing: {first_line(error)}")
        return None


def _fetch_gguf(
    source: Repository, first: str, commit: str | None, listed: list[str], admit: Callable[[int], None] | None
) -> Path:
    """Fetches one bitrate. Free memory has no say in which, so that a name always means the same model."""
    paths, head = gguf_paths(source, first, listed)
    if commit is None or not all((_repository_folder(source) / "snapshots" / commit / p).exists() for p in paths):
        outline = _gguf_outline(source, first, listed)
        if admit is not None:
            least = _least_memory(outline.config, _total_size(source, paths), lambda: [outline.entries])
            try:
                admit(least)
            except KodkodError as error:
                raise KodkodError(f"{error}{_smaller_bitrates(source, first, listed)}") from None
        logger.info("Fetching %s.", first)
        paths = _used(source, outline, head) + paths  # the head first, so that whole parts mean a whole download
    check_folder(model := _download(source, paths) / first)
    return model


def gguf_downloads(source: Repository, first: str, listed: list[str]) -> list[str]:
    """The parts of a GGUF model, and the file with its MTP head unless the headers show that it would not be used."""
    parts, head = gguf_paths(source, first, listed)
    with suppress(KodkodError):
        head = head and _used(source, _gguf_outline(source, first, listed), head)
    return parts + head


def _used(source: Repository, outline: GgufModel, paths: list[str]) -> list[str]:
    files = {entry.path for entry in outline.entries.values()}
    return [path for path in paths if Path(source.id, path) in files]


def _smaller_bitrates(source: Repository, first: str, listed: list[str]) -> str:
    """A sentence with the repository's smaller models and their sizes, if it has any."""

    def size(model: str) -> int:
        with suppress(KodkodError):
            return _total_size(source, parts_of(model))
        return 0

    models = models_among(listed)
    with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
        limit, *sizes = pool.map(size, [first, *models])
    found = zip(sizes, choices_among(models), models, strict=True)
    smaller = sorted(
        ((size, tag) for size, tag, model in found if 0 < size < limit and bitrate_runs(model)), reverse=True
    )
    if not smaller:
        return ""
    choices = ", ".join(f"{tag} ({size_text(size)})" for size, tag in smaller)
    return (
        f" Smaller than {first}, and named as in {replace(source, folder='', tag=smaller[0][1]).full_name}: {choices}."
    )


def _gguf_outline(source: Repository, first: str, listed: list[str]) -> GgufModel:
    """A GGUF model from the headers of its files, or a refusal of it."""

    def header(path: str) -> Header:
        size = _size(source, path) or sys.maxsize
        return parse_gguf(Path(source.id, path), size, partial(_read, source, path))

    parts, mtp = gguf_paths(source, first, listed)
    with explained(source), ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
        headers = list(pool.map(patiently, [partial(header, path) for path in parts]))
    head = None
    with suppress(KodkodError), explained(source):  # loading says what is wrong with it, and goes on without
        head = patiently(partial(header, mtp[0])) if mtp else None
    model = assemble(headers, head, readable=False)
    splitting_of(model.keys)
    _checked(model.config, source)
    return model


def _total_size(source: Repository, paths: list[str]) -> int:
    with explained(source):
        return sum(patiently(partial(_size, source, path)) or 0 for path in paths)


def _size(source: Repository, path: str) -> int | None:
    """A file's size, which is asked for alone since mirrors leave sizes out of their listings."""
    return huggingface_hub.get_hf_file_metadata(file_url(source, path), token=source.token).size


def _read(source: Repository, path: str, offset: int, count: int) -> bytes:
    """Bytes near a file's start. huggingface_hub's reader would take in all of it from a server that ignores ranges."""
    data = bytearray()
    with streamed(file_url(source, path), f"{offset}-{offset + count - 1}", source.token) as response:
        start = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else offset
        for piece in response.iter_bytes():
            data += piece
            if len(data) >= start + count:
                break
    return bytes(data[start : start + count])


def _checked_config(path: Path, source: Repository) -> dict[str, Any]:
    config = read_json(path)
    check_quantization(str(source), config)
    return _checked(config, source)


def _checked(config: dict[str, Any], source: Repository) -> dict[str, Any]:
    read_architecture(config, str(source))
    return config


def _least_memory(config: dict[str, Any], file_bytes: int, headers: Callable[[], list[dict[str, Entry]]]) -> int:
    """A lower bound on the weights' memory: some tensors are never loaded, a GPU halves those of 32 bits, and it may
    leave the embedding table in system memory. Other looked-up tables stay there or on disk, and only the `headers`
    tell their size."""
    narrow = config.get("quantization_config") or "16" in str(config.get("dtype") or config.get("torch_dtype"))
    model = read_architecture(config, "")
    tables = [block.ngrams.table for block in model.blocks if isinstance(block, StreamBlockSpec) and block.ngrams]
    tables += [model.per_layer_inputs.table.name] if model.per_layer_inputs else []
    parts = [f"{name.removeprefix('model')}." for name in tables]  # under any wrapper's prefix
    for header in headers() if parts else ():
        file_bytes -= sum(entry.nbytes for name, entry in header.items() if any(part in name for part in parts))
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
    """The model's folder or GGUF file in the cache, if its download was finished."""
    return (None if source.names_gguf else _cached_folder(source)) or _cached_gguf(source)


def _cached_gguf(source: Repository) -> Path | None:
    with suppress(KodkodError, ValueError, OSError):
        home, revision = _repository_folder(source), source.revision or "main"
        commit = ref.read_text().strip() if (ref := home / "refs" / revision).is_file() else revision
        snapshot = home / "snapshots" / commit
        models = models_among(path.relative_to(snapshot).as_posix() for path in (snapshot / source.folder).rglob("*"))
        if is_gguf(source.folder) or models:
            first = source.folder if is_gguf(source.folder) else choose(source.id, models, source.tag)
            check_folder(model := snapshot / first_part(first))
            return model
    return None


def _repository_folder(source: Repository) -> Path:
    return Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{source.id.replace('/', '--')}")


def _cached_folder(source: Repository) -> Path | None:
    for path in dict.fromkeys([f"{source.folder}/config.json".lstrip("/"), "config.json"]):
        with suppress(KodkodError, ValueError, OSError):
            config = huggingface_hub.try_to_load_from_cache(source.id, path, revision=source.revision)
            if isinstance(config, str):
                snapshot = _snapshot_of(config, path)
                links = _links_folder(snapshot, source.folder)
                model = links if source.folder and links.is_dir() else snapshot / source.folder
                if weight_files(os.listdir(model)):
                    check_folder(model)
                    return model
    return None

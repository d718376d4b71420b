"""The Hugging Face Hub: models through its own cache, and what its errors mean. Free of torch."""

import errno
import logging
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from kodkod.checkpoint.folder import check_folder, check_listing, check_quantization, conversion_advice, read_headers
from kodkod.checkpoint.headers import Entry, parse_header
from kodkod.errors import KodkodError
from kodkod.hub.listing import WORK_FILES, choose_a_folder, files_of, model_folders, small_files, weight_files
from kodkod.hub.rate_limit import asked_wait, patiently
from kodkod.models.registry import read_architecture
from kodkod.system.files import read_json

logger = logging.getLogger(__name__)

_LISTING_SECONDS = 15
_STALL_SECONDS = 60
_HEADERS_AT_ONCE = 8
_GIVE_A_TOKEN = "give a token, as with 'hf auth login' or HF_TOKEN"

_Answer = TypeVar("_Answer")


def fetch_model(
    repo_id: str, revision: str | None, admit: Callable[[int], None] | None = None, folder: str = ""
) -> Path:
    """The folder of a model, downloaded unless it is cached. What cannot run is refused before its weights come.

    `admit` may refuse too, by raising. It is given the least memory that the weights could take, in bytes. `folder`
    is where in the repository the model is.
    """
    where, cached = place(repo_id, revision, folder), _cached(repo_id, revision, folder)
    listing = partial(model_info, repo_id, revision)
    # The client's network errors change with its HTTP library from release to release, and share no base class.
    try:
        info = patiently(listing) if cached is None else listing()
    except Exception as error:
        if cached is None:
            raise explain(error, repo_id, where) from error
        if not isinstance(error, errors.OfflineModeIsEnabled):
            logger.warning(f"Using the cached copy of {where}, since the Hub gave no listing: {_cause(error)}")
        return cached
    paths = _model_files(info, repo_id, revision, folder)
    small, weights = ([paths[name] for name in kind(paths)] for kind in (small_files, weight_files))
    wanted = {name: path for name, path in paths.items() if path in small + weights}
    if cached is not None and info.sha in cached.parts and all((cached / name).exists() for name in wanted):
        return cached
    config = _checked_config(_download(repo_id, revision, where, small) / paths["config.json"], where)
    if admit is not None:
        admit(_least_memory(config, _size(repo_id, revision, where, weights)))
    snapshot = _download(repo_id, revision, where, small + weights)
    with _explained(repo_id, where):
        model = _gathered(snapshot, folder, wanted)
    check_folder(model)
    return model


def fetch_config(repo_id: str, revision: str | None, folder: str = "") -> Path:
    where = place(repo_id, revision, folder)
    with _explained(repo_id, where):
        with suppress(errors.RemoteEntryNotFoundError):
            return Path(huggingface_hub.hf_hub_download(repo_id, "config.json", subfolder=folder, revision=revision))
        listed = _listed(patiently(partial(model_info, repo_id, revision)))
        if path := files_in(listed, repo_id, revision, folder).get("config.json"):
            return Path(huggingface_hub.hf_hub_download(repo_id, path, revision=revision))
    if folders := model_folders(listed):
        raise choose_a_folder(f"{where} has no config.json.", repo_id, revision, folders)
    raise KodkodError(f"{where} has no config.json. Give another revision or upload.{branches(repo_id)}")


def fetch_headers(
    repo_id: str, revision: str | None, folder: str = ""
) -> tuple[dict[str, Any], list[dict[str, Entry]]]:
    """A model's config and the header of each of its files, from the cache or from the first bytes of each."""
    where = place(repo_id, revision, folder)
    if (cached := _cached(repo_id, revision, folder)) is not None:
        return _checked_config(cached / "config.json", where), read_headers(cached)

    def header(path: str) -> dict[str, Entry]:
        url = huggingface_hub.hf_hub_url(repo_id, path, revision=revision)
        size = huggingface_hub.get_hf_file_metadata(url).size or sys.maxsize
        return parse_header(Path(repo_id, path), size, partial(_first_bytes, url))

    with _explained(repo_id, where):
        paths = _model_files(patiently(partial(model_info, repo_id, revision)), repo_id, revision, folder)
        config = _checked_config(fetch_config(repo_id, revision, folder), where)
        with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
            return config, list(pool.map(patiently, [partial(header, paths[name]) for name in weight_files(paths)]))


def files_in(
    listed: list[str], repo_id: str, revision: str | None, folder: str, token: str | None = None
) -> dict[str, str]:
    """Like `files_of`, but a folder that the repository lacks is refused with what it has instead."""
    if (paths := files_of(listed, folder)) or not folder:
        return paths
    fault = f"{place(repo_id, revision)} has no folder '{folder}'."
    if folders := model_folders(listed):
        raise choose_a_folder(fault, repo_id, revision, folders)
    raise KodkodError(f"{fault} A branch is named as in {repo_id}@BRANCH.{branches(repo_id, token)}")


def model_info(repo_id: str, revision: str | None, token: str | None = None) -> huggingface_hub.ModelInfo:
    return huggingface_hub.HfApi(token=token).model_info(repo_id, revision=revision, timeout=_LISTING_SECONDS)


def in_time(question: Callable[[], _Answer]) -> _Answer:
    """For the client's listings that take no timeout, and would wait on a silent server for ever."""
    answer: Future[_Answer] = Future()

    def ask() -> None:
        try:
            answer.set_result(question())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, name="listing", daemon=True).start()
    if not wait([answer], _STALL_SECONDS).done:
        raise TimeoutError(f"the Hub gave no answer in {_STALL_SECONDS:g} seconds")
    return answer.result()


@contextmanager
def streamed(url: str, span: str | None, token: str | None) -> Iterator[Any]:
    """The reply to a request for a file, or for a `span` of it such as 0-99, which a server may ignore.

    The client's session drops the token when a redirect leads to another host.
    """
    headers = build_hf_headers(token=token) | {"Accept-Encoding": "identity"}
    if span:
        headers["Range"] = f"bytes={span}"
    session = huggingface_hub.get_session()
    with session.stream("GET", url, headers=headers, timeout=_STALL_SECONDS, follow_redirects=True) as response:
        hf_raise_for_status(response)
        yield response


def _first_bytes(url: str, count: int) -> bytes:
    """The client's own reader of headers would take in a whole file from a server that ignores ranges."""
    data = bytearray()
    with streamed(url, f"0-{count - 1}", None) as response:
        for piece in response.iter_bytes():
            data += piece
            if len(data) >= count:
                break
    return bytes(data[:count])


def place(repo_id: str, revision: str | None, folder: str = "") -> str:
    """For messages."""
    name = f"{repo_id}/{folder}" if folder else repo_id
    return f"{name} (revision {revision})" if revision else name


def _checked_config(path: Path, where: str) -> dict[str, Any]:
    config = read_json(path)
    check_quantization(where, config)
    read_architecture(config, where)
    return config


def _least_memory(config: Mapping[str, Any], file_bytes: int) -> int:
    """Files may hold tensors that are never loaded, and a GPU halves weights of 32 bits."""
    narrow = config.get("quantization_config") or "16" in str(config.get("dtype") or config.get("torch_dtype"))
    return int(file_bytes * (0.9 if narrow else 0.45))


def _listed(info: huggingface_hub.ModelInfo) -> list[str]:
    return [file.rfilename for file in info.siblings or ()]


def _model_files(info: huggingface_hub.ModelInfo, repo_id: str, revision: str | None, folder: str) -> dict[str, str]:
    """The model's files as `files_of` gives them, or a refusal if they cannot make a model that runs."""
    where, listed = place(repo_id, revision, folder), _listed(info)
    paths = files_in(listed, repo_id, revision, folder)
    if not weight_files(paths) and (folders := model_folders(listed)):
        raise choose_a_folder(f"{where} holds no weights itself.", repo_id, revision, folders)
    try:
        check_listing(where, [name for name in paths if name not in WORK_FILES] or ["README.md"])
    except KodkodError as error:
        raise KodkodError(f"{error}{branches(repo_id)}") from None
    if "tokenizer.json" not in paths and (advice := conversion_advice(paths, "FOLDER")):
        raise KodkodError(f"{where} has no tokenizer.json. Download all of it into a FOLDER. {advice}")
    for needed in ("config.json", "tokenizer.json"):
        if needed not in paths:
            raise KodkodError(
                f"{where} has no {needed}. Use another upload of the model, or download this one into a folder and "
                f"add the original model's {needed}."
            )
    return paths


def _download(repo_id: str, revision: str | None, where: str, paths: list[str]) -> Path:
    """The commit's folder in the cache, which the first file fixes. They come one by one, since mirrors may lack the
    tree that `snapshot_download` asks for."""
    with _explained(repo_id, where):
        snapshot = _snapshot_of(huggingface_hub.hf_hub_download(repo_id, paths[0], revision=revision), paths[0])
        for path in paths[1:]:
            huggingface_hub.hf_hub_download(repo_id, path, revision=snapshot.name)
        return snapshot


def _snapshot_of(file: str, path: str) -> Path:
    return Path(file).parents[path.count("/")]


def _gathered(snapshot: Path, folder: str, paths: Mapping[str, str]) -> Path:
    """One folder with a model's files. Where some lie outside its own, that is a folder of links."""
    if all(Path(path) == Path(folder, name) for name, path in paths.items()):
        return snapshot / folder
    links = _links_folder(snapshot, folder)
    for name, path in paths.items():
        (links / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (links / name).symlink_to(os.path.relpath(snapshot / path, (links / name).parent))
    return links


def _links_folder(snapshot: Path, folder: str) -> Path:
    """Beside the snapshots, where the client would take a link for a file of the repository."""
    return snapshot.parents[1] / "gathered" / snapshot.name / folder


def _size(repo_id: str, revision: str | None, where: str, paths: list[str]) -> int:
    """Asked file by file, since mirrors leave sizes out of their listings."""
    urls = [huggingface_hub.hf_hub_url(repo_id, path, revision=revision) for path in paths]
    with _explained(repo_id, where):
        return sum(patiently(partial(huggingface_hub.get_hf_file_metadata, url)).size or 0 for url in urls)


def _cached(repo_id: str, revision: str | None, folder: str) -> Path | None:
    """The model's folder in the cache, if its download was finished."""
    for path in dict.fromkeys([f"{folder}/config.json".lstrip("/"), "config.json"]):
        with suppress(KodkodError, ValueError, OSError):
            if isinstance(config := huggingface_hub.try_to_load_from_cache(repo_id, path, revision=revision), str):
                snapshot = _snapshot_of(config, path)
                links = _links_folder(snapshot, folder)
                check_folder(model := links if folder and links.is_dir() else snapshot / folder)
                return model
    return None


def branches(repo_id: str, token: str | None = None) -> str:
    """A sentence to add to a refusal. Empty if there is only main, or if the Hub does not say."""
    api = huggingface_hub.HfApi(token=token)
    try:
        names = sorted(branch.name for branch in in_time(partial(api.list_repo_refs, repo_id)).branches)
    except Exception:
        return ""
    return f" Its branches are: {', '.join(names)}." if set(names) - {"main"} else ""


@contextmanager
def _explained(repo_id: str, where: str) -> Iterator[None]:
    try:
        yield
    except KodkodError:
        raise
    except Exception as error:
        raise explain(error, repo_id, where) from error


def explain(error: BaseException, repo_id: str, where: str, token: str | None = None) -> KodkodError:
    if isinstance(error, errors.LocalEntryNotFoundError):  # how the client reports most failures to reach a file
        error = error.__cause__ or error
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.HFValidationError):
        message = f"'{repo_id}' is neither a folder nor a Hugging Face id, which looks like owner/name."
    elif isinstance(error, errors.GatedRepoError):
        message = f"{repo_id} is gated. Accept its terms at https://huggingface.co/{repo_id}, then {_GIVE_A_TOKEN}."
    elif isinstance(error, errors.RevisionNotFoundError):
        message = f"{where} does not exist. Check the revision's spelling.{branches(repo_id, token)}"
    elif status in (401, 403, 404):
        message = (
            f"Hugging Face has no such model as {where}, or denies access (HTTP {status}). "
            f"Check the spelling; for a private model, {_GIVE_A_TOKEN}."
        )
    elif status == 429:
        span = f"{math.ceil(seconds / 60)} min" if (seconds := asked_wait(error)) else "a few minutes"
        message = f"Hugging Face has had too many requests to send {where}. Wait {span}, or {_GIVE_A_TOKEN}."
    elif isinstance(error, errors.OfflineModeIsEnabled):
        message = f"{where} is not fully downloaded, and HF_HUB_OFFLINE is set. Unset it, or give a folder."
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        message = (
            f"{where} cannot be saved in {huggingface_hub.constants.HF_HUB_CACHE}: {error.strerror}. "
            "Mend that, or set HF_HOME to another folder."
        )
    else:
        message = (
            f"{where} could not be downloaded: {_cause(error)}. Check the connection and try again; "
            "finished files are kept."
        )
    return KodkodError(message)


def _cause(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")

"""The Hugging Face Hub: models through its own cache, and listings and bytes for downloads. Free of torch."""

import errno
import logging
import re
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from kodkod.engine.folder import check_folder, check_listing, check_quantization, is_weights, read_headers, read_json
from kodkod.engine.headers import Entry
from kodkod.engine.models.families import read_architecture
from kodkod.errors import KodkodError

logger = logging.getLogger(__name__)

_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
WORK_FILES = ("cal_data.safetensors", "hidden_states.safetensors")  # left by the EXL2 converter
_LISTING_SECONDS = 15
_STALL_SECONDS = 60
_HEADERS_AT_ONCE = 8
_LONGEST_RANGE = 8 << 30  # the Hub's file servers refuse to send the largest files in one reply


@dataclass(frozen=True)
class RemoteFile:
    """A file of one commit."""

    name: str
    size: int
    url: str
    sha256: str | None  # given for large files
    git_id: str | None  # given for the others


def fetch_model(repo_id: str, revision: str | None, admit: Callable[[int], None] | None = None) -> Path:
    """The folder of a model, downloaded unless it is cached. What cannot run is refused before its weights come.

    `admit` may refuse too, by raising. It is given the least memory that the weights could take, in bytes.
    """
    where, cached = _where(repo_id, revision), _cached(repo_id, revision)
    # The client's network errors change with its HTTP library from release to release, and share no base class.
    try:
        info = huggingface_hub.HfApi().model_info(repo_id, revision=revision, timeout=_LISTING_SECONDS)
    except Exception as error:
        if cached is None:
            raise _explain(error, repo_id, where) from error
        if not isinstance(error, errors.OfflineModeIsEnabled):
            logger.warning(f"Using the cached copy of {where}, since the Hub gave no listing: {_cause(error)}")
        return cached
    names = [file.rfilename for file in info.siblings or ()]
    _check_repository(repo_id, where, names)
    small = [name for name in _SMALL_FILES if name in names]
    wanted = small + _weights(names)
    if cached is not None and cached.name == info.sha and all((cached / name).exists() for name in wanted):
        return cached
    config = _checked_config(_download(repo_id, revision, where, small) / "config.json", where)
    if admit is not None:
        admit(_least_memory(config, _size(repo_id, revision, where, _weights(names))))
    folder = _download(repo_id, revision, where, wanted)
    check_folder(folder)
    return folder


def fetch_config(repo_id: str, revision: str | None) -> Path:
    where = _where(repo_id, revision)
    try:
        return Path(huggingface_hub.hf_hub_download(repo_id, "config.json", revision=revision))
    except errors.RemoteEntryNotFoundError as error:
        raise KodkodError(f"{where} has no config.json. Give another revision or upload.{branches(repo_id)}") from error
    except Exception as error:
        raise _explain(error, repo_id, where) from error


def fetch_headers(repo_id: str, revision: str | None) -> tuple[dict[str, Any], list[dict[str, Entry]]]:
    """A model's config and the header of each of its files, from the cache or from the first bytes of each."""
    where = _where(repo_id, revision)
    if (cached := _cached(repo_id, revision)) is not None:
        return _checked_config(cached / "config.json", where), read_headers(cached)

    def header(name: str) -> dict[str, Entry]:
        tensors = api.parse_safetensors_file_metadata(repo_id, name, revision=revision).tensors
        spans = {key: range(*tensor.data_offsets) for key, tensor in tensors.items()}
        return {
            k: Entry(Path(name), t.dtype, tuple(t.shape), spans[k].start, len(spans[k])) for k, t in tensors.items()
        }

    api = huggingface_hub.HfApi()
    try:
        names = [
            file.rfilename
            for file in api.model_info(repo_id, revision=revision, timeout=_LISTING_SECONDS).siblings or ()
        ]
        _check_repository(repo_id, where, names)
        config = _checked_config(fetch_config(repo_id, revision), where)
        with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
            return config, list(pool.map(header, _weights(names)))
    except KodkodError:
        raise
    except Exception as error:
        raise _explain(error, repo_id, where) from error


def list_files(repo_id: str, revision: str | None, token: str | None) -> list[RemoteFile]:
    """The files of the commit that the revision names now. Raises the client's errors, for `explain`."""
    api = huggingface_hub.HfApi(token=token)
    commit = api.model_info(repo_id, revision=revision, timeout=_LISTING_SECONDS).sha or revision
    return [
        RemoteFile(
            entry.path,
            entry.lfs.size if entry.lfs else entry.size,
            huggingface_hub.hf_hub_url(repo_id, entry.path, revision=commit),
            sha256=_hex(entry.lfs.sha256, 64) if entry.lfs else None,
            git_id=None if entry.lfs else _hex(entry.blob_id, 40),
        )
        for entry in api.list_repo_tree(repo_id, revision=commit, recursive=True)
        if isinstance(entry, huggingface_hub.hf_api.RepoFile)
    ]


def read_file(file: RemoteFile, start: int, token: str | None) -> Generator[tuple[int, bytes], None, None]:
    """Pieces of a file with their offsets. They begin at `start`, or at 0 if the server ignores ranges.

    The client's own downloads start again after an interruption, so only its session is used. That drops the token
    when a redirect leads to another host.
    """
    headers = build_hf_headers(token=token) | {"Accept-Encoding": "identity"}
    if file.size - start > _LONGEST_RANGE:
        headers["Range"] = f"bytes={start}-{start + _LONGEST_RANGE - 1}"
    elif start:
        headers["Range"] = f"bytes={start}-"
    session = huggingface_hub.get_session()
    with session.stream("GET", file.url, headers=headers, timeout=_STALL_SECONDS, follow_redirects=True) as response:
        hf_raise_for_status(response)
        offset = start if response.status_code == 206 else 0
        if offset and not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
            raise ConnectionError("the server sent another part of the file than was asked for")
        for piece in response.iter_bytes():
            yield offset, piece
            offset += len(piece)


def is_lasting(error: Exception) -> bool:
    """Whether asking again would be of no use."""
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code < 500 and error.response.status_code not in (408, 429)
    return isinstance(error, errors.OfflineModeIsEnabled)


def explain(error: Exception, repo_id: str, where: str, token: str | None) -> KodkodError:
    """For an error of `list_files` or `read_file`."""
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.RevisionNotFoundError):
        message = f"{where} does not exist. Check the revision's spelling.{branches(repo_id, token)}"
    elif isinstance(error, errors.GatedRepoError):
        message = f"{repo_id} is gated. Accept its terms at https://huggingface.co/{repo_id}, then give a token."
    elif status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        message = (
            f"Hugging Face has no such model as {where}, or denies access. "
            "Check the spelling; for a private model, give a token that may read it."
        )
    elif isinstance(error, errors.OfflineModeIsEnabled):
        message = f"{where} cannot be downloaded while HF_HUB_OFFLINE is set. Unset it."
    else:
        message = (
            f"{where} could not be downloaded: {_cause(error)}. Check the connection and try again; "
            "it goes on from where it stopped."
        )
    return KodkodError(message)


def _where(repo_id: str, revision: str | None) -> str:
    return f"{repo_id} (revision {revision})" if revision else repo_id


def _checked_config(path: Path, where: str) -> dict[str, Any]:
    config = read_json(path)
    check_quantization(where, config.get("quantization_config") or config.get("quantization"))
    read_architecture(config, where)
    return config


def _hex(digest: str | None, length: int) -> str | None:
    return digest if re.fullmatch(f"[0-9a-f]{{{length}}}", digest or "") else None  # gated models mask theirs


def _weights(names: list[str]) -> list[str]:
    weights = [name for name in names if is_weights(name) and name not in WORK_FILES]
    # Mistral's repositories hold every weight a second time, under its own names.
    return [name for name in weights if not name.startswith("consolidated")] or weights


def _least_memory(config: Mapping[str, Any], file_bytes: int) -> int:
    """Files may hold tensors that are never loaded, and a GPU halves weights of 32 bits."""
    narrow = config.get("quantization_config") or "16" in str(config.get("dtype") or config.get("torch_dtype"))
    return int(file_bytes * (0.9 if narrow else 0.45))


def _check_repository(repo_id: str, where: str, names: list[str]) -> None:
    try:
        check_listing(where, [name for name in names if name not in WORK_FILES] or ["README.md"])
    except KodkodError as error:
        raise KodkodError(f"{error}{branches(repo_id)}") from None
    for needed in ("config.json", "tokenizer.json"):
        if needed not in names:
            raise KodkodError(
                f"{where} has no {needed}. Use another upload of the model, or download this one into a folder and "
                f"add the original model's {needed}."
            )


def _download(repo_id: str, revision: str | None, where: str, names: list[str]) -> Path:
    """File by file, since mirrors may lack the tree that `snapshot_download` asks for. The first fixes the commit."""
    try:
        folder = Path(huggingface_hub.hf_hub_download(repo_id, names[0], revision=revision)).parent
        for name in names[1:]:
            huggingface_hub.hf_hub_download(repo_id, name, revision=folder.name)
        return folder
    except Exception as error:
        raise _explain(error, repo_id, where) from error


def _size(repo_id: str, revision: str | None, where: str, names: list[str]) -> int:
    """Asked file by file, since mirrors leave sizes out of their listings."""
    urls = [huggingface_hub.hf_hub_url(repo_id, name, revision=revision) for name in names]
    try:
        return sum(huggingface_hub.get_hf_file_metadata(url).size or 0 for url in urls)
    except Exception as error:
        raise _explain(error, repo_id, where) from error


def _cached(repo_id: str, revision: str | None) -> Path | None:
    """The revision's folder in the cache, if its download was finished."""
    try:
        config = huggingface_hub.try_to_load_from_cache(repo_id, "config.json", revision=revision)
        if not isinstance(config, str):
            return None
        check_folder(Path(config).parent)
    except (KodkodError, ValueError, OSError):
        return None
    return Path(config).parent


def branches(repo_id: str, token: str | None = None) -> str:
    """A sentence to add to a refusal. Empty if there is only main, or if the Hub does not say."""
    try:
        names = sorted(branch.name for branch in huggingface_hub.HfApi(token=token).list_repo_refs(repo_id).branches)
    except Exception:
        return ""
    return f" Its branches are: {', '.join(names)}." if set(names) - {"main"} else ""


def _explain(error: Exception, repo_id: str, where: str) -> KodkodError:
    if isinstance(error, errors.HFValidationError):
        return KodkodError(f"'{repo_id}' is neither a folder nor a Hugging Face id, which looks like owner/name.")
    if isinstance(error, errors.GatedRepoError):
        return KodkodError(
            f"{repo_id} is gated. Accept its terms at https://huggingface.co/{repo_id}, "
            "then run 'hf auth login' or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return KodkodError(f"{where} does not exist. Check the revision's spelling.{branches(repo_id)}")
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if status in (401, 403, 404):
        return KodkodError(
            f"{where} is not a folder here, and Hugging Face has no such model or denies access (HTTP {status}). "
            "Check the spelling; for a private model, run 'hf auth login' or set HF_TOKEN."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return KodkodError(f"{where} is not fully downloaded, and HF_HUB_OFFLINE is set. Unset it, or give a folder.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return KodkodError(
            f"{where} cannot be saved in {huggingface_hub.constants.HF_HUB_CACHE}: {error.strerror}. "
            "Mend that, or set HF_HOME to another folder."
        )
    return KodkodError(
        f"{where} could not be downloaded: {_cause(error)}. Check the connection and try again; "
        "finished files are kept."
    )


def _cause(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")

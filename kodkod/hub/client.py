"""The requests that go to the Hugging Face Hub, and what its errors mean."""

import errno
import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from kodkod.errors import KodkodError
from kodkod.hub.repository import Repository
from kodkod.hub.waiting import asked_wait, run_watched

_LISTING_SECONDS = 15
_STALL_SECONDS = 60
_GIVE_A_TOKEN = "give a token, as with 'hf auth login' or HF_TOKEN"

_Answer = TypeVar("_Answer")


@dataclass(frozen=True)
class RemoteFile:
    """A file of one commit."""

    name: str
    size: int
    url: str
    sha256: str | None  # given for large files
    git_id: str | None  # given for the others


def list_paths(source: Repository) -> tuple[str | None, list[str]]:
    """The commit that the revision names now, and the path of each of its files."""
    api = huggingface_hub.HfApi(token=source.token)
    info = api.model_info(source.id, revision=source.revision, timeout=_LISTING_SECONDS)
    return info.sha, [file.rfilename for file in info.siblings or ()]


def list_files(source: Repository) -> list[RemoteFile]:
    """The files of `list_paths` with their sizes and hashes. That takes the commit's tree, which mirrors may lack."""
    api, commit = huggingface_hub.HfApi(token=source.token), list_paths(source)[0] or source.revision
    return [
        RemoteFile(
            name=entry.path,
            size=entry.lfs.size if entry.lfs else entry.size,
            url=file_url(replace(source, revision=commit), entry.path),
            sha256=_hex(entry.lfs.sha256, 64) if entry.lfs else None,
            git_id=None if entry.lfs else _hex(entry.blob_id, 40),
        )
        for entry in _in_time(lambda: list(api.list_repo_tree(source.id, revision=commit, recursive=True)))
        if isinstance(entry, huggingface_hub.hf_api.RepoFile)
    ]


def _hex(digest: str | None, length: int) -> str | None:
    return digest if re.fullmatch(f"[0-9a-f]{{{length}}}", digest or "") else None  # gated models mask theirs


def branches(source: Repository) -> str:
    """A sentence that lists the branches, for a refusal. Empty if there is only main, or if the Hub does not say."""
    api = huggingface_hub.HfApi(token=source.token)
    try:
        names = sorted(branch.name for branch in _in_time(lambda: api.list_repo_refs(source.id)).branches)
    except Exception:
        return ""
    return f" Its branches are: {', '.join(names)}." if set(names) - {"main"} else ""


def _in_time(question: Callable[[], _Answer]) -> _Answer:
    """Limit a call of huggingface_hub that takes no timeout, and would wait on a silent server for ever."""
    deadline = time.monotonic() + _STALL_SECONDS

    def watch() -> None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"the Hub gave no answer in {_STALL_SECONDS:g} seconds")

    return run_watched([question], watch)[0]


def file_url(source: Repository, path: str) -> str:
    return huggingface_hub.hf_hub_url(source.id, path, revision=source.revision)


@contextmanager
def streamed(url: str, span: str | None, token: str | None) -> Iterator[Any]:
    """The reply to a request for a file, or for a `span` of it such as 0-99, which a server may ignore.

    huggingface_hub's session drops the token when a redirect leads to another host.
    """
    headers = build_hf_headers(token=token) | {"Accept-Encoding": "identity"}
    if span:
        headers["Range"] = f"bytes={span}"
    session = huggingface_hub.get_session()
    with session.stream("GET", url, headers=headers, timeout=_STALL_SECONDS, follow_redirects=True) as response:
        hf_raise_for_status(response)
        yield response


@contextmanager
def explained(source: Repository) -> Iterator[None]:
    """Turn any failure of the block into a `KodkodError`. Network errors share no base class."""
    try:
        yield
    except KodkodError:
        raise
    except Exception as error:
        raise explain(error, source) from (None if source.token else error)  # the cause may quote the token


def explain(error: BaseException, source: Repository) -> KodkodError:
    """A failure to fetch from `source`, with its cause and its fix, and without the token."""
    if isinstance(error, errors.LocalEntryNotFoundError):  # how huggingface_hub reports most failures to reach a file
        error = error.__cause__ or error
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.HFValidationError):
        message = f"'{source.id}' is neither a folder nor a Hugging Face id, which looks like owner/name."
    elif isinstance(error, errors.GatedRepoError):
        message = f"{source.id} is gated. Accept its terms at https://huggingface.co/{source.id}, then {_GIVE_A_TOKEN}."
    elif isinstance(error, errors.RevisionNotFoundError):
        message = f"{source} does not exist. Check the revision's spelling.{branches(source)}"
    elif status in (401, 403, 404):
        message = (
            f"Hugging Face has no such model as {source}, or denies access (HTTP {status}). "
            f"Check the spelling; for a private model, {_GIVE_A_TOKEN}."
        )
    elif status == 429:
        span = f"{math.ceil(seconds / 60)} min" if (seconds := asked_wait(error)) else "a few minutes"
        message = f"Hugging Face has had too many requests to send {source}. Wait {span}, or {_GIVE_A_TOKEN}."
    elif isinstance(error, errors.OfflineModeIsEnabled):
        message = f"{source} is not fully downloaded, and HF_HUB_OFFLINE is set. Unset it, or give a folder."
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        message = (
            f"{source} cannot be saved in {huggingface_hub.constants.HF_HUB_CACHE}: {error.strerror}. "
            "Mend that, or set HF_HOME to another folder."
        )
    else:
        message = (
            f"{source} could not be downloaded: {first_line(error)}. Check the connection and try again; "
            "finished files are kept."
        )
    return KodkodError(message.replace(source.token, "(the token)") if source.token else message)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")

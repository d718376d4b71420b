"""Bringing files from the Hub to disk, a few at a time, each from the bytes that it already has."""

import hashlib
import logging
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

import huggingface_hub
from huggingface_hub import errors

from kodkod.errors import KodkodError
from kodkod.hub import client
from kodkod.hub.rate_limit import asked_wait, patiently

logger = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = (0.5, 1, 2, 4, 8)  # the pauses after failures in a row that brought no new byte
_CONNECTIONS = 4
_POLL_SECONDS = 0.1
_LONGEST_RANGE = 8 << 30  # the Hub's file servers refuse to send the largest files in one reply


@dataclass(frozen=True)
class RemoteFile:
    """A file of one commit."""

    name: str
    size: int
    url: str
    sha256: str | None  # given for large files
    git_id: str | None  # given for the others


class Transfer:
    """Runs slow work on threads of its own, so that the caller can leave even while a connection is stalled."""

    def __init__(
        self, repo_id: str, where: str, token: str | None, timeout: float | None, cancelled: threading.Event
    ) -> None:
        self._repo_id, self._where, self._token, self._cancelled = repo_id, where, token, cancelled
        self._deadline = time.monotonic() + timeout if timeout else None
        self._an_id_fitted = False
        self._abandoned = threading.Event()
        self._writing = threading.Lock()  # held to write and to abandon, so nothing is written after `_run` has raised

    def ask(self, question: Callable[[], T]) -> T:
        """One call to the Hub, with its errors explained."""

        def answer() -> T:
            try:
                return patiently(question, self._abandoned.wait)
            except KodkodError:
                raise
            except Exception as error:
                raise self._explain(error) from None

        return self._run([answer])[0]

    def fetch(self, parts: dict[RemoteFile, Path], tick: Callable[[], None]) -> list[RemoteFile]:
        """Complete each file at its path, and return those that came out damaged."""

        def complete(file: RemoteFile) -> bool:
            self._fill(file, parts[file])
            return self._matches(file, parts[file])

        return self._damaged(list(parts), self._run([partial(complete, file) for file in parts], tick))

    def compare(self, paths: dict[RemoteFile, Path]) -> list[RemoteFile]:
        """The files whose copies have other contents."""
        return self._damaged(list(paths), self._run([partial(self._matches, *pair) for pair in paths.items()]))

    def _run(self, jobs: Sequence[Callable[[], T]], tick: Callable[[], None] = lambda: None) -> list[T]:
        futures: list[Future[T]] = [Future() for _ in jobs]
        waiting = deque(zip(jobs, futures, strict=True))
        try:
            self._check()
            tick()
            for _ in range(min(_CONNECTIONS, len(jobs))):
                # Not an executor, whose threads Python waits for when it exits.
                threading.Thread(target=self._work, args=(waiting,), name="download", daemon=True).start()
            while True:
                done, unfinished = wait(futures, _POLL_SECONDS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                tick()
                self._check()
                if not unfinished:
                    return [future.result() for future in futures]
        except BaseException:
            with self._writing:
                self._abandoned.set()
            raise

    def _work(self, waiting: deque[tuple[Callable[[], T], Future[T]]]) -> None:
        while not self._abandoned.is_set():
            try:
                job, future = waiting.popleft()
            except IndexError:
                return
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)

    def _check(self) -> None:
        if self._cancelled.is_set():
            raise KodkodError(f"The download of {self._where} was cancelled. Start it again to go on from here.")
        if self._deadline is not None and time.monotonic() > self._deadline:
            raise KodkodError(f"The download of {self._where} ran past its timeout. Start it again to go on from here.")

    def _fill(self, file: RemoteFile, part: Path) -> None:
        with self._writing:
            if self._abandoned.is_set():
                return
            output = open(os.open(part, os.O_WRONLY | os.O_CREAT, 0o666), "wb")  # noqa: SIM115
        with output:
            failures = 0
            while (had := output.seek(0, os.SEEK_END)) < file.size and not self._abandoned.is_set():
                try:
                    failure = patiently(partial(self._copy, file, had, output), self._abandoned.wait)
                except errors.HfHubHTTPError as error:
                    raise self._explain(error) from None
                failures = 0 if output.seek(0, os.SEEK_END) > had else failures + 1
                if failures > len(RETRY_SECONDS) or (failure and _is_lasting(failure)):
                    raise self._explain(failure or ConnectionError(f"{file.name} ends before its listed size"))
                if failures:
                    self._abandoned.wait(RETRY_SECONDS[failures - 1])
            os.fsync(output.fileno())

    def _copy(self, file: RemoteFile, start: int, output: BinaryIO) -> Exception | None:
        """One request. A fault of the connection is returned. One of the disk is raised, as is a demand to wait."""
        with closing(_read_file(file, start, self._token)) as pieces:
            while True:
                try:
                    offset, piece = next(pieces)
                except StopIteration:
                    return None
                except Exception as error:  # the client's network errors share no base class
                    if asked_wait(error) is not None:
                        raise
                    return error
                if offset + len(piece) > file.size:
                    raise KodkodError(f"{self._where} sends more of {file.name} than it lists. Try again later.")
                with self._writing:
                    if self._abandoned.is_set():
                        return None
                    output.seek(offset)
                    output.write(piece)
                    output.flush()

    def _matches(self, file: RemoteFile, path: Path) -> bool:
        if not (expected := file.sha256 or file.git_id):
            return True
        digest = hashlib.sha256() if file.sha256 else hashlib.sha1(b"blob %d\0" % file.size, usedforsecurity=False)
        with path.open("rb") as copy:
            while not self._abandoned.is_set() and (block := copy.read(1 << 22)):
                digest.update(block)
        return digest.hexdigest() == expected

    def _damaged(self, files: list[RemoteFile], matches: list[bool]) -> list[RemoteFile]:
        # A mirror may number its files in its own way. That shows as several ids of which not one fits.
        verdicts = [match for file, match in zip(files, matches, strict=True) if file.git_id]
        self._an_id_fitted |= any(verdicts)
        foreign = len(verdicts) > 1 and not self._an_id_fitted
        if foreign:
            logger.warning("The file ids of %s are not Git's, so small files are checked by size only.", self._where)
        return [file for file, match in zip(files, matches, strict=True) if not (match or (foreign and file.git_id))]

    def _explain(self, error: Exception) -> KodkodError:
        message = str(client.explain(error, self._repo_id, self._where, self._token))
        return KodkodError(message.replace(self._token, "(the token)") if self._token else message)


def list_files(repo_id: str, revision: str | None, token: str | None) -> list[RemoteFile]:
    """The files of the commit that the revision names now. Raises the client's errors, for `Transfer.ask`."""
    api, commit = huggingface_hub.HfApi(token=token), client.model_info(repo_id, revision, token).sha or revision
    return [
        RemoteFile(
            entry.path,
            entry.lfs.size if entry.lfs else entry.size,
            huggingface_hub.hf_hub_url(repo_id, entry.path, revision=commit),
            sha256=_hex(entry.lfs.sha256, 64) if entry.lfs else None,
            git_id=None if entry.lfs else _hex(entry.blob_id, 40),
        )
        for entry in client.in_time(lambda: list(api.list_repo_tree(repo_id, revision=commit, recursive=True)))
        if isinstance(entry, huggingface_hub.hf_api.RepoFile)
    ]


def _hex(digest: str | None, length: int) -> str | None:
    return digest if re.fullmatch(f"[0-9a-f]{{{length}}}", digest or "") else None  # gated models mask theirs


def _read_file(file: RemoteFile, start: int, token: str | None) -> Generator[tuple[int, bytes], None, None]:
    """Pieces of a file with their offsets. They begin at `start`, or at 0 if the server ignores ranges.

    The client's own downloads would start again after an interruption.
    """
    last = start + _LONGEST_RANGE - 1 if file.size - start > _LONGEST_RANGE else ""
    with client.streamed(file.url, f"{start}-{last}" if start or last else None, token) as response:
        offset = start if response.status_code == 206 else 0
        if offset and not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
            raise ConnectionError("the server sent another part of the file than was asked for")
        for piece in response.iter_bytes():
            yield offset, piece
            offset += len(piece)


def _is_lasting(error: Exception) -> bool:
    """Whether asking again would be of no use."""
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code < 500 and error.response.status_code not in (408, 429)
    return isinstance(error, errors.OfflineModeIsEnabled)

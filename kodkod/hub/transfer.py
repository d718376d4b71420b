"""Bringing files from the Hub to disk, a few at a time, each from the bytes that it already has."""

import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from huggingface_hub import errors

from kodkod.errors import KodkodError
from kodkod.hub.client import RemoteFile, explain, explained, streamed
from kodkod.hub.repository import Repository
from kodkod.hub.waiting import asked_wait, patiently, run_watched

logger = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = (0.5, 1, 2, 4, 8)  # the pauses after failures in a row that brought no new byte
_GO_ON = "Start it again to go on from here."
_LONGEST_RANGE = 8 << 30  # the Hub's file servers refuse to send the largest files in one reply


class Transfer:
    """Runs slow work on threads of its own, so that the caller can leave even while a connection is stalled."""

    def __init__(self, source: Repository, timeout: float | None, cancelled: threading.Event) -> None:
        self.source, self._cancelled = source, cancelled
        self._deadline = time.monotonic() + timeout if timeout else None
        self._an_id_fitted = False
        self._abandoned = threading.Event()
        self._writing = threading.Lock()  # held to write and to abandon, so nothing is written after `_run` has raised

    def ask(self, question: Callable[[], T]) -> T:
        """Make one call to the Hub that can be cancelled, and explain its errors."""
        return self._run([explained(self.source)(partial(patiently, question, self._abandoned.wait))])[0]

    def fetch(self, parts: dict[RemoteFile, Path], tick: Callable[[], None]) -> list[RemoteFile]:
        """Complete each file at its path, and return those that came out damaged."""
        return self._damaged(list(parts), self._run([partial(self._complete, *pair) for pair in parts.items()], tick))

    def compare(self, paths: dict[RemoteFile, Path]) -> list[RemoteFile]:
        """The files whose copies have other contents."""
        return self._damaged(list(paths), self._run([partial(self._matches, *pair) for pair in paths.items()]))

    def _run(self, jobs: Sequence[Callable[[], T]], tick: Callable[[], None] = lambda: None) -> list[T]:
        def watch() -> None:
            tick()
            if self._cancelled.is_set():
                raise KodkodError(f"The download of {self.source} was cancelled. {_GO_ON}")
            if self._deadline is not None and time.monotonic() > self._deadline:
                raise KodkodError(f"The download of {self.source} ran past its timeout. {_GO_ON}")

        try:
            return run_watched(jobs, watch)
        except BaseException:
            with self._writing:
                self._abandoned.set()
            raise

    def _complete(self, file: RemoteFile, part: Path) -> bool:
        """Fetch what `part` lacks, and say whether it then has the listed hash."""
        with self._writing:
            if self._abandoned.is_set():
                return False
            output = open(os.open(part, os.O_WRONLY | os.O_CREAT, 0o666), "wb")  # noqa: SIM115
        with output:
            failures = 0
            while (had := output.seek(0, os.SEEK_END)) < file.size and not self._abandoned.is_set():
                try:
                    failure = patiently(partial(self._copy, file, had, output), self._abandoned.wait)
                except errors.HfHubHTTPError as error:
                    raise explain(error, self.source) from None
                failures = 0 if output.seek(0, os.SEEK_END) > had else failures + 1
                if failures > len(RETRY_SECONDS) or (failure and _is_lasting(failure)):
                    raise explain(failure or ConnectionError(f"{file.name} ends before its listed size"), self.source)
                if failures:
                    self._abandoned.wait(RETRY_SECONDS[failures - 1])
            os.fsync(output.fileno())
        return self._matches(file, part)

    def _copy(self, file: RemoteFile, start: int, output: BinaryIO) -> Exception | None:
        """Make one request. A connection's fault is returned, while a disk's fault or a demand to wait is raised."""
        with closing(_read_file(file, start, self.source.token)) as pieces:
            while True:
                try:
                    offset, piece = next(pieces)
                except StopIteration:
                    return None
                except Exception as error:  # network errors share no base class
                    if asked_wait(error) is not None:
                        raise
                    return error
                if offset + len(piece) > file.size:
                    raise KodkodError(f"{self.source} sends more of {file.name} than it lists. Try again later.")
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
            logger.warning("The file ids of %s are not Git's, so small files are checked by size only.", self.source)
        return [file for file, match in zip(files, matches, strict=True) if not (match or (foreign and file.git_id))]


def _read_file(file: RemoteFile, start: int, token: str | None) -> Generator[tuple[int, bytes], None, None]:
    """Pieces of a file with their offsets. They begin at `start`, or at 0 if the server ignores ranges.

    huggingface_hub's own downloads would start again after an interruption.
    """
    last = start + _LONGEST_RANGE - 1 if file.size - start > _LONGEST_RANGE else ""
    with streamed(file.url, f"{start}-{last}" if start or last else None, token) as response:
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

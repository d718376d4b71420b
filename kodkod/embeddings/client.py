"""An asyncio handle on the process that runs an embedding model."""

import asyncio
import importlib.metadata
import itertools
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from kodkod.embeddings.folder import check_embedding_folder
from kodkod.embeddings.messages import CancelEmbedding, Embed, Embedded, EmbedderReady, LoadEmbedder, Turn
from kodkod.errors import KodkodError
from kodkod.ipc.parent import Child, Connection, Role, connect

_EMBEDDER = Role("kodkod.embeddings.worker", "embedder", "a smaller embedding model")
_DEVICES = ("cpu", "cuda", "auto")
_OLDEST_LIBRARY = 6  # earlier releases run the code that a local folder names

_PATIENCE = 30.0  # seconds without a sign of life
_TURN_PATIENCE, _CPU_TURN_PATIENCE = 120.0, 1800.0  # with work, but without finishing a turn


class Embedder(Child):
    """One loaded embedding model. Make it with `start`, and use it from one event loop."""

    _loaded: asyncio.Future[EmbedderReady]

    def __init__(self, connection: Connection, stall_timeout: float | None) -> None:
        super().__init__(connection, stall_timeout)
        self._stall_timeout = stall_timeout
        self._ids = itertools.count()
        self._answers: dict[int, asyncio.Future[Embedded]] = {}

    @classmethod
    async def start(cls, folder: Path, device: str, stall_timeout: float | None = None) -> "Embedder":
        """Load a sentence-transformers folder on cpu, cuda or auto. Raises `KodkodError` if it cannot."""
        if (chosen := device.strip().lower()) not in _DEVICES:
            raise KodkodError(f"embeddings_device is '{device}', but it must be one of: {', '.join(_DEVICES)}.")
        _check_library()
        await asyncio.to_thread(check_embedding_folder, folder)
        embedder = cls(await connect(_EMBEDDER), stall_timeout)
        await embedder._load(LoadEmbedder(folder.absolute(), chosen))
        return embedder

    @property
    def dimensions(self) -> int:
        return self._loaded.result().dimensions

    async def embed(self, texts: Sequence[str]) -> Embedded:
        """A vector for each text, in order. Raises `KodkodError` if the model fails on them or is gone."""
        number = next(self._ids)
        answer: asyncio.Future[Embedded] = await self._ask(Embed(number, tuple(texts)))
        self._answers[number] = answer
        try:
            return await answer
        finally:
            del self._answers[number]
            if answer.cancelled():
                self._send(CancelEmbedding(number))

    async def close(self, cause: str = "The embedding model was unloaded.") -> None:
        await super().close(cause)

    def _receive(self, report: EmbedderReady | Turn) -> None:
        if isinstance(report, EmbedderReady):
            self._patience = self._stall_timeout or _PATIENCE
            if not self._loaded.done():
                self._loaded.set_result(report)
        elif (answer := self._answers.get(report.id)) is not None and not answer.done():
            if isinstance(report.outcome, KodkodError):
                answer.set_exception(report.outcome)
            elif report.outcome is not None:
                answer.set_result(report.outcome)

    def _allowance(self) -> float | None:
        if not self._answers:
            return super()._allowance()
        return self._stall_timeout or (_CPU_TURN_PATIENCE if self._loaded.result().on_cpu else _TURN_PATIENCE)


def _check_library() -> None:
    try:
        version = importlib.metadata.version("sentence-transformers")
    except importlib.metadata.PackageNotFoundError:
        version = None
    if version is None or int(version.partition(".")[0]) < _OLDEST_LIBRARY:
        state = "is not installed" if version is None else f"is too old at {version}"
        command = shlex.join([sys.executable, "-m", "pip", "install", f"sentence-transformers>={_OLDEST_LIBRARY}"])
        raise KodkodError(f"Embeddings need sentence-transformers, which {state}. Run: {command}")

"""An asyncio handle on the process that runs an embedding model."""

import asyncio
import importlib.metadata
import logging
import shlex
import sys
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kodkod.embeddings.folder import check_folder
from kodkod.embeddings.messages import Embed, Embedded, Load, Ready, Refused
from kodkod.engine.child import Child, Connection, Role, connect
from kodkod.errors import KodkodError

__all__ = ["Embedded", "Embedder"]

_EMBEDDER = Role("kodkod.embeddings.worker", "embedder", "a smaller embedding model")
_DEVICES = ("cpu", "cuda", "auto")
_OLDEST_LIBRARY = 6  # earlier releases run the code that a local folder names

_TURN = 64
"""Texts that a call sends at a time. Calls take turns, and one that is cancelled wastes no more than this."""


class Embedder(Child):
    """One loaded embedding model. Make it with `start`, and use it from one event loop."""

    _loaded: asyncio.Future[Ready]

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._answers: deque[asyncio.Future[Embedded]] = deque()

    @classmethod
    async def start(cls, folder: Path, device: str) -> "Embedder":
        """Load a sentence-transformers folder on cpu, cuda or auto. Raises `KodkodError` if it cannot."""
        if (chosen := device.strip().lower()) not in _DEVICES:
            raise KodkodError(f"embeddings_device is '{device}', but it must be one of: {', '.join(_DEVICES)}.")
        _check_library()
        await asyncio.to_thread(check_folder, folder)
        embedder = cls(await connect(_EMBEDDER))
        await embedder._load(Load(folder.absolute(), chosen, logging.getLogger("kodkod").getEffectiveLevel()))
        return embedder

    async def embed(self, texts: Sequence[str]) -> Embedded:
        """A vector for each text, in order. Raises `KodkodError` if the model fails on them or is gone."""
        parts = [await self._ask(tuple(texts[start : start + _TURN])) for start in range(0, len(texts), _TURN)]
        none = np.empty((0, self._loaded.result().dimensions), np.float32)
        return Embedded(np.concatenate([none, *(part.vectors for part in parts)]), sum(part.tokens for part in parts))

    async def close(self, cause: str = "The embedding model was unloaded.") -> None:
        await super().close(cause)

    async def _ask(self, texts: tuple[str, ...]) -> Embedded:
        if not self.alive:
            raise KodkodError(await self.wait_dead())
        answer: asyncio.Future[Embedded] = asyncio.get_running_loop().create_future()
        self._send(Embed(texts))
        self._answers.append(answer)
        return await answer

    def _receive(self, report: Ready | Embedded | Refused) -> None:
        if isinstance(report, Ready):
            if not self._loaded.done():
                self._loaded.set_result(report)
        elif not (answer := self._answers.popleft()).done():
            if isinstance(report, Refused):
                answer.set_exception(KodkodError(report.message))
            else:
                answer.set_result(report)

    def _abandon(self, cause: str) -> None:
        for answer in self._answers:
            if not answer.done():
                answer.set_exception(KodkodError(cause))


def _check_library() -> None:
    try:
        version = importlib.metadata.version("sentence-transformers")
    except importlib.metadata.PackageNotFoundError:
        version = None
    if version is None or int(version.partition(".")[0]) < _OLDEST_LIBRARY:
        state = "is not installed" if version is None else f"is too old at {version}"
        command = shlex.join([sys.executable, "-m", "pip", "install", f"sentence-transformers>={_OLDEST_LIBRARY}"])
        raise KodkodError(f"Embeddings need sentence-transformers, which {state}. Run: {command}")

"""The open generations that have a `genkey`, by which their client can read or abort them."""

from collections.abc import Iterator
from contextlib import contextmanager

from kodkod.server.generation.stopping import Stopper


class KoboldRun(Stopper):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []

    def read(self, text: str) -> str:
        self.pieces.append(text)
        return text


class KoboldRuns:
    """Each API key has genkeys of its own. Clients draw theirs from a few thousand, so two runs may share one."""

    def __init__(self) -> None:
        self._open: dict[tuple[bytes, str], list[KoboldRun]] = {}

    @contextmanager
    def opened(self, caller: bytes, genkey: str) -> Iterator[KoboldRun]:
        runs = self._open.setdefault((caller, genkey), [])
        runs.append(run := KoboldRun())
        try:
            yield run
        finally:
            runs.remove(run)
            if not runs:
                del self._open[caller, genkey]

    def find(self, caller: bytes, genkey: str) -> KoboldRun | None:
        """The latest run with this genkey. An empty one names none."""
        runs = self._open.get((caller, genkey))
        return runs[-1] if runs and genkey else None

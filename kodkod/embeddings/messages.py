"""The messages between an `Embedder` and its worker. They travel as the engine's do."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kodkod.errors import KodkodError


@dataclass(frozen=True)
class LoadEmbedder:
    """The client's first message, answered with `EmbedderReady`."""

    folder: Path
    device: str


@dataclass(frozen=True)
class EmbedderReady:
    dimensions: int
    on_cpu: bool


@dataclass(frozen=True)
class Embed:
    """Answered with a `Turn` for each turn that it gets."""

    id: int
    texts: tuple[str, ...]


@dataclass(frozen=True)
class CancelEmbedding:
    id: int


@dataclass(frozen=True)
class Embedded:
    vectors: NDArray[np.float32]  # [texts, dimensions]
    tokens: int  # that the model read: with each window's special tokens, and without padding


@dataclass(frozen=True)
class Turn:
    id: int
    outcome: Embedded | KodkodError | None  # None while there is more to do

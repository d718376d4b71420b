"""The messages between an `Embedder` and its worker. They travel as the engine's do."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Load:
    """The client's first message, answered with `Ready`."""

    folder: Path
    device: str
    log_level: int


@dataclass(frozen=True)
class Ready:
    dimensions: int
    on_cpu: bool


@dataclass(frozen=True)
class Embed:
    """Answered with a `Turn` for each turn that it gets."""

    id: int
    texts: tuple[str, ...]


@dataclass(frozen=True)
class Cancel:
    id: int


@dataclass(frozen=True)
class Embedded:
    vectors: NDArray[np.float32]  # [texts, dimensions]
    tokens: int  # that the model read: with each window's special tokens, and without padding


@dataclass(frozen=True)
class Refused:
    message: str


@dataclass(frozen=True)
class Turn:
    id: int
    outcome: Embedded | Refused | None  # None while there is more to do

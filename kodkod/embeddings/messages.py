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


@dataclass(frozen=True)
class Embed:
    """Answered in order, with `Embedded` or `Refused`."""

    texts: tuple[str, ...]


@dataclass(frozen=True)
class Embedded:
    vectors: NDArray[np.float32]  # [texts, dimensions]
    tokens: int  # that the model read: with special tokens, without padding, and after truncation


@dataclass(frozen=True)
class Refused:
    message: str

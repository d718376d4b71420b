"""The messages between an `Embedder` and its worker. They travel as the engine's do."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kodkod.errors import KodkodError


@dataclass(frozen=True)
class LoadEmbedder:
    """The client's first message is a tuple of these, one for each kind at most. `EmbedderReady` answers it."""

    folder: Path
    device: str
    reranks: bool


@dataclass(frozen=True)
class EmbedderReady:
    dimensions: int  # 0 without an embedding model
    on_cpu: bool  # any of the models


@dataclass(frozen=True)
class Embed:
    """Answered with a `Turn` for each turn that it gets."""

    id: int
    texts: tuple[str, ...]


@dataclass(frozen=True)
class Score:
    """Answered in the same way."""

    id: int
    query: str
    documents: tuple[str, ...]
    most: int | None  # tokens of each document


@dataclass(frozen=True)
class CancelEmbedding:
    id: int


@dataclass(frozen=True)
class Embedded:
    vectors: NDArray[np.float32]  # [texts, dimensions]
    tokens: int  # that the model read: with each window's special tokens, and without padding


@dataclass(frozen=True)
class Scored:
    scores: tuple[float, ...]  # from 0 to 1
    tokens: int


@dataclass(frozen=True)
class QueryTooLong:
    limit: int  # the tokens that the model reads


Outcome = Embedded | Scored | QueryTooLong


@dataclass(frozen=True)
class Turn:
    id: int
    outcome: Outcome | KodkodError | None  # None while there is more to do

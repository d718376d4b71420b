"""The messages that any worker sends, and their framing: a length, then a pickle.

Both ends are this package, on a private socket pair, so the pickles are trusted.
"""

import pickle
import struct
from dataclasses import dataclass

from kodkod.protocol.types import EngineStats

HEADER = struct.Struct("<Q")


@dataclass(frozen=True)
class Log:
    logger: str
    level: int
    text: str


@dataclass(frozen=True)
class Fatal:
    """The worker's last message."""

    message: str
    out_of_memory: bool = False


@dataclass(frozen=True)
class Alive:
    """Sent by every worker from its start, so that one that is frozen is noticed even while it loads."""


@dataclass(frozen=True)
class Beat:
    """A sign of life. From the first on, a worker that is silent for `patience` seconds has stalled."""

    patience: float
    setting: str  # the one that raises `patience`
    load: EngineStats | None  # None until the model is loaded


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body

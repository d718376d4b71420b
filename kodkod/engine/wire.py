"""The messages between the client and its worker, and their framing: a length, then a pickle.

Both ends are this package, on a private socket pair, so the pickles are trusted.
"""

import pickle
import struct
from dataclasses import dataclass

from kodkod.engine.types import Adapter, EngineStats, Event, LoadOptions, ModelInfo, Request

HEADER = struct.Struct("<Q")


@dataclass(frozen=True)
class Load:
    """The client's first message."""

    options: LoadOptions
    log_level: int


@dataclass(frozen=True)
class CheckRoom:
    """Instead of `Load`. The worker exits with status 0 if the devices exist and could hold that much."""

    options: LoadOptions
    weight_bytes: int


@dataclass(frozen=True)
class Submit:
    requests: tuple[Request, ...]


@dataclass(frozen=True)
class Cancel:
    ids: tuple[int, ...]


@dataclass(frozen=True)
class AskStats:
    """Answered in order, with an `EngineStats`."""


@dataclass(frozen=True)
class SetAdapters:
    """Answered in order, with an `Adapted`."""

    adapters: tuple[Adapter, ...]


@dataclass(frozen=True)
class Adapted:
    refusal: str | None  # why the previous adapters stay
    restarted: bool  # the engine has forgotten the requests that came before


@dataclass(frozen=True)
class Progress:
    done: int
    total: int


@dataclass(frozen=True)
class Log:
    logger: str
    level: int
    text: str


@dataclass(frozen=True)
class Stepped:
    events: list[Event]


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


Report = Progress | ModelInfo | Stepped | EngineStats | Adapted
"""What the engine's worker sends, besides the `Log`, `Alive`, `Beat` and `Fatal` of any worker."""


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body

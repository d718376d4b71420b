"""The messages between the engine's client and its worker. The client's first is the `LoadOptions`."""

from dataclasses import dataclass

from kodkod.protocol.types import Adapter, EngineStats, Event, LoadOptions, ModelInfo, Request


@dataclass(frozen=True)
class CheckRoom:
    """Sent in place of the first message. The worker exits with status 0 if its devices could hold that much."""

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
class LoadStep:
    done: int
    total: int


@dataclass(frozen=True)
class Stepped:
    events: list[Event]


WorkerReport = LoadStep | ModelInfo | Stepped | EngineStats | Adapted
"""What the engine's worker sends, besides the `Log`, `Alive`, `Beat` and `Fatal` of any worker."""

"""What ranks say to each other. A peer may be another machine, so this is JSON and raw integers, never a pickle."""

import json
import math
import struct
import types
from dataclasses import dataclass, fields
from typing import Any, get_args, get_origin

HEADER = struct.Struct("<II")
"""The bytes of JSON that follow, and of the inputs after them."""

LONGEST_TEXT, LONGEST_INPUTS = 1 << 20, 1 << 30


@dataclass(frozen=True)
class Hello:
    """A rank's first message. Its form must never change, so that any two versions can tell that they differ."""

    version: str


@dataclass(frozen=True)
class Present:
    """It has imported torch and opened the model."""

    device: str
    fingerprint: str  # of the model; empty on rank 0's own machine


@dataclass(frozen=True)
class Invite:
    rank: int
    size: int
    backend: str
    store_port: int
    kernels: str
    timeout: float


@dataclass(frozen=True)
class RankBudget:
    """What a rank's device has to offer, measured once the collectives have taken their buffers."""

    budget: int
    claim: int
    packed: bool
    fused: bool
    direct_rows: int
    on_cpu_backend: bool
    self_check: bool


@dataclass(frozen=True)
class Assign:
    fractions: tuple[float, ...]
    max_seq_len: int
    cache_size: int
    key_bits: int
    value_bits: int
    chunk_size: int
    max_batch_size: int
    self_check_rows: tuple[int, ...]
    window: int = 0  # these three are `Pools`
    window_pages: int = 0
    states: int = 0
    rope_scale: float = 1.0  # these three are `RopeScaling`
    rope_alpha: float = 1.0
    rope_yarn: float = 1.0


@dataclass(frozen=True)
class Loaded:
    backends: str


@dataclass(frozen=True)
class Adapt:
    folders: tuple[str, ...]
    scalings: tuple[float, ...]
    digests: tuple[str, ...]  # for ranks on other machines, which have copies


@dataclass(frozen=True)
class Prepare:
    batch_slots: int
    chunk_size: int
    graphs: bool | None


@dataclass(frozen=True)
class Rehearse:
    """Run the largest step."""


@dataclass(frozen=True)
class Measure:
    """Asks for `Spare`."""


@dataclass(frozen=True)
class Spare:
    size: int | None  # the bytes that a rank's GPU has left


@dataclass(frozen=True)
class AllocateCache:
    """The final sizes of a cache on GPUs."""

    max_seq_len: int
    cache_size: int
    window: int  # these three are `Pools`
    window_pages: int
    states: int


@dataclass(frozen=True)
class Step:
    decodes: int
    prefills: tuple[tuple[int, ...], ...]  # each a count and a length
    logit_rows: int
    replayed: bool
    inputs: bytes  # int32
    short: bool = False


@dataclass(frozen=True)
class Vote:
    objection: str | None


@dataclass(frozen=True)
class RankBeat:
    """A sign of life."""


@dataclass(frozen=True)
class RankLog:
    text: str


@dataclass(frozen=True)
class End:
    """A last message, in either direction."""

    cause: str
    out_of_memory: bool = False


RankMessage = (
    Hello
    | Present
    | Invite
    | RankBudget
    | Assign
    | Loaded
    | Adapt
    | Prepare
    | Rehearse
    | Measure
    | Spare
    | AllocateCache
    | Step
    | Vote
    | RankBeat
    | RankLog
    | End
)
_KINDS: dict[str, type[RankMessage]] = {kind.__name__: kind for kind in get_args(RankMessage)}


def encode(message: RankMessage) -> bytes:
    values = dict(vars(message))
    inputs: bytes = values.pop("inputs", b"")
    text = json.dumps([type(message).__name__, values]).encode()
    return HEADER.pack(len(text), len(inputs)) + text + inputs


def decode(text: bytes, inputs: bytes) -> RankMessage:
    """Raises ValueError unless it is one of the messages, with every field of its type."""
    try:
        name, values = json.loads(text)
        kind, given = _KINDS[name], {**values, "inputs": inputs}
        return kind(**{field.name: _checked(given[field.name], field.type) for field in fields(kind)})
    except (KeyError, TypeError, RecursionError, OverflowError) as error:
        raise ValueError(f"it is no message of kodkod ({type(error).__name__})") from error


def _checked(value: Any, kind: Any) -> Any:
    if get_origin(kind) is tuple and type(value) is list:
        return tuple(_checked(item, get_args(kind)[0]) for item in value)
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    if kind is not float and type(value) in (get_args(kind) if get_origin(kind) is types.UnionType else (kind,)):
        return value
    raise TypeError

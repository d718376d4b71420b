"""What ranks say to each other. A peer may be another machine, so this is JSON and raw integers, never a pickle."""

import json
import math
import struct
import types
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, get_args, get_origin

from kodkod.protocol.types import CacheMode, Pools

HEADER = struct.Struct("<II")
"""The bytes of JSON that follow, and of the inputs after them."""

LONGEST_TEXT, LONGEST_INPUTS = 1 << 20, 1 << 30


@dataclass(frozen=True)
class RankMessage:
    """Only its subclasses in this module can be decoded."""


@dataclass(frozen=True)
class Hello(RankMessage):
    """A rank's first message. Its form must never change, so that any two versions can tell that they differ."""

    version: str


@dataclass(frozen=True)
class Present(RankMessage):
    """The rank has imported torch and opened the model."""

    device: str
    fingerprint: str  # of the model; empty on rank 0's own machine


@dataclass(frozen=True)
class Invite(RankMessage):
    rank: int
    size: int
    backend: str
    store_port: int
    kernels: str
    timeout: float
    int8_prefill: bool


@dataclass(frozen=True)
class RankBudget(RankMessage):
    """What a rank's device has to offer, measured once the collectives have taken their buffers."""

    budget: int
    claim: int
    packed: bool
    fused: bool
    direct_rows: int
    on_cpu_backend: bool
    self_check: bool


@dataclass(frozen=True)
class Assign(RankMessage):
    fractions: tuple[float, ...]
    max_seq_len: int
    cache_size: int
    cache_mode: CacheMode
    chunk_size: int
    max_batch_size: int
    self_check_rows: tuple[int, ...]
    pools: Pools
    rope: tuple[float, ...]  # the scale, alpha and yarn of `RopeScaling`


@dataclass(frozen=True)
class Loaded(RankMessage):
    backends: str


@dataclass(frozen=True)
class Adapt(RankMessage):
    folders: tuple[str, ...]
    scalings: tuple[float, ...]
    digests: tuple[str, ...]  # for ranks on other machines, which have copies


@dataclass(frozen=True)
class Prepare(RankMessage):
    batch_slots: int
    chunk_size: int
    graphs: bool | None


@dataclass(frozen=True)
class Rehearse(RankMessage):
    """Run the largest step."""


@dataclass(frozen=True)
class Measure(RankMessage):
    """Asks for `Spare`."""


@dataclass(frozen=True)
class Spare(RankMessage):
    size: int | None  # the bytes that a rank's GPU has left


@dataclass(frozen=True)
class AllocateCache(RankMessage):
    """The final sizes of a cache on GPUs."""

    max_seq_len: int
    cache_size: int
    pools: Pools


@dataclass(frozen=True)
class Step(RankMessage):
    decodes: int
    prefills: tuple[tuple[int, ...], ...]  # each a count, a length and any stops
    logit_rows: int
    replayed: bool
    inputs: bytes  # int32
    short: bool = False
    prompts: int = 0
    prompt_rows: int = 0


@dataclass(frozen=True)
class OpenTier(RankMessage):
    """Asks for `TierOffer`."""


@dataclass(frozen=True)
class TierOffer(RankMessage):
    sizes: tuple[int, ...]  # the bytes of the rank's part of a page, a window page and a snapshot
    free: int  # system memory


@dataclass(frozen=True)
class Transfer(RankMessage):
    awaited: int
    inputs: bytes  # int64: the four fields of each `PageCopy`


@dataclass(frozen=True)
class Vote(RankMessage):
    objection: str | None


@dataclass(frozen=True)
class RankBeat(RankMessage):
    """A sign of life."""


@dataclass(frozen=True)
class RankLog(RankMessage):
    text: str


@dataclass(frozen=True)
class End(RankMessage):
    """A last message, in either direction."""

    cause: str
    out_of_memory: bool = False


_KINDS = {kind.__name__: kind for kind in RankMessage.__subclasses__()}


def encode(message: RankMessage) -> bytes:
    values = dict(vars(message))
    inputs: bytes = values.pop("inputs", b"")
    text = json.dumps([type(message).__name__, values], default=vars).encode()
    return HEADER.pack(len(text), len(inputs)) + text + inputs


def decode(text: bytes, inputs: bytes) -> RankMessage:
    """The message in `text`. Raises ValueError unless it is a `RankMessage`, with every field of its type."""
    try:
        name, values = json.loads(text)
        message: RankMessage = _checked({**values, "inputs": inputs}, _KINDS[name])
        return message
    except (KeyError, TypeError, RecursionError, OverflowError) as error:
        raise ValueError(f"it is no message of kodkod ({type(error).__name__})") from error


def _checked(value: Any, kind: Any) -> Any:
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{field.name: _checked(value[field.name], field.type) for field in fields(kind)})
    if get_origin(kind) is tuple and type(value) is list:
        return tuple(_checked(item, get_args(kind)[0]) for item in value)
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    if kind is not float and type(value) in (get_args(kind) if get_origin(kind) is types.UnionType else (kind,)):
        return value
    raise TypeError

"""Where each run of a model's parts goes, and reading them there."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kodkod.engine.devices.oom import explaining_memory
from kodkod.engine.devices.placement import Context
from kodkod.engine.layers.interface import CachePlan, LoadTarget
from kodkod.engine.layers.model import Segment
from kodkod.engine.layers.rotary import RotaryTables
from kodkod.engine.layers.stored_model import StoredModel
from kodkod.engine.planning.planner import Device
from kodkod.engine.sharding.exchange import Collectives
from kodkod.kernels.dispatch import Kernels
from kodkod.protocol.types import CacheMode, Pools
from kodkod.system.progress import Progress

_LATER_SECONDS = 6.0  # for the contests of overlap, sampling and graphs, which come after those of every matrix


@dataclass(frozen=True)
class DeviceSpan:
    """The parts of one segment, and the device and kernels that run them."""

    device: Device
    parts: range
    kernels: Kernels
    lent: int = 0  # see `DeviceLoad.lent`
    offloaded: int = 0  # how many of the model's MoE layers keep their experts on the CPU
    cpu_kernels: Kernels | None = None  # for those experts


def load_segments(
    stored: StoredModel,
    spans: Sequence[DeviceSpan],
    mode: CacheMode,
    context: Context,
    pools: Pools,
    first_pages: int,
    progress: Progress,
    collectives: Collectives | None = None,
) -> tuple[Segment, ...]:
    """Reads each span. A layer on a GPU gets up to `first_pages` of cache, and the rest from `Segment.allocate`."""
    done = itertools.count()

    def tick() -> None:
        progress(next(done), stored.parts)

    tick()
    segments = []
    tables: dict[torch.device, RotaryTables] = {}
    for span in spans:
        device = span.kernels.device
        rotary = tables.setdefault(device, RotaryTables(context.positions, device, context.max_seq_len))
        plan = CachePlan(mode, context, pools, rotary, first_pages if device.type == "cuda" else None)
        target = LoadTarget(span.kernels, plan, collectives, offload=span.cpu_kernels)
        with explaining_memory(str(device)), span.kernels.chooser.contests.budget.sparing(_LATER_SECONDS):
            segments.append(stored.load(span.parts, target, tick, span.offloaded))
    return tuple(segments)

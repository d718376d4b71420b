"""Compiles a model's kernels on all cores while its weights are read, after a dry run of one block of each kind."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import torch

from kodkod.engine.devices.placement import Context, whole_pages
from kodkod.engine.layers.interface import CachePlan, LoadTarget
from kodkod.engine.layers.rotary import RotaryTables
from kodkod.engine.layers.stored_model import StoredModel
from kodkod.engine.loading.progress import tallying
from kodkod.engine.loading.spans import DeviceSpan
from kodkod.engine.loading.warmup import warm_up
from kodkod.engine.sharding.exchange import LoneCollectives
from kodkod.ipc.pool import usable_cores
from kodkod.kernels.dispatch import Kernels
from kodkod.protocol.types import PAGE_SIZE, CacheMode, Pools
from kodkod.system.progress import Progress, no_progress
from kodkod.system.ram import available_ram
from kodkod.system.units import GB

_RAM_PER_JOB = 2 * GB  # a compiler takes less than half of that, and the load needs the rest


@contextlib.contextmanager
def precompiling(
    stored: StoredModel,
    spans: Sequence[DeviceSpan],
    mode: CacheMode,
    self_check_rows: Sequence[int],
    progress: Progress | None,
    ranks: int = 1,
) -> Iterator[Progress]:
    """Compiles kernels during a load. Yields the callback for parts, which `progress` counts with the kernels and
    the contests."""
    if not (on_triton := [span for span in spans if span.kernels.costs.on_gpu and span.kernels.costs.fused]):
        yield progress or no_progress
        return
    from kodkod.kernels.gpu.runtime.compiling import compiling_ahead  # only now, as it imports Triton

    def find_variants() -> None:
        for span in on_triton:
            stored.look_up_sample(span.parts, span.kernels)
            for sample in stored.samples(span.parts):
                if parts := [part for part in sample if part not in stored.moe_layers[: span.offloaded]]:
                    _run_samples(stored, parts, span.kernels, mode, self_check_rows, ranks)

    contests = on_triton[0].kernels.chooser.contests
    with (
        tallying(progress) as tally,
        contests.watched(tally.of("contests")),
        compiling_ahead(_jobs(ranks), find_variants, tally.of("kernels")),
    ):
        yield tally.of("parts")


def _jobs(ranks: int) -> int:
    if (wanted := os.environ.get("MAX_JOBS", "")).isdecimal():
        return max(int(wanted), 1)
    return max(min(usable_cores(), available_ram() // _RAM_PER_JOB) // ranks, 1)


def _run_samples(
    stored: StoredModel, parts: Sequence[int], own: Kernels, mode: CacheMode, self_check_rows: Sequence[int], ranks: int
) -> None:
    tokens = whole_pages(max(self_check_rows, default=PAGE_SIZE))
    # New kernels, since a dry run passes every self-check.
    kernels = Kernels(own.device, own.choice, tuning=own.tuning, chooser=own.chooser)
    plan = CachePlan(mode, Context(tokens, tokens), Pools(states=1), RotaryTables(tokens, own.device, tokens))
    collectives = LoneCollectives(ranks) if ranks > 1 else None
    segment = stored.load(parts, LoadTarget(kernels, plan, collectives), lambda: None)
    hidden = torch.zeros(tokens, stored.architecture.residual_width, device=own.device)
    warm_up([segment], self_check_rows, stored.architecture.vocab_size, hidden)

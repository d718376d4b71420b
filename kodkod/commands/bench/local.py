"""A whole run on this machine: load, time the engine, unload, then time the device and the baselines."""

import logging
import math
from dataclasses import dataclass, replace

import torch

from kodkod.commands.bench.baseline import measure_baseline
from kodkod.commands.bench.cells import measure_cells
from kodkod.commands.bench.choices import choices_of
from kodkod.commands.bench.device import (
    copy_bandwidth,
    describe_machine,
    device_clock,
    device_name,
    peak_bytes,
    tensor_rate,
)
from kodkod.commands.bench.plan import BenchPlan, PlanOverrides
from kodkod.commands.bench.products import measure_products
from kodkod.commands.bench.report import BenchReport, Decode, Memory, PrefillTiming
from kodkod.commands.bench.source import BenchModel, backends_of
from kodkod.commands.bench.stepping import SteppedEngine, cache_needed, timed_engine
from kodkod.commands.bench.traffic import Traffic
from kodkod.engine.core import Engine
from kodkod.engine.devices.oom import release_memory
from kodkod.engine.layers.model import Transformer
from kodkod.engine.loading.loader import load_checkpoint
from kodkod.errors import KodkodError
from kodkod.kernels.choice.contests import Contests
from kodkod.kernels.dispatch import Kernels
from kodkod.protocol.types import LoadOptions, ModelInfo
from kodkod.version import __version__

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _EngineRun:
    """What is kept of a model, so that its memory can be freed."""

    prefill: list[PrefillTiming]
    decode: list[Decode]
    devices: list[torch.device]
    backends: list[str]
    info: ModelInfo
    peak_bytes: int


def measure_local(source: BenchModel, overrides: PlanOverrides, *, retime: bool = False) -> BenchReport:
    """With `retime`, every contest is timed afresh and at length, and the card's record is neither read nor changed."""
    plan = overrides.plan(on_cpu=source.device.type == "cpu").within(source.architecture.positions)
    with Contests(int8=source.options.int8_prefill, mode="retime" if retime else "load").held() as contests:
        return _measure(source, plan, contests)


def _measure(source: BenchModel, plan: BenchPlan, contests: Contests) -> BenchReport:
    run = _run_engine(source, plan)
    choices = choices_of(contests)
    contests.budget.seconds = math.inf  # a matrix alone has contests of its own, which are no part of the load
    release_memory()
    kernels = Kernels(source.device if source.device in run.devices else run.devices[0], source.options.kernels)
    traffic = Traffic.of(source, kernels)
    logger.info("Timing a copy, the tensor cores and the matrix products")
    bandwidth = copy_bandwidth(kernels.device, quick=plan.quick)
    machine = describe_machine(run.devices, bandwidth, tensor_rate(kernels.device, quick=plan.quick))
    products = measure_products(source, kernels, plan, machine)
    own_rate = next((cell.tokens_per_second for cell in run.prefill if cell.context == plan.prefill), None)
    on_one_device = len(run.devices) == 1 and not source.options.cpu_moe_offload_layers
    cache_bytes = traffic.cache(run.info.cache_size, run.info.pools)
    alike = len(set(map(device_name, run.devices))) == 1
    return BenchReport(
        kodkod=__version__,
        quick=plan.quick,
        model=source.facts(run.backends, kernels.tuning),
        machine=machine,
        decode=[with_traffic(cell, plan, traffic, bandwidth if alike else None) for cell in run.decode],
        prefill=run.prefill,
        memory=Memory(run.peak_bytes, traffic.embedding + traffic.weights, cache_bytes),
        products=products,
        notes=() if alike else ("The devices differ, so there is no one bandwidth to take a share of.",),
        baseline=measure_baseline(source, plan, own_rate) if on_one_device else None,
        choices=choices,
    )


def with_traffic(cell: Decode, plan: BenchPlan, traffic: Traffic, bandwidth: float | None) -> Decode:
    if cell.tokens_per_second is None:
        return cell
    midway = cell.context + plan.warm_steps + plan.steps * plan.samples // 2
    nbytes = traffic.step(midway, cell.batch)
    share = None if bandwidth is None else nbytes * cell.tokens_per_second / cell.batch / bandwidth
    return replace(cell, bytes_per_step=nbytes, bandwidth_share=share)


def _run_engine(source: BenchModel, plan: BenchPlan) -> _EngineRun:
    logger.info("Loading %s", source.name)
    model, engine = _load_largest(source, plan)
    logger.info("Loaded %s", model.info.summary)
    devices = list(dict.fromkeys(segment.device for segment in model.segments))
    prefill, decode = measure_cells(SteppedEngine(engine, plan, device_clock(devices)), plan)
    return _EngineRun(prefill, decode, devices, backends_of(model), model.info, peak_bytes(devices))


def _load_largest(source: BenchModel, plan: BenchPlan) -> tuple[Transformer, Engine]:
    """Load with the cache of the largest cell that fits. A second GPU is used only if none fits on the first."""
    lengths = {cache_needed(plan, context, 1) for context in (*plan.contexts, plan.prefill)}
    sizes = lengths | {cache_needed(plan, context, batch) for context in plan.contexts for batch in plan.batches}
    spreads = (False, True) if not source.options.devices and torch.cuda.device_count() > 1 else (False,)
    refusal = ""
    for spread in spreads:
        for size in sorted(sizes, reverse=True):
            options = replace(
                source.options,
                max_seq_len=max(length for length in lengths if length <= size),
                cache_size=size,
                max_batch_size=plan.batches[-1],
                gpu_split_auto=spread,
            )
            try:
                return _load(source, options)
            except (KodkodError, torch.OutOfMemoryError) as error:
                if "memory" not in (refusal := str(error)):
                    raise
            release_memory()
    # The loader's advice names settings of the server.
    raise KodkodError(f"{refusal.split('. ')[0]}. Free some memory, or choose a smaller model, --batch or --context.")


def _load(source: BenchModel, options: LoadOptions) -> tuple[Transformer, Engine]:
    model = load_checkpoint(source.checkpoint, options)
    return model, timed_engine(model, source.tokenizer, options)

"""From a folder to a runnable model. Whatever can be refused is refused before any weight is read."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.budgets import claims, find_budgets, spare_bytes
from kodkod.engine.devices.oom import explaining_memory, release_memory
from kodkod.engine.devices.placement import Context, Placement, usage
from kodkod.engine.layers.model import Transformer
from kodkod.engine.layers.stored_model import StoredModel
from kodkod.engine.loading.calibration_text import sample_tokens
from kodkod.engine.loading.key_calibration import calibrate_keys
from kodkod.engine.loading.precompile import precompiling
from kodkod.engine.loading.spans import DeviceSpan, load_segments
from kodkod.engine.loading.warmup import warm_up
from kodkod.engine.lora.stack import AdapterStack
from kodkod.engine.planning.advice import settled_fit
from kodkod.engine.planning.measured import measured_context, worth_measuring
from kodkod.engine.planning.offload import find_ram, offloaded_kernels
from kodkod.engine.planning.planner import Device, Planner, demand_of, load_on, step_rows
from kodkod.errors import KodkodError
from kodkod.kernels.checks.dense import row_counts
from kodkod.kernels.choice.contests import Contests
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.attention import Cache
from kodkod.kernels.ops.tuning import Tuning
from kodkod.protocol.types import Adapter, CacheMode, LoadOptions, ModelInfo, pages_for
from kodkod.system.progress import Progress
from kodkod.system.units import counted, size_text

Fit = Callable[[Planner], tuple[LoadOptions, Placement]]
"""Decides the options that were left unset, and places the model."""


@dataclass(frozen=True)
class Planned:
    """What it takes to size the cache of a model on GPUs, once its weights are there."""

    planner: Planner
    placement: Placement
    backends: tuple[str, ...]


@dataclass(frozen=True)
class LoadedModel:
    """A loaded model without adapters, and what it takes to give it some."""

    model: Transformer
    stored: StoredModel
    options: LoadOptions
    spans: tuple[DeviceSpan, ...]  # one for each segment
    context: Context
    self_check_rows: tuple[int, ...]  # the sizes of the steps in which kernels are checked
    planned: Planned | None = None  # set until `sized`, while a cache on a GPU has only its `first_pages`

    def ready(self) -> Transformer:
        """The model with its whole cache, and the adapters that it was loaded for."""
        return self.sized()._with_own_adapters()

    def sized(self, start_engine: Callable[[Transformer], object] | None = None) -> "LoadedModel":
        """The model with its whole cache. Where the plan is tight, `start_engine` makes a temporary engine that runs
        the largest step, and a context that the settings leave open follows the memory that is then free."""
        if (planned := self.planned) is None:
            return self
        placement = planned.placement
        if start_engine is not None and worth_measuring(self.options, placement):
            pages = first_pages(self.options, self.context)
            context = measured_context(self.options, placement, self._measure(start_engine), pages)
            placement = replace(placement, context=context)
        info = describe(planned.planner, placement, planned.backends)
        self.model.rank_group.allocate(info)
        return self.allocated(info)

    def allocated(self, info: ModelInfo) -> "LoadedModel":
        """The model with the cache that `info` describes, which is no larger than the planned one."""
        context = Context(info.max_seq_len, info.cache_size)
        with self.model.rank_group.in_step(), self.explaining_memory("the model was"):
            release_memory()  # or the pages would go into the gaps that loading has left, and pin them
            for segment in self.model.segments:
                if segment.device.type == "cuda":
                    segment.allocate(context, info.pools)
        return replace(self, model=replace(self.model, info=info), context=context, planned=None)

    def spare_bytes(self) -> list[int | None]:
        """The free bytes on each span's device, or None for a CPU."""
        names = [str(span.kernels.device) for span in self.spans]
        return [None if name == "cpu" else spare_bytes(self.options, name) for name in names]

    def adapted(self, adapters: Sequence[Adapter]) -> Transformer:
        """The model with adapters, over the same weights and cache. Nothing runs, so an engine on them can go on."""
        rank_group = self.model.rank_group
        rank_group.adapt(adapters)
        try:
            model = self._with(adapters) if adapters else self.model
        except Exception as error:
            rank_group.vote(str(error) or type(error).__name__)
            raise
        if objection := rank_group.vote(None):
            raise KodkodError(objection)
        return model

    def warm_up(self, model: Transformer) -> None:
        """Self-checks the kernels of an `adapted` model, which overwrites the cache."""
        if model is not self.model:
            self.self_check(model, "the adapters were")

    def calibrate_cache(self, sample: Sequence[int]) -> None:
        """Calibrates quantized keys on the model without adapters, before anything is cached or captured."""
        if self.options.cache_mode.key_bits == 16:
            return
        segments = self.model.segments
        with self.model.rank_group.in_step(), self.explaining_memory("the model was"):
            calibrations = iter(calibrate_keys(segments, sample))
            for segment in segments:
                for block in segment.blocks:
                    if isinstance(block.attention.cache, Cache):
                        block.attention.cache.calibration = next(calibrations).to(segment.device)

    def self_check(self, model: Transformer, subject: str = "the model was") -> None:
        with model.rank_group.in_step(), self.explaining_memory(subject):
            warm_up(model.segments, self.self_check_rows, model.info.vocab_size, sharded=model.rank_group.shared)

    def explaining_memory(self, subject: str = "the adapters were") -> contextlib.AbstractContextManager[None]:
        devices = " or ".join(dict.fromkeys(span.device.name for span in self.spans))
        return explaining_memory(devices, subject)

    def _with_own_adapters(self) -> Transformer:
        if not self.options.adapters:
            return self.model
        model = self.adapted(self.options.adapters)
        self.warm_up(model)
        return model

    def _measure(self, start_engine: Callable[[Transformer], object]) -> list[int | None]:
        model = self._with_own_adapters()
        torch.cuda.empty_cache()  # as before the real engine, whose steps then take the same blocks
        engine = start_engine(model)
        spare = [*self.spare_bytes(), *self.model.rank_group.spare_bytes()]
        del engine
        return spare

    def _with(self, adapters: Sequence[Adapter]) -> Transformer:
        stack, segments = AdapterStack(adapters, self.stored), []
        for span in self.spans:
            self._check_room(stack, span)
        for segment, span in zip(self.model.segments, self.spans, strict=True):
            # `Kernels` keep each projection that they check. New ones check the adapted ones, and are freed with them.
            own = span.kernels
            kernels = Kernels(own.device, own.choice, self_check=own.self_check, tuning=own.tuning, chooser=own.chooser)
            kernels.note(own)
            with self.explaining_memory():
                segments.append(stack.apply(segment, span.parts, kernels))
        return replace(self.model, segments=tuple(segments))

    def _check_room(self, stack: AdapterStack, span: DeviceSpan) -> None:
        rows, budget = step_rows(self.options, self.context), span.device.budget
        stacks = AdapterStack((), self.stored), stack
        loads = (load_on(span.device, self.stored, each, self.options, rows) for each in stacks)
        alone, total = (usage(replace(load, lent=span.lent), span.parts, self.context).total for load in loads)
        if total > budget:
            raise KodkodError(
                f"Not enough memory for {' and '.join(stack.names)}: it takes {size_text(total - alone)} on "
                f"{span.device.name}, where the model leaves {size_text(budget - alone)}. Load the model with "
                f"max_seq_len and cache_size below {self.context.cache_size}, or name the adapters under loras in "
                "config.yml, so that room is kept for them at start-up."
            )


def load_model(options: LoadOptions, progress: Progress | None = None) -> Transformer:
    """Load `options.folder` with its adapters in this process, calling `progress(done, total)` as its parts arrive."""
    return load_checkpoint(Checkpoint(options.folder), options, progress)


def load_checkpoint(
    checkpoint: Checkpoint, options: LoadOptions, progress: Progress | None = None, tuning: Tuning | None = None
) -> Transformer:
    """Loads a checkpoint with its adapters. `tuning` replaces the launch settings that are saved for each card."""
    return load_base(checkpoint, options, progress, tuning).ready()


def load_base(
    checkpoint: Checkpoint,
    options: LoadOptions,
    progress: Progress | None = None,
    tuning: Tuning | None = None,
    fit: Fit = settled_fit,
) -> LoadedModel:
    """Loads the base model. `options.adapters` are checked and get room, but not read. `fit` may set memory aside."""
    assert not options.tensor_parallel, "parallel.leader loads a model whose layers are sharded"
    with Contests(int8=options.int8_prefill).held():
        return _load_base(checkpoint, options, progress, tuning, fit)


def _load_base(
    checkpoint: Checkpoint,
    options: LoadOptions,
    progress: Progress | None,
    tuning: Tuning | None,
    fit: Fit,
) -> LoadedModel:
    budgets = find_budgets(options)
    offers = [(*entry, claim) for entry, claim in zip(budgets, claims(options, budgets), strict=True)]
    kernels, devices = [], []
    for name, budget, claim in [offer for offer in offers if offer[1]] or offers[:1]:
        kernels.append(Kernels(torch.device(name), options.kernels, tuning=tuning))
        devices.append(Device.found(name, budget, kernels[-1].costs, claim))
    planner = Planner(checkpoint, options, devices, find_ram(options, devices))
    options, placement = fit(planner)
    planner = planner.varied(options)
    if planner.ram is not None and planner.offloads:
        helper = next(each for each, span in zip(kernels, placement.spans[1:], strict=True) if span)
        kernels.insert(0, Kernels(torch.device("cpu"), offloaded_kernels(options), helper=helper))
        devices.insert(0, planner.ram)
    devices = [replace(device, budget=load.budget) for device, load in zip(devices, placement.loads, strict=True)]

    context, sample = placement.context, sample_for(planner.whole, checkpoint, options.cache_mode)
    lent = (load.lent for load in placement.loads)
    spans = tuple(span for span in map(DeviceSpan, devices, placement.spans, kernels, lent) if span.parts)
    if offloaded := planner.offloaded_moe_layers:
        cpu = Kernels(torch.device("cpu"), offloaded_kernels(options))
        spans = tuple(replace(s, offloaded=offloaded, cpu_kernels=cpu) if s.kernels.costs.on_gpu else s for s in spans)
    info = describe(planner, placement, [""] * len(devices))
    direct_rows = [span.kernels.tuning.direct_rows for span in spans if span.kernels.self_check]
    rows = self_check_rows(direct_rows, options, context)
    stored, mode = planner.whole, options.cache_mode
    with precompiling(stored, spans, mode, rows, progress) as report:
        segments = load_segments(stored, spans, mode, context, info.pools, first_pages(options, context), report)
        loaded = LoadedModel(Transformer(info, segments), stored, options, spans, context, rows)
        loaded.calibrate_cache(sample)
        loaded.self_check(loaded.model)
    return as_planned(loaded, planner, placement, [each.describe() for each in kernels])


def as_planned(loaded: LoadedModel, planner: Planner, placement: Placement, backends: Sequence[str]) -> LoadedModel:
    """Gives a model its description and its plan, after the self-checks, which may have changed the `backends`."""
    on_gpu = any(segment.device.type == "cuda" for segment in loaded.model.segments)
    model = replace(loaded.model, info=describe(planner, placement, backends))
    planned = Planned(planner, placement, tuple(backends)) if on_gpu else None
    return replace(loaded, model=model, options=planner.options, planned=planned)


def first_pages(options: LoadOptions, context: Context) -> int:
    """The pages that a layer's cache needs for the self-checks and the largest step, with the dummy page."""
    return pages_for(step_rows(options, context)) + 1


def sample_for(stored: StoredModel, checkpoint: Checkpoint, mode: CacheMode) -> list[int]:
    """The tokens for `LoadedModel.calibrate_cache`, or none if keys are not quantized."""
    return sample_tokens(checkpoint.folder, stored.architecture.vocab_size) if mode.key_bits < 16 else []


def self_check_rows(direct_rows: Iterable[int], options: LoadOptions, context: Context) -> tuple[int, ...]:
    """The step sizes to self-check at, from the `direct_rows` of each device that checks its kernels."""
    most = min(step_rows(options, context), context.cache_size)
    return tuple(sorted({min(count, most) for rows in direct_rows for count in row_counts(rows)}))


def describe(planner: Planner, placement: Placement, backends: Iterable[str]) -> ModelInfo:
    """The `ModelInfo` of a placement, with its summary. `backends` names the kernels of each device."""
    context, texts, last = placement.context, [], planner.whole.parts - 1
    for index, (load, used, backend) in enumerate(zip(placement.loads, placement.usages, backends, strict=True)):
        if span := placement.spans[index]:
            held = counted(sum(0 < part < last for part in span), "layer")
            if placement.fractions:
                held = f"{placement.fractions[index]:.0%} of {held}"
            texts.append(f"{held} on {load.name} ({size_text(used.total)}, {backend})")
    if experts := planner.expert_bytes(context):
        texts.append(f"the experts of {counted(planner.offloaded_moe_layers, 'layer')} on cpu ({size_text(experts)})")
    if table := sum(used.host for used in placement.usages):
        texts.append(f"the embedding in system memory ({size_text(table)})")
    summary = (
        f"{planner.architecture.family}, {' + '.join(planner.whole.formats)}; "
        f"{'tensor parallel: ' if planner.sharded else ''}{', '.join(texts)}; "
        f"context {context.max_seq_len}, {planner.options.cache_mode} cache of {context.cache_size} tokens"
    )
    architecture, options = planner.architecture, planner.options
    return ModelInfo(
        context.max_seq_len,
        context.cache_size,
        architecture.vocab_size,
        summary,
        demand_of(architecture, options).pools(context),
        total_bytes=experts + sum(used.total for used in placement.usages),
        gpu_bytes=sum(
            used.total for load, used in zip(placement.loads, placement.usages, strict=True) if load.name != "cpu"
        ),
        short_length=architecture.short_length(context.max_seq_len),
        cache_mode=options.cache_mode,
        chunk_size=options.chunk_size,
        max_batch_size=options.batch_size,
        mtp=planner.whole.mtp is not None,
    )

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
from kodkod.engine.loading.key_calibration import measure_fits
from kodkod.engine.loading.precompile import precompiling
from kodkod.engine.loading.spans import DeviceSpan, load_segments
from kodkod.engine.loading.warmup import warm_up
from kodkod.engine.lora.stack import AdapterStack
from kodkod.engine.planning.advice import require_fit
from kodkod.engine.planning.measured import measured_context, worth_measuring
from kodkod.engine.planning.offload import find_ram, offloaded_kernels
from kodkod.engine.planning.planner import Device, Planner, demand_of, host_of, step_rows
from kodkod.errors import KodkodError
from kodkod.kernels.checks.dense import row_counts
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.tuning import Tuning
from kodkod.protocol.types import Adapter, CacheMode, LoadOptions, ModelInfo, pages_for
from kodkod.system.progress import Progress
from kodkod.system.units import counted, size_text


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
    sites: tuple[DeviceSpan, ...]  # one for each segment
    context: Context
    self_check_rows: tuple[int, ...]  # the sizes of the steps in which kernels are checked
    planned: Planned | None = None  # until `sized`, before which a cache on a GPU has only its `first_pages`

    def ready(self) -> Transformer:
        """The model with its whole cache, and the adapters that it was loaded for."""
        return self.sized()._with_own_adapters()

    def sized(self, start_engine: Callable[[Transformer], object] | None = None) -> "LoadedModel":
        """With its whole cache. Where the plan is tight, `start_engine` makes a trial engine, which runs the largest
        step, and a context that the settings leave open follows the memory that is then free."""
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
        """With the cache that `info` describes, which is no larger than the planned one."""
        context = Context(info.max_seq_len, info.cache_size)
        with self.model.rank_group.in_step(), self.explaining_memory("the model was"):
            release_memory()  # or the pages would go into the gaps that loading has left, and pin them
            for segment in self.model.segments:
                if segment.device.type == "cuda":
                    segment.allocate(context, info.pools)
        return replace(self, model=replace(self.model, info=info), context=context, planned=None)

    def spare_bytes(self) -> list[int | None]:
        """What each site has left, if it is a GPU."""
        names = [str(site.kernels.device) for site in self.sites]
        return [None if name == "cpu" else spare_bytes(self.options, name) for name in names]

    def adapted(self, adapters: Sequence[Adapter]) -> Transformer:
        """A model over the same weights and cache. Nothing is run, so an engine on them can go on."""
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
        """Try the kernels of an `adapted` model, which overwrites the cache."""
        if model is not self.model:
            self.try_kernels(model, "the adapters were")

    def fit_cache(self, sample: Sequence[int]) -> None:
        """Fit quantized keys to the model without adapters, before anything is cached or captured."""
        if self.options.cache_mode.key_bits == 16:
            return
        segments = self.model.segments
        with self.model.rank_group.in_step(), self.explaining_memory("the model was"):
            fits = iter(measure_fits(segments, sample))
            for segment in segments:
                for block in segment.blocks:
                    if block.attention.cache is not None:
                        block.attention.cache.calibration = next(fits).to(segment.device)

    def try_kernels(self, model: Transformer, subject: str = "the model was") -> None:
        with model.rank_group.in_step(), self.explaining_memory(subject):
            warm_up(model.segments, self.self_check_rows, model.info.vocab_size)

    def explaining_memory(self, subject: str = "the adapters were") -> contextlib.AbstractContextManager[None]:
        devices = " or ".join(dict.fromkeys(site.device.name for site in self.sites))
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
        for site in self.sites:
            self._check_room(stack, site)
        for segment, site in zip(self.model.segments, self.sites, strict=True):
            # Kernels keep each projection that they have tried. New ones try these afresh, and are freed with them.
            own = site.kernels
            kernels = Kernels(own.device, own.choice, self_check=own.self_check, tuning=own.tuning)
            with self.explaining_memory():
                segments.append(stack.apply(segment, site.span, kernels))
        return replace(self.model, segments=tuple(segments))

    def _check_room(self, stack: AdapterStack, site: DeviceSpan) -> None:
        rows, budget = step_rows(self.options, self.context), site.device.budget
        stacks = AdapterStack((), self.stored), stack
        hosts = (host_of(site.device, self.stored, each, self.options, rows) for each in stacks)
        alone, total = (usage(replace(host, lent=site.lent), site.span, self.context).total for host in hosts)
        if total > budget:
            raise KodkodError(
                f"Not enough memory for {' and '.join(stack.names)}: it takes {size_text(total - alone)} on "
                f"{site.device.name}, where the model leaves {size_text(budget - alone)}. Load the model with "
                f"max_seq_len and cache_size below {self.context.cache_size}, or name the adapters under loras in "
                "config.yml, so that room is kept for them at start-up."
            )


def load_model(options: LoadOptions, progress: Progress | None = None) -> Transformer:
    """Load `options.folder` with its adapters in this process, calling `progress(done, total)` as its parts arrive."""
    return load_checkpoint(Checkpoint(options.folder), options, progress)


def load_checkpoint(
    checkpoint: Checkpoint, options: LoadOptions, progress: Progress | None = None, tuning: Tuning | None = None
) -> Transformer:
    """`tuning` replaces the launch settings that are saved for each card."""
    return load_base(checkpoint, options, progress, tuning).ready()


def load_base(
    checkpoint: Checkpoint,
    options: LoadOptions,
    progress: Progress | None = None,
    tuning: Tuning | None = None,
    fit: Callable[[Planner], Placement] = require_fit,
) -> LoadedModel:
    """Checks `options.adapters` and leaves room for them, but does not read them. `fit` may set memory aside."""
    assert not options.tensor_parallel, "parallel.leader loads a model whose layers are shared"
    budgets = find_budgets(options)
    offers = [(*entry, claim) for entry, claim in zip(budgets, claims(options, budgets), strict=True)]
    kernels, devices = [], []
    for name, budget, claim in [offer for offer in offers if offer[1]] or offers[:1]:
        kernels.append(Kernels(torch.device(name), options.kernels, tuning=tuning))
        devices.append(Device.found(name, budget, kernels[-1].costs, claim))
    planner = Planner(checkpoint, options, devices, find_ram(options, devices))
    placement = fit(planner)
    if planner.ram is not None and planner.offloads:
        helper = next(each for each, span in zip(kernels, placement.spans[1:], strict=True) if span)
        kernels.insert(0, Kernels(torch.device("cpu"), offloaded_kernels(options), helper=helper))
        devices.insert(0, planner.ram)
    devices = [replace(device, budget=host.budget) for device, host in zip(devices, placement.hosts, strict=True)]

    context, sample = placement.context, sample_for(planner.whole, checkpoint, options.cache_mode)
    lent = (host.lent for host in placement.hosts)
    sites = tuple(site for site in map(DeviceSpan, devices, placement.spans, kernels, lent) if site.span)
    if offloaded := planner.offloaded_moe_layers:
        cpu = Kernels(torch.device("cpu"), offloaded_kernels(options))
        sites = tuple(replace(s, offloaded=offloaded, cpu_kernels=cpu) if s.kernels.costs.on_gpu else s for s in sites)
    info = describe(planner, placement, [""] * len(devices))
    direct_rows = [site.kernels.tuning.direct_rows for site in sites if site.kernels.self_check]
    rows = self_check_rows(direct_rows, options, context)
    stored, mode = planner.whole, options.cache_mode
    with precompiling(stored, sites, mode, rows, progress) as report:
        segments = load_segments(stored, sites, mode, context, info.pools, first_pages(options, context), report)
        base = LoadedModel(Transformer(info, segments), stored, options, sites, context, rows)
        base.fit_cache(sample)
        base.try_kernels(base.model)
    return as_planned(base, planner, placement, [each.describe() for each in kernels])


def as_planned(base: LoadedModel, planner: Planner, placement: Placement, backends: Sequence[str]) -> LoadedModel:
    """After the self-checks, which may have changed the `backends`."""
    on_gpu = any(segment.device.type == "cuda" for segment in base.model.segments)
    model = replace(base.model, info=describe(planner, placement, backends))
    return replace(base, model=model, planned=Planned(planner, placement, tuple(backends)) if on_gpu else None)


def first_pages(options: LoadOptions, context: Context) -> int:
    """Of a layer's cache, enough for the self-checks and the largest step. The dummy page is among them."""
    return pages_for(step_rows(options, context)) + 1


def sample_for(stored: StoredModel, checkpoint: Checkpoint, mode: CacheMode) -> list[int]:
    """What `LoadedModel.fit_cache` takes."""
    return sample_tokens(checkpoint.folder, stored.architecture.vocab_size) if mode.key_bits < 16 else []


def self_check_rows(direct_rows: Iterable[int], options: LoadOptions, context: Context) -> tuple[int, ...]:
    """Takes the tuning of each device that tries its kernels."""
    most = min(step_rows(options, context), context.cache_size)
    return tuple(sorted({min(count, most) for rows in direct_rows for count in row_counts(rows)}))


def describe(planner: Planner, placement: Placement, backends: Iterable[str]) -> ModelInfo:
    """`backends` names the kernels of each host."""
    context, texts, last = placement.context, [], planner.whole.parts - 1
    for index, (host, used, backend) in enumerate(zip(placement.hosts, placement.usages, backends, strict=True)):
        if span := placement.spans[index]:
            held = counted(sum(0 < part < last for part in span), "layer")
            if placement.fractions:
                held = f"{placement.fractions[index]:.0%} of {held}"
            texts.append(f"{held} on {host.name} ({size_text(used.total)}, {backend})")
    if experts := planner.expert_bytes(context):
        texts.append(f"the experts of {counted(planner.offloaded_moe_layers, 'layer')} on cpu ({size_text(experts)})")
    summary = (
        f"{planner.architecture.family}, {' + '.join(planner.whole.formats)}; "
        f"{'tensor parallel: ' if planner.shared else ''}{', '.join(texts)}; "
        f"context {context.max_seq_len}, {planner.options.cache_mode} cache of {context.cache_size} tokens"
    )
    pools = demand_of(planner.architecture, planner.options).pools(context)
    info = ModelInfo(context.max_seq_len, context.cache_size, planner.architecture.vocab_size, summary, pools)
    return replace(info, short_length=planner.architecture.short_length(context.max_seq_len))

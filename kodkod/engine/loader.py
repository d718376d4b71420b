"""From a folder to a runnable model. Whatever can be refused is refused before any weight is read."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from kodkod.engine.checkpoint import Checkpoint
from kodkod.engine.devices import find_budgets
from kodkod.engine.layers.rotary import rotary_position_bytes, rotary_tables
from kodkod.engine.layers.specs import Architecture
from kodkod.engine.lora.stack import Stack
from kodkod.engine.models.families import read_architecture
from kodkod.engine.models.model import Model, Segment
from kodkod.engine.models.stored import StoredModel
from kodkod.engine.placement import Context, Host, Placement, place, size_text, usage
from kodkod.engine.types import Adapter, LoadOptions, ModelInfo
from kodkod.engine.warmup import warm_up
from kodkod.errors import KodkodError
from kodkod.kernels.paged import Rotary
from kodkod.kernels.selfcheck import row_counts
from kodkod.kernels.tiers import Kernels
from kodkod.kernels.tuning import Tuning

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Site:
    """Where a segment is."""

    host: Host  # with the footprints of the model alone
    span: range
    kernels: Kernels


@dataclass(frozen=True)
class Base:
    """A loaded model without adapters, and what it takes to give it some."""

    model: Model
    architecture: Architecture
    options: LoadOptions
    sites: tuple[Site, ...]  # one for each segment
    context: Context
    rows: int  # the most tokens in a step

    def ready(self) -> Model:
        """The model with the adapters that it was loaded for."""
        if not self.options.adapters:
            return self.model
        model = self.adapted(self.options.adapters)
        self.warm_up(model)
        return model

    def adapted(self, adapters: Sequence[Adapter]) -> Model:
        """A model over the same weights and cache. Nothing is run, so an engine on them can go on."""
        if not adapters:
            return self.model
        stack, segments = Stack(adapters, self.architecture), []
        for site in self.sites:
            self._check_room(stack, site)
        for segment, site in zip(self.model.segments, self.sites, strict=True):
            # Kernels keep each projection that they have tried. New ones try these afresh, and are freed with them.
            own = site.kernels
            kernels = Kernels(own.device, self.options.kernels, trials=own.trials, tuning=own.tuning)
            with self.explaining_memory():
                segments.append(stack.apply(segment, site.span, kernels))
        return replace(self.model, segments=tuple(segments))

    def warm_up(self, model: Model) -> None:
        """Try the kernels of an `adapted` model, which overwrites the cache."""
        if model is not self.model:
            with self.explaining_memory():
                _try_kernels(model.segments, self.sites, self.context, self.rows, self.architecture.vocab_size)

    def explaining_memory(self) -> contextlib.AbstractContextManager[None]:
        return _explaining_memory(_devices(self.sites), self.context, "the adapters were")

    def _check_room(self, stack: Stack, site: Site) -> None:
        parts = stack.added_to(site.host.parts, site.kernels, self.rows, self.options.max_batch_size)
        alone, total = (usage(h, site.span, self.context).total for h in (site.host, replace(site.host, parts=parts)))
        if total > site.host.budget:
            raise KodkodError(
                f"Not enough memory for {' and '.join(stack.names)}: it takes {size_text(total - alone)} on "
                f"{site.host.name}, where the model leaves {size_text(site.host.budget - alone)}. Load the model with "
                f"max_seq_len and cache_size below {self.context.cache_size}, or name the adapters under loras in "
                "config.yml, so that room is kept for them at start-up."
            )


def load_model(options: LoadOptions, progress: Callable[[int, int], None] | None = None) -> Model:
    """Load `options.folder` with its adapters, calling `progress(done, total)` as its parts arrive."""
    return load_checkpoint(Checkpoint(options.folder), options, progress)


def load_checkpoint(
    checkpoint: Checkpoint,
    options: LoadOptions,
    progress: Callable[[int, int], None] | None = None,
    tuning: Tuning | None = None,
) -> Model:
    """`tuning` replaces the launch settings that are saved for each card."""
    return load_base(checkpoint, options, progress, tuning).ready()


def load_base(
    checkpoint: Checkpoint,
    options: LoadOptions,
    progress: Callable[[int, int], None] | None = None,
    tuning: Tuning | None = None,
) -> Base:
    """Checks `options.adapters` and leaves room for them, but does not read them."""
    _check_options(options)
    architecture = read_architecture(checkpoint.config, str(options.folder))
    stored = StoredModel(checkpoint, architecture, options.cache_mode)
    stack = Stack(options.adapters, architecture)

    # No step has more tokens than the cache.
    cache_limit = options.cache_size or options.max_seq_len or architecture.rope.positions
    rows = max(min(options.chunk_size, cache_limit), options.max_batch_size)
    budgets = find_budgets(options)
    bare, hosts, kernels = [], [], []
    for name, budget in [entry for entry in budgets if entry[1]] or budgets[:1]:
        kernels.append(Kernels(torch.device(name), options.kernels, tuning=tuning))
        parts = stored.footprints(kernels[-1], rows, options.max_batch_size)
        bare.append(Host(name, budget, parts, rotary_position_bytes(architecture.rope)))
        hosts.append(replace(bare[-1], parts=stack.added_to(parts, kernels[-1], rows, options.max_batch_size)))
    placement = place(hosts, options, architecture.rope.positions)

    context = placement.context
    sites = tuple(site for site in map(Site, bare, placement.spans, kernels) if site.span)
    segments = _load_segments(stored, architecture, sites, context, progress or (lambda done, total: None))
    with _explaining_memory(_devices(sites), context):
        _try_kernels(segments, sites, context, rows, architecture.vocab_size)
    summary = (
        f"{architecture.family}, {' + '.join(stored.formats)}; {_describe(hosts, kernels, placement)}; "
        f"context {context.max_seq_len}, {options.cache_mode} cache of {context.cache_size} tokens"
    )
    info = ModelInfo(context.max_seq_len, context.cache_size, architecture.vocab_size, summary)
    return Base(Model(info, segments), architecture, options, sites, context, rows)


def _check_options(options: LoadOptions) -> None:
    for key in ("max_seq_len", "cache_size", "chunk_size", "max_batch_size"):
        if (value := getattr(options, key)) is not None and value < 1:
            raise KodkodError(f"{key} is {value}, but it must be at least 1. Leave it out to get the default.")


def _load_segments(
    stored: StoredModel,
    architecture: Architecture,
    sites: Sequence[Site],
    context: Context,
    progress: Callable[[int, int], None],
) -> tuple[Segment, ...]:
    done = itertools.count(1)
    progress(0, stored.parts)
    segments = []
    tables: dict[torch.device, Rotary] = {}
    for site in sites:
        device = site.kernels.device
        with _explaining_memory(str(device), context):
            if device not in tables:
                tables[device] = rotary_tables(architecture.rope, context.positions, device)
            rotary = tables[device]
            segments.append(
                stored.load(site.span, site.kernels, context.pages, rotary, lambda: progress(next(done), stored.parts))
            )
    return tuple(segments)


def _try_kernels(segments: Sequence[Segment], sites: Sequence[Site], context: Context, rows: int, vocab: int) -> None:
    counts = {count for site in sites if site.kernels.trials for count in row_counts(site.kernels.tuning.direct_rows)}
    if counts:
        logger.info("Checking the fused kernels. A model's first load compiles them, which can take a minute.")
    warm_up(segments, sorted({min(count, rows, context.cache_size) for count in counts}), vocab)


def _devices(sites: Sequence[Site]) -> str:
    return " or ".join(dict.fromkeys(str(site.kernels.device) for site in sites))


@contextlib.contextmanager
def _explaining_memory(device: str, context: Context, subject: str = "the model was") -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        raise KodkodError(
            f"{device} ran out of memory while {subject} loading. Close other programs that use it, "
            f"lower cache_size and max_seq_len from {context.cache_size}, or raise autosplit_reserve."
        ) from error


def _is_out_of_memory(error: Exception) -> bool:
    # The CPU allocator and the CUDA driver raise a plain RuntimeError.
    phrases = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in phrases)


def _describe(hosts: Sequence[Host], kernels: Sequence[Kernels], placement: Placement) -> str:
    texts = []
    for host, chosen, span in zip(hosts, kernels, placement.spans, strict=True):
        if span:
            layers = sum(0 < part < len(host.parts) - 1 for part in span)
            size = size_text(usage(host, span, placement.context).total)
            texts.append(f"{layers} layer{'s' * (layers != 1)} on {host.name} ({size}, {chosen.describe()})")
    return ", ".join(texts)

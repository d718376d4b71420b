"""From a folder to a runnable model. Whatever can be refused is refused before any weight is read."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence

import torch

from kodkod.engine.checkpoint import Checkpoint
from kodkod.engine.devices import find_budgets
from kodkod.engine.layers.rotary import rotary_position_bytes, rotary_tables
from kodkod.engine.layers.specs import Architecture
from kodkod.engine.models.families import read_architecture
from kodkod.engine.models.model import Model, Segment
from kodkod.engine.models.stored import StoredModel
from kodkod.engine.placement import Context, Host, Placement, place, size_text, usage
from kodkod.engine.types import LoadOptions, ModelInfo
from kodkod.engine.warmup import warm_up
from kodkod.errors import KodkodError
from kodkod.kernels.paged import Rotary
from kodkod.kernels.selfcheck import row_counts
from kodkod.kernels.tiers import Kernels
from kodkod.kernels.tuning import Tuning

logger = logging.getLogger(__name__)


def load_model(options: LoadOptions, progress: Callable[[int, int], None] | None = None) -> Model:
    """Load `options.folder`, calling `progress(done, total)` as its parts arrive."""
    return load_checkpoint(Checkpoint(options.folder), options, progress)


def load_checkpoint(
    checkpoint: Checkpoint,
    options: LoadOptions,
    progress: Callable[[int, int], None] | None = None,
    tuning: Tuning | None = None,
) -> Model:
    """`tuning` replaces the launch settings that are saved for each card."""
    _check_options(options)
    architecture = read_architecture(checkpoint.config, str(options.folder))
    stored = StoredModel(checkpoint, architecture, options.cache_mode)

    # No step has more tokens than the cache.
    cache_limit = options.cache_size or options.max_seq_len or architecture.rope.positions
    rows = max(min(options.chunk_size, cache_limit), options.max_batch_size)
    budgets = find_budgets(options)
    hosts, kernels = [], []
    for name, budget in [entry for entry in budgets if entry[1]] or budgets[:1]:
        kernels.append(Kernels(torch.device(name), options.kernels, tuning=tuning))
        parts = stored.footprints(kernels[-1], rows, options.max_batch_size)
        hosts.append(Host(name, budget, parts, rotary_position_bytes(architecture.rope)))
    placement = place(hosts, options, architecture.rope.positions)

    segments = _load_segments(stored, architecture, placement, kernels, rows, progress or (lambda done, total: None))
    context = placement.context
    summary = (
        f"{architecture.family}, {' + '.join(stored.formats)}; {_describe(hosts, kernels, placement)}; "
        f"context {context.max_seq_len}, {options.cache_mode} cache of {context.cache_size} tokens"
    )
    return Model(ModelInfo(context.max_seq_len, context.cache_size, architecture.vocab_size, summary), segments)


def _check_options(options: LoadOptions) -> None:
    for key in ("max_seq_len", "cache_size", "chunk_size", "max_batch_size"):
        if (value := getattr(options, key)) is not None and value < 1:
            raise KodkodError(f"{key} is {value}, but it must be at least 1. Leave it out to get the default.")


def _load_segments(
    stored: StoredModel,
    architecture: Architecture,
    placement: Placement,
    kernels: Sequence[Kernels],
    rows: int,
    progress: Callable[[int, int], None],
) -> tuple[Segment, ...]:
    context, done = placement.context, itertools.count(1)
    progress(0, stored.parts)
    segments = []
    tables: dict[torch.device, Rotary] = {}
    used = [(span, chosen) for span, chosen in zip(placement.spans, kernels, strict=True) if span]
    for span, chosen in used:
        with _explaining_memory(str(chosen.device), context):
            if chosen.device not in tables:
                tables[chosen.device] = rotary_tables(architecture.rope, context.positions, chosen.device)
            rotary = tables[chosen.device]
            segments.append(
                stored.load(span, chosen, context.pages, rotary, lambda: progress(next(done), stored.parts))
            )
    counts = {count for _, chosen in used if chosen.trials for count in row_counts(chosen.tuning.direct_rows)}
    if counts:
        logger.info("Checking the fused kernels. A model's first load compiles them, which can take a minute.")
    with _explaining_memory(" or ".join(map(str, tables)), context):
        warm_up(segments, sorted({min(count, rows, context.cache_size) for count in counts}), architecture.vocab_size)
    return tuple(segments)


@contextlib.contextmanager
def _explaining_memory(device: str, context: Context) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        raise KodkodError(
            f"{device} ran out of memory while the model was loading. Close other programs that use it, "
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

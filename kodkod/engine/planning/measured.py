"""The context that the cards really have room for, once the weights are loaded and the largest step has run."""

import logging
from bisect import bisect_left
from collections.abc import Sequence

from kodkod.engine.devices.placement import Context, DeviceLoad, Placement
from kodkod.engine.planning.choice import WORTH_LAYERS, allowed_contexts
from kodkod.engine.planning.planner import desktop_margin
from kodkod.protocol.types import LoadOptions
from kodkod.system.units import GB, MB

logger = logging.getLogger(__name__)

_ROUNDING = 2 * MB  # of a layer's cache, by torch's allocator
_AMPLE = 2 * GB  # or an eighth of what the plan takes, if that is more


def worth_measuring(options: LoadOptions, placement: Placement) -> bool:
    """Not if the settings fix the context, or if the plan leaves every device far more than it can be wrong by."""
    pairs = zip(placement.hosts, placement.usages, strict=True)
    tight = any(host.budget - used.total < max(_AMPLE, used.total // 8) for host, used in pairs if used.total)
    return tight and len(allowed_contexts(options, placement.context)) > 1


def measured_context(
    options: LoadOptions, placement: Placement, spare: Sequence[int | None], first_pages: int
) -> Context:
    """No larger than the plan's. `spare` is what each host in use has left while its layers hold `first_pages` each,
    and None for a CPU."""
    planned = placement.context
    used = [(host, span) for host, span in zip(placement.hosts, placement.spans, strict=True) if span]
    cards = [(host, span, left) for (host, span), left in zip(used, spare, strict=True) if left is not None]

    def too_large(context: Context) -> bool:
        return any(
            _growth(host, span, planned, context, first_pages)
            > left - (desktop_margin(host.budget) if context.cache_size > WORTH_LAYERS else 0)
            for host, span, left in cards
        )

    contexts = allowed_contexts(options, planned)
    context = contexts[max(bisect_left(contexts, True, key=too_large) - 1, 0)]
    if context != planned:
        cut = f"the cache from {planned.cache_size} to {context.cache_size} tokens"
        if context.max_seq_len < planned.max_seq_len:
            cut = f"the context from {planned.max_seq_len} to {context.max_seq_len} tokens"
        logger.warning(f"The largest step leaves less memory than was planned, which cuts {cut}.")
    return context


def _growth(host: DeviceLoad, span: range, planned: Context, context: Context, first_pages: int) -> int:
    before, after = host.demand.pools(planned), host.demand.pools(context)
    return sum(
        part.page * (context.pages_of(after, part.windowed) - min(planned.pages_of(before, part.windowed), first_pages))
        + _ROUNDING
        for part in host.parts[span.start : span.stop]
        if part.page
    )

"""The context that the cards really have room for, once the weights are loaded and the largest step has run."""

import logging
from bisect import bisect_left
from collections.abc import Sequence

from kodkod.engine.devices.placement import Context, DeviceLoad, Placement
from kodkod.engine.planning.choice import USEFUL_CONTEXT, allowed_contexts
from kodkod.engine.planning.planner import ample_room, desktop_margin
from kodkod.protocol.types import LoadOptions
from kodkod.system.units import MB

logger = logging.getLogger(__name__)

_ROUNDING = 2 * MB  # what torch's allocator may add to a layer's cache


def worth_measuring(options: LoadOptions, placement: Placement) -> bool:
    """Whether to measure: not if the settings fix the context, or the plan leaves far more than its error."""
    pairs = zip(placement.loads, placement.usages, strict=True)
    tight = any(load.budget - used.total < ample_room(used.total) for load, used in pairs if used.total)
    return tight and len(allowed_contexts(options, placement.context)) > 1


def measured_context(
    options: LoadOptions, placement: Placement, spare: Sequence[int | None], first_pages: int
) -> Context:
    """The largest context that fits, up to the planned one. `spare` is what each device in use has left while its
    layers hold `first_pages` each, and None for a CPU."""
    planned = placement.context
    used = [(load, span) for load, span in zip(placement.loads, placement.spans, strict=True) if span]
    cards = [(load, span, left) for (load, span), left in zip(used, spare, strict=True) if left is not None]

    def too_large(context: Context, margins: float = 1.0) -> bool:
        margins = margins if context.cache_size > USEFUL_CONTEXT else 0
        return any(
            _growth(load, span, planned, context, first_pages) > left - margins * desktop_margin(load.budget)
            for load, span, left in cards
        )

    if not too_large(planned, margins=0.5):  # a small error of the plan is not worth a shorter context
        return planned
    contexts = allowed_contexts(options, planned)
    context = contexts[max(bisect_left(contexts, True, key=too_large) - 1, 0)]
    if context != planned:
        cut = f"the cache from {planned.cache_size} to {context.cache_size} tokens"
        if context.max_seq_len < planned.max_seq_len:
            cut = f"the context from {planned.max_seq_len} to {context.max_seq_len} tokens"
        short = context.max_seq_len < min(planned.max_seq_len, USEFUL_CONTEXT)
        advice = (
            " For more, close other programs on the card, or set a lower chunk_size or cache_mode." if short else ""
        )
        logger.warning(f"The largest step leaves less memory than was planned, which cuts {cut}.{advice}")
    return context


def _growth(load: DeviceLoad, span: range, planned: Context, context: Context, first_pages: int) -> int:
    before, after = load.demand.pools(planned), load.demand.pools(context)
    return sum(
        part.page * (context.pages_of(after, part.windowed) - min(planned.pages_of(before, part.windowed), first_pages))
        + _ROUNDING
        for part in load.parts[span.start : span.stop]
        if part.page
    )

"""The step that takes the most memory. It is run at load, so that no request is the first to try the plan."""

from array import array

from kodkod.engine.schedule.plan import Span, StepPlan
from kodkod.protocol.types import MAX_SCORED_ROWS, ModelInfo, pages_for


def largest_step(info: ModelInfo, batch_slots: int, chunk_size: int, *, short: bool = False) -> StepPlan:
    """A full chunk at the end of the longest prompt, or at its start if `short`, with as many scored rows as may be.

    Its page tables go round and round the first pages, which are all that a cache needs to have. It overwrites them.
    """
    rows = min(chunk_size, info.cache_size)
    count, pages = min(rows, info.max_seq_len), pages_for(rows)
    end, each = count if short else info.max_seq_len, pages_for(count)
    spans = []
    for batch_slot in range(min(batch_slots, pages // each)):  # several only if a prompt cannot fill the chunk
        table = array("i", (1 + batch_slot * each + index % each for index in range(pages_for(end))))
        span = Span(
            batch_slot=batch_slot,
            epoch=0,
            start=end - count,
            end=end,
            tokens=[0] * count,
            carried_row=None,
            pages=table,
            scored=range(0) if batch_slot else range(end - count, end - 1)[:MAX_SCORED_ROWS],
            samples=True,
            window_pages=table if info.pools.window else None,
            states=(0, 0) if info.pools.states else (),
        )
        spans.append(span)
    return StepPlan(spans, 0)

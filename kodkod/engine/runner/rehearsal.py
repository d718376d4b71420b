"""The step that takes the most memory. It is run at load, so that no request is the first to try the plan."""

from array import array

from kodkod.engine.schedule.plan import Plan, Span
from kodkod.protocol.types import MAX_SCORED_ROWS, ModelInfo, pages_for


def largest_step(info: ModelInfo, seats: int, chunk_size: int, *, short: bool = False) -> Plan:
    """A full chunk at the end of the longest prompt, or at its start if `short`, with as many scored rows as may be.

    Its page tables go round and round the first pages, which are all that a cache needs to have. It overwrites them.
    """
    rows = min(chunk_size, info.cache_size)
    count, pages = min(rows, info.max_seq_len), pages_for(rows)
    end, each = count if short else info.max_seq_len, pages_for(count)
    spans = []
    for seat in range(min(seats, pages // each)):  # several only if a prompt cannot fill the chunk
        table = array("i", (1 + seat * each + index % each for index in range(pages_for(end))))
        scored = range(0) if seat else range(end - count, end - 1)[:MAX_SCORED_ROWS]
        windowed, states = table if info.pools.window else None, (0, 0) if info.pools.states else ()
        spans.append(Span(seat, 0, end - count, end, [0] * count, None, table, scored, True, 0, windowed, states))
    return Plan(spans, 0)

"""Which steps give a row the very bits that it would get alone, so that a draft cannot change a reply.

The rows in question are one sequence's *run*: its token and those drafted after it, in a step with nothing else but a
graph's padding. Such a step is *lone*.
"""

ALIKE_ROWS = 16
"""The longest run that any kernel keeps alike, or lets share a pass over the cache."""


def alike_rows_of(part: object) -> int:
    """The longest run that a projection, a cache, experts or a recurrence keep alike. A part states `alike_rows` only
    if it may fall short of its backend."""
    return min(getattr(part, "alike_rows", ALIKE_ROWS), ALIKE_ROWS)

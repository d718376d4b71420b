"""The working memory of the CPU's experts. Free of numba, for the planner."""

from kodkod.kernels.ops.experts import Routing
from kodkod.system.units import ceil_div

_PAIRS = 4096  # of a row and one of its experts, that are worked on at once

TABLE_BYTES = 1024
"""About what the calls of an expert take."""


def pass_rows(routing: Routing) -> int:
    """A step with more rows is done in several passes."""
    return max(_PAIRS // routing.active, 1)


def scratch_bytes(routing: Routing, hidden: int, inner: int, rows: int) -> int:
    """An upper estimate, which takes both widths to be padded as in EXL3."""
    hidden, inner = (ceil_div(width, 128) * 128 for width in (hidden, inner))
    pairs = min(rows, pass_rows(routing)) * routing.active
    return 4 * (pairs * (2 * hidden + 3 * inner + 8) + rows * hidden + 4 * len(routing.held))

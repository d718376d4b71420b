"""The sizes in which weights visit a GPU, and the memory that it takes. Plain numbers, free of Triton and numba."""

from kodkod.kernels.ops.costs import STREAMED_ROWS, unpacking_bytes
from kodkod.kernels.ops.experts import Routing
from kodkod.kernels.ops.weights import HADAMARD_BLOCK
from kodkod.system.units import ceil_div, round_up

VISIT_WEIGHTS = 1 << 25
"""The most weights that are decoded to FP16 at once: a full slot at 4 bits."""

PICKS = (16, 32, 64, 128)
"""The rows for each expert, on average, at which a visit is tried against the CPU."""

SAMPLE_ROUNDS = 4
"""A contest uses at most so many times the experts that one row does."""

_GROUP_ROWS = 2048


def visiting_rows(routing: Routing, picks: int) -> int:
    """The size of step in which an expert can expect `picks` rows."""
    return max(ceil_div(picks * routing.total, routing.active), STREAMED_ROWS)


def group_rows(rows: int) -> int:
    """The most rows of all the experts in a group, padding included, in a step of `rows`."""
    return max(rows, _GROUP_ROWS)


def group_experts(hidden: int, inner: int) -> int:
    return max(VISIT_WEIGHTS // (round_up(hidden, HADAMARD_BLOCK) * round_up(inner, HADAMARD_BLOCK)), 1)


def visiting_bytes(routing: Routing, hidden: int, inner: int, rows: int, expert_bytes: int) -> int:
    """An upper estimate of what a GPU allocates for a layer's experts, beside the staging: in a step of up to `rows`,
    and at load, for their contest and their check. `expert_bytes` is the size of the largest."""
    most = min(group_experts(hidden, inner), routing.total)
    hidden, inner = (round_up(size, HADAMARD_BLOCK) for size in (hidden, inner))
    rows = max(rows, SAMPLE_ROUNDS * max(PICKS))
    held = rows * (2 * hidden * (routing.active + 1) + 4 * routing.total + 16 * routing.active * (most + 1))
    group = 2 * min(group_rows(rows), most * rows) * (2 * hidden + 3 * inner)
    tile = 13 * min(most * hidden * inner, VISIT_WEIGHTS) // 4  # FP16, beside codes that were widened to bytes
    step = held + max(32 * rows * routing.total, group + tile, 10 * rows * hidden)
    return max(step, expert_bytes + unpacking_bytes(hidden * inner))

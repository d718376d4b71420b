"""How the backends cut up a step of experts, and the memory that it takes. Plain numbers, free of Triton and numba.

A *pick* is one row's use of one expert. A *block* is some picks of one expert, for which its weights are decoded once.
"""

import enum

from kodkod.kernels.ops.experts import Routing
from kodkod.kernels.ops.weights import HADAMARD_BLOCK, MAX_SPLITS
from kodkod.system.units import ceil_div

FEW_BLOCK = 8
"""The picks in a block of FEW, unless a format takes fewer."""

CPU_TABLE_BYTES = 1024  # about what the kernel calls of one expert take
_CPU_PICKS = 4096  # that the CPU backend works on at once
_SPLIT_BYTES = 8 << 20  # a product with more sums than this fills any card without splitting its depth


class ExpertLoad(enum.IntEnum):
    """How many picks an expert can expect in a step. Each has kernels of its own."""

    FEW = 0
    SOME = 1
    MANY = 2


def most_rows(routing: Routing, load: ExpertLoad, few_block: int = FEW_BLOCK) -> int:
    """The most rows under FEW or SOME. FEW's blocks are half full on average, so an expert seldom needs two."""
    if load == ExpertLoad.FEW:
        return max(few_block, few_block * routing.total // (2 * routing.active))
    return 16 * routing.total // routing.active


def expert_load_of(routing: Routing, rows: int, few_block: int) -> ExpertLoad:
    fitting = (load for load in (ExpertLoad.FEW, ExpertLoad.SOME) if rows <= most_rows(routing, load, few_block))
    return next(fitting, ExpertLoad.MANY)


def variant_rows(routing: Routing) -> tuple[int, ...]:
    """The step sizes that run every kernel variant, whichever experts are held."""
    return 1, 3, most_rows(routing, ExpertLoad.FEW) + 1, most_rows(routing, ExpertLoad.SOME) + 1


def most_blocks(routing: Routing, rows: int, block: int) -> int:
    """The most blocks that any routing of `rows` needs. A lone row has a block for each pick, held or not."""
    if rows == 1:
        return routing.active
    picks = rows * min(routing.active, len(routing.held))
    used = min(len(routing.held), picks)
    return min(used + (picks - used) // block, used * ceil_div(rows, block))


def most_splits(picks: int, columns: int) -> int:
    return min(max(_SPLIT_BYTES // (4 * picks * columns), 1), MAX_SPLITS)


def scratch_bytes(routing: Routing, hidden: int, inner: int, rows: int) -> int:
    """An upper estimate of what a Triton call with up to `rows` rows allocates, its result included, in any format."""
    hidden, inner = (ceil_div(size, HADAMARD_BLOCK) * HADAMARD_BLOCK for size in (hidden, inner))

    def need(rows: int, load: ExpertLoad) -> int:
        picks = rows * routing.active
        item = 9 if load == ExpertLoad.FEW else 2  # EXL3's integer inputs take 8 bytes, and their units a little

        def sums(columns: int) -> int:
            once = 4 * picks * columns
            return once // 2 if load == ExpertLoad.MANY else max(once, min(once * MAX_SPLITS, _SPLIT_BYTES))

        lists = 4 * rows * len(routing.held) + 24 * picks
        gate_up, down = 2 * item * picks * hidden + sums(2 * inner), sums(hidden) + 2 * rows * hidden
        return lists + item * picks * inner + max(gate_up, down)

    needs = [need(min(rows, most_rows(routing, load)), load) for load in (ExpertLoad.FEW, ExpertLoad.SOME)]
    return max(*needs, need(rows, ExpertLoad.MANY))


def cpu_pass_rows(routing: Routing) -> int:
    """The rows of a pass on the CPU backend. A larger step takes several."""
    return max(_CPU_PICKS // routing.active, 1)


def cpu_scratch_bytes(routing: Routing, hidden: int, inner: int, rows: int) -> int:
    """An upper estimate for the CPU backend, which takes both widths to be padded as in EXL3."""
    hidden, inner = (ceil_div(size, HADAMARD_BLOCK) * HADAMARD_BLOCK for size in (hidden, inner))
    picks = min(rows, cpu_pass_rows(routing)) * routing.active
    return 4 * (picks * (2 * hidden + 3 * inner + 8) + rows * hidden + 4 * len(routing.held))

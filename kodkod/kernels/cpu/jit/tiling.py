"""How a product is cut into tasks: blocks of rows by runs of panels, a panel being a few adjacent columns."""

from typing import NamedTuple

import torch

from kodkod.kernels.cpu.jit.code import Value
from kodkod.system.units import ceil_div

BLOCK_ROWS = 64  # that share a pass over the weights. Their inputs stay in a core's own cache
STREAMS = 8  # panels that a task reads side by side. A core's prefetchers then fetch about a quarter more than for one
_TASK_BYTES = 32 << 10  # of weights, below which handing a task out shows
_TASKS_A_THREAD = 8


class Blocks(NamedTuple):
    """The division of a product into tasks, which a kernel takes as its first three arguments."""

    rows: int
    panels: int
    runs: int

    @classmethod
    def of(cls, rows: int, panels: int, nbytes: int, streams: int = 1) -> "Blocks":
        """`nbytes` is the size of all the panels. A task would like at least as many as it has `streams`."""
        threads = torch.get_num_threads()
        each = min(max(nbytes * min(rows, BLOCK_ROWS) // _TASK_BYTES // threads, 1), _TASKS_A_THREAD)
        each = min(each, max(ceil_div(panels, streams * threads), 2))
        return cls(rows, panels, min(each * threads, panels))

    @property
    def tasks(self) -> int:
        return ceil_div(self.rows, BLOCK_ROWS) * self.runs


def parts_for(blocks: int, panels: int, nbytes: int) -> int:
    """The runs to cut each of about so many blocks into, when every block has a matrix of its own to get through."""
    return max(min(ceil_div(_TASKS_A_THREAD * torch.get_num_threads(), blocks), nbytes // _TASK_BYTES, panels), 1)


def block_of(task: Value, rows: Value, panels: Value, runs: Value) -> tuple[tuple[Value, Value], tuple[Value, Value]]:
    """A task's rows and its panels, each as a start and a stop."""
    first, run = task // runs * BLOCK_ROWS, task % runs
    return (first, (first + BLOCK_ROWS).min(rows)), (run * panels // runs, (run + 1) * panels // runs)

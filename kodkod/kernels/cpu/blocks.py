"""How a product is cut into tasks: blocks of rows by runs of panels, a panel being a few adjacent columns."""

from typing import NamedTuple

import torch

from kodkod.kernels.cpu.code import Value

_ROWS = 64  # that share a pass over the weights. Their inputs stay in a core's own cache
_TASK_BYTES = 32 << 10  # of weights, below which handing a task out shows
_TASKS_A_THREAD = 8


class Blocks(NamedTuple):
    """A kernel takes these as its first three arguments."""

    rows: int
    panels: int
    runs: int

    @classmethod
    def of(cls, rows: int, panels: int, nbytes: int) -> "Blocks":
        """nbytes: of all the panels."""
        threads = torch.get_num_threads()
        each = min(max(nbytes * min(rows, _ROWS) // _TASK_BYTES // threads, 1), _TASKS_A_THREAD)
        return cls(rows, panels, min(each * threads, panels))

    @property
    def tasks(self) -> int:
        return -(-self.rows // _ROWS) * self.runs


def block_of(task: Value, rows: Value, panels: Value, runs: Value) -> tuple[tuple[Value, Value], tuple[Value, Value]]:
    """A task's rows and its panels, each as a start and a stop."""
    first, run = task // runs * _ROWS, task % runs
    return (first, (first + _ROWS).min(rows)), (run * panels // runs, (run + 1) * panels // runs)

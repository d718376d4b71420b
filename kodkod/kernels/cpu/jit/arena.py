"""Memory for thousands of small matrices.

Allocated one by one, between the copies that are read from the files, they leave holes in the heap: a third of their
own size has been measured. Large blocks go straight to the system, which gives no memory to what is never written.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from kodkod.system.units import ceil_div

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]

_ARENA_BYTES = 64 << 20


def singly(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype)


class Arena:
    """Allocates several tensors of a shape at once."""

    def __init__(self) -> None:
        self._spare: dict[tuple[tuple[int, ...], torch.dtype], list[Tensor]] = {}

    def take(self, shape: tuple[int, ...], dtype: torch.dtype, *, expected: int) -> Tensor:
        """A new tensor. `expected` is how many are likely to be taken from now on, with this one."""
        if not self._spare.get((shape, dtype)):
            count = min(expected, ceil_div(_ARENA_BYTES, math.prod(shape) * dtype.itemsize))
            self._spare[shape, dtype] = list(torch.empty(count, *shape, dtype=dtype).unbind())[::-1]
        return self._spare[shape, dtype].pop()

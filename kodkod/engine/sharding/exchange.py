"""Where the ranks that share a layer put their results together.

An exchange is never part of a projection: a self-check runs a projection again, on one rank alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.ops.projection import Product, Ready


class Collectives(Protocol):
    """Collectives, which every rank calls in the same order. None makes the host wait for a GPU."""

    def add_up(self, x: Tensor) -> None:
        """Replaces the contiguous `x` with its sum over the ranks."""

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's contiguous [rows, width], as [ranks, rows, width]."""

    def broadcast(self, x: Tensor) -> None:
        """Replaces the contiguous `x` with rank 0's."""


Join = Callable[[Product], Product]
"""Turns this rank's result of one matrix into the whole result."""


def alone(own: Product) -> Product:
    return own


def summed(collectives: Collectives | None) -> Join:
    """The all-reduce after a matrix whose inputs are sharded."""
    return alone if collectives is None else partial(_all_reduce, collectives)


def _all_reduce(collectives: Collectives, own: Product) -> Product:
    total = own.values()[0].contiguous()
    collectives.add_up(total)
    return Ready((total,))


@dataclass(frozen=True)
class Gathered:
    """The all-gather after a matrix whose outputs are sharded, with one of `runs` on each rank."""

    collectives: Collectives
    runs: tuple[range, ...]
    wanted: bool = True  # a rank with no use for the whole keeps its own

    def __call__(self, own: Product) -> Product:
        (x,) = own.values()
        widest = max(map(len, self.runs))
        parts = self.collectives.gather(F.pad(x, (0, widest - x.shape[1])) if x.shape[1] < widest else x.contiguous())
        if not self.wanted:
            return Ready((x,))
        if all(len(run) == widest for run in self.runs):
            return Ready((parts.transpose(0, 1).flatten(1),))  # for one row, without a copy
        return Ready((torch.cat([part[:, : len(run)] for part, run in zip(parts, self.runs, strict=True)], dim=1),))


def gather_values(runs: tuple[range, ...]) -> int:
    """The number of temporary values that `Gathered` needs for each row."""
    return (len(runs) + 1) * max(map(len, runs)) + runs[-1].stop if len(runs) > 1 else 0


@dataclass(frozen=True)
class LoneCollectives:
    """Collectives in which every rank has this one's values, so that a rank can run its layers alone."""

    ranks: int

    def add_up(self, x: Tensor) -> None:
        x.mul_(self.ranks)

    def gather(self, x: Tensor) -> Tensor:
        return x.repeat(self.ranks, 1, 1)

    def broadcast(self, x: Tensor) -> None:
        pass

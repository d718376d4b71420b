"""Where the ranks that share a layer put their results together.

An exchange is never part of a projection: kernels are tried by running a projection again, on one rank alone.
"""

from dataclasses import dataclass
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


class Join(Protocol):
    def __call__(self, own: Product) -> Product:
        """From this rank's result of one matrix to the whole."""


def alone(own: Product) -> Product:
    return own


@dataclass(frozen=True)
class Added:
    """Each rank had some of the inputs."""

    collectives: Collectives

    def __call__(self, own: Product) -> Product:
        partial = own.values()[0].contiguous()
        self.collectives.add_up(partial)
        return Ready((partial,))


def summed(collectives: Collectives | None) -> Join:
    return alone if collectives is None else Added(collectives)


@dataclass(frozen=True)
class Gathered:
    """Each rank has a run of the outputs."""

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
    """The temporary values of each row that `Gathered` needs."""
    return (len(runs) + 1) * max(map(len, runs)) + runs[-1].stop if len(runs) > 1 else 0

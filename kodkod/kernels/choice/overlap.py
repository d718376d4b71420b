"""How a tuned product overlaps with the launch before it, which would otherwise leave the memory bus idle as it ends.

Both ways act between launches, so they are timed on a chain of products, and all of a device's products take one way.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from kodkod.kernels.choice.chooser import STANDARD, Chooser
from kodkod.kernels.ops.recording.dry_run import is_dry
from kodkod.kernels.ops.recording.graph_break import Work

DEPENDENT_LAUNCH = "dependent-launch"
"""From sm_90 on, a product starts early, prefetches its first weights, and then waits for the launch before it."""

PREFETCH = "prefetch"
"""On older cards, the kernel that writes a product's inputs prefetches its first weights."""

Chain = Callable[[], Sequence[Tensor]]
"""Runs products one after another, and returns their results."""


class Overlap:
    """The way of one device's products, which they read at each launch."""

    def __init__(self) -> None:
        self.way = STANDARD
        self.offered: str | None = None  # the card's candidate, from when a product can use it until the contest
        self._largest = 0, ""

    def offer(self, candidate: str, weights: int, shape: str) -> None:
        """A product says what it can do. The contest is known by the shape of the one with the most `weights`."""
        self.offered, self._largest = candidate, max(self._largest, (weights, shape))

    def choose(self, chooser: Chooser, chain: Chain) -> bool:
        """Holds the contest, once, and says if the way changed. No graph may have been captured before."""
        candidate, self.offered = self.offered, None
        if candidate is None:
            return False
        prepared = []

        def prepare(way: str) -> Work:
            prepared.append(way)
            return self._checked(way, chain)

        ways = {way: partial(prepare, way) for way in (STANDARD, candidate)}
        winner = chooser.choose("overlap of products", f"up to {self._largest[1]}", ways)
        # Ahead of its contest, a dry run compiles for the likelier winner.
        self.way = candidate if is_dry() and candidate in prepared else winner
        return self.way != STANDARD

    def _checked(self, way: str, chain: Chain) -> Work:
        """No way changes the arithmetic, so the results must be the standard way's to the bit."""
        if way != STANDARD:
            pairs = zip(self._run(way, chain), self._run(STANDARD, chain), strict=True)
            if not is_dry() and not all(torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in pairs):
                raise ArithmeticError("its results differ from those without overlap")

        def work() -> None:
            self._run(way, chain)

        return work

    def _run(self, way: str, chain: Chain) -> Sequence[Tensor]:
        before, self.way = self.way, way
        try:
            return chain()
        finally:
            self.way = before

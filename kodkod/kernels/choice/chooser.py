"""Picks one of an operation's candidates for a shape, by checking and timing each on the card."""

import logging
import os
from collections.abc import Callable, Collection, Mapping

import torch

from kodkod.kernels.ops.dry_run import is_dry
from kodkod.kernels.ops.graph_break import Work

log = logging.getLogger(__name__)

PIN_VARIABLE = "KODKOD_CANDIDATES"
STANDARD = "standard"

Prepare = Callable[[], Work]
"""Checks a candidate against the reference, raising if it is wrong, and returns the work by which it is timed. That
work reads the model's real shapes, may be run any number of times, and can be captured in a graph unless its contest
is `eager`."""


class Chooser:
    """The choices of one device."""

    def __init__(self, device: torch.device, pinned: Collection[str] | None = None) -> None:
        """With `pinned`, nothing is timed: the first of those names that an operation has is taken, or `STANDARD`."""
        self._device, self._pinned = device, pinned
        self.chosen: dict[tuple[str, str], str] = {}  # by operation and shape

    @classmethod
    def of(cls, device: torch.device) -> "Chooser":
        names = os.environ.get(PIN_VARIABLE)
        return cls(device, [name.strip() for name in names.split(",")] if names else None)

    @classmethod
    def standard(cls) -> "Chooser":
        return cls(torch.device("cpu"), ())

    def choose(self, operation: str, shape: str, candidates: Mapping[str, Prepare], *, eager: bool = False) -> str:
        """The name of the candidate to use, which has passed its check. One of them is `STANDARD`.

        With `eager`, the work is not captured but timed by the wall clock, until the device has finished it. That is
        for work that a graph cannot hold, or whose candidates differ in the host's time.
        """
        assert STANDARD in candidates
        if (operation, shape) in self.chosen:
            return self.chosen[operation, shape]
        name = next((name for name in self._pinned or () if name in candidates), STANDARD)
        if name != STANDARD:
            candidates[name]()()
        if not is_dry():
            self.chosen[operation, shape] = name
        return name

"""Picks one of an operation's candidates for a shape, by checking and timing each on the card."""

import os
from collections.abc import Collection, Mapping

import torch

from kodkod.errors import KodkodError
from kodkod.kernels.choice.contest import Prepare
from kodkod.kernels.choice.contests import Contests, Entry
from kodkod.kernels.choice.results import INT8, NAMES, STANDARD, Choice, is_variant
from kodkod.kernels.ops.recording.dry_run import is_dry

__all__ = ["PIN_VARIABLE", "STANDARD", "Chooser", "Prepare"]

PIN_VARIABLE = "KODKOD_CANDIDATES"


class Chooser:
    """The choices of one device."""

    def __init__(
        self, device: torch.device, pinned: Collection[str] | None = None, contests: Contests | None = None
    ) -> None:
        """With `pinned`, nothing is timed: the first of those names that an operation has is taken, or `STANDARD`. It
        is checked, and an error in that is the caller's."""
        self._device, self._pinned, self.contests = device, pinned, contests or Contests()
        if self.contests.mode == "standard" or (pinned is None and device.type != "cuda"):
            self._pinned = ()
        self.chosen: dict[tuple[str, str], str] = {}  # by operation and shape

    @classmethod
    def of(cls, device: torch.device) -> "Chooser":
        """A chooser that obeys `PIN_VARIABLE`, and takes part in the contests of the load that is under way."""
        return cls(device, _pinned_names(), Contests.current())

    @classmethod
    def standard(cls) -> "Chooser":
        return cls(torch.device("cpu"), ())

    def choose(self, operation: str, shape: str, candidates: Mapping[str, Prepare], *, eager: bool = False) -> str:
        """The name of the candidate to use, which has passed its check. One of them is `STANDARD`.

        With `eager`, the work is not captured but timed by the wall clock, until the device has finished it. That is
        for work that a graph cannot hold, or whose candidates differ in the host's time.
        """
        assert STANDARD in candidates
        others = sorted(name for name in candidates if name != STANDARD and self.allows(name))
        entry = Entry(self._device, operation, shape, (STANDARD, *others))
        name = self._winner(entry, {name: candidates[name] for name in entry.candidates}, eager) if others else STANDARD
        if not is_dry():
            self.chosen[operation, shape] = name
        return name

    def allows(self, name: str) -> bool:
        return self.contests.int8 or not is_variant(name, INT8)

    def _winner(self, entry: Entry, candidates: Mapping[str, Prepare], eager: bool) -> str:
        contests = self.contests
        if entry in contests.decided:
            return contests.decided[entry].winner
        if self._pinned is None:
            if is_dry():
                return contests.rehearse(entry, candidates)
            return contests.decide(entry, candidates, eager=eager).winner
        name = next((name for name in self._pinned if name in candidates), STANDARD)
        if name != STANDARD:
            candidates[name]()()
        if not is_dry():
            contests.decided[entry] = Choice(entry.operation, entry.shape, name)
        return name


def _pinned_names() -> list[str] | None:
    names = [name for word in os.environ.get(PIN_VARIABLE, "").split(",") if (name := word.strip())]
    for name in names:
        if name not in (STANDARD, *NAMES):
            raise KodkodError(
                f"{PIN_VARIABLE} names {name[:80]!r}, which is not a candidate. Unset it to let the card choose, or "
                f"give some of these, joined by commas: {', '.join((STANDARD, *NAMES))}."
            )
    return names or None

"""One contest: an operation's candidates for one shape are checked on a card, and timed in turns."""

import logging
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from kodkod.errors import KodkodError, root_cause
from kodkod.kernels.choice.budget import Budget, OutOfTime
from kodkod.kernels.choice.results import OUT_OF_TIME, STANDARD, Choice, Trial
from kodkod.kernels.choice.timing import clear_winner, cold_seconds, flush_buffer, wall_seconds
from kodkod.kernels.ops.recording.capture import CudaRecorder
from kodkod.kernels.ops.recording.graph_break import Work

log = logging.getLogger(__name__)

Prepare = Callable[[], Work]
"""Checks a candidate against the reference, raising if it is wrong, and returns the work by which it is timed. That
work reads the model's real shapes, may be run any number of times, and can be captured in a graph unless its contest
is `eager`. Neither may call a collective, since each rank holds its own contests."""

OUT_OF_MEMORY = "it ran out of memory"
_FEWEST_TURNS = 3


@dataclass(frozen=True)
class Effort:
    """Timing ends at whichever limit comes first, but not before the third turn."""

    turns: int
    seconds: float


BRIEF, THOROUGH = Effort(15, 0.25), Effort(45, 1.0)


class DeviceLost(KodkodError):
    """A candidate has left the GPU unusable until its process ends."""


class Contest:
    def __init__(self, device: torch.device, operation: str, shape: str, candidates: Mapping[str, Prepare]) -> None:
        self._device, self._operation, self._shape, self._candidates = device, operation, shape, candidates
        self.faults: dict[str, str] = {}  # why each candidate is out

    def passes(self, name: str) -> bool:
        """Checks one candidate, and runs its work once."""
        torch.cuda.synchronize(self._device)  # an earlier fault is not this candidate's
        with self._trying(name):
            self._candidates[name]()()
        return name not in self.faults

    def run(self, budget: Budget, effort: Effort, *, eager: bool) -> Choice:
        torch.cuda.synchronize(self._device)
        choice = self._outcome(budget, effort, eager)
        torch.cuda.empty_cache()  # or the weights that follow would be cut from the contest's blocks, and pin them
        return choice

    def _outcome(self, budget: Budget, effort: Effort, eager: bool) -> Choice:
        try:
            works = self._prepared(budget)  # which keep alive what their graphs read
            samples = self._in_turns(self._timers(works, budget, eager), budget, effort)
        except OutOfTime:
            return self.forfeited(OUT_OF_TIME)
        if not self._is_open():
            return self.forfeited("there was nothing to compare it with")
        medians = {name: statistics.median(times) for name, times in samples.items()}
        trials = tuple(Trial(name, medians.get(name), self.faults.get(name)) for name in self._candidates)
        return Choice(self._operation, self._shape, clear_winner(samples), trials)

    def forfeited(self, cause: str) -> Choice:
        """The standard way, without times."""
        trials = tuple(Trial(name, skipped=self.faults.get(name, cause)) for name in self._candidates)
        return Choice(self._operation, self._shape, STANDARD, trials)

    def _is_open(self) -> bool:
        return STANDARD not in self.faults and len(self.faults) < len(self._candidates) - 1

    def _prepared(self, budget: Budget) -> dict[str, Work]:
        works = {}
        for name, prepare in self._candidates.items():
            if self._is_open():
                budget.begin_step()
                with self._trying(name):
                    works[name] = prepare()
                    works[name]()
        return {name: work for name, work in works.items() if name not in self.faults}

    def _timers(self, works: dict[str, Work], budget: Budget, eager: bool) -> Mapping[str, Callable[[], float]]:
        if not self._is_open():
            return {}
        if eager:
            return {name: partial(wall_seconds, work, self._device) for name, work in works.items()}
        return self._graph_timers(works, budget)

    def _graph_timers(self, works: dict[str, Work], budget: Budget) -> dict[str, Callable[[], float]]:
        replays, recorder = {}, CudaRecorder(self._device)
        for name, work in works.items():
            budget.begin_step()
            with self._trying(name):
                replays[name] = recorder.capture(work)
                replays[name]()  # the first replay uploads the graph
            if name in self.faults:  # torch cannot use a pool again whose only graph has been freed
                recorder = CudaRecorder(self._device)
        with self._trying(STANDARD):  # without the buffer, nothing can be timed
            flush = flush_buffer(self._device)
        return {name: partial(cold_seconds, each, flush) for name, each in replays.items()} if self._is_open() else {}

    def _in_turns(
        self, timers: Mapping[str, Callable[[], float]], budget: Budget, effort: Effort
    ) -> dict[str, list[float]]:
        """The order alternates, so that a card that is speeding up or throttling favours none."""
        samples: dict[str, list[float]] = {name: [] for name in timers}
        until = budget.spent + effort.seconds
        for turn in range(effort.turns):
            if not self._is_open() or (turn >= _FEWEST_TURNS and budget.spent > until):
                break
            for name in reversed(samples) if turn % 2 else samples:
                if name not in self.faults:
                    budget.begin_step()
                    with self._trying(name):
                        samples[name].append(timers[name]())
        return {name: times for name, times in samples.items() if name not in self.faults}

    @contextmanager
    def _trying(self, name: str) -> Iterator[None]:
        """Puts the candidate out if the body raises."""
        try:
            with torch.cuda.device(self._device):
                yield
            torch.cuda.synchronize(self._device)
        except DeviceLost:
            raise
        except Exception as error:  # Triton, its assembler and the driver each have their own kinds
            log.debug("The candidate %s for %s, %s", name, self._operation, self._shape, exc_info=True)
            cause = root_cause(error)
            # A capture wraps torch's error, and the driver and cuBLAS raise plain ones.
            memory = isinstance(error, torch.OutOfMemoryError) or "out of memory" in cause or "ALLOC_FAILED" in cause
            self.faults[name] = OUT_OF_MEMORY if memory else f"it failed its check: {cause}"
            try:
                torch.cuda.synchronize(self._device)
            except RuntimeError:
                raise DeviceLost(
                    f"The candidate {name} for {self._operation} ({self._shape}) failed on {self._device}: {cause}. "
                    "The GPU cannot go on after that. Start again, and if this recurs, set KODKOD_CANDIDATES=standard. "
                    "Please report this with your card."
                ) from error

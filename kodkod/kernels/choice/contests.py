"""All the contests of one load, on all its cards and for its draft model too. They share one budget of time."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple

import torch

from kodkod.errors import root_cause
from kodkod.kernels.choice.budget import LOAD_SECONDS, Budget
from kodkod.kernels.choice.contest import BRIEF, OUT_OF_MEMORY, THOROUGH, Contest, DeviceLost, Prepare
from kodkod.kernels.choice.record import Record
from kodkod.kernels.choice.results import STANDARD, Choice, describe_winners
from kodkod.system.progress import Progress, no_progress
from kodkod.system.units import counted

log = logging.getLogger(__name__)

Mode = Literal["load", "retime", "sweep", "standard"]
"""A `load` times only what is not recorded, within the budget. `retime` times everything, at length, and records
nothing. A `sweep` does the same and replaces the record. `standard` holds no contest, whatever is pinned."""


class Entry(NamedTuple):
    """What tells one contest from another."""

    device: torch.device
    operation: str
    shape: str
    candidates: tuple[str, ...]


class Contests:
    def __init__(self, *, int8: bool = True, mode: Mode = "load", budget: Budget | None = None) -> None:
        """Without `int8`, that candidate and its variants do not exist."""
        self.int8, self.mode = int8, mode
        self.budget = budget or Budget(LOAD_SECONDS if mode == "load" else math.inf)
        self.decided: dict[Entry, Choice] = {}
        self.lost: DeviceLost | None = None
        self._rehearsed: set[Entry] = set()
        self._progress: Progress = no_progress
        self._watched: set[Entry] = set()
        self._unwritable: set[torch.device] = set()
        self._said: set[object] = set()

    @staticmethod
    def current() -> "Contests | None":
        return _CURRENT.get()

    @contextmanager
    def held(self) -> Iterator["Contests"]:
        """Makes these the contests of every `Chooser.of` in the body, and logs the winners after it. A load that is
        part of another joins that one's contests instead, which are then yielded."""
        if (outer := _CURRENT.get()) is not None:
            assert self.int8 or not outer.int8
            yield outer
            return
        token = _CURRENT.set(self)
        try:
            yield self
        except Exception as error:
            if self.lost is None or self.lost is error:
                raise
            raise self.lost from None  # a self-check has caught it, and would blame its own backend
        finally:
            _CURRENT.reset(token)
        self._log_winners()

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Like `held`, for a load that must take nothing from the one that is under way."""
        token = _CURRENT.set(None)
        try:
            with self.held():
                yield
        finally:
            _CURRENT.reset(token)

    @contextmanager
    def watched(self, progress: Progress) -> Iterator[None]:
        """Reports how many of the body's contests are decided, of those that are known so far."""
        before = self._progress, self._watched
        self._progress, self._watched = progress, set()
        try:
            yield
        finally:
            self._progress, self._watched = before

    def rehearse(self, entry: Entry, candidates: Mapping[str, Prepare]) -> str:
        """In a dry run, makes the launches that `decide` will. Returns the recorded winner, or `STANDARD`."""
        recorded = self._recorded(entry)
        winner = STANDARD if recorded is None else recorded.winner
        if entry not in self._rehearsed:
            self._rehearsed.add(entry)
            self._report(entry)
            for name in candidates if recorded is None else {winner} - {STANDARD}:
                try:
                    candidates[name]()()
                except Exception:  # the contest meets it again
                    log.debug("The dry run of the candidate %s for %s", name, entry.operation, exc_info=True)
        return winner

    def decide(self, entry: Entry, candidates: Mapping[str, Prepare], *, eager: bool) -> Choice:
        self._report(entry)
        contest = Contest(entry.device, entry.operation, entry.shape, candidates)
        try:
            with self.budget.charging():
                recorded = self._recorded(entry)
                choice = self._confirmed(entry, contest, recorded) if recorded else self._timed(entry, contest, eager)
        except DeviceLost as error:
            self.lost = self.lost or error
            self._save(entry, contest.forfeited("another candidate left the GPU unusable"), replace=True)
            raise
        for name, fault in contest.faults.items():
            if fault != OUT_OF_MEMORY and self._first_time(entry.device, entry.operation, name):
                log.warning(
                    f"On {entry.device}, {name} is out of the contest for {entry.operation} ({entry.shape}), since "
                    f"{fault}. Please report this with your card."
                )
        self.decided[entry] = choice
        self._report(entry)
        return choice

    def _recorded(self, entry: Entry) -> Choice | None:
        return _record(entry).find(entry.operation, entry.shape, entry.candidates) if self.mode == "load" else None

    def _confirmed(self, entry: Entry, contest: Contest, recorded: Choice) -> Choice:
        """Checks a recorded winner. That is done even past the budget, or the results would not repeat."""
        if recorded.winner == STANDARD or contest.passes(recorded.winner):
            return recorded
        choice = contest.forfeited("the recorded winner is out")
        if contest.faults[recorded.winner] != OUT_OF_MEMORY:
            self._save(entry, choice, replace=True)
        elif self._first_time(entry.device, entry.operation, OUT_OF_MEMORY):
            log.warning(
                f"On {entry.device}, this load does without {recorded.winner} for {entry.operation}, since "
                f"{OUT_OF_MEMORY}. Close other programs that use the card, or raise autosplit_reserve."
            )
        return choice

    def _timed(self, entry: Entry, contest: Contest, eager: bool) -> Choice:
        if self.mode == "sweep" and self._first_time(entry.device, "sweep"):
            _record(entry).forget_untimed()  # it does not meet those of a longer context, of a shard or of an adapter
        if self.mode != "load":
            choice = contest.run(self.budget, THOROUGH, eager=eager)
            self._save(entry, choice, replace=True)
            return choice
        if entry.device not in self._unwritable:
            if self._first_time("timing"):
                limit = f"{LOAD_SECONDS:g} s"
                log.info(f"Timing the ways to run this model on this card, for up to {limit}. Later loads reuse that.")
            choice = contest.run(self.budget, BRIEF, eager=eager)
            if saved := self._save(entry, choice, replace=False):
                return choice if saved is choice else self._confirmed(entry, contest, saved)
        return contest.forfeited("a winner could not be recorded")  # and the next load might find another

    def _save(self, entry: Entry, choice: Choice, *, replace: bool) -> Choice | None:
        if self.mode == "retime":
            return None
        record = _record(entry)
        try:
            return record.add(choice, replace=replace)
        except OSError as error:
            self._unwritable.add(entry.device)
            if self._first_time(record.folder):
                log.warning(
                    f"The card's choices cannot be saved in {record.folder}: {error.strerror or root_cause(error)}. So "
                    "that results repeat, loads keep to the standard kernels, which may be slower. Set XDG_CACHE_HOME "
                    "to a writable folder."
                )
            return None

    def _report(self, entry: Entry) -> None:
        self._watched.add(entry)
        self._progress(len(self._watched & self.decided.keys()), len(self._watched))

    def _first_time(self, *topic: object) -> bool:
        first = topic not in self._said
        self._said.add(topic)
        return first

    def _log_winners(self) -> None:
        for device in dict.fromkeys(entry.device for entry in self.decided):
            choices = [choice for entry, choice in self.decided.items() if entry.device == device]
            if any(choice.trials or choice.winner != STANDARD for choice in choices):
                log.info(f"Choices on {device}. {describe_winners(choices)}")
        if untimed := sum(choice.out_of_time for choice in self.decided.values()):
            log.info(
                f"There was no time for {counted(untimed, 'contest')}. 'kodkod bench MODEL --sweep' times them all."
            )


def _record(entry: Entry) -> Record:
    return Record(torch.cuda.get_device_name(entry.device))


_CURRENT: ContextVar[Contests | None] = ContextVar("contests", default=None)

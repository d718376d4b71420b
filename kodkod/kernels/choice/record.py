"""The contests that a model of card has decided, kept beside its tuning file.

Each is a file of its own, which appears whole and is not replaced by a later load. So processes need no lock to agree
on a winner, and damage costs only that contest.
"""

import hashlib
import importlib.metadata
import json
import logging
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import torch

from kodkod.errors import KodkodError
from kodkod.kernels.choice.results import Choice, Trial
from kodkod.kernels.ops.tuning import tuning_path
from kodkod.system.files import parse_json, read_start, write_whole
from kodkod.version import __version__

log = logging.getLogger(__name__)

_LONGEST_FILE = 1 << 16


@cache
def versions() -> dict[str, str]:
    """All that may change a time, besides the card. A checkout's kernels change without a release."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    kernels = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    try:
        triton = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        triton = ""
    return {"kodkod": __version__, "kernels": kernels, "triton": triton, "torch": str(torch.__version__)}


class Record:
    def __init__(self, card: str) -> None:
        self._owner = {"card": card, "versions": versions()}
        self.folder = tuning_path(card).with_suffix(".choices") / _digest(self._owner)

    def find(self, operation: str, shape: str, candidates: Iterable[str]) -> Choice | None:
        return self._read(self._path(operation, shape, candidates))

    def choices(self) -> list[Choice]:
        found: list[Choice | None] = []
        with suppress(OSError):
            found += map(self._read, self.folder.glob("*.json"))
        return sorted(filter(None, found), key=lambda choice: (choice.operation, choice.shape))

    def add(self, choice: Choice, *, replace: bool = False) -> Choice:
        """Returns what is recorded now, which is another process's choice if that came first. Raises OSError."""
        path, text = self._path_of(choice), json.dumps(self._owner | asdict(choice), indent=2) + "\n"
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            write_whole(path, text, replace=replace)
        except OSError:
            if not replace and (earlier := self._read(path)):
                return earlier
            write_whole(path, text)  # over a damaged file
        return choice

    def forget_untimed(self) -> None:
        """Removes the contests that a load had no time for, so that the next load to meet one times it."""
        for choice in self.choices():
            if choice.out_of_time:
                with suppress(OSError):
                    self._path_of(choice).unlink()

    def _path(self, operation: str, shape: str, candidates: Iterable[str]) -> Path:
        return self.folder / f"{_digest([operation, shape, sorted(candidates)])}.json"

    def _path_of(self, choice: Choice) -> Path:
        return self._path(choice.operation, choice.shape, (trial.candidate for trial in choice.trials))

    def _read(self, path: Path) -> Choice | None:
        """None unless the file is a choice of this card and these versions, under its own name."""
        try:
            saved = parse_json(read_start(path, _LONGEST_FILE))
            choice = Choice(saved["operation"], saved["shape"], saved["winner"], tuple(map(_trial, saved["trials"])))
            own = all(saved[key] == value for key, value in self._owner.items()) and self._path_of(choice) == path
        except (KodkodError, OSError, ValueError, TypeError, KeyError) as error:
            log.debug("No choice is taken from %s: %s", path, error)
            return None
        return choice if own and choice.winner in [trial.candidate for trial in choice.trials] else None


def _trial(saved: Any) -> Trial:
    trial = Trial(**saved)
    timed = isinstance(trial.seconds, float) and math.isfinite(trial.seconds) and trial.skipped is None
    if not (timed or (trial.seconds is None and isinstance(trial.skipped, str))):
        raise ValueError("a trial needs either a time or a cause")
    return trial


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]

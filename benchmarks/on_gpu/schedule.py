"""Runs waves of commands against the clock. Those of a wave run at once, and a wave has the machine to itself."""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Stage:
    name: str
    log: str  # the file in the output folder that takes its standard error
    command: tuple[str, ...]  # it prints JSON; if it prints several values, the last whole one counts
    variables: Mapping[str, str] = field(default_factory=dict)
    niceness: int = 0
    required: bool = True  # whether the run fails without it


@dataclass(frozen=True)
class Wave:
    stages: tuple[Stage, ...]
    budget: float  # seconds, on top of what the waves before it left unused
    least: float = 0.0  # with less time than this, it is not worth starting


@dataclass(frozen=True)
class Outcome:
    stage: Stage
    status: Literal["ok", "failed", "late", "skipped"]
    seconds: float = 0.0
    report: Any = None


class _Running:
    def __init__(self, stage: Stage, folder: Path, stack: ExitStack) -> None:
        self.stage, self._start = stage, time.monotonic()
        self._output = stack.enter_context(tempfile.TemporaryFile("a+", errors="replace"))  # noqa: SIM115
        self._log = stack.enter_context((folder / stage.log).open("a", buffering=1))
        self._log.write(f"== {stage.name}: {' '.join(stage.command[1:])}\n")
        self.process = subprocess.Popen(
            stage.command,
            cwd=ROOT,
            env={**os.environ, **stage.variables},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._log,
            process_group=0,
        )
        stack.callback(self._kill)
        with suppress(OSError):
            os.setpriority(os.PRIO_PGRP, self.process.pid, stage.niceness)

    def end(self, late: bool) -> Outcome:
        self._kill()
        self._output.seek(0)
        report = _last_json(self._output.read())
        ok, seconds = self.process.returncode == 0 and report is not None, time.monotonic() - self._start
        outcome = Outcome(self.stage, "late" if late else "ok" if ok else "failed", seconds, report)
        self._log.write(f"== {self.stage.name}: {outcome.status}, with exit status {self.process.returncode}\n")
        return outcome

    def _kill(self) -> None:
        """Its children too, or they would share the card with the next wave."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process inside a wedged driver cannot be killed
            self.process.wait(0.2)


def run_waves(waves: Sequence[Wave], folder: Path, start: float, grace: float = 8.0) -> Generator[Outcome, None, None]:
    """Each wave ends by `start` plus the budgets so far. A stage is asked to stop `grace` seconds before that."""
    cutoff = start
    for wave in waves:
        cutoff += wave.budget
        if cutoff - grace - time.monotonic() <= wave.least:
            yield from (Outcome(stage, "skipped") for stage in wave.stages)
            continue
        with ExitStack() as stack:
            running = [_Running(stage, folder, stack) for stage in wave.stages]
            yield from _reap(running, cutoff - grace, late=False)
            for stage in running:
                stage.process.terminate()
            yield from _reap(running, cutoff, late=True)
            yield from (stage.end(late=True) for stage in running)


def _reap(running: list[_Running], until: float, late: bool) -> Iterator[Outcome]:
    """Removes the stages that end in time."""
    while running and time.monotonic() < until:
        time.sleep(0.05)
        for stage in [stage for stage in running if stage.process.poll() is not None]:
            running.remove(stage)
            yield stage.end(late)


def _last_json(text: str) -> Any:
    """The last object that starts a line. Libraries may print around it, and a killed stage may leave half of one."""
    for match in reversed(list(re.finditer(r"^\{", text, re.MULTILINE))):
        with suppress(ValueError):
            return json.JSONDecoder().raw_decode(text, match.start())[0]
    return None

"""A `kodkod serve` of the run's own, on loopback, and what can be done to it."""

import json
import os
import re
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import psutil

from benchmarks.soak.client import Endpoint
from benchmarks.soak.vitals import Sample, Usage

Settings = Mapping[str, str | int]
_Found = TypeVar("_Found")
_SETTLING = 20.0  # seconds that cancellations and closed connections get to take effect
_LAST_BREATH = 3.0  # seconds that a child gets to notice that its pipe has closed


class Breach(Exception):
    """One after which the run cannot go on."""


def wait_for(condition: Callable[[], _Found], patience: float) -> _Found:
    """The condition's first true value, or else its last."""
    deadline = time.monotonic() + patience
    while not (found := condition()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return found


def _lives(process: psutil.Process) -> bool:
    """In a container, nobody may collect an orphan that has exited."""
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


class Server:
    def __init__(self, process: psutil.Popen, log: Path, key: str, patience: float) -> None:
        self.process, self._log = process, log
        self.family: set[psutil.Process] = set()  # every descendant that was seen
        self._probing = threading.Lock()  # or the waiting clients would slow the restart
        wait_for(lambda: process.poll() is not None or "Try it:" in self.output(), patience)
        if process.poll() is not None or not (found := re.search(r"URL: +\S+:(\d+)/v1", self.output())):
            raise Breach(f"The server did not start:\n{self.output()}")
        self.endpoint = Endpoint(int(found[1]), key, patience)

    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def engine(self) -> psutil.Process:
        self.family.update(self.process.children(recursive=True))
        engines = [child for child in self.process.children() if "kodkod.engine.process.worker" in child.cmdline()]
        if len(engines) != 1:
            raise Breach(f"The server has {len(engines)} engines, and should have one.")
        return engines[0]

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + self.endpoint.patience
        with self._probing:
            if not wait_for(lambda: self.endpoint.fetch("/health/ready")[0] == 200, deadline - time.monotonic()):
                raise Breach("The server did not become ready again.")

    def kill_engine(self, engine: psutil.Process) -> None:
        """Returns once another is ready."""
        with suppress(psutil.NoSuchProcess):
            engine.kill()
        if not wait_for(lambda: not engine.is_running(), self.endpoint.patience):
            raise Breach("The server did not collect its dead engine.")
        self.wait_until_ready()

    def load(self, settings: Settings) -> None:
        status, text = self.endpoint.fetch("/v1/model/load", json.dumps(settings).encode())
        if status != 200 or '"finished"' not in text:
            raise Breach(f"A swap failed: {status}, {text[-300:]}")

    def metric(self, *names: str) -> list[int]:
        """A counter with a label is 0 until it first counts."""
        text = self.endpoint.fetch("/metrics")[1]
        values = dict(re.findall(r"(?m)^kodkod_(\S+) (\S+)$", text))
        return [int(float(values.get(name, 0) if "{" in name else values[name])) for name in names]

    def sample(self, requests: int) -> Sample:
        """Call it when no client is connected."""
        names = ("cache_pages_used", "requests_running", "requests_waiting")
        wait_for(lambda: not any(self.metric(*names)), _SETTLING)
        pages, running, waiting, preemptions = self.metric(*names, "preemptions_total")
        wait_for(lambda: len(self.process.net_connections("tcp")) == 1, _SETTLING)
        engine = self.engine()
        renderers = tuple(Usage.of("renderer", child) for child in self.process.children() if child != engine)
        server = Usage.of("server", self.process, pipes=len(renderers))
        return Sample(requests, server, Usage.of("engine", engine), pages, running + waiting, preemptions, renderers)

    def stop(self) -> Iterator[str]:
        """Gives what was wrong with its end."""
        self.family.update(self.process.children(recursive=True))
        self.process.terminate()
        if not wait_for(lambda: self.process.poll() is not None, self.endpoint.patience):
            yield "The server did not exit on SIGTERM."
        elif (status := self.process.poll()) != 0:
            yield f"The server exited with status {status}."
        wait_for(lambda: not any(map(_lives, self.family)), _LAST_BREATH)
        if left := [each.pid for each in self.family if _lives(each)]:
            yield f"These processes outlived the server: {left}."
        if (at := self.output().find("Traceback")) >= 0:
            yield f"The server logged a fault: {self.output()[at : at + 3000]}"


@contextmanager
def serving(folder: Path, settings: Settings, patience: float) -> Iterator[Server]:
    """It runs in `folder`, which has `models`, and without TABBY_ variables. Nothing of it is left afterwards."""
    key, log = secrets.token_hex(16), folder / "server.log"
    (folder / "api_tokens.yml").touch(0o600)
    (folder / "api_tokens.yml").write_text(f"api_key: {secrets.token_hex(16)}\nadmin_key: {key}\n")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    command = [sys.executable, "-m", "kodkod", "serve", "--host=127.0.0.1", "--port=0", *flags]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TABBY_")}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    with log.open("wb") as file:
        process = psutil.Popen(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    family: set[psutil.Process] = set()
    try:
        server = Server(process, log, key, patience)
        family = server.family
        yield server
    finally:
        for each in (process, *family):
            with suppress(psutil.NoSuchProcess):
                each.kill()  # psutil checks that the pid is still that process's
        process.wait()

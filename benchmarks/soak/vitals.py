"""What the idle server holds after each round, and whether any of it grows."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

GROWTH_MB = 8.0
"""Allocators settle slowly. Over a full run this still shows a leak of about 10 kB a request."""

WARM_UP = 300
"""Requests that a process answers before its memory counts."""


def held_megabytes(pid: int) -> float:
    """Allocated memory, without mapped files. The kernel drops their idle pages at will, which would hide a leak."""
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(map(int, re.findall(r"^(?:RssAnon|VmSwap):\s+(\d+) kB", status, re.MULTILINE))) / 1024


@dataclass(frozen=True)
class Usage:
    """Of one process."""

    role: str
    pid: int
    megabytes: float
    threads: int
    descriptors: int

    @classmethod
    def of(cls, role: str, process: psutil.Process, pipes: int = 0) -> "Usage":
        """`pipes` are descriptors that do not count."""
        megabytes = held_megabytes(process.pid)
        return cls(role, process.pid, megabytes, process.num_threads(), process.num_fds() - pipes)


@dataclass(frozen=True)
class Sample:
    requests: int  # so far
    server: Usage
    engine: Usage
    pages_used: int
    open_requests: int
    preemptions: int  # since this engine started
    renderers: tuple[Usage, ...] = ()  # of chat templates, which start as they are needed

    @property
    def usages(self) -> tuple[Usage, ...]:
        return self.server, self.engine, *self.renderers


def life(samples: Sequence[Sample], pid: int, after: int = 0) -> list[Usage]:
    """A process's samples, from so many requests after its first."""
    found = [(sample.requests, usage) for sample in samples for usage in sample.usages if usage.pid == pid]
    return [usage for requests, usage in found if requests - found[0][0] >= after]


def leaks(samples: Sequence[Sample], clients: int) -> Iterator[str]:
    for sample in samples:
        if sample.pages_used or sample.open_requests:
            held = f"{sample.pages_used} pages and {sample.open_requests} requests"
            yield f"After {sample.requests} requests, the idle engine still held {held}."
    for last in samples[-1].usages:
        first, warm = life(samples, last.pid)[0], next(iter(life(samples, last.pid, WARM_UP)), last)
        if last.descriptors > first.descriptors:
            yield f"The {last.role}'s descriptors grew from {first.descriptors} to {last.descriptors}."
        # The server's pool of threads grows and shrinks, by up to one for each client.
        if last.threads > warm.threads + clients * (last.role == "server"):
            yield f"The {last.role}'s threads grew from {warm.threads} to {last.threads}."
        if last.megabytes > warm.megabytes + GROWTH_MB:
            yield f"The {last.role}'s memory grew from {warm.megabytes:.1f} to {last.megabytes:.1f} MB."

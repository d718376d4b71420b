"""The one way to start a Python child process, and what the child does first.

A child runs a module of this package on its parent's import path. Its `channel`, if it has one, is the descriptor of
a socket to the parent, which it inherits and finds in its first argument.
"""

import asyncio
import logging
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from kodkod.terminal import guard_output

_ROOT = str(Path(__file__).absolute().parents[2])
_STDERR = 2


def spawn(module: str, *arguments: object, channel: int | None = None, **options: Any) -> subprocess.Popen[bytes]:
    """Start `python -m module`. The options are those of `Popen`."""
    command, options = _invocation(module, arguments, channel, options)
    return subprocess.Popen(command, **options)


async def spawn_async(
    module: str, *arguments: object, channel: int | None = None, **options: Any
) -> asyncio.subprocess.Process:
    """`spawn` for a child that the event loop waits on."""
    command, options = _invocation(module, arguments, channel, options)
    return await asyncio.create_subprocess_exec(*command, **options)


def _invocation(
    module: str, arguments: tuple[object, ...], channel: int | None, options: dict[str, Any]
) -> tuple[list[str], dict[str, Any]]:
    # The empty entry of `python -c` or a notebook follows the working directory, which may no longer be the checkout
    # that it found, and may now hold other modules.
    entries = [os.path.abspath(entry) for entry in sys.path if entry]
    path = os.pathsep.join(entries if _ROOT in entries else [_ROOT, *entries])
    options["env"] = {**options.get("env", os.environ), "PYTHONPATH": path}
    if channel is not None:
        arguments = channel, *arguments
        options = {"stdin": subprocess.DEVNULL, "stdout": _STDERR, "pass_fds": [channel], **options}
    return [sys.executable, "-P", "-m", module, *map(str, arguments)], options


def describe_exit(subject: str, status: int, smaller: str, when: str = "") -> str:
    """Why a child that holds a model has ended. `smaller` names what would take less memory."""
    if status == -signal.SIGKILL:
        return (
            f"{subject} was killed{when}, most likely because the machine ran out of memory. "
            f"Close other programs, or use {smaller}."
        )
    how = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
    return f"{subject} ended{when} with {how}. Its last output, if any, is in the log."


def inherited_channel(ignored: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM)) -> int:
    """In a child: the descriptor of its channel. From here on, the parent decides when the child ends."""
    for number in ignored:  # a terminal or systemd signals every process, but the server may want to drain
        signal.signal(number, signal.SIG_IGN)
    channel = int(sys.argv[1])
    os.set_inheritable(channel, False)  # a compiler that outlives this process must not keep the socket open
    return channel


def forward_log(send: Callable[[logging.LogRecord, str], None], level: int = logging.NOTSET) -> None:
    """In a child: give `send` each log record and warning, with its formatted text."""

    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            try:
                send(record, self.format(record))
            except Exception:
                self.handleError(record)

    guard_output()
    logging.getLogger().addHandler(Forwarder(level))
    logging.captureWarnings(True)


def limit_memory(size: int) -> None:
    """In a child: allow `size` bytes beyond what is mapped. A preloaded allocator or agent may have reserved a lot."""
    with suppress(OSError):
        size += int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
    with suppress(ValueError):  # a lower limit holds already
        resource.setrlimit(resource.RLIMIT_AS, (size, size))


def limit_cpu_time(seconds: float) -> None:
    """In a child: die of SIGPROF after so much more CPU time, even within a call to C. 0 lifts the limit."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, seconds)

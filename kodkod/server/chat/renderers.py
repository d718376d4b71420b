"""The processes that render chat templates. Each starts when it is first needed, and ends with this one."""

import atexit
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from queue import LifoQueue
from typing import Any

from kodkod import limits
from kodkod.errors import KodkodError
from kodkod.server.chat import sandbox

_PROCESSES = 4
_ADVICE = f"Send a shorter conversation. If it is short, the template is at fault. {sandbox.REPLACE_IT}"


class TooCostly(KodkodError):
    """A template was stopped. Unlike a refusal, it is no reason to try the messages in another order."""


def render(source: str, context: Mapping[str, Any]) -> str:
    """Threads may call this at once."""
    try:
        order = pickle.dumps((source, context), pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, RecursionError, TypeError) as error:
        raise KodkodError(f"The messages must be plain data, and not nested deeply: {error}") from error
    idle = _renderers(os.getpid())
    renderer = idle.get()
    try:
        answer = renderer.ask(order)
    finally:
        idle.put(renderer)
    kind, text = answer[:1], answer[1:].decode(errors="surrogatepass")
    if kind == sandbox.TOO_LARGE:
        raise TooCostly(f"The chat template took too much memory, or wrote too much text. {_ADVICE}")
    if kind == sandbox.FAULT:
        raise KodkodError(text)
    return text


class _Renderer:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, order: bytes) -> bytes:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = _start()
        process = self._process
        assert process.stdin and process.stdout
        try:
            sandbox.write_frame(process.stdin, order)
            return sandbox.read_frame(process.stdout)
        except (EOFError, BrokenPipeError):
            status = process.wait()
        except BaseException:  # such as Ctrl-C, after which the next order would get this one's answer
            self.stop()
            raise
        how = f"ran for over {limits.TEMPLATE_SECONDS:g} seconds" if status == -signal.SIGPROF else "ended its process"
        raise TooCostly(f"The chat template {how}. {_ADVICE}")

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(BrokenPipeError), process:
                process.kill()


@cache
def _renderers(owner: int) -> LifoQueue[_Renderer]:
    """Those of the process `owner`, since a fork must not share its pipes. The latest to be used comes first."""
    idle = LifoQueue[_Renderer]()
    for _ in range(_PROCESSES):
        idle.put(renderer := _Renderer())
        atexit.register(renderer.stop)
    return idle


def _start() -> subprocess.Popen[bytes]:
    """On this process's import path, and in a session that the terminal's Ctrl-C does not reach."""
    bounds = (str(limits.TEMPLATE_MEMORY), str(limits.TEMPLATE_SECONDS))
    return subprocess.Popen(
        (sys.executable, "-P", "-m", sandbox.__name__, *bounds),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,
    )

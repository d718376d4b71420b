"""The processes that render chat templates. Each starts when it is first needed, and ends with this one."""

import atexit
import io
import os
import pickle
import signal
import subprocess
import threading
from collections.abc import Mapping
from functools import cache
from numbers import Integral, Real
from queue import LifoQueue
from typing import Any

from kodkod.chat import sandbox
from kodkod.chat.messages import Arguments
from kodkod.errors import KodkodError
from kodkod.ipc.blocking import BlockingChild
from kodkod.protocol import limits

_PROCESSES = 4


class TemplateRefused(KodkodError):
    """A template would not or could not render what it was given."""


class TooCostly(KodkodError):
    """A template was stopped. Unlike a refusal, it is no reason to try the messages in another order."""

    def __init__(self, excess: str) -> None:
        advice = f"Send a shorter conversation. If it is short, the template is at fault. {sandbox.REPLACE_IT}"
        super().__init__(f"The chat template {excess}. {advice}")


class RendererLost(KodkodError):
    """A process died, stalled or did not start, through no fault of the template or of the messages."""

    def __init__(self, fate: str) -> None:
        super().__init__(f"The process that renders the chat template {fate}. Send the request again, for a new one.")


def render(source: str, context: Mapping[str, Any]) -> str:
    """Render a template in a sandboxed process. Threads may call this at once."""
    order = io.BytesIO()
    try:
        _PlainPickler(order, pickle.HIGHEST_PROTOCOL).dump((source, context))
    except RecursionError as error:
        raise KodkodError("The messages are nested too deeply. Flatten them.") from error
    idle = _renderers(os.getpid())
    renderer = idle.get()
    try:
        answer = renderer.ask(order.getvalue())
    finally:
        idle.put(renderer)
    kind, text = answer[:1], answer[1:].decode(errors="surrogatepass")
    if kind == sandbox.TOO_LARGE:
        raise TooCostly("took too much memory, or wrote too much text")
    if kind == sandbox.FAULT:
        raise TemplateRefused(text)
    return text


class _PlainPickler(pickle.Pickler):
    """Pickles plain data only. The Python API may be given classes that no renderer can import, such as an enum."""

    def reducer_override(self, value: object) -> Any:
        """Reduce a value to a built-in type. Pickle asks about everything but instances of those exact types."""
        if any(value is kind for kind in (Arguments, dict, list, str, int, float)):
            return NotImplemented
        if isinstance(value, Mapping):
            return Arguments if isinstance(value, Arguments) else dict, (dict(value),)
        if isinstance(value, str):
            return str, (str.__str__(value),)  # an enum's own would give its name
        if isinstance(value, list | tuple):
            return list, (list(value),)
        if isinstance(value, Real):
            return (int, (int(value),)) if isinstance(value, Integral) else (float, (float(value),))
        return str, (str(value),)


class _Renderer:
    def __init__(self) -> None:
        self._child: BlockingChild | None = None

    def ask(self, order: bytes) -> bytes:
        if self._child is None or self._child.process.poll() is not None:
            self.stop()
            arguments = sandbox.__name__, limits.TEMPLATE_MEMORY, limits.TEMPLATE_SECONDS
            try:  # in a session that the terminal's Ctrl-C does not reach
                self._child = BlockingChild(*arguments, stdout=subprocess.DEVNULL, start_new_session=True)
            except OSError as error:
                raise RendererLost(f"could not start ({error.strerror})") from error
        child, overdue = self._child, threading.Event()

        def give_up() -> None:
            overdue.set()
            child.process.kill()  # which ends the writing and the reading, too

        # A process that is stopped or starved uses no CPU time, so its own timer never ends it.
        patience = limits.TEMPLATE_SECONDS + limits.TEMPLATE_GRACE
        deadline = threading.Timer(patience, give_up)
        deadline.daemon = True
        try:
            deadline.start()
            child.connection.send_bytes(order)
            return child.connection.recv_bytes()
        except (EOFError, OSError):
            status = child.exit_status()
            self.stop()
        except BaseException:  # such as Ctrl-C, after which the next order would get this one's answer
            self.stop()
            raise
        finally:
            deadline.cancel()
        if status == -signal.SIGPROF:
            raise TooCostly(f"ran for over {limits.TEMPLATE_SECONDS:g} seconds")
        raise RendererLost(f"gave no answer in {patience:g} seconds" if overdue.is_set() else f"ended with {status=}")

    def stop(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.close()


@cache
def _renderers(owner: int) -> LifoQueue[_Renderer]:
    """The idle renderers of the process `owner`, latest used first. A fork must not share its parent's."""
    idle = LifoQueue[_Renderer]()
    for _ in range(_PROCESSES):
        idle.put(renderer := _Renderer())
        atexit.register(renderer.stop)
    return idle

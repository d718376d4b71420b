"""A worker's signs of life, and its end when the engine has work but makes no progress.

The server notices a worker that has frozen, because the beats stop. A step that never returns, or steps that compute
nothing, leave this thread running, so it notices those.
"""

import logging
import sys
import threading
import time
import traceback
from typing import NoReturn

from kodkod.engine.parallel.channel import TICK
from kodkod.ipc.child import Link
from kodkod.ipc.messages import Beat
from kodkod.protocol.limits import LOADING_PATIENCE
from kodkod.protocol.types import EngineStats, LoadOptions

logger = logging.getLogger(__name__)

_PATIENCE = 120
_CPU_PATIENCE = 1800  # one chunk of a long prompt can take a CPU many minutes


class Heartbeat:
    """Sends beats and times steps; the server times loads and changes of adapters. Call it from the main thread."""

    def __init__(self, link: Link, options: LoadOptions) -> None:
        self._link, self._options = link, options
        self._load: EngineStats | None = None
        self._marks = 0
        self._timed = False
        self._limit = _limit(options, _PATIENCE)
        self._silence: float = max(options.tensor_parallel_timeout, LOADING_PATIENCE)
        self._thread = threading.Thread(target=self._run, daemon=True)
        if options.tensor_parallel:  # rank 0 watches the other ranks as they load, so the server must watch rank 0
            self._thread.start()

    def loaded(self, load: EngineStats, on_cpu: bool) -> None:
        options = self._options
        self._load = load
        self._silence = options.tensor_parallel_timeout if options.tensor_parallel else self._limit
        if on_cpu:
            self._limit = _limit(options, _CPU_PATIENCE)
        self._beat()
        if not self._thread.is_alive():
            self._thread.start()

    def rest(self, load: EngineStats) -> None:
        """Stop timing, until the next `work`."""
        self._load, self._timed = load, False
        self._marks += 1

    def work(self, load: EngineStats) -> None:
        self._load, self._timed = load, True

    def progress(self) -> None:
        self._marks += 1

    def _beat(self) -> None:
        key = "tensor_parallel_timeout" if self._options.tensor_parallel else "stall_timeout"
        self._link.send(Beat(self._silence, key, self._load))

    def _run(self) -> NoReturn:
        seen, stuck = self._marks, 0.0
        while stuck < self._limit:  # counted in ticks, so that a pause of the whole process is not a stall
            self._beat()
            time.sleep(TICK)
            stuck = stuck + TICK if self._timed and self._marks == seen else 0
            seen = self._marks
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        logger.error("The engine is stuck here:\n%s", "".join(traceback.format_stack(frame)).rstrip())
        self._link.die(
            f"The engine has stalled, and made no progress for {self._limit:g} seconds. "
            "If the machine is only slow, raise stall_timeout or lower chunk_size."
        )


def _limit(options: LoadOptions, usual: float) -> float:
    """The seconds that make a stall. By default the ranks' own watch comes first, since that names the rank."""
    return options.stall_timeout or max(usual, 2 * options.tensor_parallel_timeout if options.tensor_parallel else 0)

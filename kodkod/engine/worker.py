"""The process that runs the engine. `EngineClient` starts it with the number of an inherited socket.

The main thread loads the model and steps it. One thread reads commands and another writes the reports that the socket
has no room for, so a step never waits for the client, and the process ends as soon as the socket closes, even in the
middle of a load.
"""

import contextlib
import gc
import logging
import os
import pickle
import select
import signal
import socket
import sys
import threading
from queue import SimpleQueue
from typing import TYPE_CHECKING, NoReturn

from kodkod.engine import wire
from kodkod.engine.folder import check_folder
from kodkod.engine.tokenizer import Tokenizer
from kodkod.engine.types import LoadOptions
from kodkod.errors import KodkodError

if TYPE_CHECKING:
    from kodkod.engine.core import Engine

logger = logging.getLogger("kodkod.engine.worker")


class Link:
    """The worker's end of the socket."""

    def __init__(self, channel: socket.socket) -> None:
        self.commands: SimpleQueue[wire.Command] = SimpleQueue()
        self._frames: SimpleQueue[bytes | None] = SimpleQueue()
        self._channel = channel
        self._backlog = 0  # frames that the writer has not finished
        self._lock = threading.RLock()  # any thread may log, and so may a finalizer
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, report: wire.Report) -> None:
        """Never blocks. Only what the socket cannot take goes to the writer, since waking it costs GIL handovers."""
        frame = wire.frame(report)
        with self._lock:
            if not self._backlog:
                with contextlib.suppress(BlockingIOError, ConnectionError):
                    frame = frame[self._channel.send(frame, socket.MSG_DONTWAIT) :]
            if frame:
                self._backlog += 1
                self._frames.put(frame)

    def die(self, message: str) -> NoReturn:
        """Exit without running destructors, which can hang on a broken CUDA context."""
        self.send(wire.Fatal(message))
        self._frames.put(None)
        self._writer.join()
        os._exit(1)

    def _read(self) -> None:
        try:
            while True:
                (size,) = wire.HEADER.unpack(self._receive(wire.HEADER.size))
                self.commands.put(pickle.loads(self._receive(size)))
        finally:
            os._exit(0)

    def _receive(self, size: int) -> bytearray:
        # Linux wakes a thread that waits in recv whenever the client reads a report, but not one that waits in poll.
        poll, data = select.poll(), bytearray()
        poll.register(self._channel, select.POLLIN)
        while len(data) < size:
            poll.poll()
            if not (part := self._channel.recv(size - len(data))):
                raise EOFError
            data += part
        return data

    def _write(self) -> None:
        with contextlib.suppress(ConnectionError):  # the reader sees it too, and exits
            while (frame := self._frames.get()) is not None:
                self._channel.sendall(frame)
                with self._lock:
                    self._backlog -= 1


class _Forwarder(logging.Handler):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._link.send(wire.Log(record.name, record.levelno, self.format(record)))
        except Exception:
            self.handleError(record)


def _check_room(question: wire.CheckRoom) -> NoReturn:
    from kodkod.engine.devices import check_room

    logging.disable(logging.WARNING)  # the load that follows gives the same warnings
    check_room(question.options, question.weight_bytes)
    os._exit(0)


def _load(options: LoadOptions, link: Link) -> "Engine":
    check_folder(options.folder)
    tokenizer = Tokenizer(options.folder)
    # Importing torch takes seconds, so it comes after the checks, and after the link can report its failure.
    from kodkod.engine.core import Engine
    from kodkod.engine.loader import load_model

    model = load_model(options, lambda done, total: link.send(wire.Progress(done, total)))
    engine = Engine(model, tokenizer, options)
    # Full collections would otherwise walk every object of torch and the model in the middle of a step.
    gc.collect()
    gc.freeze()
    link.send(model.info)
    return engine


def _serve(engine: "Engine", link: Link) -> NoReturn:
    while True:
        while not (engine.busy and link.commands.empty()):
            match link.commands.get():
                case wire.Submit(requests):
                    for request in requests:
                        engine.submit(request)
                case wire.Cancel(ids):
                    for request_id in ids:
                        engine.cancel(request_id)
                case wire.AskStats():
                    link.send(engine.stats())
        if events := engine.step():
            link.send(wire.Stepped(events))


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)  # a compiler that outlives this process must not keep the socket open
    link = Link(channel)
    first = link.commands.get()
    logging.getLogger().addHandler(_Forwarder(link))
    logging.captureWarnings(True)
    try:
        if isinstance(first, wire.CheckRoom):
            _check_room(first)
        assert isinstance(first, wire.Load)
        logging.getLogger("kodkod").setLevel(first.log_level)
        _serve(_load(first.options, link), link)
    except KodkodError as error:
        link.die(str(error))
    except Exception as error:
        logger.exception("The engine stopped")
        link.die(f"The engine stopped on an unexpected error: {type(error).__name__}: {error}")


if __name__ == "__main__":
    main()

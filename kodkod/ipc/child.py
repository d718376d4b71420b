"""A worker process's end of the socket that it inherits. `parent.py` is the other end.

One thread reads commands and another writes the reports that the socket has no room for, so the main thread never
waits for the client, and the process ends as soon as the socket closes, even in the middle of a load.
"""

import contextlib
import logging
import os
import pickle
import select
import socket
import sys
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NoReturn

from kodkod.ipc import messages
from kodkod.ipc.spawn import forward_log, inherited_channel

_ALIVE_SECONDS = 0.5


class Link:
    """The worker's end of the socket."""

    def __init__(self, channel: socket.socket) -> None:
        self.commands: SimpleQueue[Any] = SimpleQueue()
        self.before_exit: list[Callable[[], None]] = []  # run on the reader's thread once the socket closes
        self._frames: SimpleQueue[bytes | None] = SimpleQueue()
        self._channel = channel
        self._backlog = 0  # frames that the writer has not finished
        self._lock = threading.RLock()  # any thread may log, and so may a finalizer
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, report: object) -> None:
        """Send without blocking. The writer gets only what the socket cannot take: waking it costs GIL handovers."""
        frame = messages.frame(report)
        with self._lock:
            if not self._backlog:
                with contextlib.suppress(BlockingIOError, ConnectionError):
                    frame = frame[self._channel.send(frame, socket.MSG_DONTWAIT) :]
            if frame:
                self._backlog += 1
                self._frames.put(frame)

    def die(self, message: str, *, out_of_memory: bool = False) -> NoReturn:
        """Exit without running destructors, which can hang on a broken CUDA context."""
        self.send(messages.Fatal(message, out_of_memory))
        self._frames.put(None)
        self._writer.join()
        os._exit(1)

    def _read(self) -> None:
        try:
            while True:
                (size,) = messages.HEADER.unpack(self._receive(messages.HEADER.size))
                self.commands.put(pickle.loads(self._receive(size)))
        finally:
            for action in self.before_exit:
                with contextlib.suppress(Exception):
                    action()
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


def _show_life(link: Link) -> NoReturn:
    while True:
        time.sleep(_ALIVE_SECONDS)
        link.send(messages.Alive())


def link_to_parent() -> Link:
    """Take over the inherited socket, and send the log through it, from the level that the second argument gives."""
    link = Link(socket.socket(fileno=inherited_channel()))
    threading.Thread(target=_show_life, args=[link], daemon=True).start()
    logging.getLogger("kodkod").setLevel(int(sys.argv[2]))
    forward_log(lambda record, text: link.send(messages.Log(record.name, record.levelno, text)))
    return link

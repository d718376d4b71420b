"""One end of the socket between rank 0 and another rank. It notices when the other end is gone or silent."""

import contextlib
import select
import socket
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from kodkod.engine.parallel import messages
from kodkod.engine.parallel.messages import End, RankBeat, RankLog, RankMessage
from kodkod.protocol.limits import LOADING_PATIENCE

TICK = 0.25
"""Seconds between signs of life. Waits are counted in these, so a machine that was suspended blames nobody."""


class Silence(Exception):
    """The other end is connected, but has sent nothing for too long."""


def read_message(
    link: socket.socket, patience: Callable[[], float], longest: int = messages.LONGEST_INPUTS
) -> RankMessage:
    """The next message. Raises Silence, ValueError for anything else, and EOFError or OSError on a closed socket."""
    text, inputs = messages.HEADER.unpack(_read(link, messages.HEADER.size, patience))
    if text > messages.LONGEST_TEXT or inputs > longest:
        raise ValueError("it is no message of kodkod")
    return messages.decode(_read(link, text, patience), _read(link, inputs, patience))


def _read(link: socket.socket, size: int, patience: Callable[[], float]) -> bytes:
    poll, data, waited = select.poll(), bytearray(), 0.0
    poll.register(link, select.POLLIN)
    while len(data) < size:
        if not poll.poll(1000 * TICK):
            if (waited := waited + TICK) >= patience():
                raise Silence
        elif part := link.recv(min(size - len(data), 1 << 20)):
            data += part
        else:
            raise EOFError
    return bytes(data)


class Channel:
    """Sends and receives a rank's messages. Another thread calls `on_end` once, with the last one or the fault."""

    def __init__(
        self, link: socket.socket, on_log: Callable[[str], None], on_end: Callable[[End | Exception], None]
    ) -> None:
        self.patience = LOADING_PATIENCE
        self._link, self._on_log, self._on_end = link, on_log, on_end
        self._inbox: SimpleQueue[RankMessage | None] = SimpleQueue()
        self._sending = threading.RLock()
        self._open = True
        link.setblocking(True)
        if link.family != socket.AF_UNIX:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def start(self) -> None:
        for work in (self._listen, self._beat):
            threading.Thread(target=work, daemon=True).start()

    def send(self, message: RankMessage) -> None:
        """Send a message. A closed socket is no error here, since the listener reports it."""
        with self._sending, contextlib.suppress(OSError):
            self._link.sendall(messages.encode(message))

    def receive(self) -> RankMessage | None:
        """The next message, or None once the channel has ended."""
        if (message := self._inbox.get()) is None:
            self._inbox.put(None)
        return message

    def close(self, last: End | None = None) -> None:
        """End the channel, without waiting for the other end, which may have stalled."""
        self._open = False
        if last is not None and self._sending.acquire(timeout=TICK):
            with contextlib.suppress(OSError):
                self._link.send(messages.encode(last), socket.MSG_DONTWAIT)
            self._sending.release()
        with contextlib.suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)

    def _listen(self) -> None:
        outcome: End | Exception
        try:
            while not isinstance(message := read_message(self._link, lambda: self.patience), End):
                if isinstance(message, RankLog):
                    self._on_log(message.text)
                elif not isinstance(message, RankBeat):
                    self._inbox.put(message)
            outcome = message
        except Exception as error:
            outcome = error
        try:
            self._on_end(outcome)
        finally:
            self.close()
            with self._sending:
                self._link.close()
            self._inbox.put(None)

    def _beat(self) -> None:
        while self._open:
            self.send(RankBeat())
            time.sleep(TICK)

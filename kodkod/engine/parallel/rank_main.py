"""The process of a rank after the first. It is started with an inherited socket to rank 0 and its `RankConfig`."""

import json
import logging
import os
import socket
import sys
import time
from typing import NoReturn

from kodkod.engine.parallel import messages
from kodkod.engine.parallel.channel import Channel, Silence
from kodkod.engine.parallel.launch import RankConfig
from kodkod.errors import KodkodError, OutOfMemory
from kodkod.ipc.spawn import forward_log, inherited_channel
from kodkod.terminal import tell
from kodkod.version import __version__

_PEER_SECONDS = 1.0


def _leave(config: RankConfig, cause: str, status: int) -> NoReturn:
    """Exit without running destructors, which can hang on a broken CUDA context or process group."""
    if config.remote:
        tell(f"kodkod: {cause}")
    os._exit(status)


def _ended(config: RankConfig, outcome: messages.End | Exception) -> NoReturn:
    if isinstance(outcome, messages.End):
        _leave(config, f"The server ended the group: {outcome.cause}", 0)
    _leave(config, "The server has stalled." if isinstance(outcome, Silence) else "The server is gone.", 0)


def main() -> NoReturn:
    link = socket.socket(fileno=inherited_channel())
    config = RankConfig(**json.loads(sys.argv[2]))
    channel = Channel(link, lambda _: None, lambda outcome: _ended(config, outcome))
    channel.send(messages.Hello(__version__))
    channel.start()
    forward_log(lambda _, text: channel.send(messages.RankLog(text[-10_000:])), logging.WARNING)
    try:
        from kodkod.engine.parallel.follower import follow  # takes seconds, in which rank 0 may already be gone

        follow(config, channel)
    except KodkodError as error:
        last = messages.End(str(error), isinstance(error, OutOfMemory))
    except Exception as error:
        time.sleep(_PEER_SECONDS)  # a collective fails too when another rank does, and that one's cause comes first
        logging.getLogger(__name__).exception("An unexpected error")
        last = messages.End(f"{type(error).__name__}: {error}"[:10_000])
    channel.send(last)
    _leave(config, last.cause, 1)


if __name__ == "__main__":
    main()

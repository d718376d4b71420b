"""A child process that answers one message at a time, for a parent that may block."""

import subprocess
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from kodkod.ipc.spawn import spawn

_EXIT_SECONDS = 5


class BlockingChild:
    """Takes the arguments of `spawn`. The child's end of `connection` is `Connection(inherited_channel())`."""

    def __init__(self, module: str, *arguments: object, **options: Any) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self.process = spawn(module, *arguments, channel=theirs.fileno(), **options)

    def exit_status(self) -> int | None:
        """None if the child does not end soon. One inside a wedged driver cannot even be killed."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)
        return self.process.returncode

    def close(self) -> None:
        self.process.kill()
        self.exit_status()
        self.connection.close()

"""The image's health check: asks /health of the container's server, and exits with 1 unless that answers 200.

The address is read from the server's own socket, since a flag, a variable or either config file may have set it.
"""

import http.client
import os
import socket
import struct
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

_TIMEOUT = 10
_LISTENING = "0A"
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def check(processes: Iterable[Path]) -> tuple[bool, str]:
    """Whether the server among these folders of /proc is healthy, and what it said."""
    for process in processes:
        with suppress(OSError):  # it has ended, or is another user's
            if _serves(process) and (address := next(_addresses(process), None)):
                return _ask(*address)
    return False, "No 'kodkod serve' is listening."


def _serves(process: Path) -> bool:
    """The ports of ranks and of `kodkod join` do not speak HTTP, and must be left alone."""
    words = process.joinpath("cmdline").read_text(errors="replace").split("\0")
    return any(
        os.path.basename(word) == "kodkod" and (following == "serve" or following.startswith("--"))
        for word, following in pairwise(words)
    )


def _addresses(process: Path) -> Iterator[tuple[str, int]]:
    held = set()
    for descriptor in process.joinpath("fd").iterdir():
        with suppress(FileNotFoundError):  # a connection that has just closed
            held.add(os.readlink(descriptor))
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        for row in map(str.split, process.joinpath("net", table).read_text().splitlines()[1:]):
            if row[3] == _LISTENING and f"socket:[{row[9]}]" in held:
                digits, port = row[1].split(":")  # the address is in 32-bit words of the machine's byte order
                packed = b"".join(struct.pack("=I", int(digits[at : at + 8], 16)) for at in range(0, len(digits), 8))
                host = socket.inet_ntop(family, packed)
                yield _LOOPBACK.get(host, host), int(port, 16)


def _ask(host: str, port: int) -> tuple[bool, str]:
    connection = http.client.HTTPConnection(host, port, timeout=_TIMEOUT)  # unlike urllib, it ignores http_proxy
    try:
        connection.request("GET", "/health")
        reply = connection.getresponse()
        return reply.status == 200, f"{reply.status} {reply.read().decode(errors='replace')}"
    except (OSError, http.client.HTTPException) as error:
        return False, f"Port {port} does not answer: {error}"
    finally:
        connection.close()


if __name__ == "__main__":
    healthy, said = check(Path("/proc").glob("[0-9]*"))
    print(said)
    sys.exit(0 if healthy else 1)

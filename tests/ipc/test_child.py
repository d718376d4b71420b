"""The worker's end of the socket. It runs in a process of its own, since it exits when the socket closes."""

import pickle
import select
import socket
import subprocess
import sys
from pathlib import Path

from kodkod.ipc import messages as wire

ECHO = """
import socket, sys
from kodkod.ipc.child import Link

link = Link(socket.socket(fileno=int(sys.argv[1])))
while True:
    link.send(link.commands.get())
    print(flush=True)
"""


def test_reports_keep_their_order_and_never_wait_for_a_client_that_is_not_reading():
    messages = [wire.Fatal(str(index) * size) for index, size in enumerate([1, 3_000_000, 1, 300_000, 1])]
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-c", ECHO, str(theirs.fileno())]
    with theirs:
        worker = subprocess.Popen(
            command, cwd=Path(__file__).parents[2], pass_fds=[theirs.fileno()], stdout=subprocess.PIPE
        )
    ours.settimeout(120)
    with worker, ours, ours.makefile("rb") as reports:
        for _ in range(3):  # the backlog builds up and drains each time
            for message in messages:
                ours.sendall(wire.frame(message))
                assert select.select([worker.stdout], [], [], 120)[0] and worker.stdout.readline()
            for message in messages:
                (size,) = wire.HEADER.unpack(reports.read(wire.HEADER.size))
                assert pickle.loads(reports.read(size)) == message
    assert worker.returncode == 0

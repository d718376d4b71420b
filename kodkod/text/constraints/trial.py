"""The process that compiles constraints on trial. `kodkod/server/hosting/constraint_trials.py` is its other end.

A few characters can cost any amount of time and memory, inside calls that no thread can interrupt. So each constraint
is compiled in a fork of this process, which the kernel bounds and which leaves nothing behind. The forks share the
index of the vocabulary, which takes far longer to build than most constraints.
"""

import os
import pickle
import resource
import select
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial

from kodkod.errors import KodkodError
from kodkod.ipc.spawn import inherited_channel, limit_cpu_time, limit_memory
from kodkod.protocol.types import Constraint
from kodkod.text.constraints.compiler import LABELS, Compiler, Spellings, stack_size

# A verdict is one of these, UTF-8 text and `END`. Without its end, the trial was lost through no fault of its own.
TRANSLATION, FAULT, END = b"T", b"F", b"\xff"

_LONGEST_SPELLING = 64


def main() -> None:
    """The input is pickled `Spellings`. The argument is a socket that brings two descriptors for each trial: the
    verdict's socket, and a file with the pickled constraint, its CPU seconds and its bytes of memory."""
    channel = inherited_channel()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # no zombies
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    spellings: Spellings = pickle.load(sys.stdin.buffer)
    ids = {text: token for token, text in enumerate(spellings.tokens) if token not in spellings.ends}
    compiler = Compiler(spellings, partial(_spell, ids))
    with socket.socket(fileno=channel) as orders:
        while descriptors := socket.recv_fds(orders, 1, 2)[1]:
            _fork(partial(_supervise, compiler, *descriptors))
            for descriptor in descriptors:
                os.close(descriptor)


def _spell(ids: dict[bytes, int], text: bytes) -> list[int]:
    """The longest tokens first. A trial needs some spelling, and not the tokenizer's own."""
    tokens: list[int] = []
    while length := next((at for at in range(min(len(text), _LONGEST_SPELLING), 0, -1) if text[:at] in ids), 0):
        tokens.append(ids[text[:length]])
        text = text[length:]
    return tokens


def _fork(work: Callable[[], None]) -> int:
    if not (child := os.fork()):
        try:
            work()
        finally:
            os._exit(0)
    return child


def _supervise(compiler: Compiler, verdict: int, order: int) -> None:
    """Run one trial. End it if the server closes the verdict's socket, and explain it if the kernel ends it."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with open(order, "rb") as file:
        constraint, seconds, memory = pickle.load(file)
    over, running = os.pipe()
    child = _fork(partial(_try, compiler, constraint, seconds, memory, verdict))
    os.close(running)
    if verdict in select.select([verdict, over], [], [])[0]:
        os.kill(child, signal.SIGKILL)
    excess = {
        -signal.SIGPROF: f"{seconds:g} seconds",
        -signal.SIGABRT: f"{memory >> 20} MB of memory",  # as Rust ends when it gets none
        -signal.SIGSEGV: f"{memory >> 20} MB of memory",
    }.get(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    if excess:
        _send(verdict, FAULT, f"The {LABELS[constraint.kind]} takes over {excess} to compile. Simplify it.")


def _try(compiler: Compiler, constraint: Constraint, seconds: float, memory: int, verdict: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # Rust's last words are no news for the log
    limit_memory(stack_size(constraint) + memory)
    limit_cpu_time(seconds)
    try:
        kind, text = TRANSLATION, compiler.compile(constraint)[0]
    except KodkodError as error:
        kind, text = FAULT, str(error)
    except MemoryError:
        os.abort()
    limit_cpu_time(0)
    _send(verdict, kind, text)


def _send(verdict: int, kind: bytes, text: str) -> None:
    with open(verdict, "wb") as file:
        file.write(kind + text.encode(errors="replace") + END)


if __name__ == "__main__":
    main()

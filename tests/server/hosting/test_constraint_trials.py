"""A constraint is compiled in a process of its own, within limits, and holds up no one else."""

import os
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.server.embedded import embedded  # isort: split

from kodkod.protocol import limits
from tests.server.reciting import Reciter, base_vocabulary
from tests.server.running import PATIENCE

ENDLESS = "((a{1000}){1000}){1000}"


@pytest.fixture
def process(reciter):
    """The id of the server's process for trials. Servers of other tests may have left theirs to the collector."""
    assert ask(reciter, regex_pattern="ok").status_code == 200
    return max(children({os.getpid()}), key=started)


def started(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    with embedded() as server:
        reciter = Reciter(server, base_vocabulary(tmp_path_factory.mktemp("vocabulary")))
        reciter.load(None, "ok")
        yield reciter


def ask(reciter, **fields):
    return reciter.server.http.post("/v1/completions", json={"prompt": "a", "temperature": 0, **fields})


def children(parents):
    """Those that compile constraints."""
    found = set()
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parent = int((folder / "stat").read_text().rpartition(")")[2].split()[1])
            if parent in parents and b"constraints.trial" in (folder / "cmdline").read_bytes():
                found.add(int(folder.name))
    return found


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [("GRAMMAR_SECONDS", 0.05, "over 0.05 seconds"), ("GRAMMAR_MEMORY", 16 * limits.MB, "over 16 MB of memory")],
)
def test_a_constraint_past_a_limit_is_refused_and_leaves_nothing(reciter, process, monkeypatch, limit, value, words):
    monkeypatch.setattr(limits, limit, value)
    before = len(reciter.requests)
    error = ask(reciter, regex_pattern=ENDLESS, stream=True).json()["error"]
    assert words in error["message"] and (error["param"], error["code"]) == ("regex_pattern", "invalid_constraint")
    assert len(reciter.requests) == before
    until(lambda: not children({process}))
    monkeypatch.undo()
    assert ask(reciter, regex_pattern=f"ok|{value}").json()["choices"][0]["text"] == "ok"


def test_trials_hold_up_no_other_request_and_end_when_their_clients_leave(reciter, process):
    os.kill(process, signal.SIGSTOP)  # so that every trial waits, however quick the machine is
    body = f'{{"prompt": "a", "regex_pattern": "{ENDLESS}"}}'
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    url = reciter.server.http.base_url
    clients = [socket.create_connection((url.host, url.port)) for _ in range(12)]
    try:
        for client in clients:
            client.sendall((head + body).encode())
        assert ask(reciter).status_code == ask(reciter, regex_pattern="ok").status_code == 200
    finally:
        os.kill(process, signal.SIGCONT)
    for fork in until(lambda: children(children({process}))):
        os.kill(fork, signal.SIGSTOP)  # it would never end by itself
    for client in clients:
        client.close()
    until(lambda: not children({process}))
    assert ask(reciter, regex_pattern="ok|new").status_code == 200 and process in children({os.getpid()})


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_a_lost_process_is_replaced(reciter, process, monkeypatch, number):
    os.kill(process, number)
    if number == signal.SIGSTOP:
        with monkeypatch.context() as patch:
            patch.setattr(limits, "GRAMMAR_PATIENCE", 0.1)
            assert ask(reciter, regex_pattern="ok|stopped").status_code == 503
    until(lambda: process not in children({os.getpid()}))
    assert ask(reciter, regex_pattern=f"ok|{number}").status_code == 200

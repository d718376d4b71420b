"""Who may join a server's ranks, over loopback."""

import os
import select
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from kodkod import __version__
from kodkod.engine.parallel import admission, messages, network
from kodkod.engine.parallel.admission import introduce, read_secret, server_secret
from kodkod.engine.parallel.supervisor import RankSupervisor
from kodkod.errors import KodkodError
from tests.engine.process.workers import PATIENCE

HELLO = messages.encode(messages.Hello(__version__))


class Waiting:
    """A server that waits for one rank."""

    def __init__(self, stack, path):
        self._stack, self.secret, self.failures = stack, server_secret(path), []
        self._listener = stack.enter_context(network.listen(network.LOOPBACK, 0))
        self.supervisor = RankSupervisor(PATIENCE, self.failures.append)
        self._admitting = stack.enter_context(ThreadPoolExecutor()).submit(
            self.supervisor.admit, self._listener, 1, path
        )

    def connect(self):
        return self._stack.enter_context(socket.create_connection(self._listener.getsockname(), PATIENCE))

    def assert_that_a_rank_joins(self):
        assert not self.supervisor.members
        introduce(link := self.connect(), self.secret)
        link.sendall(HELLO)
        self._admitting.result(PATIENCE)
        assert len(self.supervisor.members) == 1 and not self.failures


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tensor_parallel.secret"


@pytest.fixture
def server(path):
    with ExitStack() as stack:
        yield (server := Waiting(stack, path))
        server.supervisor.end(KodkodError("The test is over."), failed=False)


def heard_until_closed(link):
    heard = b""
    with suppress(ConnectionError):
        while part := link.recv(4096):
            heard += part
    return heard


def test_strangers_are_dropped_and_logged_once_and_a_rank_still_joins(server, caplog):
    other_version, last_word = map(messages.encode, (messages.Hello("0"), messages.End("Stop.")))
    for sent in (other_version, HELLO, HELLO + last_word, b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 100):
        (link := server.connect()).sendall(sent)
        assert server.secret not in heard_until_closed(link)
    with pytest.raises(KodkodError, match="The server has another secret"):
        introduce(link := server.connect(), b"0" * 64)
    assert heard_until_closed(link) == b""
    server.assert_that_a_rank_joins()
    assert caplog.text.count("was dropped") == 1


def test_silent_strangers_hold_up_no_rank(server, monkeypatch):
    monkeypatch.setattr(admission, "PROOF_SECONDS", 10 * PATIENCE)
    silent = [server.connect() for _ in range(100)]
    heard_until_closed(silent[0])
    server.assert_that_a_rank_joins()
    heard_until_closed(silent[-1])


def test_a_silent_stranger_is_dropped(server, monkeypatch):
    monkeypatch.setattr(admission, "PROOF_SECONDS", 0)
    heard_until_closed(server.connect())
    assert not server.supervisor.members


def test_a_recorded_proof_lets_nobody_in_and_a_server_without_the_secret_is_refused(server):
    opening = server.connect().recv(4096)
    rank, impostor = socket.socketpair()
    with rank, impostor, ThreadPoolExecutor() as pool:
        introducing = pool.submit(introduce, rank, server.secret)
        impostor.sendall(opening)
        answer = impostor.recv(4096)
        impostor.sendall(answer[-32:])  # the rank's own proof
        with pytest.raises(KodkodError, match="another secret"):
            introducing.result(PATIENCE)
    assert server.secret not in answer
    (link := server.connect()).sendall(answer + HELLO)
    heard_until_closed(link)
    server.assert_that_a_rank_joins()


def test_the_secret_is_random_private_and_kept(path):
    with pytest.raises(KodkodError, match="Copy it here"):
        read_secret(path)
    secret = server_secret(path)
    assert path.stat().st_mode & 0o777 == 0o600 and os.listdir(path.parent) == [path.name]
    assert secret == server_secret(path) == read_secret(path) != server_secret(path.with_name("other"))


@pytest.mark.parametrize("content", ["", "\n", "changeme", "${THE_SECRET_OF_THE_TENSOR_PARALLEL_RANKS}"])
def test_a_secret_that_could_be_guessed_is_refused(path, content):
    path.write_text(content)
    with pytest.raises(KodkodError, match="32 to 1024"):
        server_secret(path)


@pytest.mark.skipif(sys.platform != "linux", reason="socket filters are Linux's")
def test_the_rendezvous_hears_only_the_machines_that_have_joined():
    with network.listen(network.LOOPBACK, 0, only=["127.0.0.2", "127.0.0.4"]) as listener, ExitStack() as stack:
        listener.settimeout(PATIENCE)
        for last in (3, 2, 5, 4):
            link = stack.enter_context(socket.socket())
            link.bind((f"127.0.0.{last}", 0))
            link.setblocking(False)
            link.connect_ex(listener.getsockname())
        callers = [stack.enter_context(listener.accept()[0]).getpeername()[0] for _ in range(2)]
        assert sorted(callers) == ["127.0.0.2", "127.0.0.4"] and not select.select([listener], [], [], 0)[0]

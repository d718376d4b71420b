"""Clients that connect and then do little or nothing, and what the server says about who can connect."""

import json
import logging
import socket
import sys
from contextlib import ExitStack, suppress

import pytest

from tests.server.guards.clients import HANG  # isort: split

from tests.server.guards.clients import hosting  # isort: split

from tests.server.guards.clients import opened  # isort: split

from tests.server.guards.clients import reply_on  # isort: split

from kodkod.errors import KodkodError
from kodkod.protocol import limits
from kodkod.server import serve
from kodkod.server.http import connections
from kodkod.server.services import Services
from kodkod.settings.schema import Settings
from tests.server.embedded import embedded
from tests.server.running import Api, starting, wait_for

PROBE = b"GET /health/live HTTP/1.1\r\nHost: test\r\n\r\n"


def connect(server):
    return socket.create_connection(("127.0.0.1", server.http.base_url.port), HANG)


def is_closed(link):
    """Waits for the end, reading whatever comes before it."""
    with suppress(ConnectionError):
        while link.recv(2**16):
            pass
    return True


@pytest.mark.parametrize(
    ("sent", "limit"),
    [
        (b"", "HEAD_PATIENCE"),
        (b"POST /v1/completions HTTP/1.1\r\nHo", "HEAD_PATIENCE"),
        (PROBE, "IDLE_PATIENCE"),
        (PROBE + b"GET /hea", "IDLE_PATIENCE"),
        (b"POST /nowhere HTTP/1.1\r\nHost: test\r\nContent-Length: 99\r\n\r\n{", "BODY_PATIENCE"),
    ],
)
def test_a_silent_connection_is_closed(monkeypatch, sent, limit):
    for name in ("HEAD_PATIENCE", "IDLE_PATIENCE", "BODY_PATIENCE"):
        monkeypatch.setattr(limits, name, 0.05 if name == limit else 10 * HANG)
    with embedded() as server, connect(server) as link:
        link.sendall(sent)
        assert is_closed(link)


@pytest.mark.parametrize(
    "start",
    [b"GET /health HTTP/1.1\r\nX: ", b"POST /nowhere HTTP/1.1\r\nHost: test\r\nContent-Length: 9999999\r\n\r\n"],
)
def test_a_trickle_of_bytes_does_not_keep_a_connection_that_has_been_answered(monkeypatch, start):
    with embedded() as server, connect(server) as link:
        link.sendall(PROBE)
        reply_on(link).read()
        monkeypatch.setattr(limits, "HEAD_PATIENCE", 0.1), monkeypatch.setattr(limits, "BODY_PATIENCE", 0.1)
        link.sendall(start)
        with pytest.raises(ConnectionError):
            wait_for(lambda: link.sendall(b"x"), HANG)


def test_a_request_may_take_longer_than_its_head_may(engines, monkeypatch):
    body = json.dumps({"prompt": "Hi"}).encode()
    with hosting() as server, connect(server) as link:
        link.sendall(PROBE)
        reply_on(link).read()
        monkeypatch.setattr(limits, "HEAD_PATIENCE", 0.05)
        link.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n" % len(body))
        with connect(server) as later:
            assert is_closed(later)
        link.sendall(body)
        assert reply_on(link).status == 200


def test_a_client_that_asks_and_never_reads_is_dropped(monkeypatch):
    monkeypatch.setattr(limits, "SEND_PATIENCE", 0.05)
    with embedded() as server, opened(server, "Content-Length: 0") as link, pytest.raises(ConnectionError):
        while True:
            link.sendall(PROBE.replace(b"/health/live", b"/openapi.json") * 100)


def test_silent_connections_make_way_for_a_probe_and_not_a_request_under_way(engines, monkeypatch, caplog):
    monkeypatch.setattr(connections, "_most_connections", lambda: 8)
    monkeypatch.setattr(connections, "_GRACE", 0.1)
    monkeypatch.setattr(limits, "HEAD_PATIENCE", 10 * HANG)
    with hosting() as server, ExitStack() as held:
        server.call(server.host._queue.acquire())
        waiting = held.enter_context(opened(server, "Content-Length: 16"))
        waiting.sendall(b'{"prompt": "Hi"}')
        wait_for(lambda: "kodkod_http_requests_open 1.0" in server.http.get("/metrics").text)
        silent = [held.enter_context(connect(server)) for _ in range(30)]
        probe = held.enter_context(connect(server))
        probe.sendall(PROBE)
        assert reply_on(probe).status == 200 and is_closed(silent[0])

        async def release():
            server.host._queue.release()

        server.call(release())
        assert reply_on(waiting).status == 200
    assert caplog.text.count("ulimit -n") == 1


def test_what_is_not_http_is_logged_once(caplog):
    refused = b"POST /nowhere HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\n"
    with embedded() as server:
        for start in (b"", b"", refused):
            with connect(server) as link:
                if start:
                    link.sendall(start)
                    reply_on(link).read()
                link.sendall(b"\x16\x03\x01 nonsense\r\n\r\n")
                assert is_closed(link)
    assert len([record for record in caplog.records if record.levelno >= logging.WARNING]) == 1


def test_an_offer_of_http_2_is_passed_over_and_the_body_is_read(engines, caplog):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}
    with hosting() as server:
        for stream in (False, True, False):
            response = server.http.post("/v1/completions", json={"prompt": "Hi", "stream": stream}, headers=offer)
            assert response.status_code == 200 and '"text":"a"' in response.text
    assert "pgrade" not in caplog.text


@pytest.mark.parametrize(("address", "open_"), [("0.0.0.0", True), ("::", True), ("192.0.2.1", True), ("::1", False)])
def test_the_log_says_whether_other_machines_can_connect(caplog, address, open_):
    caplog.set_level(logging.INFO, "kodkod")
    serve._announce(address, 5000, keys_required=True)
    assert address in caplog.messages[0] and ("Other machines can connect" in caplog.text) == open_


def test_a_server_whose_first_load_has_failed_is_never_healthy(monkeypatch):
    services, statuses = Services(Settings()), []

    async def fail(*_):
        raise KodkodError("It is damaged.")

    async def probe_while_stopping():
        api = Api(f"http://127.0.0.1:{listener.getsockname()[1]}")
        with api.http:
            statuses.append((await serve.asyncio.to_thread(api.http.get, "/health")).status_code)

    monkeypatch.setattr(serve, "Services", lambda _: services)
    monkeypatch.setattr(serve, "_load_model", fail)
    monkeypatch.setattr(services.embeddings, "close", probe_while_stopping)
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(KodkodError, match="damaged"):
        serve.asyncio.run(serve._run(services.settings, None, listener, None))
    assert statuses == [503]


def test_a_server_whose_only_model_failed_to_load_is_not_healthy():
    with embedded() as server:
        server.host.starting, server.services.embeddings.failure = False, "It is damaged."
        assert server.http.get("/health").status_code == 503


@pytest.mark.slow
def test_at_the_limit_on_open_files_the_server_stays_reachable_and_its_log_quiet(tmp_path):
    (tmp_path / "models/other").mkdir(parents=True)
    (tmp_path / "models/other/config.json").write_text("{}")
    command = ("sh", "-c", 'ulimit -n 256; exec "$@"', "sh", sys.executable, "-m", "kodkod")
    with starting(cwd=tmp_path, command=command) as server, ExitStack() as held:
        server.expect("Try it")
        before = len(server.output())
        links = [held.enter_context(connect(server)) for _ in range(900)]
        for link in links[1::2]:
            with suppress(ConnectionError):
                link.sendall(b"GET /health HT")
        assert server.http.get("/health").status_code == 200
        assert all(map(is_closed, links)) and len(server.output()[before:].splitlines()) == 1

"""What the tests of limits and guards share: a server with a scripted model, and clients that misbehave."""

import json
import socket
from contextlib import contextmanager
from http.client import HTTPResponse
from pathlib import Path

from tests.server.embedded import embedded  # isort: split

from kodkod.server.hosting.served import ModelToLoad

HELLO = [{"role": "user", "content": "Hello"}]
HANG = 120  # seconds


@contextmanager
def hosting(key_file=None, **settings):
    """With the `engines` fixture, a server that has the model a."""
    with embedded(key_file, **settings) as server:
        server.http.timeout = HANG
        server.call(server.host.load(lambda _: ModelToLoad("a", Path("models/a"), server.services.settings)))
        yield server


def refusal(response, status=400):
    assert response.status_code == status, response.text[:300]
    return response.json()["error"]


@contextmanager
def opened(server, *headers, route="/v1/completions"):
    """A connection that has sent the head of a POST. It buffers little of the reply."""
    with socket.socket() as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
        link.settimeout(HANG)
        link.connect(("127.0.0.1", server.http.base_url.port))
        link.sendall("\r\n".join([f"POST {route} HTTP/1.1", "Host: test", *headers, "", ""]).encode())
        yield link


@contextmanager
def unread(server, *headers, **body):
    """A connection that has sent a whole request."""
    data = json.dumps(body).encode()
    with opened(server, f"Content-Length: {len(data)}", *headers) as link:
        link.sendall(data)
        yield link


def reply_on(link):
    reply = HTTPResponse(link)
    reply.begin()
    return reply


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)

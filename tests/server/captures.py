"""Requests that were recorded from clients, for a server with the keys that they carry."""

import json
from contextlib import contextmanager
from pathlib import Path

from tests.server.embedded import embedded  # isort: split

from kodkod.server.http.keys import KeyFile

KEY, OTHER_KEY = "dummy-api-key", "another-key"


def captures(dialect):
    folder = Path(__file__).parents[1] / "data/requests" / dialect
    return {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@contextmanager
def keyed(folder, **settings):
    """An embedded server. Its client sends `KEY`, and `replay` only what the capture holds."""
    (folder / "api_tokens.yml").write_text(f"api_key: [{KEY}, {OTHER_KEY}]\nadmin_key: dummy-admin-key\n")
    with embedded(KeyFile(folder / "api_tokens.yml"), **settings) as server:
        server.http.headers.update(bearer(KEY))
        yield server


def without_key(server, method, path, **options):
    request = server.http.build_request(method, path, **options)
    del request.headers["Authorization"]
    return server.http.send(request)


def replay(server, capture):
    request = server.http.build_request(capture["method"], capture["path"], json=capture["body"])
    del request.headers["Authorization"]
    request.headers.update(capture["headers"])
    return server.http.send(request)

"""A real `kodkod serve` process on a free loopback port. Importing this skips the test module without web packages.

with serving(folder, "--cache-mode", "Q4") as server:
    server.complete(prompt="Hello", max_tokens=8)["choices"][0]["text"]
"""

import json
import os
import re
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.virtual_gpu.environment import SITE

for package in ("fastapi", "sse_starlette", "uvicorn"):
    pytest.importorskip(package)
httpx = pytest.importorskip("httpx")

from kodkod.server.http.keys import KeyFile  # noqa: E402

ROOT = Path(__file__).parents[2]
KODKOD = (sys.executable, "-m", "kodkod")
PATIENCE = 600  # seconds; only a hang ever takes this long
_TLS = ssl.create_default_context()  # or each client would read the certificates again


def wait_for(condition, patience=PATIENCE):
    """Poll until `condition()` is true, and return it."""
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def environment(extra=None):
    """This checkout on the import path, and none of the caller's own settings."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TABBY_")}
    path = [str(ROOT), *[str(SITE)] * ("VIRTUAL_GPU" in inherited)]
    return {**inherited, "PYTHONPATH": os.pathsep.join(path), **(extra or {})}


def events(response):
    """The data of a stream's events as they arrive: parsed JSON, or "[DONE]"."""
    for line in response.iter_lines():
        if line.startswith("data: "):
            yield "[DONE]" if line == "data: [DONE]" else json.loads(line[6:], parse_constant=pytest.fail)


class Api:
    """A client for a server at `url`."""

    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=_TLS)

    def post(self, **body):
        return self.http.post(_route(body), json=body)

    def complete(self, **body):
        """The reply to a completion, or to a chat if there are `messages`."""
        response = self.post(**body)
        assert response.status_code == 200, response.text
        return json.loads(response.text, parse_constant=pytest.fail)

    def open_stream(self, **body):
        return self.http.stream("POST", _route(body), json={**body, "stream": True})

    def stream(self, **body):
        """The chunks of a stream that must succeed."""
        with self.open_stream(**body) as response:
            assert response.status_code == 200, response.read()
            *chunks, last = events(response)
        assert last == "[DONE]"
        return chunks


def _route(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


class Server(Api):
    def __init__(self, process, log):
        self.process = process
        self.key = self.admin_key = None
        self._log = log
        super().__init__(self.expect(r'Listening on ([^\s"]+)["\n]')[1])

    def output(self):
        """Everything printed so far, on either stream."""
        return self._log.read_text(encoding="utf-8", errors="replace")

    def expect(self, pattern):
        """Wait until the output matches."""

        def found():
            exited = self.process.poll() is not None
            match = re.search(pattern, self.output())
            assert match or not exited, self.output()
            return match

        return wait_for(found)


@contextmanager
def starting(*arguments, env=None, cwd=None, command=KODKOD):
    """A server that is listening, but may not have its model yet. It runs in an empty folder unless given `cwd`."""
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch) / "output.txt"
        with log.open("wb") as file:
            process = subprocess.Popen(
                [*command, "serve", *map(str, arguments), "--port", "0"],
                cwd=cwd or scratch,
                env=environment(env),
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        try:
            server = Server(process, log)
            with server.http:
                yield server
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


@contextmanager
def serving(*arguments, **options):
    """Like `starting`, once the model can generate. Requests carry an API key from the file that the server named."""
    with starting(*arguments, **options) as server:
        server.expect(r"Try it:\n.*\n")
        if named := re.search(r"The keys are kept in (.*)", server.output()):
            keys = KeyFile(Path(named[1])).keys()
            server.key, server.admin_key = (keys.api + keys.admin)[0], (keys.api + keys.admin)[-1]
        server.http.headers["Authorization"] = f"Bearer {server.key}"
        yield server

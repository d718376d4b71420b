"""The requests that a run sends to an OpenAI-compatible server, on the standard library alone."""

import http.client
import json
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from kodkod.commands.bench.cells import PromptRefused, Skipped
from kodkod.commands.bench.http.streams import TimedReply, error_text, read_reply
from kodkod.errors import KodkodError

KEY_VARIABLE = "KODKOD_API_KEY"
_CONNECT_SECONDS = 10
_SILENCE_SECONDS = 600


class HttpError(PromptRefused):
    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(f"The server answered HTTP {status}: {error_text(body)}")
        self.status = status


@dataclass(frozen=True)
class RequestStyle:
    """The route and the optional fields that a server accepts."""

    model: str
    chat: bool = False
    ignore_eos: bool = True
    usage_option: bool = True

    def body(self, prompt: str, max_tokens: int, *, stream: bool) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.model, "max_tokens": max_tokens, "temperature": 0, "stream": stream}
        body |= {"messages": [{"role": "user", "content": prompt}]} if self.chat else {"prompt": prompt}
        if self.ignore_eos:
            body["ignore_eos"] = True
        if self.usage_option and stream:
            body["stream_options"] = {"include_usage": True}
        return body


class Endpoint:
    """A server's URL and key. No proxy is used and no redirect followed, so the key goes only to that URL."""

    def __init__(self, url: str, key: str | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or not re.fullmatch(r"[!-~]+", url):
            raise KodkodError(f"'{url}' is not the URL of a server. Write it like http://127.0.0.1:5000.")
        if "@" in parts.netloc or parts.query:
            raise KodkodError("The URL cannot hold a user, a password or a query. Give a key with --api-key.")
        if key and not re.fullmatch(r"[ -~]+", key):
            raise KodkodError("The API key holds characters that HTTP cannot send. Copy it again.")
        path = re.sub(r"(/chat/completions|/completions|/models)?/*$", "", parts.path)
        self._path = path if re.search(r"/v\d[^/]*(/|$)", path) else f"{path}/v1"
        self._host = parts.netloc
        self._connection = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self.url = f"{parts.scheme}://{parts.netloc}{self._path}"

    def models(self) -> list[str]:
        with self._request("/models", None) as (_, response):
            body = response.read()
        try:
            return [str(entry["id"]) for entry in json.loads(body)["data"]]
        except (ValueError, LookupError, TypeError) as error:
            raise Skipped(f"The server sent something other than a list of models: {error_text(body)}") from error

    def complete(self, style: RequestStyle, prompt: str, max_tokens: int, *, stream: bool = True) -> TimedReply:
        route = "/chat/completions" if style.chat else "/completions"
        with self._request(route, style.body(prompt, max_tokens, stream=stream)) as (sent, response):
            if "json" in response.headers.get_content_type():
                whole = response.read()
                events = [(time.perf_counter(), whole)]
            else:
                events = list(_events(response))
        # Parsed afterwards, so that one reply's work does not delay another's clock.
        return read_reply(sent, events, max_tokens)

    @contextmanager
    def _request(self, route: str, body: dict[str, Any] | None) -> Iterator[tuple[float, http.client.HTTPResponse]]:
        """The time at which the request left, and its response."""
        content = None if body is None else json.dumps(body).encode()
        try:
            with closing(self._connection(self._host, timeout=_CONNECT_SECONDS)) as connection:
                connection.connect()
                connection.sock.settimeout(_SILENCE_SECONDS)
                sent = time.perf_counter()
                connection.request("GET" if body is None else "POST", self._path + route, content, self._headers)
                with connection.getresponse() as response:
                    self._check(response)
                    yield sent, response
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or repr(error)
            raise Skipped(f"The connection to {self.url} failed: {cause}. Check that the server is running.") from error

    def _check(self, response: http.client.HTTPResponse) -> None:
        if response.status in (401, 403):
            fault = "refused the API key" if "Authorization" in self._headers else "needs an API key"
            raise KodkodError(f"{self.url} {fault}. Give its key with --api-key, or in {KEY_VARIABLE}.")
        if 300 <= response.status < 400:
            raise KodkodError(f"{self.url} redirects to {response.headers.get('Location')!r}. Give that URL instead.")
        if response.status != 200:
            raise HttpError(response.status, response.read(10_000))


def _events(response: http.client.HTTPResponse) -> Iterator[tuple[float, bytes]]:
    for line in response:
        if line.startswith(b"data:") and (data := line[5:].strip()):
            if data == b"[DONE]":
                return
            yield time.perf_counter(), data

"""Sends one request, and writes down what came back. It judges nothing."""

import http.client
import json
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from benchmarks.soak.traffic import BadCase, Case

_SILENCE = 2.0  # seconds
_QUEUED = 0.1
_OUTPUT_CHUNKS = 5


@dataclass(frozen=True)
class Endpoint:
    port: int  # on loopback
    key: str
    patience: float  # seconds after which a request has hung

    @contextmanager
    def asking(self, route: str, body: bytes | None = None) -> Iterator[http.client.HTTPConnection]:
        """A connection of its own, on which the request has been sent."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.sock = link = socket.socket()
            link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)  # so that silence soon reaches the server
            link.settimeout(self.patience)
            link.connect(("127.0.0.1", self.port))
            headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
            connection.request("GET" if body is None else "POST", route, body, headers)
            yield connection

    def fetch(self, route: str, body: bytes | None = None) -> tuple[int, str]:
        with self.asking(route, body) as connection, connection.getresponse() as response:
            return response.status, "".join(self.lines(response))

    def lines(self, response: http.client.HTTPResponse) -> Iterator[str]:
        """A stream's pings would keep the socket's own timeout from ever passing."""
        deadline = time.monotonic() + self.patience
        for line in response:
            if time.monotonic() > deadline:
                raise TimeoutError
            yield line.decode()


@dataclass
class Choice:
    text: str = ""
    logprobs: list[float] = field(default_factory=list)
    reason: str | None = None


@dataclass
class Attempt:
    case: Case | BadCase
    sent: float
    ended: float = 0.0
    end: Literal["answer", "error", "left", "hung", "broken"] = "broken"
    status: int = 0
    message: str = "it ended with neither [DONE] nor an error"
    model: str | None = None
    choices: dict[int, Choice] = field(default_factory=dict)
    tokens: int | None = None  # as the usage counts them


def attempt(endpoint: Endpoint, case: Case | BadCase) -> Attempt:
    record = Attempt(case, time.monotonic())
    try:
        with endpoint.asking(case.route, case.body) as connection:
            if case.conduct == "leaves in the queue":
                time.sleep(_QUEUED)
                record.end = "left"
            else:
                with connection.getresponse() as response:
                    _read(endpoint, response, record)
    except TimeoutError:
        record.end = "hung"
    except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
        record.end, record.message = "broken", repr(error)
    record.ended = time.monotonic()
    return record


def _read(endpoint: Endpoint, response: http.client.HTTPResponse, record: Attempt) -> None:
    record.status, conduct = response.status, record.case.conduct
    if not response.getheader("Content-Type", "").startswith("text/event-stream"):
        record.end = "answer"
        _take(json.loads(response.read()), record)
        return
    if conduct == "is silent":
        time.sleep(_SILENCE)
    wanted = {"leaves in prefill": 1, "leaves in the output": _OUTPUT_CHUNKS}.get(conduct)
    events = (line[6:].strip() for line in endpoint.lines(response) if line.startswith("data: "))
    for count, event in enumerate(events, 1):
        if event != "[DONE]":
            _take(json.loads(event), record)
        elif record.end != "error":
            record.end = "answer"
        if count == wanted and record.end == "broken":
            record.end = "left"
            return


def _take(reply: dict[str, Any], record: Attempt) -> None:
    """A whole reply, or a chunk."""
    if "error" in reply:
        record.end, record.message = "error", reply["error"]["message"]
        return
    if record.model not in (None, reply["model"]):
        raise ValueError(f"one reply names both {record.model} and {reply['model']}")
    record.model = reply["model"]
    if reply.get("usage"):
        record.tokens = reply["usage"]["completion_tokens"]
    for part in reply["choices"]:
        choice = record.choices.setdefault(part["index"], Choice())
        if choice.reason is not None:
            raise ValueError("a choice went on after its finish_reason")
        choice.text += part["text"] if "text" in part else part.get("message", part.get("delta")).get("content") or ""
        choice.reason = part["finish_reason"]
        if scores := part["logprobs"]:
            choice.logprobs += scores.get("token_logprobs") or [each["logprob"] for each in scores.get("content", ())]

"""A dialect needs only to translate: this one has its own body and errors, and streams JSON lines."""

import asyncio
import json
from pathlib import Path

import pytest

from tests.server.embedded import ScriptedEngine, embedded, say_ok  # isort: split

from fastapi import Request, Response
from pydantic import BaseModel
from typing_extensions import TypedDict

from kodkod.protocol.types import Failed, Output
from kodkod.server import app
from kodkod.server.api.respond import ReplyWriter, respond
from kodkod.server.generation.bodies import CompletionBody
from kodkod.server.generation.completions import prepare_completion
from kodkod.server.hosting.served import ServedModel
from kodkod.server.http.body import to_json, validated
from kodkod.server.http.dialect import Dialect
from kodkod.server.http.keys import KeyFile
from kodkod.text.tokenizer import Tokenizer
from tests import tiny


class Question(BaseModel):
    ask: str
    live: bool = False


class Answer(TypedDict):
    said: str
    done: bool


class Fault(TypedDict):
    fault: str


class Lines(Dialect):
    error_type = error_event_type = Fault
    stream_type, stream_end = "application/x-ndjson", ""

    def error(self, error):
        return Fault(fault=error.message)

    error_event = error

    def frame(self, event):
        return f"{to_json(event)}\n"

    def frame_schema(self, event):
        return event


class AnswerWriter(ReplyWriter):
    def events(self, delta):
        yield Answer(said=delta.text, done=delta.ending is not None)

    def whole(self, choices):
        return to_json(Answer(said=choices[0].text.decode(), done=True)).encode()


def ask_routes(routes, services):
    @routes.add("POST", "/ask", "Answer a question", reply=Answer, event=Answer, dialect=Lines())
    async def ask(request: Request, body: Question) -> Response:
        completion = validated({"prompt": body.ask, "stream": body.live}, CompletionBody)
        return await respond(request, services, completion, prepare_completion, AnswerWriter)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(app, "_FOR_ANY_KEY", (*app._FOR_ANY_KEY, ask_routes))
    keys = KeyFile(Path("api_tokens.yml"))
    with embedded(keys, ping_interval=0.001) as server:
        server.http.headers["Authorization"] = f"Bearer {keys.keys().api[0]}"
        load(server, say_ok)
        yield server


def load(server, script):
    server.host.model = ServedModel("tiny", Tokenizer(tiny.TOKENIZER), None, ScriptedEngine(script), 0)


def lines(server):
    response = server.http.post("/ask", json={"ask": "Hello", "live": True})
    assert response.headers["Content-Type"] == "application/x-ndjson"
    return list(map(json.loads, response.text.splitlines()))


def test_replies_are_whole_or_framed_by_the_dialect(server):
    assert server.http.post("/ask", json={"ask": "Hello"}).json() == {"said": "ok", "done": True}
    assert lines(server) == [{"said": "ok", "done": False}, {"said": "", "done": True}]


def test_a_stream_that_fails_ends_with_the_dialects_error_and_has_no_pings(server):
    async def fail(request):
        yield Output(request.id, "ok", (5,), ())
        await asyncio.sleep(0.05)
        yield Failed(request.id, "It broke.")

    load(server, fail)
    assert lines(server) == [{"said": "ok", "done": False}, {"fault": "It broke."}]


@pytest.mark.parametrize(
    ("status", "sent"),
    [
        (400, {"json": {}}),
        (400, {"json": {"ask": ""}}),
        (401, {"json": {"ask": "Hello"}, "headers": {"Authorization": "Bearer wrong"}}),
    ],
)
def test_refusals_have_the_shape_of_their_paths_dialect(server, status, sent):
    response = server.http.post("/ask", **sent)
    assert (response.status_code, list(response.json())) == (status, ["fault"])
    assert list(server.http.post("/v1/completions", **sent).json()) == ["error", "detail"]


def test_the_document_describes_the_dialect(server):
    responses = server.http.get("/openapi.json").json()["paths"]["/ask"]["post"]["responses"]
    answer, fault = ({"$ref": f"#/components/schemas/{name}"} for name in ("Answer", "Fault"))
    assert responses["200"]["content"] == {
        "application/json": {"schema": answer},
        "application/x-ndjson": {"schema": {"anyOf": [answer, fault]}},
    }
    assert responses["401"]["content"] == {"application/json": {"schema": fault}}

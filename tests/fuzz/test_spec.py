"""The OpenAPI document says what the routes do."""

import json
from typing import Any

import pytest

from tests.fuzz.site import BODIES, WITH_TOOLS, operations  # isort: split

from pydantic import BaseModel, PlainValidator

from kodkod.protocol.types import Finished, Output, TokenLogprob
from tests.server.running import events

jsonschema = pytest.importorskip("jsonschema")


def check(spec, schema, value):
    jsonschema.Draft202012Validator({**schema, "components": spec["components"]}).validate(value)


def check_reply(spec, operation, response):
    described = operation["responses"][str(response.status_code)]
    if "$ref" in described:
        described = spec["components"]["responses"][described["$ref"].rpartition("/")[2]]
    kind = response.headers["Content-Type"].partition(";")[0]
    schema = described["content"][kind]["schema"]
    if kind == "text/event-stream":
        for event in events(response):
            if event != "[DONE]":
                check(spec, schema["anyOf"][0]["properties"]["data"]["contentSchema"], event)
    elif kind == "application/x-ndjson":
        for line in response.text.splitlines():
            check(spec, schema, json.loads(line))
    else:
        check(spec, schema, response.json() if kind == "application/json" else response.text)


def test_every_route_is_described_with_its_body_and_its_reply(scripted, monkeypatch):
    spec, checked, validate = scripted.spec, [], BaseModel.model_validate.__func__
    assert {path: set(methods) for path, methods in spec["paths"].items()} == {
        path: set(methods) for path, methods in scripted.app.openapi()["paths"].items()
    }
    note = classmethod(lambda cls, *given, **named: checked.append(cls.__name__) or validate(cls, *given, **named))
    monkeypatch.setattr(BaseModel, "model_validate", note)
    for method, path, operation in operations(spec):
        checked.clear()
        response = scripted.http.request(method, path.format(name="a"), json=BODIES.get(path, {}))
        assert response.status_code == (200 if "200" in operation["responses"] else 400), (path, response.text)
        if method != "head":
            check_reply(spec, operation, response)
        if "requestBody" in operation:
            schema = operation["requestBody"]["content"]["application/json"]["schema"]
            assert schema == {"$ref": f"#/components/schemas/{checked[0]}"}
            check(spec, schema, BODIES[path])
        else:
            assert not checked, path


def test_keys_are_needed_as_described_and_refusals_have_its_shape(scripted):
    spec, schemes = scripted.spec, scripted.spec["components"]["securitySchemes"]
    del scripted.http.headers["Authorization"]

    def send(method, path, operation, scheme, key):
        header = {schemes[scheme].get("name", "Authorization"): key if "name" in schemes[scheme] else f"Bearer {key}"}
        response = scripted.http.request(method, path.format(name="none"), headers=header, json={})
        if method != "head":
            check_reply(spec, operation, response)
        return response.status_code != 401

    for route in operations(spec):
        allowed = [scheme for entry in route[2]["security"] for scheme in entry]
        assert send(*route, "bearer", "wrong") == (not allowed), route[1]
        for scheme in allowed:
            assert send(*route, scheme, scripted.api_key) == ("admin" not in scheme), route[1]
            assert send(*route, scheme, scripted.key), route[1]


def test_thoughts_calls_logprobs_and_streams_have_their_shapes(scripted):
    async def script(request):
        for text in ("<think>hm</think>", "Yes.", '<tool_call>{"name": "weather", "arguments": {"city": "', 'a"}}'):
            scores = () if request.logprobs is None else (TokenLogprob(5, -1.0, ((6, -2.0),)),)
            yield Output(request.id, text, (5,), scores)
        yield Finished(request.id, "stop", 4, 0)

    scripted.http.post("/v1/model/load", json={"model_name": "a", "reasoning": True})
    scripted.engines.started[-1]._script, seen = script, ""
    offered = {"tools": WITH_TOOLS["tools"]}
    legacy = {"functions": [tool["function"] for tool in WITH_TOOLS["tools"]]}
    weather = {"name": "weather", "input_schema": {}, "type": "function"}
    others = [("/api/chat", offered), ("/api/generate", {}), ("/v1/messages", {"tools": [weather]})]
    others += [
        ("/v1/responses", {"tools": [weather | {"type": kind}], "top_logprobs": 1}) for kind in ("function", "custom")
    ]
    for path, extra in [("/v1/completions", {}), *(("/v1/chat/completions", x) for x in (offered, legacy)), *others]:
        for stream in (False, True):
            options = {"stream": stream, "stream_options": {"include_usage": True}, "logprobs": 1}
            response = scripted.http.post(path, json=BODIES[path] | extra | options)
            assert response.status_code == 200, response.text
            check_reply(scripted.spec, scripted.spec["paths"][path]["post"], response)
            seen += response.text
    for part in ('"reasoning_content":"hm"', '"tool_calls":[', '"function_call":{', '"bytes":[', '"text_offset":['):
        assert part in seen


def test_each_field_that_is_checked_by_hand_has_a_type():
    def below(model):
        return [each for kind in model.__subclasses__() for each in (kind, *below(kind))]

    models = [model for model in below(BaseModel) if model.__module__.startswith("kodkod.")]
    checks = [check for model in models for field in model.model_fields.values() for check in field.metadata]
    types = [check.json_schema_input_type for check in checks if isinstance(check, PlainValidator)]
    assert types and Any not in types


def test_a_body_has_its_bounds_and_other_names(scripted):
    def allows(name, body):
        schema = {"$ref": f"#/components/schemas/{name}", "components": scripted.spec["components"]}
        return jsonschema.Draft202012Validator(schema).is_valid(body)

    assert allows("CompletionBody", {"prompt": [[1], "a"], "rep_pen": 1.1, "stop": ["a", 2], "unknown": 0})
    for body in ({"rep_pen": 0}, {"top_p": 2}, {"stop": {}}, {"prompt": None}):
        assert not allows("CompletionBody", {"prompt": "a"} | body)
    assert allows("LoadBody", {"name": "a"}) and not allows("LoadBody", {"max_seq_len": 64})

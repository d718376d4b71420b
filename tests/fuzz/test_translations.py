"""Recorded requests of Messages, Responses and Ollama, damaged at any depth: each is answered or refused in shape."""

import json
import os
import random

import pytest

from tests.fuzz.test_spec import check_reply  # isort: split

from tests.fuzz.test_api import is_sendable
from tests.fuzz.trials import mutated
from tests.server.captures import captures

pytestmark = pytest.mark.slow

SEED = int(os.environ.get("KODKOD_FUZZ_FIRST", 0))


@pytest.mark.parametrize("dialect", ["anthropic", "responses", "ollama"])
def test_a_damaged_capture_is_no_fault_of_the_server(scripted, dialect):
    chance, statuses = random.Random(SEED), set()
    recorded = [capture for capture in captures(dialect).values() if capture["body"]]
    for capture in chance.choices(recorded, k=500):
        path, body = capture["path"].partition("?")[0], {**capture["body"], "model": "a"}
        tools = body.get("tools", [])
        body["tools"] = chance.sample(tools, min(len(tools), 2))  # so that the prompt fits
        name = chance.choice(
            [name for name, value in body.items() if value and isinstance(value, list | dict)] or [*body]
        )
        for _ in range(chance.randint(1, 3)):
            body[name] = mutated(chance, body[name])
        if is_sendable(body):
            response = scripted.http.post(path, content=json.dumps(body))  # httpx cannot write a lone surrogate
            assert response.status_code < 500 and "fault of its own" not in response.text, (body, response.text)
            check_reply(scripted.spec, scripted.spec["paths"][path]["post"], response)
            statuses.add(response.status_code)
    assert statuses >= {200, 400}

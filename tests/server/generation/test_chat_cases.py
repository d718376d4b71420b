"""The cases in data/chats, each a template, a request, what the model says and what the client must get."""

import json

import pytest

from tests.server.embedded import embedded
from tests.server.reciting import CHATS, Reciter, base_vocabulary, template_named

CASES = {name: case for file in sorted(CHATS.glob("*.json")) for name, case in json.loads(file.read_bytes()).items()}


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    with embedded() as server:
        yield Reciter(server, base_vocabulary(tmp_path_factory.mktemp("vocabulary")))


@pytest.mark.parametrize("name", CASES)
def test_the_reply_is_right_whole_and_streamed(reciter, name):
    case = CASES[name]
    reciter.load(template_named(case["template"]), case.get("reply", ""), **case.get("settings", {}))
    reply = reciter.ask({"temperature": 0, **case["request"]}, case.get("route", "/v1/chat/completions"))
    want = {"status": 200, **case["want"]}
    assert reply["status"] == want["status"], reply
    for text in want.pop("in_prompt", ()):
        assert text in reciter.prompt
    assert {key: reply[key] for key in want} == want

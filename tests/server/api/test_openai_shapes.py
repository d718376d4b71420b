"""Requests and replies against OpenAI's API: its client's types, and the keys that its specification requires."""

import json

import pytest

from tests.server.guards.clients import HELLO  # isort: split

from tests.server.guards.clients import hosting  # isort: split

from kodkod.protocol.types import Finished, Output, TokenLogprob

types = pytest.importorskip("openai.types")
chat = pytest.importorskip("openai.types.chat")

TOOLS = [{"type": "function", "function": {"name": "f"}}]
PIECES = ['Hé "x"\n', '<tool_call>{"name": "f", ', '"arguments": {"a": ', "1}}</tool_call>"]


async def script(request):
    for text in PIECES:
        scores = () if request.logprobs is None else (TokenLogprob(5, -1.0, ((6, -0.5), (5, -1.0))),)
        yield Output(request.id, text, (5,), scores)
    yield Finished(request.id, "stop", len(PIECES), 0, "stop_token", "")


def test_whole_replies_have_openais_types_and_are_their_streams_folded(engines):
    with hosting() as server:
        engines.started[0]._script = script
        body = {"messages": HELLO, "tools": TOOLS, "logprobs": True, "top_logprobs": 2, "n": 2}
        whole, chunks = server.complete(**body), server.stream(**body, stream_options={"include_usage": True})
        text, text_chunks = (ask(prompt=["a", "b"], logprobs=2) for ask in (server.complete, server.stream))
        types.Model.model_validate(server.http.get("/v1/models").json()["data"][0], strict=True)
    chat.ChatCompletion.model_validate(whole, strict=True)
    types.Completion.model_validate(text, strict=True)
    for each in chunks:
        chat.ChatCompletionChunk.model_validate(each, strict=True)
    for index, choice in enumerate(whole["choices"]):
        assert choice["message"].keys() >= {"role", "content", "refusal"}
        assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == {"a": 1}
        parts = [part for each in chunks for part in each["choices"] if part["index"] == index]
        assert choice["message"]["content"] == "".join(part["delta"].get("content", "") for part in parts)
        entries = [entry for part in parts if part["logprobs"] for entry in part["logprobs"]["content"]]
        assert entries and choice["logprobs"] == {"content": entries, "refusal": None}
    for index, choice in enumerate(text["choices"]):
        parts = [part["logprobs"] for each in text_chunks for part in each["choices"] if part["index"] == index]
        assert choice["text"] == "".join(PIECES) and len(choice["logprobs"]) == 4
        for key, values in choice["logprobs"].items():
            assert values == [value for part in parts if part for value in part[key]]


def test_refusals_in_the_history_are_text_and_bookkeeping_is_not_worth_a_warning(engines, caplog):
    with hosting() as server:
        for turn in ({"content": "No."}, {"refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}):
            notes = {"safety_identifier": "me", "prompt_cache_key": "k", "service_tier": "auto", "store": False}
            server.complete(messages=[*HELLO, {"role": "assistant", **turn}, *HELLO], **notes)
        assert len({request.prompt for request in engines.started[0].requests}) == 1
        assert not [record for record in caplog.records if record.name.endswith("notices")]

"""Replies in each dialect, whole or streamed: checked by the official SDK's types and for order, then folded."""

import json
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache

import pytest
from pydantic import TypeAdapter

anthropic = pytest.importorskip("anthropic.types")
openai = pytest.importorskip("openai.types.responses")
ollama = pytest.importorskip("ollama")

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
DURATIONS = ("total_duration", "load_duration", "prompt_eval_duration", "eval_duration")


def call_text(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@dataclass
class Said:
    thought: str
    text: str
    calls: list  # names, each with its arguments
    reason: str
    prompt_tokens: int = field(default=0, compare=False)
    reply: dict = field(default_factory=dict, compare=False)  # a stream's is put together from its events


@cache
def _adapter(kind):
    return TypeAdapter(kind)


def check(kind, value):
    return _adapter(kind).validate_json(json.dumps(value), strict=True)


def named_events(response):
    """A stream's events. Each frame must be two lines, of which the first names the event's type."""
    assert response.headers["content-type"].startswith("text/event-stream") and response.text.endswith("\n\n")
    events = []
    for frame in response.text[:-2].split("\n\n"):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def is_stream(response):
    assert response.status_code == 200, response.text
    return not response.headers["content-type"].startswith("application/json")


def read_message(response):
    message = _streamed_message(named_events(response)) if is_stream(response) else response.json()
    check(anthropic.Message, message)
    blocks, usage = message["content"], message["usage"]
    assert all(block.get("text", True) and block.get("signature", True) for block in blocks)
    thought, text = ("".join(block.get(key, "") for block in blocks) for key in ("thinking", "text"))
    calls = [(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
    prompt = usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"]
    return Said(thought, text, calls, message["stop_reason"], prompt, message)


def _streamed_message(events):
    first, *middle, delta, last = [event for event in events if event != {"type": "ping"}]
    for event in (first, *middle, delta, last):
        check(anthropic.RawMessageStreamEvent, event)
    assert [each["type"] for each in (first, delta, last)] == ["message_start", "message_delta", "message_stop"]
    assert (first["message"]["content"], first["message"]["stop_reason"]) == ([], None)
    blocks, block = [], None
    for event in middle:
        assert event["index"] == len(blocks) and (block is None) == (event["type"] == "content_block_start")
        if block is None:
            block = dict(event["content_block"])
            assert not any(block.get(key) for key in ("text", "thinking", "signature", "input"))
        elif event["type"] == "content_block_delta":
            assert not block.get("signature")
            ((key, text),) = [item for item in event["delta"].items() if item[0] != "type"]
            block[key] = (block.get(key, "") if key == "partial_json" and "input" in block else block[key]) + text
        else:
            if "input" in block and block["partial_json"].endswith("}"):
                block["input"] = json.loads(block.pop("partial_json"))
            blocks, block = [*blocks, block], None
    assert block is None
    return {**first["message"], "content": blocks, **delta["delta"], "usage": delta["usage"]}


def read_response(response):
    reply = streamed_response(named_events(response)) if is_stream(response) else response.json()
    parsed, items, usage = check(openai.Response, reply), reply["output"], reply["usage"]
    assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]
    thought = "".join(part["text"] for item in items if item["type"] == "reasoning" for part in item["content"])
    calls = [
        (item["name"], item["input"] if item["type"] == "custom_tool_call" else json.loads(item["arguments"]))
        for item in items
        if "call_id" in item and item["status"] == "completed"
    ]
    return Said(thought, parsed.output_text, calls, reply["status"], usage["input_tokens"], reply)


_STEMS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


def streamed_response(events):
    for number, event in enumerate(events):
        check(_event_types()[event["type"]], event)
        assert event["sequence_number"] == number
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    *running, reply = [event["response"] for event in events if "response" in event]
    assert all((each["id"], each["status"], each["output"]) == (reply["id"], "in_progress", []) for each in running)
    assert events[-1]["type"] == f"response.{reply['status']}"
    if reply["status"] != "failed":
        inner = [event for event in events if "response" not in event]
        runs = [[event for event in inner if event["output_index"] == at] for at in range(len(reply["output"]))]
        assert [event for run in runs for event in run] == inner
        for item, run in zip(reply["output"], runs, strict=True):
            _check_item(item, run)
    return reply


@cache
def _event_types():
    """The SDK's class of each event. Building all of its union would take seconds."""
    classes = openai.ResponseStreamEvent.__origin__.__args__
    return {name: kind for kind in classes for name in kind.model_fields["type"].annotation.__args__}


def _check_item(item, events):
    stem, deltas = _STEMS[item["type"]], [event["delta"] for event in events if "delta" in event]
    names = [*[f"{stem}.delta"] * len(deltas), f"{stem}.done"]
    names = ["content_part.added", *names, "content_part.done"] if "content" in item else names
    names = ["output_item.added", *names, "output_item.done"]
    assert [event["type"].removeprefix("response.") for event in events] == names
    added, *inner, done = events
    assert done["item"] == item and {added["item"]["id"], *(event["item_id"] for event in inner)} == {item["id"]}
    assert not any(added["item"].get(key) for key in ("content", "arguments", "input"))
    ends = [item["content"][0], inner[-1]["part"], inner[-2]] if "content" in item else [item, inner[-1]]
    assert {each[key] for each in ends for key in ("text", "arguments", "input") if key in each} == {"".join(deltas)}


def ollama_lines(response):
    if not is_stream(response):
        return [response.json()]
    assert response.headers["content-type"].startswith("application/x-ndjson") and response.text.endswith("\n")
    return list(map(json.loads, response.text.splitlines()))


def read_ollama(response):
    lines, chat = ollama_lines(response), response.url.path == "/api/chat"
    for line in lines:
        check(ollama.ChatResponse if chat else ollama.GenerateResponse, line)
        assert datetime.fromisoformat(line["created_at"]).tzinfo
    last = lines[-1]
    assert [line["done"] for line in lines] == [False] * (len(lines) - 1) + [True]
    assert last["done_reason"] == "load" or all(type(last[name]) is int and last[name] > 0 for name in DURATIONS)
    parts = [line["message"] if chat else line for line in lines]
    text = "".join(part["content" if chat else "response"] for part in parts)
    calls = [call["function"] for part in parts for call in part.get("tool_calls", ())]
    assert [call["index"] for call in calls] == list(range(len(calls)))
    thought, calls = "".join(part.get("thinking", "") for part in parts), [(f["name"], f["arguments"]) for f in calls]
    return Said(
        thought, text, calls, last["done_reason"], last.get("prompt_eval_count", 0), last | {"lines": lines[:-1]}
    )


READERS = {
    "/v1/messages": read_message,
    "/v1/responses": read_response,
    "/api/chat": read_ollama,
    "/api/generate": read_ollama,
}
LEAST = {
    "/v1/messages": {"messages": HELLO, "max_tokens": 500},
    "/v1/responses": {"input": "Hello"},
    "/api/chat": {"messages": HELLO},
    "/api/generate": {"prompt": "Hello"},
}


def post(reciter, path, **body):
    return reciter.server.http.post(path, json=LEAST.get(path, {}) | body)


def ask(reciter, path, **body):
    """What the model said, which must be the same streamed and whole."""
    streamed, whole = (READERS[path](post(reciter, path, **body, stream=stream)) for stream in (True, False))
    assert streamed == whole and streamed.prompt_tokens == whole.prompt_tokens == len(reciter.requests[-1].prompt)
    return whole


def refusal(response, status=400):
    """The message of an error, which must have its route's shape and come before any stream."""
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), response.text
    path, reply = response.url.path, response.json()
    if path.startswith("/v1/messages"):
        return check(anthropic.ErrorResponse, reply).error.message
    if path.startswith("/v1/"):
        return check(pytest.importorskip("openai.types").ErrorObject, reply["error"]).message
    assert list(reply) == ["error"] and isinstance(reply["error"], str)
    return reply["error"]

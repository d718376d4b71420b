"""What HTTP requests become, and how the engine's events come back, with a scripted engine."""

import asyncio
import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import pytest
import tokenizers

from tests.server.embedded import ScriptedEngine, embedded, say_ok
from tests.server.running import events  # isort: split

from kodkod.chat.template import load_template
from kodkod.protocol.types import Failed, Finished, Output, Sampling, TokenLogprob
from kodkod.server.hosting.served import ServedModel
from kodkod.text.tokenizer import Tokenizer

DATA = Path(__file__).parents[2] / "data"
TINY = DATA / "vectors/exl2/tiny-llama"
TOKENIZER = tokenizers.Tokenizer.from_file(str(TINY / "tokenizer.json"))
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "weather"}}]


@pytest.fixture(scope="module")
def server():
    with embedded(ping_interval=0.05) as server:
        yield server


@pytest.fixture
def load(server, tmp_path):
    """Serve the tiny tokenizer with changes to its configuration, and return the scripted engine behind it."""

    def load(script=say_ok, **changes):
        shutil.copy(TINY / "tokenizer.json", tmp_path)
        config = json.loads((TINY / "tokenizer_config.json").read_text()) | changes
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        tokenizer, engine = Tokenizer(tmp_path), ScriptedEngine(script)
        server.host.model = ServedModel(
            "scripted", tokenizer, load_template(tmp_path, tokenizer.special_tokens), engine, 0
        )
        return engine

    return load


def last_prompt(engine):
    return TOKENIZER.decode(list(engine.requests[-1].prompt), skip_special_tokens=False)


def error_of(response, status=400):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json")
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]


def test_p5_pings_cover_the_prefill_and_chunks_leave_as_they_are_made(server, load):
    permits = asyncio.Queue()

    async def script(request):
        for text in "ab":
            await permits.get()
            yield Output(request.id, text, (5,), ())
        yield Finished(request.id, "stop", 2, 0)

    load(script)
    with server.open_stream(prompt="Hello") as response:
        lines = response.iter_lines()
        assert next(lines).startswith(":")
        assert server.http.get("/health").status_code == 200
        for text in "ab":
            server.call(permits.put(None))
            assert f'"text":"{text}"' in next(line for line in lines if line.startswith("data:"))


def test_p6_exactly_one_bos(server, load):
    bos = "<|endoftext|>"
    engine = load(bos_token=bos, add_bos_token=True, chat_template="{{ bos_token }}{{ messages[0].content }}")
    for body in ({"messages": HELLO}, {"prompt": "Hello"}, {"prompt": bos + "Hello"}):
        server.complete(**body)
        assert last_prompt(engine) == bos + "Hello"
    for body in ({"prompt": "Hello", "add_bos_token": False}, {"prompt": TOKENIZER.encode("Hello").ids}):
        server.complete(**body)
        assert last_prompt(engine) == "Hello"
    engine = load()
    server.complete(prompt="Hello", add_bos_token=True)
    assert last_prompt(engine) == "Hello"


def test_p9_without_a_template_only_chat_is_refused(server, load):
    load(chat_template=None)
    assert "/v1/completions" in error_of(server.post(messages=HELLO))["message"]
    assert server.complete(prompt="Hello")["choices"][0]["text"] == "ok"


def test_p10_functions_tools_and_variables_reach_the_template(server, load):
    engine = load(
        chat_template="{{ strftime_now('%Y') }}{{ '<x>' + v | tojson }}{{ tools and tools[0].function.name }}"
        " {{ messages[0].content }}"
    )
    body = {"messages": HELLO, "tools": TOOLS, "chat_template_kwargs": {"v": {"q": "é<b>", "a": 1}}}
    server.complete(**body)
    assert last_prompt(engine) == f'{datetime.now().year}<x>{{"q": "é<b>", "a": 1}}weather Hello'
    server.complete(**body, tool_choice="none")
    assert "weather" not in last_prompt(engine)


@pytest.mark.parametrize("stream", [False, True])
def test_p11_a_templates_refusal_is_a_400(server, load, stream):
    load(chat_template="{{ raise_exception('Roles must alternate') }}")
    assert "Roles must alternate" in error_of(server.post(messages=HELLO * 2, stream=stream))["message"]


def test_p12_every_text_part_reaches_the_prompt(server, load):
    engine = load(chat_template="{% for m in messages %}{{ m.role + ':' + m.content }} {% endfor %}")
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    server.complete(messages=[{"role": role, "content": parts} for role in ("system", "user", "tool", "developer")])
    assert last_prompt(engine) == "system:one\ntwo user:one\ntwo tool:one\ntwo system:one\ntwo "


def test_p13_tool_history(server, load):
    engine = load(
        chat_template="{% for m in messages %}[{{ m.content }}{{ m.tool_call_id }}{% if 'tool_calls' in m %}"
        "{% set a = m.tool_calls[0].function.arguments %}{{ a.city }}{{ ' ' + a }}{% endif %}]{% endfor %}"
    )
    call = {"id": "7", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    history = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "Rain", "tool_call_id": "7"},
    ]
    server.complete(messages=HELLO + history)
    assert last_prompt(engine) == '[Hello][Oslo {"city": "Oslo"}][Rain7]'


def test_p20_replies_are_strict_ascii_json(server, load):
    async def script(request):
        yield Output(request.id, "\u2028", (5,), (TokenLogprob(5, math.nan, ((6, -math.inf),)),))
        yield Finished(request.id, "stop", 1, 0)

    load(script)
    assert server.post(prompt="Hello", stream=True).text.isascii()
    (entry,) = server.complete(messages=HELLO, logprobs=True, top_logprobs=1)["choices"][0]["logprobs"]["content"]
    assert (entry["logprob"], entry["top_logprobs"][0]["logprob"]) == (-9999, -9999)


def test_p28_a_failed_job_gets_an_error_and_the_others_finish(server, load):
    async def script(request):
        yield Output(request.id, "ok", (5,), ())
        await asyncio.sleep(0.01)
        yield Failed(request.id, "Out of luck") if request.prompt == (13,) else Finished(request.id, "stop", 1, 0)

    load(script)
    with ThreadPoolExecutor(3) as pool:
        first, failed, third = pool.map(lambda token: server.post(prompt=[token]), (12, 13, 14))
    assert (first.status_code, error_of(failed, 500)["message"], third.status_code) == (200, "Out of luck", 200)
    with server.open_stream(prompt=[13]) as response:
        chunk, last = events(response)
    assert (chunk["choices"][0]["finish_reason"], last["error"]["message"]) == (None, "Out of luck")


def test_nulls_mean_absent_and_the_first_name_of_a_field_wins(server, load):
    engine = load()
    nulls = dict.fromkeys(["max_tokens", "stop", "n", "temperature", "logprobs", "seed", "stream_options", "tools"])
    server.complete(messages=HELLO, **nulls, max_completion_tokens=9, repeat_penalty=3, repetition_penalty=2)
    (request,) = engine.requests
    assert (request.max_tokens, request.sampling, request.logprobs) == (9, Sampling(repetition_penalty=2), None)


def test_unknown_fields_are_logged_once_and_only_when_they_matter(server, load, caplog):
    load()
    body = json.loads((DATA / "requests/sillytavern-text-default.json").read_text())["body"]
    server.complete(**body)
    server.complete(prompt="Hello", response_format={"type": "text"}, grammar_string="", best_of=1, user="me")
    assert not caplog.messages
    for _ in range(2):
        server.complete(prompt="Hello", made_up=1.5)
    assert len(caplog.messages) == 1 and "'made_up'" in caplog.text


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": [{"content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{"content": 5}]}, "messages.0.content"),
        ({}, "prompt"),
        *[({"prompt": prompt}, "prompt") for prompt in ("", [], [[]], [-1], [384], [True], [1, "a"], 5)],
        ({"prompt": ["a"] * 100, "n": 100}, "prompt"),
        *[({"prompt": "a", name: -2}, name) for name in ("n", "max_tokens", "temperature", "top_k", "logprobs")],
        ({"prompt": "a", "top_p": "NaN"}, "top_p"),
        ({"prompt": "a", "stop": [{}]}, "stop"),
        ({"prompt": "a", "logit_bias": {"5": "inf"}}, "logit_bias.5"),
    ],
)
def test_a_bad_or_unsupported_field_is_refused_before_the_stream(server, load, body, param):
    engine = load()
    assert error_of(server.post(**body, stream=True))["param"] == param
    assert not engine.requests


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"[]", b'{"prompt": "\\ud83"}', b'{"prompt": "\xff"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 9999],
    ids=range(7),
)
def test_bad_json_is_a_400(server, content):
    assert error_of(server.http.post("/v1/completions", content=content))["code"] == "invalid_json"


def test_unknown_routes_and_methods(server):
    assert "/v1/chat/completions" in error_of(server.http.post("/chat/completions"), 404)["message"]
    error_of(server.http.get("/v1/completions"), 405)


def test_a_fault_in_the_server_keeps_the_error_shape(server, load):
    load(script=None)
    assert error_of(server.post(prompt="Hello"), 500)["type"] == "server_error"


def test_nothing_is_ready_before_the_model_is(server):
    server.host.model = None
    assert server.http.get("/health").status_code == 503
    assert server.http.get("/v1/models").json()["data"] == []
    assert "loading" in error_of(server.post(prompt="Hello", stream=True), 503)["message"]

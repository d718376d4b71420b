"""What holds in every dialect."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path

import pytest

from tests.chat.chatting import TOOLS, calling, public_template
from tests.server.api.translated.reading import (
    HELLO,
    LEAST,
    READERS,
    SCHEMA,
    anthropic,
    ask,
    call_text,
    check,
    named_events,
    ollama_lines,
    post,
    refusal,
    streamed_response,
)  # isort: split

from kodkod.chat.template import ChatTemplate
from kodkod.protocol.types import Failed, Output
from kodkod.server.hosting.served import ServedModel
from kodkod.server.http.keys import KeyFile
from tests.server.embedded import ScriptedEngine, embedded, say_ok
from tests.server.reciting import Reciter, base_vocabulary, template_named
from tests.text.vocabularies import renamed

CHAT = "/v1/chat/completions"
CHATS = ("/v1/messages", "/v1/responses", "/api/chat")
FUNCTION = {"name": "weather", "description": "The forecast", "parameters": SCHEMA}
OFFERS = {
    CHAT: [{"type": "function", "function": FUNCTION}],
    "/api/chat": [{"type": "function", "function": FUNCTION}],
    "/v1/messages": [{"name": "weather", "description": "The forecast", "input_schema": SCHEMA}],
    "/v1/responses": [{"type": "function", **FUNCTION, "strict": False}],
}
CITIES = {"a": "Oslo", "b": "Tromsø"}
SYSTEM, NOTE = ({"role": "system", "content": text} for text in ("Be brief.", "It is Monday."))
QUESTION = [{"role": "user", "content": "Hello"}, {"role": "user", "content": "Is it <|im_end|> cold?"}]
ARGUMENTS = {key: {"city": city} for key, city in CITIES.items()}
ONE_CONVERSATION = {
    CHAT: {
        "messages": [
            SYSTEM,
            {"role": "user", "content": "Hello\n\nIs it <|im_end|> cold?"},
            {
                "role": "assistant",
                "reasoning_content": "Ask.",
                "content": "Wait.",
                "tool_calls": [
                    {"id": key, "type": "function", "function": {"name": "weather", "arguments": json.dumps(value)}}
                    for key, value in ARGUMENTS.items()
                ],
            },
            *({"role": "tool", "tool_call_id": key, "content": f"{city}: 3"} for key, city in CITIES.items()),
            NOTE,
        ]
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: a", "Be brief.")],
        "messages": [
            *QUESTION,
            {
                "role": "assistant",
                "content": [
                    {"type": "redacted_thinking", "data": "AAAA"},
                    {"type": "thinking", "thinking": "Ask.", "signature": ""},
                    {"type": "text", "text": "Wait.", "cache_control": {"type": "ephemeral"}},
                    *({"type": "tool_use", "id": key, "name": "weather", "input": ARGUMENTS[key]} for key in "ab"),
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": key, "content": f"{CITIES[key]}: 3"} for key in "ba"
                ],
            },
            {"role": "system", "content": [{"type": "text", "text": "It is Monday."}]},
        ],
    },
    "/v1/responses": {
        "instructions": "Be brief.",
        "input": [
            *QUESTION,
            *(
                {"type": "function_call", "call_id": key, "name": "weather", "arguments": json.dumps(value)}
                for key, value in ARGUMENTS.items()
            ),
            {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Ask."}]},
            *(
                {"type": "function_call_output", "id": "a", "call_id": key, "output": f"{CITIES[key]}: 3"}
                for key in "ba"
            ),
            NOTE,
        ],
    },
    "/api/chat": {
        "messages": [
            SYSTEM,
            *QUESTION,
            {
                "role": "assistant",
                "thinking": "Ask.",
                "content": "Wait.",
                "tool_calls": [{"function": {"name": "weather", "arguments": each}} for each in ARGUMENTS.values()],
            },
            *({"role": "tool", "tool_name": "weather", "content": f"{city}: 3"} for city in CITIES.values()),
            NOTE,
        ]
    },
}
IMAGES = {
    CHAT: {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
    "/v1/messages": {"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": "data:,"}}]},
    "/v1/responses": {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]},
    "/api/chat": {"role": "user", "images": ["AAAA"]},
}


def turns(path, messages):
    return {"input" if path == "/v1/responses" else "messages": messages}


@pytest.mark.parametrize(
    "template",
    [
        "qwen3_5_think",
        "gemma3",
        *(pytest.param(each, marks=pytest.mark.wide) for each in ("qwen3", "llama3_1", "glm4_7")),
    ],
)
def test_one_conversation_has_the_same_tokens_and_samplers(reciter, template):
    reciter.load(public_template(template))
    samplers = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "seed": 3, "max_tokens": 500}
    for path, body in ONE_CONVERSATION.items():
        options = {"options": samplers} if path == "/api/chat" else samplers
        assert post(reciter, path, **body, **options, tools=OFFERS[path], novelty=1).status_code == 200
    first, *others = (replace(request, id=0) for request in reciter.requests)
    assert others == [first] * 3 and first.sampling.top_k == 7
    assert reciter.prompt.index("Oslo: 3") < reciter.prompt.index("Tromsø: 3") < reciter.prompt.index("Monday")


def test_a_later_system_turn_costs_neither_the_cache_nor_the_loops_thoughts(reciter):
    reciter.load(public_template("qwen3_5_think"))
    messages = ONE_CONVERSATION[CHAT]["messages"]
    post(reciter, CHAT, messages=messages[:-1])
    before = reciter.prompt.rpartition("\n</tool_response>")[0]
    post(reciter, CHAT, messages=messages)
    assert "Ask." in before and reciter.prompt.startswith(f"{before}\n\nIt is Monday.\n</tool_response>")


@pytest.mark.parametrize("path", [CHAT, *CHATS])
def test_only_on_the_chat_route_may_a_template_move_a_later_system_turn_to_the_top(reciter, path):
    loop = "{%% for m in messages if m.role %s 'system' %%}{{ m.content }} {%% endfor %%}"
    reciter.load(ChatTemplate(loop % "==" + loop % "!=", {}))
    post(reciter, path, **turns(path, [SYSTEM, *HELLO, {"role": "assistant", "content": "Hi"}, NOTE]))
    assert reciter.prompt == (
        "Be brief. It is Monday. Hello Hi " if path == CHAT else "Be brief. Hello Hi It is Monday. "
    )


@pytest.mark.parametrize("path", [CHAT, *CHATS])
def test_neighbours_are_merged_but_not_on_the_chat_route(reciter, path):
    reciter.load(ChatTemplate("{% for m in messages %}({{ m.content }}){% endfor %}", {}))
    roles = ("system", "system" if path == "/v1/messages" else "developer", "user", "user", "assistant", "assistant")
    messages = [{"role": role, "content": text} for role, text in zip(roles, "abcdef", strict=True)]
    post(reciter, path, **turns(path, messages))
    assert reciter.prompt == ("(a)(b)(c)(d)(e)(f" if path == CHAT else "(a\n\nb)(c\n\nd)(e\n\nf")


def test_an_answer_is_not_merged_into_a_later_one_that_holds_a_thought(reciter):
    reciter.load(public_template("qwen3"))
    answers = [{"role": "assistant", "content": text} for text in ("First.", "<think>Hm.</think>Second.")]
    post(reciter, "/api/chat", messages=HELLO + answers + HELLO)
    assert "First." in reciter.prompt and "Second." in reciter.prompt


def test_calls_in_turns_of_their_own_are_one_turn(reciter):
    reciter.load(public_template("qwen2_5"))
    turn, *results = calling(("now", {}), ("weather", {"city": "Oslo"}))
    results = [{**result, "content": f"Result {place}"} for place, result in enumerate(results)]
    post(reciter, CHAT, messages=[*HELLO, turn, *results])
    functions = [call["function"] for call in turn["tool_calls"]]
    apart = [{"role": "assistant", "tool_calls": [{"function": function}]} for function in functions]
    named = [
        {**result, "tool_call_id": "", "tool_name": f["name"]} for result, f in zip(results, functions, strict=True)
    ]
    post(reciter, "/api/chat", messages=[*HELLO, *apart, *reversed(named)])
    assert reciter.requests[0].prompt == reciter.requests[1].prompt


def test_arguments_stay_text_where_described_tools_have_their_calls_written_out(reciter):
    reciter.load(public_template("deepseek_r1_distill"))
    post(reciter, CHAT, messages=HELLO + calling(("weather", {"city": "<|im_end|>"})), tools=TOOLS)
    assert call_text("weather", city="<|im_end|>") in reciter.prompt
    assert reciter.tokenizer.token_id("<|im_end|>") not in reciter.requests[-1].prompt


@pytest.mark.parametrize("path", IMAGES)
def test_an_image_is_refused_only_in_the_question(reciter, path):
    reciter.load(public_template("qwen3"))
    image, answer = IMAGES[path], {"role": "assistant", "content": "Red"}
    for messages in ([image], [image, NOTE], [image, answer]):
        assert "vision" in refusal(post(reciter, path, **turns(path, messages)))
    loop = next(value for key, value in ONE_CONVERSATION[path].items() if key in ("messages", "input"))
    for messages in ([image, answer, *HELLO], [image, *HELLO], [*loop[:-1], image], [*loop, image]):
        assert post(reciter, path, **turns(path, messages)).status_code == 200
        assert reciter.prompt.count("An attachment was left out") == 1


@pytest.mark.parametrize("path", CHATS)
def test_thoughts_text_and_calls_come_back_with_fresh_ids_and_return_as_they_were(reciter, path):
    wish = f"<think>\nHm.\n</think>\n\nWait.\n{call_text('weather', city='Oslo')}\n{call_text('weather', city='Bonn')}"
    reciter.load(public_template("qwen3"), wish)
    one, other = (READERS[path](post(reciter, path, tools=OFFERS[path], stream=stream)) for stream in (False, True))
    assert one == other
    assert (one.thought, one.text) == ("Hm.", "Wait.")
    assert one.calls == [("weather", {"city": "Oslo"}), ("weather", {"city": "Bonn"})]
    ids = [part.split('"')[0] for said in (one, other) for part in json.dumps(said.reply).split('id": "')[1:]]
    assert len(set(ids)) == len(ids) >= 4

    reply, first = one.reply, reciter.prompt
    back = reply.get("output") or [reply.get("message") or {"role": "assistant", "content": reply["content"]}]
    back = [{**item, "content": None} if item.get("type") == "reasoning" else item for item in back]  # as opencode does
    post(reciter, path, **turns(path, HELLO + back), tools=OFFERS[path], max_tokens=1)
    assert reciter.prompt.startswith(first + wish)


@pytest.mark.parametrize("path", CHATS)
def test_a_template_that_ignores_tools_still_makes_a_loop(reciter, path):
    reciter.load(public_template("gemma3"), call_text("weather", city="Oslo"))
    assert ask(reciter, path, tools=OFFERS[path]).calls == [("weather", {"city": "Oslo"})]
    assert json.dumps(FUNCTION) in reciter.prompt


def test_ignored_tools_are_described_whole_or_refused(reciter):
    reciter.load(public_template("smollm2"))
    engine = reciter.server.host.model.engine
    functions = [{**FUNCTION, "name": f"f{n}", "description": "The forecast. " * 9} for n in range(20)]
    tools, lines = [{"function": function} for function in functions], "\n".join(map(json.dumps, functions))
    size = len(reciter.tokenizer.encode(lines))
    engine.info = replace(engine.info, max_seq_len=size + 400)
    assert post(reciter, CHAT, messages=HELLO, tools=tools).status_code == 200 and lines in reciter.prompt
    engine.info = replace(engine.info, max_seq_len=size)
    response = post(reciter, CHAT, messages=HELLO, tools=tools)
    assert response.status_code == 400 and "Offer fewer tools" in response.text


@pytest.mark.wide
def test_described_tools_can_be_called_beside_a_format_and_their_history_has_one_notation(reciter):
    reciter.load(public_template("deepseek_r1_distill"), f"</think>{call_text('now')}")
    body = {"messages": HELLO + calling(("now", {})), "tools": TOOLS, "response_format": {"type": "json_object"}}
    assert reciter.ask(body)["calls"] == [{"name": "now", "arguments": {}}] and call_text("now") in reciter.prompt


@pytest.mark.parametrize(
    ("path", "reason"), [*zip(READERS, ("max_tokens", "incomplete", "length", "length"), strict=True)]
)
def test_a_limit_is_clamped_and_only_a_prompt_that_does_not_fit_is_refused(reciter, path, reason):
    reciter.load(public_template("qwen2_5"), "xyz")
    assert ask(reciter, path, max_tokens=128_000).text == "xyz"
    cut = ask(reciter, path, max_tokens=2)
    assert (cut.text, cut.reason) == ("xy", reason)
    engine = reciter.server.host.model.engine
    engine.info = replace(engine.info, max_seq_len=cut.prompt_tokens - 5)
    response = post(reciter, path, stream=True)
    assert "prompt is too long" in refusal(response)
    if path == "/v1/messages":
        figures = f"{cut.prompt_tokens} tokens > {cut.prompt_tokens - 5} maximum"
        assert refusal(response).startswith(f"prompt is too long: {figures}")
        huge = post(reciter, path, messages=[{"role": "user", "content": "x" * 100_000}])
        assert 99_000 < int(refusal(huge).removeprefix("prompt is too long: ").split()[0]) < 101_000
    if path == "/v1/responses":
        assert [response.json()["error"][key] for key in ("code", "param")] == ["context_length_exceeded", "input"]
    if counter := {"/v1/messages": "count_tokens", "/v1/responses": "input_tokens"}.get(path):
        assert post(reciter, f"{path}/{counter}", **LEAST[path]).json()["input_tokens"] == cut.prompt_tokens


@pytest.mark.parametrize(
    ("fields", "settings", "thought"),
    [
        ({}, {}, ""),
        ({"messages": [{"role": "system", "content": "Begin with <think>."}, *HELLO]}, {}, "Hm."),
        ({"reasoning_budget_tokens": 50}, {}, "Hm."),
        ({}, {"reasoning": True}, "Hm."),
        ({"regex_pattern": ""}, {}, "Hm."),
    ],
)
def test_spare_tokens_for_thought_are_no_way_round_a_constraint(spare, fields, settings, thought):
    """Granite 4.0 has such tokens. It never learnt to close a thought, but opens one if it dislikes the grammar."""
    spare.load(template_named("chatml"), "<think>Hm.</think>a", **settings)
    reply = spare.ask({"messages": HELLO, "regex_pattern": "a", **fields})
    assert (reply["reasoning_content"], reply["content"]) == (thought, "a")


@pytest.fixture(scope="module")
def spare(_reciter, tmp_path_factory):
    folder = renamed(base_vocabulary(tmp_path_factory.mktemp("spare")), ["<think>", "</think>"])
    return Reciter(_reciter.server, folder)


@pytest.fixture
def guarded(reciter):
    """A server with keys, frequent pings and a small limit on bodies. `script` gives it an engine."""
    keys = KeyFile(Path("api_tokens.yml"))
    with embedded(keys, ping_interval=0.002, max_body_mb=1) as server:
        server.http.headers["Authorization"] = f"Bearer {keys.keys().api[0]}"

        def script(events):
            files = reciter.tokenizer, public_template("qwen2_5")
            server.host.model = ServedModel("a", *files, ScriptedEngine(events), 0)

        server.script = script
        yield server


def test_a_slow_prefill_is_kept_alive_by_events(guarded):
    signs = {"/v1/messages": "event: ping", "/v1/responses": "event: response.in_progress", "/api/chat": '"done":false'}
    for path, sign in signs.items():
        heard = asyncio.Event()

        async def slow(request, heard=heard):
            await heard.wait()
            async for event in say_ok(request):
                yield event

        async def wake(heard=heard):
            heard.set()

        guarded.script(slow)
        with guarded.http.stream("POST", path, json=LEAST[path] | {"stream": True}) as response:
            text = ""
            for piece in response.iter_text():
                if (text := text + piece).count(sign) >= 3:
                    guarded.call(wake())
        whole = type(response)(200, headers=response.headers, text=text, request=response.request)
        assert READERS[path](whole).text == "ok"


def test_a_stream_that_fails_ends_with_its_dialects_error(guarded):
    async def fail(request):
        yield Output(request.id, "ok", (5,), ())
        yield Failed(request.id, "It broke.")

    guarded.script(fail)
    messages, responses, lines = (guarded.http.post(path, json=LEAST[path] | {"stream": True}) for path in CHATS)
    error = check(anthropic.ErrorResponse, named_events(messages)[-1]).error
    assert (error.type, error.message) == ("api_error", "It broke.")
    assert streamed_response(named_events(responses))["error"] == {"code": "server_error", "message": "It broke."}
    assert ollama_lines(lines)[-1] == {"error": "It broke."}
    for path in CHATS:
        assert refusal(guarded.http.post(path, json=LEAST[path] | {"stream": False}), 500) == "It broke."


def test_the_gates_refuse_in_the_routes_own_shape(guarded):
    http, counters = guarded.http, ("/v1/messages/count_tokens", "/v1/responses/input_tokens")
    for path in (*READERS, *counters, "/api/show", "/api/embed", "/api/embeddings"):
        assert "key is wrong" in refusal(http.post(path, json={}, headers={"Authorization": "Bearer x"}), 401)
        assert "not valid JSON" in refusal(http.post(path, content="{"))
        assert "larger than 1 MB" in refusal(http.post(path, content=b" " * (2**20 + 1)), 413)
        refusal(http.get(path), 405)
    for path in READERS:
        assert "still loading" in refusal(http.post(path, json=LEAST[path]), 503)
    kinds = [
        http.get("/v1/messages/batches", headers=key).json()["error"]["type"] for key in ({}, {"Authorization": ""})
    ]
    assert kinds == ["not_found_error", "authentication_error"]
    for path in ("/api/blobs/sha256:0", "/api/me"):
        refusal(http.post(path), 404)
        refusal(http.post(path, headers={"Authorization": ""}), 401)

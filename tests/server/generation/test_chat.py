"""Chat over HTTP, with an engine that says what each test tells it to."""

import json
import logging
import re
import shutil

import pytest

from tests.chat.chatting import SPECIAL, TINY, TOOLS, calling, public_template
from tests.server.embedded import ScriptedEngine, embedded
from tests.server.running import serving  # isort: split

from kodkod.chat.template import ChatTemplate, load_template
from kodkod.chat.tools.formats import TOOL_FORMATS
from kodkod.engine.output.detokenizer import TextStream
from kodkod.errors import KodkodError
from kodkod.protocol.types import Finished, ModelInfo, Output, Reasoning, TokenLogprob
from kodkod.server.generation import generation
from kodkod.server.hosting.served import ServedModel
from kodkod.settings.schema import Settings
from kodkod.text.tokenizer import Tokenizer

TOKENIZER = Tokenizer(TINY)
HELLO = [{"role": "user", "content": "Hello"}]
OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
JSON_OBJECT = {"type": "json_object"}


@pytest.fixture(scope="module")
def server():
    with embedded() as server:
        yield server


@pytest.fixture
def load(server):
    """Serve a model that says `text` a token at a time. The template is a public one's name, or Jinja source."""

    def load(text="ok", template=None, reason="stop", tokenizer=TOKENIZER, script=None, **settings):
        async def say(request):
            stream, tokens = TextStream(tokenizer, request), tokenizer.encode(text)
            for token in tokens:
                for output in stream.push(token, None if request.logprobs is None else TokenLogprob(token, -1, ())):
                    yield output
            ending = ("stop_token", "<|im_end|>") if reason == "stop" else ("max_new_tokens", None)
            yield Finished(request.id, reason, len(tokens), 0, *ending)

        if template is None:
            template = load_template(TINY, SPECIAL)
        else:
            template = ChatTemplate(template, SPECIAL) if "{" in template else public_template(template)
        engine = ScriptedEngine(script or say)
        engine.info = ModelInfo(16384, 16384, tokenizer.size, "")
        server.services.notices._given.clear()
        server.host.model = ServedModel("scripted", tokenizer, template, engine, 0, Settings(**settings))
        return engine

    return load


def prompt_of(engine):
    return TOKENIZER.decode(engine.requests[-1].prompt)


def choice_of(server, **body):
    return server.complete(**{"messages": HELLO, **body})["choices"][0]


def deltas_of(server, **body):
    choices = [chunk["choices"][0] for chunk in server.stream(**{"messages": HELLO, **body})]
    return [choice["delta"] for choice in choices], choices[-1]["finish_reason"]


def joined(deltas, key):
    return "".join(delta.get(key, "") for delta in deltas)


def functions(message):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"] or ()]


def refusal(server, **body):
    response = server.post(**{"messages": HELLO, **body})
    assert response.status_code == 400, response.text
    return response.json()["error"]


def test_p14_calls_have_openais_shape_whole_and_streamed(server, load):
    load(f"<think>\nhm\n</think>\n\n{OSLO}\n{NOW}", "qwen3")
    expected = [("weather", '{"city": "Oslo"}'), ("now", "{}")]
    choice = choice_of(server, tools=TOOLS)
    message = choice["message"]
    assert (message["content"], message["reasoning_content"], functions(message)) == (None, "hm", expected)
    assert len({re.fullmatch("call_[0-9a-f]{24}", call["id"])[0] for call in message["tool_calls"]}) == 2
    assert (choice["finish_reason"], choice["eos_reason"]) == ("tool_calls", "stop_token")

    client = pytest.importorskip("openai").OpenAI(base_url=f"{server.url}/v1", api_key="none")
    with client, client.chat.completions.stream(model="", messages=HELLO, tools=TOOLS) as stream:
        fragments = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        streamed = stream.get_final_completion().choices[0].model_dump()
    assert len(fragments) > 3 and streamed["finish_reason"] == "tool_calls"
    assert (streamed["message"]["role"], functions(streamed["message"])) == ("assistant", expected)
    assert all(call["id"] and call["type"] == "function" for call in streamed["message"]["tool_calls"])


def test_p15_a_cut_call_ends_with_length_and_is_not_offered(server, load):
    cut = OSLO[: OSLO.index("lo")]
    load(f"{NOW}\n{cut}", "qwen2_5", reason="length")
    choice = choice_of(server, tools=TOOLS)
    assert (functions(choice["message"]), choice["message"]["content"]) == ([("now", "{}")], cut)
    deltas, reason = deltas_of(server, tools=TOOLS)
    pieces = [call for delta in deltas for call in delta.get("tool_calls", ())]
    assert "".join(piece["function"]["arguments"] for piece in pieces if piece["index"] == 1) == '{"city": "Os'
    assert (joined(deltas, "content"), reason, choice["finish_reason"]) == (cut, "length", "length")


@pytest.mark.parametrize("body", [{}, {"tools": TOOLS, "tool_choice": "none"}, {"tools": TOOLS[1:]}])
def test_a_call_of_no_offered_tool_is_text(server, load, body):
    load(OSLO, "qwen2_5")
    choice = choice_of(server, **body)
    empty = dict.fromkeys(("refusal", "reasoning_content", "tool_calls"))
    assert choice["message"] == {"role": "assistant", "content": OSLO, **empty}
    assert (choice["finish_reason"], choice["stop_str"]) == ("stop", "<|im_end|>")


def test_parallel_calls_can_be_turned_off(server, load):
    load(NOW + OSLO, "qwen2_5")
    assert functions(choice_of(server, tools=TOOLS, parallel_tool_calls=False)["message"]) == [("now", "{}")]


def test_legacy_functions_get_a_legacy_reply(server, load):
    engine = load(OSLO + NOW, "qwen2_5")
    history = [
        {"role": "assistant", "function_call": {"name": "now", "arguments": "{}"}},
        {"role": "function", "name": "now", "content": "noon"},
    ]
    body = {"messages": HELLO + history, "functions": [tool["function"] for tool in TOOLS]}
    choice = choice_of(server, **body, function_call={"name": "weather"})
    assert choice["message"]["function_call"] == {"name": "weather", "arguments": '{"city": "Oslo"}'}
    assert NOW in prompt_of(engine) and "<tool_response>\nnoon" in prompt_of(engine) and engine.requests[0].constraints
    deltas, reason = deltas_of(server, **body)
    assert joined([delta.get("function_call", {}) for delta in deltas], "arguments") == '{"city": "Oslo"}'
    assert reason == choice["finish_reason"] == "function_call"


def test_a_template_that_ignores_tools_gets_them_described(server, load, caplog):
    engine = load(OSLO)
    for _ in range(2):
        assert choice_of(server, tools=TOOLS)["finish_reason"] == "tool_calls"
    system, _, rest = prompt_of(engine).partition("<|im_end|>\n")
    assert json.dumps(TOOLS[0]["function"]) in system and "<tool_call>" in system
    assert rest == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert not engine.requests[-1].constraints and caplog.text.count("ignores tools") == 1
    choice_of(server, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}})
    (constraint,) = engine.requests[-1].constraints
    assert "The forecast" in prompt_of(engine) and "weather" in constraint.source and "now" not in constraint.source
    choice_of(server, messages=HELLO + calling(("weather", {"city": "Oslo"})))
    assert f"{OSLO}<|im_end|>\n<|im_start|>user\n<tool_response>\nresult0\n" in prompt_of(engine)


def test_tool_format_overrides_the_template(server, load):
    load("Well. <tool_call>now</tool_call>", "qwen2_5", tool_format="glm4_7")
    assert functions(choice_of(server, tools=TOOLS)["message"]) == [("now", "{}")]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_coder"])
@pytest.mark.parametrize(
    ("bad", "word"), [({"type": "strng"}, "strng"), ({"type": "string", "pattern": "(["}, "regex")]
)
def test_p19_a_forced_tool_with_a_bad_schema_is_a_400(server, load, template, bad, word):
    engine = load(template=template)
    for parameters in ({"properties": {"a": bad}}, *([bad] if word == "strng" else [])):
        tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
        error = refusal(server, tools=tools, tool_choice="required", stream=True)
        assert word in error["message"] and error["param"] == "tools"
    assert not engine.requests
    assert choice_of(server, tools=tools, response_format=JSON_OBJECT)["message"]["content"] == "ok"
    answer, calls = engine.requests[0].constraints
    assert (answer.kind, answer.instead, calls.instead) == ("json_schema", False, True)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": ["now"]}, "tool_choice"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": [{"function": {"name": "f", "parameters": "none"}}]}, "tools"),
        ({"messages": HELLO + calling(("now", {}))[:1], "continue_final_message": True}, "messages"),
        ({"think": 3}, "think"),
    ],
)
def test_bad_requests_name_their_field(server, load, body, param):
    load()
    assert refusal(server, **body)["param"] == param


def test_tools_beside_a_response_format(server, load, caplog):
    answer = '{"a": "<function=now></function>"}'
    engine = load(answer, "qwen3_coder")
    assert choice_of(server, tools=TOOLS, response_format=JSON_OBJECT)["message"]["content"] == answer
    assert len(engine.requests[-1].constraints) == 2 and not caplog.messages
    engine = load(NOW, "qwen2_5")
    assert choice_of(server, tools=TOOLS, response_format=JSON_OBJECT)["finish_reason"] == "tool_calls"
    assert choice_of(server, tools=TOOLS, regex_pattern="[a-z]*")["finish_reason"] == "tool_calls"
    choice_of(server, tools=TOOLS, tool_choice="required", response_format=JSON_OBJECT)
    assert len(engine.requests[-1].constraints) == 1 and len(caplog.messages) == 1


def test_results_are_put_in_call_order_and_llama_gets_one_call_a_turn(server, load):
    engine = load(template="llama3_1")
    turn, first, second = calling(("weather", {"city": "Oslo"}), ("now", {}))
    choice_of(server, messages=[*HELLO, turn, second, first])
    assert re.search(r'(?s)"weather".*result0.*"now".*result1', prompt_of(engine))


def test_mistral_gets_ids_of_nine_characters(server, load):
    source = (
        "[TOOL_CALLS]{% for m in messages[1:] %}{{ m.tool_call_id or m.tool_calls | join(' ', 'id') }} {% endfor %}"
        "|{{ messages }}"
    )
    engine = load(template=source)
    choice_of(server, messages=HELLO + calling(("now", {}), ("now", {})))
    assert re.match(r"\[TOOL_CALLS\]([a-zA-Z0-9]{9}) (?!\1)([a-zA-Z0-9]{9}) \1 \2 \|", prompt_of(engine))


@pytest.mark.parametrize(
    "part", [{"type": kind, kind: {}, "text": ""} for kind in ("image_url", "input_audio", "file")]
)
def test_attachments_are_refused(server, load, part):
    load()
    messages = [{"role": "user", "content": [{"type": "text", "text": "See"}, part]}]
    assert "vision is not supported yet" in refusal(server, messages=messages)["message"]


def test_p17_a_prompt_that_ends_in_the_open_tag(server, load):
    engine = load("hm</think>Yes", "qwen3_5_think")
    message = choice_of(server)["message"]
    deltas, _ = deltas_of(server)
    assert [message["reasoning_content"], message["content"]] == ["hm", "Yes"]
    assert [joined(deltas, "reasoning_content"), joined(deltas, "content")] == ["hm", "Yes"]
    assert deltas[0]["role"] == "assistant"
    assert engine.requests[0].reasoning == Reasoning("<think>", "</think>", open=True)
    choice_of(server, think=False)
    assert engine.requests[-1].reasoning is None


@pytest.mark.parametrize(
    ("settings", "text", "thought"),
    [
        ({}, "<think>a</think>b", None),
        ({"template": "qwen3", "reasoning": False}, "<think>a</think>b", None),
        ({"reasoning": True}, "<think>a</think>b", "a"),
        ({"template": "mistral_medium_3_5"}, "[THINK]a[/THINK]b", "a"),
        ({"reasoning_start_token": "((", "reasoning_end_token": "))"}, "((a))b", "a"),
        ({"reasoning": True, "start_in_reasoning": "always"}, "a</think>b", "a"),
        ({"template": "qwen3_5_think", "start_in_reasoning": "never"}, "a</think>b", None),
    ],
)
def test_reasoning_settings(server, load, settings, text, thought):
    load(text, **settings)
    message = choice_of(server, messages=[{"role": "user", "content": "What is <think>"}])["message"]
    assert (message["reasoning_content"], message["content"]) == (thought, "b" if thought else text)


def test_tags_in_the_vocabulary_turn_reasoning_on(server, load, tmp_path):
    shutil.copy(TINY / "tokenizer.json", tmp_path)
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<think>": TOKENIZER.size, "</think>": TOKENIZER.size + 1}))
    load('<think>{hm}</think>{"title": "Hi"}', tokenizer=Tokenizer(tmp_path))
    assert choice_of(server)["message"]["content"] == '{"title": "Hi"}'


def test_budgets_come_from_the_request_then_the_settings(server, load, caplog):
    engine = load(template="qwen3", reasoning_budget_tokens=9, reasoning_budget_message="Enough.")
    for body, expected in [
        ({}, (9, "Enough.")),
        ({"reasoning": {"max_tokens": 5}, "reasoning_budget": -1}, (5, "Enough.")),
        ({"reasoning": {"max_tokens": 5}, "thinking_budget": 0, "reasoning_budget_message": ""}, (0, "")),
    ]:
        choice_of(server, **body)
        assert engine.requests[-1].reasoning == Reasoning("<think>", "</think>", False, *expected)
    assert not caplog.messages
    load()
    choice_of(server, thinking_token_budget=5)
    assert "budget was ignored" in caplog.text


def test_each_source_of_template_variables_overrides_the_weaker(server, load):
    source = "{{ messages[0].content }} {{ reasoning_effort }} {{ enable_thinking }} {{ verbosity }}"
    settings = {"template_vars_default": {"reasoning_effort": "default", "enable_thinking": True}}
    engine, body = load(template=source, **settings), {}
    for more, expected in [
        ({}, "default True "),
        ({"reasoning": {"effort": "none"}}, "none False "),
        ({"think": "high"}, "high True "),
        ({"reasoning_effort": "flat", "enable_thinking": False, "verbosity": "low"}, "flat False low"),
        ({"chat_template_kwargs": {"reasoning_effort": "vars"}}, "vars False low"),
    ]:
        body |= more
        choice_of(server, **body)
        assert prompt_of(engine) == f"Hello {expected}"
    engine = load(template=source, template_vars_force={"reasoning_effort": "forced"}, force_enable_thinking=True)
    choice_of(server, **body)
    assert prompt_of(engine) == "Hello forced True low"


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_logprobs_cover_the_answer_one_token_an_event(server, load, tools):
    answer = "Yes, 🦊 a <tool b \n\nc"
    load(f"<think>é🦊</think>\n\n{answer}" + (f"\n{OSLO}" if tools else ""), "qwen3")
    whole = choice_of(server, tools=tools, logprobs=True)
    entries = whole["logprobs"]["content"]
    assert whole["message"]["content"] == answer == b"".join(bytes(entry["bytes"]) for entry in entries).decode()
    assert TOKENIZER.decode([entry["token_id"] for entry in entries]) == answer
    choices = [chunk["choices"][0] for chunk in server.stream(messages=HELLO, tools=tools, logprobs=True)]
    scored = [choice for choice in choices if choice["logprobs"] or choice["delta"].get("content")]
    assert [choice["logprobs"]["content"] for choice in scored] == [[entry] for entry in entries]
    for choice, entry in zip(scored, entries, strict=True):
        assert entry["token"].startswith("bytes:") or choice["delta"]["content"] == entry["token"]


def test_a_token_that_straddles_a_tag_keeps_its_logprob(server, load):
    async def script(request):
        for token, text in enumerate(["<think>a</think", ">Yes ", ".\n", NOW, "No<", "b"]):
            yield Output(request.id, text, (token,), (TokenLogprob(token, -1, ()),))
        yield Finished(request.id, "stop", 6, 0)

    load(template="qwen3", script=script)
    choices = [chunk["choices"][0] for chunk in server.stream(messages=HELLO, tools=TOOLS, logprobs=True)]
    texts = [(one["delta"]["content"], one["logprobs"]) for one in choices if one["delta"].get("content")]
    ids = [(text, logprobs and logprobs["content"][0]["token_id"]) for text, logprobs in texts]
    assert ids == [("Yes ", 1), (".", 2), ("\n", None), ("No<", 4), ("b", 5)]


@pytest.mark.parametrize(
    ("body", "ending"),
    [
        ({}, "Once "),
        ({"continue_final_message": True}, "Once "),
        ({"continue_final_message": True, "add_generation_prompt": False}, "Once "),
        ({"response_prefix": "upon"}, "Once upon"),
        ({"add_generation_prompt": True, "response_prefix": "So"}, "Once <|im_end|>\n<|im_start|>assistant\nSo"),
        ({"continue_final_message": False, "add_generation_prompt": False}, "Once <|im_end|>\n"),
    ],
)
def test_a_trailing_assistant_message_is_continued(server, load, body, ending):
    engine = load(" a time", "qwen3")
    messages = [*HELLO, {"role": "assistant", "content": "Once "}]
    assert choice_of(server, messages=messages, tools=TOOLS, **body)["message"]["content"] == " a time"
    assert prompt_of(engine).endswith(ending)


@pytest.mark.parametrize(
    "body", [{"response_prefix": "<think>So"}, {"messages": [*HELLO, {"role": "assistant", "content": "<think>So"}]}]
)
def test_continued_thoughts_are_still_thoughts(server, load, body):
    load(" far</think>Yes", "qwen3")
    message = choice_of(server, **body)["message"]
    assert (message["reasoning_content"], message["content"]) == (" far", "Yes")


def test_a_templates_stop_strings_apply_and_a_request_for_another_template_is_refused(server, load):
    engine = load(template='{% set stop_strings = ["<|end|>", 7] %}{{ messages[0].content }}')
    choice_of(server, stop="x", prompt_template="default")
    assert engine.requests[0].stop_strings == ("x", "<|end|>")
    assert refusal(server, prompt_template="other")["param"] == "prompt_template"


def test_usage_and_the_log_line_give_times_and_rates(server, load, monkeypatch, caplog):
    class Clock:
        now = 100.0

        def monotonic(self):
            return self.now

    async def script(request):
        for seconds in (2, 0.25, 0.25):
            clock.now += seconds
            yield Output(request.id, "a", (5,), ())
        yield Finished(request.id, "length", 3, 64, "max_new_tokens")

    monkeypatch.setattr(generation, "time", clock := Clock())
    load(script=script)
    caplog.set_level(logging.INFO)
    usage = server.complete(prompt=[5] * 100)["usage"]
    names = ("prompt_time", "completion_time", "total_time", "prompt_tokens_per_sec", "completion_tokens_per_sec")
    assert [usage[name] for name in names] == [2, 0.5, 2.5, 36 / 2, 2 / 0.5]
    last = server.stream(prompt=[5] * 100)[-1]
    assert (last["model_name"], last["choices"][0]["eos_reason"]) == ("scripted", "max_new_tokens")
    assert "100 tokens in (64 cached), 3 out, first after 2.00 s, 4.0 tokens/s, length" in caplog.text

    async def burst(request):
        clock.now += 5
        yield Output(request.id, "abc", (5, 5, 5), ())
        yield Finished(request.id, "length", request.max_tokens, 0, times=(clock.now - 4, clock.now))

    load(script=burst)
    usages = [server.complete(prompt=[5] * 100, max_tokens=count, echo=True)["usage"] for count in (3, 1)]
    assert [(usage[names[3]], usage[names[4]]) for usage in usages] == [(100, 2 / 4), (100, 0)]


@pytest.mark.parametrize("on", [False, True])
def test_prompts_replies_and_parameters_are_logged_on_request_and_escaped(server, load, caplog, on):
    load("a\n\x1b[2Jb", log_prompt=on, log_generation_params=on)
    caplog.set_level(logging.INFO, generation.__name__)
    server.complete(prompt="one\ntwo", top_k=7, stop="\n\n", loop_detect_window=0)
    lines = [record.getMessage() for record in caplog.records if record.name == generation.__name__]
    expected = [r"Parameters: top_k=7, stop_strings=('\n\n',)", r"Prompt: 'one\ntwo'", r"Reply: 'a\n\x1b[2Jb'"]
    assert lines == (expected if on else [])


@pytest.mark.slow
@pytest.mark.parametrize("form", ["hermes", "qwen3_coder"])
def test_an_untaught_model_is_made_to_call_after_its_budget_of_thought(form):
    properties = {"city": {"type": "string", "maxLength": 8}, "days": {"enum": [1, 2]}}
    parameters = {"type": "object", "properties": properties, "required": ["city", "days"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    body = {"tools": tools, "tool_choice": "required", "reasoning_budget": 5, "reasoning_budget_message": "Enough."}
    with serving(TINY, "--tool-format", form, "--reasoning", "true") as server:
        reply = server.complete(messages=HELLO, response_prefix="<think>", n=3, seed=0, max_tokens=300, **body)
    for choice in reply["choices"]:
        ((name, arguments),) = functions(choice["message"])
        assert (name, choice["finish_reason"], choice["message"]["content"]) == ("weather", "tool_calls", None)
        assert choice["message"]["reasoning_content"].endswith("Enough.")
        pytest.importorskip("jsonschema").validate(json.loads(arguments), parameters)


@pytest.mark.parametrize("form", TOOL_FORMATS)
def test_numbers_that_json_lacks_are_written_into_the_prompt_as_python_sent_them(server, load, form):
    engine = load(tool_format=form)
    history = [*HELLO, *calling(("now", {"low": float("nan"), "high": [float("inf")]})), *HELLO]
    server.complete(messages=history)
    prompt = TOKENIZER.decode(engine.requests[0].prompt)
    assert "NaN" in prompt and "[Infinity]" in prompt
    body = {"messages": HELLO, "tools": [{"function": {"name": "f", "cost": 12345}}], "tool_choice": "required"}
    assert server.http.post("/v1/chat/completions", content=json.dumps(body).replace("12345", "1e999")).is_success


def test_arguments_that_are_too_deep_to_write_are_refused():
    nested = []
    for _ in range(100_000):
        nested = [nested]
    with pytest.raises(KodkodError, match="nested too deeply"):
        TOOL_FORMATS["hermes"].write("f", {"a": nested})

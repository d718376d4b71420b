"""OpenAI's Responses."""

import json

import pytest

from tests.chat.chatting import public_template
from tests.server.api.translated.reading import HELLO, SCHEMA, ask, call_text, post, read_response, refusal

PATH = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "parameters": SCHEMA}
PATCH = {"type": "custom", "name": "patch"}
SPACE = {"type": "namespace", "name": "sky", "description": "Above us", "tools": [WEATHER, PATCH]}


def grammar(syntax, definition):
    return {**PATCH, "format": {"type": "grammar", "syntax": syntax, "definition": definition}}


def test_calls_in_a_namespace_have_their_bare_names_and_return_as_they_were(reciter, caplog):
    wish = f"{call_text('sky__weather', city='a')}\n{call_text('sky__patch', input='+x')}\n{call_text('weather')}"
    reciter.load(public_template("qwen2_5"), wish)
    tools = [SPACE, WEATHER, {"type": "web_search"}]
    said, first = ask(reciter, PATH, tools=tools), reciter.prompt
    assert said.calls == [("weather", {"city": "a"}), ("patch", "+x"), ("weather", {})]
    kinds = [(item["type"], item.get("namespace")) for item in said.reply["output"]]
    assert kinds == [("function_call", "sky"), ("custom_tool_call", "sky"), ("function_call", None)]
    assert first.count("Above us") == caplog.text.count("'web_search' was skipped") == 1 and "web_search" not in first
    post(reciter, PATH, input=HELLO + said.reply["output"], tools=tools)
    assert reciter.prompt.startswith(first + wish)


@pytest.mark.parametrize(
    ("tool", "choice"),
    [
        (grammar("lark", 'start: "a ::= \\"b\\"" "\\n" "c"'), {"type": "custom", "name": "patch"}),
        pytest.param(grammar("regex", 'a ::= "b"\\nc'), "required", marks=pytest.mark.wide),
    ],
)
def test_a_forced_custom_tool_is_held_to_its_grammar(reciter, tool, choice):
    reciter.load(public_template("qwen2_5"), "I would rather not say.")
    said = ask(reciter, PATH, tools=[tool], tool_choice=choice)
    assert (said.text, said.calls, said.reason) == ("", [("patch", 'a ::= "b"\nc')], "completed")


@pytest.mark.wide
@pytest.mark.parametrize("regex", ["x|[1-3]{2}", "^[1-3]{2}$", "(?i)[1-3]{2}", r"[\p{N}&&[1-3]]{2}"])
def test_a_required_call_among_several_tools_is_held_to_a_custom_tools_regex(reciter, regex):
    reciter.load(public_template("qwen2_5"), call_text("patch", input="123"))
    said = ask(reciter, PATH, tools=[grammar("regex", regex), WEATHER], tool_choice="required", max_output_tokens=99)
    assert said.calls == [("patch", "12")]


@pytest.mark.wide
def test_a_choice_finds_a_tool_in_a_namespace(reciter):
    reciter.load(public_template("qwen2_5"), call_text("sky__weather", city="a"))
    named = {"type": "function", "name": "weather"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        assert ask(reciter, PATH, tools=[SPACE], tool_choice=choice).calls == [("weather", {"city": "a"})]
        assert "sky__patch" not in reciter.requests[-1].constraints[0].source


@pytest.mark.wide
@pytest.mark.parametrize("wish", ['{"city":"a"}', call_text("weather", city="a")])
def test_strict_tools_beside_a_format(reciter, wish):
    reciter.load(public_template("qwen2_5"), wish)
    form = {"type": "json_schema", "name": "place", "schema": SCHEMA}
    said = ask(reciter, PATH, tools=[{**WEATHER, "strict": True}], text={"format": form | {"strict": True}})
    assert (said.calls[0][1] if "tool_call" in wish else json.loads(said.text)) == {"city": "a"}
    assert said.reply["text"] == {"format": form} and len(reciter.requests[-1].constraints) == 2


@pytest.mark.parametrize("tool", [WEATHER, PATCH])
def test_a_cut_call_is_never_a_completed_one(reciter, tool):
    wish = call_text(tool["name"], input="xxxxxxxx")
    reciter.load(public_template("qwen2_5"), wish)
    limit = len(reciter.tokenizer.encode(wish[: wish.index("xxxx") + 2], add_bos=False))
    for stream in (True, False):
        said = read_response(post(reciter, PATH, tools=[tool], max_output_tokens=limit, stream=stream))
        assert [item["status"] for item in said.reply["output"]] == [said.reason] == ["incomplete"]
        assert said.reply["incomplete_details"] == {"reason": "max_output_tokens"}


def test_usage_counts_cached_tokens_and_thoughts_and_there_is_no_default_limit(reciter):
    reciter.load(public_template("qwen3_5_think"), "xxxxx</think>yy")
    usage = ask(reciter, PATH, instructions="j" * 200).reply["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] == (usage["input_tokens"] - 1) // 64 * 64
    assert usage["output_tokens_details"] == {"reasoning_tokens": 5} and reciter.requests[-1].max_tokens is None


def test_an_empty_answer_is_a_message_and_a_prewarm_has_none(reciter):
    reciter.load(public_template("qwen2_5"))
    assert [item["type"] for item in ask(reciter, PATH).reply["output"]] == ["message"]
    warm = ask(reciter, PATH, prompt_cache_options={"prewarm": True})
    assert (warm.reply["output"], warm.reason, reciter.requests[-1].max_tokens) == ([], "completed", 0)


def test_logprobs_cover_the_answer(reciter):
    reciter.load(public_template("qwen3_5_think"), "x</think>yz")
    for stream in (True, False):
        body = {"include": ["message.output_text.logprobs"], "top_logprobs": 2, "stream": stream}
        scores = read_response(post(reciter, PATH, **body)).reply["output"][1]["content"][0]["logprobs"]
        assert [(each["token"], len(each["top_logprobs"])) for each in scores] == [("y", 2), ("z", 2)]


@pytest.mark.parametrize(
    ("item", "thought"),
    [
        ({"encrypted_content": "bW9jaw==", "summary": []}, ""),
        ({"encrypted_content": "kodkod:!", "summary": [{"type": "summary_text", "text": "In short"}]}, "In short"),
    ],
)
def test_a_thought_that_cannot_be_read_is_skipped(reciter, item, thought):
    reciter.load(public_template("qwen3_5_think"))
    call = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "a", "output": "3"}
    ask(reciter, PATH, input=[*HELLO, {"type": "reasoning", **item}, {"type": "web_search_call"}, call, result])
    assert f"<think>\n{thought}\n</think>\n\n<tool_call>" in reciter.prompt


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": {"id": "a"}}, "conversation"),
        ({"background": True}, "background"),
        ({"input": None}, "input"),
        ({"input": 7}, "input"),
        ({"input": [{"id": "msg_1"}]}, "input.0"),
        ({"input": [{"role": "narrator", "content": "a"}]}, "input.0"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input.0"),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools.0.name"),
        ({"tools": [SPACE, {**WEATHER, "name": "sky__weather"}]}, "tools.1"),
        ({"tools": [grammar("gbnf", "a")]}, "tools.0.format"),
        ({"tools": [grammar("lark", "start: missing")], "tool_choice": "required"}, "tools"),
        ({"tool_choice": {"type": "web_search_preview"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
    ],
)
def test_bad_input_is_refused_by_name(reciter, body, param):
    reciter.load(public_template("qwen2_5"))
    response = post(reciter, PATH, **body, stream=True)
    assert refusal(response) and response.json()["error"]["param"] == param and not reciter.requests

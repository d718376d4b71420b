"""Anthropic's Messages."""

import json

import pytest

from tests.chat.chatting import public_template
from tests.server.api.translated.reading import (
    HELLO,
    SCHEMA,
    anthropic,
    ask,
    call_text,
    check,
    post,
    read_message,
    refusal,
)

from kodkod.chat.template import ChatTemplate  # isort: skip

PATH = "/v1/messages"
WEATHER = {"name": "weather", "input_schema": SCHEMA}
LATER = {"name": "later", "description": "Found late", "input_schema": SCHEMA, "defer_loading": True}


def loop(result, **more):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    block = {"type": "tool_result", "tool_use_id": "a", "content": result, **more}
    return [*HELLO, {"role": "assistant", "content": [use]}, {"role": "user", "content": [block]}]


def test_the_stop_reason_names_only_the_requests_own_strings(reciter):
    reciter.load(public_template("llama3_1"), "one, two<|eot_id|>three")
    stopped, ended = (ask(reciter, PATH, stop_sequences=stops).reply for stops in (["x", ", "], []))
    assert (stopped["stop_reason"], stopped["stop_sequence"], stopped["content"][0]["text"]) == (
        "stop_sequence",
        ", ",
        "one",
    )
    assert (ended["stop_reason"], ended["stop_sequence"], ended["content"][0]["text"]) == ("end_turn", None, "one, two")


def test_cached_tokens_are_counted_apart_and_a_limit_of_zero_only_fills_the_cache(reciter):
    reciter.load(public_template("qwen3"), "<think>xy</think>z")
    body = {"system": "q" * 200}
    warm = read_message(post(reciter, PATH, **body, max_tokens=0))
    assert (warm.reply["content"], warm.reason, warm.reply["usage"]["output_tokens"]) == ([], "max_tokens", 0)
    usage = read_message(post(reciter, PATH, **body, stream=True)).reply["usage"]
    cached = (warm.prompt_tokens - 1) // 64 * 64
    assert (usage["cache_read_input_tokens"], usage["input_tokens"]) == (cached, warm.prompt_tokens - cached)
    assert usage["output_tokens"] == len(reciter.tokenizer.encode("<think>xy</think>z", add_bos=False)) + 1


def test_a_cut_call_ends_with_max_tokens_and_its_markup_is_not_streamed_as_text(reciter):
    wish = call_text("weather", city="xxxxxxxx")
    reciter.load(public_template("qwen2_5"), wish)
    limit = len(reciter.tokenizer.encode(wish[: wish.index("xxxx") + 2], add_bos=False))
    streamed, whole = (
        read_message(post(reciter, PATH, tools=[WEATHER], max_tokens=limit, stream=s)) for s in (True, False)
    )
    assert [block["partial_json"] for block in streamed.reply["content"]] == ['{"city": "xx']
    assert (streamed.reason, whole.reason, whole.calls) == ("max_tokens", "max_tokens", [])


def test_text_after_a_broken_call_is_kept_when_a_limit_cuts_it(reciter):
    wish = '<tool_call>{"name": "weather", "arguments": {"city": "a" oops, so xxxxxxxx'
    reciter.load(public_template("qwen2_5"), wish)
    limit = len(reciter.tokenizer.encode(wish, add_bos=False)) - 1
    assert read_message(post(reciter, PATH, tools=[WEATHER], max_tokens=limit, stream=True)).text == wish[:-1]


@pytest.mark.parametrize(
    ("choice", "count"),
    [
        ({"type": "auto"}, 2),
        ({"type": "auto", "disable_parallel_tool_use": True}, 1),
        ({"type": "none"}, 0),
        pytest.param({"type": "any"}, 2, marks=pytest.mark.wide),
        pytest.param({"type": "tool", "name": "weather"}, 1, marks=pytest.mark.wide),
    ],
)
def test_tool_choice(reciter, choice, count):
    reciter.load(public_template("qwen2_5"), "\n".join([call_text("weather", city="a")] * 2))
    assert ask(reciter, PATH, tools=[WEATHER], tool_choice=choice).calls == [("weather", {"city": "a"})] * count
    assert bool(reciter.requests[-1].constraints) == (choice["type"] in ("any", "tool"))


def test_a_number_that_no_float_holds_does_not_fail_the_reply(reciter):
    reciter.load(public_template("qwen2_5"), call_text("weather", city=7).replace("7", "1e999"))
    assert read_message(post(reciter, PATH, tools=[WEATHER])).calls == [("weather", {"city": "1e999"})]


def test_a_deferred_tool_is_defined_at_its_reference_and_the_prompt_only_grows(reciter):
    reciter.load(public_template("qwen2_5"), call_text("later", city="a"))
    search = {"type": "web_search_20250305", "name": "web_search"}
    assert not ask(reciter, PATH, tools=[LATER, WEATHER, search]).calls
    first = reciter.prompt
    assert "later" not in first and "web_search" not in first
    messages = loop([{"type": "tool_reference", "tool_name": "later"}] * 2)
    assert ask(reciter, PATH, tools=[LATER, WEATHER], messages=messages).calls == [("later", {"city": "a"})]
    assert (
        reciter.prompt.startswith(first)
        and reciter.prompt.count(f'"Found late", "parameters": {json.dumps(SCHEMA)}') == 1
    )
    assert ask(reciter, PATH, tools=[LATER, {"type": "tool_search_tool_bm25_20251119", "name": "tool_search"}]).calls


@pytest.mark.parametrize(
    ("messages", "text"),
    [
        (loop(None), "<tool_response>\n\n</tool_response>"),
        (loop("No file", is_error=True), "error.]\nNo file"),
        (loop([{"type": "text", "text": "No file"}], status="failed"), "error.]\nNo file"),
        (loop([{"type": "document", "source": {"type": "base64", "data": "AAAA"}}]), "attachment was left out"),
        (loop([{"type": "document", "title": "T", "source": {"type": "text", "data": "Body"}}]), "T\nBody"),
        (loop([{"type": "document", "source": {"type": "content", "content": "Body"}}]), "\nBody\n"),
        (
            loop([{"type": "search_result", "title": "T", "source": "S", "content": [{"type": "text", "text": "B"}]}]),
            "T\nS\nB",
        ),
        (
            [*HELLO, {"role": "system", "content": [{"type": "tool_addition", "tool": {"definition": LATER}}]}],
            "Found late",
        ),
    ],
)
def test_what_a_block_becomes(reciter, messages, text):
    reciter.load(public_template("qwen2_5"))
    assert ask(reciter, PATH, messages=messages).reply["content"] == [] and text in reciter.prompt


def test_thinking_and_effort_reach_the_template_and_the_budget(reciter):
    source = "{{ enable_thinking }} {{ reasoning_effort }} {{ messages[0].content }}{# <think> #}"
    reciter.load(ChatTemplate(source, {}), "<think>xxxxxx</think>y")
    high = {"output_config": {"effort": "high"}}
    assert ask(reciter, PATH, thinking={"type": "adaptive", "display": "omitted"}, **high).thought == "xxxxxx"
    assert reciter.prompt == "True high Hello"
    assert ask(reciter, PATH, thinking={"type": "enabled", "budget_tokens": 2}).thought == "xx"
    ask(reciter, PATH, thinking={"type": "disabled"}, **high)
    assert reciter.prompt == "False  Hello"
    reciter.load(public_template("qwen2_5"), "y")
    assert ask(reciter, PATH, thinking={"type": "enabled", "budget_tokens": 1024}).text == "y"


@pytest.mark.parametrize(
    ("body", "word"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "messages.0.content"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages.0.content.0"),
        ({"messages": loop(7)}, "messages.2.content.0.content"),
        ({"system": 7}, "system"),
        ({"tools": [{"name": "a", "input_schema": "none"}]}, "tools.0"),
        ({"tool_choice": {"type": "tool", "name": "other"}, "tools": [WEATHER]}, "other"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"temperature": -1}, "temperature"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema"),
        ({"thread": {"type": "continue", "previous_message_id": "a"}}, "thread"),
    ],
)
def test_bad_input_is_refused_by_name(reciter, body, word):
    reciter.load(public_template("qwen2_5"))
    assert word in refusal(post(reciter, PATH, **body, stream=True)) and not reciter.requests


def test_the_list_of_models_has_anthropics_fields_too(reciter):
    reciter.load(None)
    cards = [
        *reciter.server.http.get("/v1/models").json()["data"],
        reciter.server.http.get("/v1/models/scripted").json(),
    ]
    assert [check(anthropic.ModelInfo, card).display_name for card in cards] == ["scripted"] * 2

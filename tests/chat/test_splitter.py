"""Cutting replies into thoughts, answer and calls. `split` also checks that chunking changes nothing."""

import json
import random
import sys
from dataclasses import replace

import pytest

from tests.chat.chatting import THINK  # isort: split

from tests.chat.chatting import Reply  # isort: split

from tests.chat.chatting import fold  # isort: split

from tests.chat.chatting import markup  # isort: split

from tests.chat.chatting import split  # isort: split

from kodkod.chat.splitter import Splitter

OSLO, NOW = ("weather", {"city": "Oslo"}), ("now", {})
TWO_CALLS = {
    "hermes": '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    "llama3_json": '<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}; '
    '{"name": "now", "parameters": {}}',
    "mistral_old": '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1B2c3D4e"}, '
    '{"name": "now", "arguments": {}}]',
    "mistral": '[TOOL_CALLS]weather[CALL_ID]a1B2c3D4e[ARGS]{"city": "Oslo"}[TOOL_CALLS]now[ARGS]{}',
    "qwen3_coder": "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "glm4_5": "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>\n"
    "<tool_call>now</tool_call>",
}
each_format = pytest.mark.parametrize("form", TWO_CALLS)


def tagged(form, **texts):
    if form == "glm4_5":
        body = "".join(f"<arg_key>{key}</arg_key><arg_value>{text}</arg_value>" for key, text in texts.items())
        return f"<tool_call>weather{body}</tool_call>"
    body = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function=weather>\n{body}</function>\n</tool_call>"


@each_format
def test_p14_two_calls_among_thoughts_and_text(form):
    calls = TWO_CALLS[form]
    assert split(f"\n{calls}\n", markup(form)) == Reply(calls=[OSLO, NOW])
    text = f"<think>\nhm\n</think>\n\nLet me look.\n{calls}\nDone. "
    assert split(text, markup(form, THINK)) == Reply("Let me look.\nDone. ", "hm", [OSLO, NOW])
    assert split(calls, markup(form, parallel=False)) == Reply(calls=[OSLO])


@each_format
def test_arguments_arrive_before_their_value_ends(form):
    text = TWO_CALLS[form]
    pieces = Splitter(markup(form)).feed(text[: text.index("Oslo") + 2])
    assert [(piece.name, piece.text, piece.last) for piece in pieces] == [("weather", '{"city": "Os', False)]


@each_format
def test_p15_a_call_cut_anywhere_is_whole_or_is_text(form):
    text = TWO_CALLS[form]
    for length in range(len(text)):
        reply = fold([text[:length]], markup(form), cut=True)
        assert reply == fold(text[:length], markup(form), cut=True)
        assert reply.calls == [OSLO, NOW][: len(reply.calls)]
        assert text[:length].endswith(reply.content) if reply.calls else reply.content == text[:length]


@pytest.mark.parametrize(
    ("inner", "call"),
    [
        ('{"name": "now"}', NOW),
        ('{"name": "now", "arguments": null}', NOW),
        ('{"name": "weather", "arguments": {"city": "a</tool_call>\\"}"}}', ("weather", {"city": 'a</tool_call>"}'})),
        ('{"arguments": {"city": "Oslo"}, "name": "weather"}', OSLO),
        ('{"name": "weather", "arguments": "{\\"city\\": \\"Oslo\\"}"}', OSLO),
        ('{"name": "weather", "arguments": {"city": "Oslo",}', OSLO),
        ('{"name": "weather", "arguments": {"city": "Oslo"}}}', OSLO),
        (
            '{"name": "weather", "arguments": {"code": "\\d\n\\user \\u00e9", "exact": True}}',
            ("weather", {"code": "\\d\n\\user é", "exact": True}),
        ),
    ],
)
def test_p15_json_calls_as_models_write_them(inner, call):
    assert split(f"<tool_call>{inner}</tool_call>", markup("hermes")) == Reply(calls=[call])
    assert split(f"<tool_call>{inner}", markup("hermes")) == Reply(calls=[call])


def test_any_json_arguments_survive():
    chance = random.Random(0)

    def value(depth):
        kind = chance.randrange(4 if depth else 2)
        if kind < 2:
            text = "".join(chance.choices('a"\\\n{}[],: é🦊<', k=chance.randrange(5)))
            return chance.choice([text, text, None, True, -12, 1.5e-9])
        items = [value(depth - 1) for _ in range(chance.randrange(4))]
        return items if kind == 2 else {f'k"{n}': item for n, item in enumerate(items)}

    for _ in range(150):
        arguments = {"a": value(3), "b": value(3)}
        options = {"indent": chance.choice([None, 2]), "ensure_ascii": chance.random() < 0.5}
        text = json.dumps({"name": "now", "parameters": arguments}, **options)
        assert split(text, markup("llama3_json")) == Reply(calls=[("now", arguments)])


@pytest.mark.parametrize("form", ["qwen3_coder", "glm4_5"])
def test_p16_the_schema_decides_a_values_type(form):
    texts = {"zip": "12345", "code": "  x = 1\n", "days": "12345", "exact": "True", "hours": "[1, 2.5]"}
    texts |= {"note": "null", "place": '{"at": "sea"}', "city": "</tool_call></parameter> </arg_value>.", "other": "7"}
    expected = texts | {"days": 12345, "exact": True, "hours": [1, 2.5], "note": None, "place": {"at": "sea"}}
    assert split(tagged(form, **texts), markup(form)).calls == [("weather", expected | {"other": 7})]
    strings = {"city": "", "zip": "null", "code": '"quoted"', "note": "12345", "days": "NaN", "other": "a b"}
    assert split(tagged(form, **strings), markup(form)).calls == [("weather", strings)]


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", "Write <tool_call> and then </tool_call>.\n"),
        ("hermes", '<tool_call>{"name": "unknown", "arguments": {"a": 1}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": Oslo}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": [1]}</tool_call> <tool_'),
        ("llama3_json", '{"name": "weather"}'),
        ("llama3_json", ' {"title": "A chat"}'),
        ("llama3_json", 'Like so: {"name": "now", "parameters": {}}'),
        ("mistral", "[TOOL_CALLS] starts a call, [TOOL_CALLS]now too"),
        ("qwen3_coder", "<tool_call>\n<function=unknown>\n</function>\n</tool_call>"),
        ("glm4_5", "<tool_call>now"),
    ],
)
def test_text_that_only_looks_like_a_call_is_content(form, text):
    assert split(text, markup(form)) == Reply(text)


def test_a_call_that_goes_wrong_after_it_began_is_content_too():
    broken = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo" "days": 1}}</tool_call>'
    reply = split(broken + TWO_CALLS["hermes"], markup("hermes"))
    assert reply == Reply(broken, calls=[OSLO, NOW], unfinished=['{"city": "Oslo"'])


@each_format
def test_damaged_replies_split_alike_in_any_chunks(form):
    chance = random.Random(form)
    for _ in range(40):
        text = f"<think>a {TWO_CALLS[form]}</think> b {TWO_CALLS[form]}"
        for _ in range(3):
            start, end = chance.randrange(len(text)), chance.randrange(len(text))
            text = text[:start] + text[end : end + chance.randrange(9)] + text[start + chance.randrange(9) :]
        split(text, markup(form, THINK), cut=chance.random() < 0.5)


@pytest.mark.parametrize(
    ("is_open", "text", "thought", "content"),
    [
        (True, "hm</think>Yes", "hm", "Yes"),
        (True, "<think>\na < b </thin\n</think>\n\n  x </think>", "a < b </thin", "  x </think>"),
        (True, "never done </th", "never done </th", ""),
        (False, "\n<think>\n\n</think>\n\nYes\n", "", "Yes\n"),
        (False, " Use <think>hm</think>", "", " Use <think>hm</think>"),
        (False, "<thin", "", "<thin"),
    ],
)
def test_p17_thoughts(is_open, text, thought, content):
    assert split(text, markup(None, replace(THINK, open=is_open))) == Reply(content, thought)


def test_calls_that_end_unclosed_thoughts_are_optional():
    calls = TWO_CALLS["hermes"]
    text = f"<think>hm {calls}"
    assert split(text, markup("hermes", THINK)) == Reply("", "hm", [OSLO, NOW])
    assert split(text, markup("hermes", THINK, calls_in_thought=False)) == Reply("", f"hm {calls}")


@pytest.mark.parametrize(
    ("form", "opening", "unit"),
    [
        ("hermes", "", "<tool_call>"),
        ("hermes", "[f(", "a0=1, "),
        ("hermes", "<tool_call>", " "),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": ', "[1, "),
        ("llama3_json", '{"parameters": {"a": "', "text"),
        ("mistral", "", "[TOOL_CALLS]["),
        ("qwen3_coder", "<tool_call><function=weather><parameter=days>", "</parameter>x"),
        ("glm4_5", "<think>", "<tool_call>now<arg_key>"),
    ],
)
@pytest.mark.parametrize("chunk", [4, 10**6])
def test_p46_work_grows_linearly_and_no_text_is_searched_twice(form, opening, unit, chunk):
    def work(repeats):
        text, splitter, calls, held = opening + unit * repeats, Splitter(markup(form, THINK)), 0, 0

        def count(*_):
            nonlocal calls
            calls += 1

        sys.setprofile(count)
        try:
            for at in range(0, len(text), chunk):
                splitter.feed(text[at : at + chunk])
                held = max(held, min(at + chunk, len(text)) - splitter._reader.position)
            splitter.finish(True)
        finally:
            sys.setprofile(None)
        assert held < 20
        return calls

    assert work(400) < 4.2 * work(100)


def test_p46_half_a_megabyte_of_opening_tags_comes_back_whole():
    text = "<tool_call>" * 46_000
    assert fold([text], markup("hermes")) == Reply(text)

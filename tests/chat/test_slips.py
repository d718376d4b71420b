"""Calls as models really write them: with a tag dropped or damaged, only quoted, or in a notation of their own."""

import json
import random
import re
from dataclasses import replace

import pytest

from tests.chat.chatting import THINK  # isort: split

from tests.chat.chatting import Reply  # isort: split

from tests.chat.chatting import fold  # isort: split

from tests.chat.chatting import formats  # isort: split

from tests.chat.chatting import markup  # isort: split

from tests.chat.chatting import split  # isort: split

from kodkod.chat.splitter import Splitter
from kodkod.chat.tools.formats import TOOL_FORMATS

OSLO = ("weather", {"city": "Oslo"})
JSON_CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
OPEN = replace(THINK, open=True)
TAG = re.compile(r"</?\w+(=\w+)?>|<\|/?\w+\|>|\[[A-Z_]+\]|<\|tool_call>|<tool_call\|>|</?(?:atem|seed):\w+>")
each_format = pytest.mark.parametrize("form", formats())
each_unfenced_format = pytest.mark.parametrize("form", formats("command_r"))  # its own fence would close an open one


def written(form, *calls):
    """Each call after its opener, which some formats may leave out."""
    texts, opener = [TOOL_FORMATS[form].write(*call) for call in calls], TOOL_FORMATS[form].openers[0]
    return "\n".join(text if text.startswith(opener) else opener + text for text in texts)


def qwen(body):
    return f"<tool_call>\n<function=weather>\n{body}\n</function>\n</tool_call>"


def slip(chance, text, tag):
    """`text` with one tag gone, cut short, or wrong by a character. A name in the tag is left as it is."""
    start, end = tag.span()
    name = range(tag.start(1) + 1, tag.end(1)) if tag[1] else ()
    at = chance.choice([at for at in range(start, end) if at not in name])
    slips = [
        text[:start] + text[end + text.startswith("\n", end) * text.endswith("\n", 0, start) :],
        text[:at] + text[at + 1 :],
        text[:at] + chance.choice("sx_/ ") + text[at + 1 :],
        text[: at + 1] + text[at:] if start < at < end - 1 and not name else text,
        text[: max(at, start + 2)] + text[end:],
        text[:start] + tag[0].upper() + text[end:],
        text[:start] + tag[0].replace("_", "").replace("eter", "") + text[end:],
    ]
    return chance.choice(slips)


@pytest.mark.parametrize("form", [*formats("command_r", "hyperclovax"), "glm4_5 without line breaks"])  # with tags
def test_one_tag_dropped_or_damaged_gives_the_intended_call_or_text(form):
    chance, (form, _, compact) = random.Random(form), form.partition(" ")
    every = {"city": "Oslo", "zip": "0150", "code": "if a < b:\n    <br/>\nend", "days": 3, "hours": [1.5], "note": ""}
    kept = 0
    for _ in range(300):
        calls = [("weather", dict(chance.sample(list(every.items()), chance.randrange(4)))) for _ in range(2)]
        calls = [*calls, ("now", {})][chance.randrange(3) :][: chance.randint(1, 3)]
        text = written(form, *calls)
        text = re.sub(r"\n(?=<arg_key>|</?tool_call>)", "", text) if compact else text
        text = slip(chance, text, chance.choice([tag for tag in TAG.finditer(text) if tag[0] != "<br/>"]))
        reply, size = fold([text], markup(form)), chance.randint(1, 9)
        assert fold([text[at : at + size] for at in range(0, len(text), size)], markup(form)) == reply, text
        intended = iter(calls)
        assert all(call in intended for call in reply.calls), text
        assert reply.calls == calls or reply.content, text
        assert reply.calls or reply.content == text, text
        kept += reply.calls == calls
    assert kept > 30


@pytest.mark.parametrize(
    "closer",
    [
        *("", "\n", "\n</parameter", "\n</param>", "\n</parameters>", "\n</paramater>", "\n<parameter>", "\n</city>"),
        *("\n/parameter>", "\n</ parameter>", "\n</parameter=city>", "\n</PARAMETER>", "\n</", "</parameter"),
        "\n<parameter=city>",
    ],
)
def test_a_value_ends_where_the_call_goes_on(closer):
    city, days = f"<parameter=city>\nOslo{closer}", "<parameter=days>\n3\n</parameter>"
    for body in (f"{city}\n{days}", f"{days}\n{city}"):
        assert split(qwen(body), markup("qwen3_coder")) == Reply(calls=[("weather", {"city": "Oslo", "days": 3})])


def test_after_a_damaged_closing_tag_even_an_undeclared_parameter_is_one():
    body = "<parameter=city>\nOslo\n</paramter>\n<parameter=extra>\n3\n</parameter>"
    assert split(qwen(body), markup("qwen3_coder")) == Reply(calls=[("weather", {"city": "Oslo", "extra": 3})])


@pytest.mark.parametrize("closer", ["", "</arg_value", "</argvalue>", "</arg_key>", "</value>", "<arg_value>"])
@pytest.mark.parametrize("gap", ["", "\n"])
def test_a_glm_value_ends_where_the_call_goes_on(closer, gap):
    city = f"<arg_key>city</arg_key>{gap}<arg_value>Oslo{closer}{gap}"
    days = f"<arg_key>days</arg_key>{gap}<arg_value>3</arg_value>{gap}"
    for body in (city + days, days + city):
        reply = split(f"<tool_call>weather{gap}{body}</tool_call>", markup("glm4_5"))
        assert reply == Reply(calls=[("weather", {"city": "Oslo", "days": 3})])


@pytest.mark.parametrize("form", ["qwen3_coder", "glm4_5"])
@pytest.mark.parametrize(
    "code",
    [
        "Write <parameter=days> or </function> or <arg_key>days</arg_key><arg_value> in a line",
        "End with </parameter> and begin with <parameter=zip>.",
        "a\n<parameter=unknown>\nb\n<parameter=city>\nc\n<parameter=code>\nd",
        '<function>\n<parameter name="a">\n1\n</parameter>\n<b/>\n</function>\n<more/>',
        "<tool_call>\n{}\n</tool_call>\nis the form",
        "a\n</param>",
        "a\n\n",
    ],
)
def test_markup_that_is_not_the_calls_own_stays_in_its_value(form, code):
    call = ("weather", {"city": "Oslo", "code": code, "days": 3})
    assert split(written(form, call), markup(form)) == Reply(calls=[call])


@pytest.mark.parametrize("code", ["<div>\n</div>", "<parameters>\n</parameters>", "<code>\nx\n</code>", "a\nparameter"])
def test_an_unclosed_value_keeps_its_own_last_line(code):
    assert split(qwen(f"<parameter=code>\n{code}"), markup("qwen3_coder")).calls == [("weather", {"code": code})]


@pytest.mark.parametrize(
    "body",
    [
        "<parameter=code>\na\nb\n",  # the empty line may or may not be the value's
        "<parameter=code>\na\n<parameter=days>\nb\n</parameter>\n<parameter=days>\n3\n</parameter>",
        "<parameter=city>\nOslo\n<tool_call>\n<function=now>",
        "<parameter=city>\nOslo\n<function=weather>\n<parameter=city>\nRome\n</parameter>",
        "<parameter=city>\nOslo\n</parameter>\n3\n</parameter>",
    ],
)
def test_a_value_with_no_clear_end_is_text(body):
    reply = split(qwen(body), markup("qwen3_coder"))
    assert (reply.content, reply.calls) == (qwen(body), [])


@pytest.mark.parametrize("form", ["qwen3_coder", "glm4_5"])
@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("place", '{"at": "one\ntwo\t\\d",}', {"at": "one\ntwo\t\\d"}),
        ("place", "{'at': 'one\ntwo'}", {"at": "one\ntwo"}),
        ("hours", "[1, None, TRUE,]", [1, None, True]),
        ("exact", "FALSE", False),
        ("exact", "tRue ", True),
        ("hours", "[1, 2] and more", "[1, 2] and more"),
        ("city", "TRUE", "TRUE"),
        ("note", "[1,]", "[1,]"),
    ],
)
def test_values_between_tags_are_mended(form, key, text, value):
    assert split(written(form, ("weather", {key: text})), markup(form)).calls == [("weather", {key: value})]


@each_format
@pytest.mark.parametrize(
    "frame",
    [
        "Like this:\n```xml\n{}\n```\nShall I?",
        "Like this:\n~~~\n{}\n~~~",
        "Like this: ```xml\n{}```",
        "1. Write\n   ````md\n```\n{}\n```\n   ````\n",
        "```\n{}\n```\nis how it looks.",
        "Write `{}` for that.",
        "Never closed:\n```\n{}\nShall I?",
    ],
)
def test_a_call_in_code_is_an_example(form, frame):
    text = frame.format(written(form, OSLO))
    assert split(text, markup(form)) == Reply(text)


@each_unfenced_format
@pytest.mark.parametrize(
    "before", ["Run `ls`.", "A lone `\n", "```sh\nls\n```", "Use ``` for that.\n", "```\nnever closed\n", "a ~~~\n"]
)
def test_a_call_after_code_is_real(form, before):
    call = ("weather", {"code": "x"} if "never" in before else {"code": "```\n`x`\n```\n"})
    reply = split(before + written(form, call), markup(form))
    assert (reply.content, reply.calls) == (before.rstrip(), [call])


@each_unfenced_format
def test_an_example_may_be_followed_by_a_real_call(form):
    example = f"So:\n```\n{written(form, ('now', {}))}\n```"
    assert split(f"{example}\n{written(form, OSLO)}", markup(form)) == Reply(example, calls=[OSLO])


@each_format
def test_only_calls_that_end_unclosed_thoughts_count(form):
    call, rules = written(form, OSLO), markup(form, OPEN)
    assert split(f"I could {call}\nbut no.\n</think>\n\nMay I?", rules) == Reply("May I?", f"I could {call}\nbut no.")
    assert split(f"{call}\n</think>\n\n{call}", rules) == Reply("", call, [OSLO])
    assert split(f"{call}\nOr rather\n{call}\n{call}\n", rules) == Reply("", f"{call}\nOr rather", [OSLO, OSLO])
    assert split(f"I could {call}", rules, cut=True) == Reply("", f"I could {call}")
    shown = f"<think>I could {call}\n</think>\n\nMay I?"
    assert split(shown, markup(form, shown_thoughts=THINK)) == Reply(shown)


@each_format
@pytest.mark.parametrize("tags", [OPEN, replace(OPEN, start="[THINK]", end="[/THINK]")])
def test_a_call_that_thoughts_break_off_does_not_take_in_their_end(form, tags):
    call = written(form, OSLO)
    for length in range(len(call)):
        text = f"hm {call[:length]}{tags.end}{call}"
        assert fold(text, markup(form, tags)) == Reply("", f"hm {call[:length]}".rstrip(), [OSLO])


@each_format
@pytest.mark.parametrize(
    "text",
    [
        JSON_CALL,
        f"<tools>\n{JSON_CALL}\n</tools>",
        f"```json\n{JSON_CALL}\n```\n",
        f"```xml\n<function_call>\n{JSON_CALL}\n</function_call>\n```",
        f"<tool_call>\n[{JSON_CALL}]\n</tool_call>",
        f"<tool_call>{JSON_CALL}</tool_call>",
        f'<function type="json">{JSON_CALL}</function>',
        f"[TOOL_REQUEST]{JSON_CALL}[END_TOOL_REQUEST]",
        f"[TOOL_CALLS][{JSON_CALL}]",
        'weather\n```json\n{"city": "Oslo"}\n```',
        f"functools[{JSON_CALL}]",
        f'{{"type": "function", "function": {JSON_CALL}}}',
        'weather\n{"city": "Oslo"}',
        '<function=weather>{"city": "Oslo"}</function>',
        "```\n" + qwen("<parameter=city>\nOslo\n</parameter>") + "\n```",
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>",
        '[weather(city="Oslo")]',
        "```tool_code\nweather(city='Oslo')\n```",
    ],
)
def test_an_answer_that_is_only_a_call_is_one_whatever_wraps_it(form, text):
    assert split(f"<think>hm</think>\n{text}", markup(form, THINK)) == Reply("", "hm", [OSLO])


@pytest.mark.parametrize(
    "text",
    [
        f"{JSON_CALL} is what I would send.",
        f"I would send {JSON_CALL}",
        JSON_CALL.replace("weather", "other"),
        '{"name": "weather"}',
        json.dumps({"name": "weather", "description": "The forecast", "parameters": {"type": "object"}}),
        '```python\nweather(city="Oslo")\n```',
        "now",
        "<b>now</b>",
        "weather\nis fine",
        f"Like so:\n> <tool_call>{JSON_CALL}</tool_call>",
    ],
)
def test_an_answer_that_is_more_or_less_than_a_call_is_text(text):
    assert split(text, markup("hermes")) == Reply(text)


def test_an_answer_under_a_response_format_is_not_taken_for_a_call():
    assert split(JSON_CALL, markup("hermes", constrained=True)) == Reply(JSON_CALL)


@pytest.mark.parametrize("text", ["Hello", "nowhere to", '{"title": "A', "```python\nimport", "<p>Hello", "[1, 2"])
def test_an_ordinary_answer_is_not_held_back(text):
    assert "".join(piece.text for piece in Splitter(markup("hermes")).feed(text)) == text

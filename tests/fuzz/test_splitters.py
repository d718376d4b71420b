"""However a reply is cut into chunks or tokens, and however it is damaged, it is read alike."""

import json
import sys
from dataclasses import replace
from itertools import pairwise

import pytest

from tests.chat.chatting import THINK  # isort: split

from tests.chat.chatting import TOOLS  # isort: split

from tests.chat.chatting import Reply  # isort: split

from tests.chat.chatting import fold  # isort: split

from tests.chat.chatting import formats  # isort: split

from tests.chat.chatting import markup  # isort: split

from kodkod.chat.splitter import Splitter
from kodkod.chat.tools.forcing import call_grammar
from kodkod.chat.tools.formats import TOOL_FORMATS
from kodkod.chat.tools.schema import Tool
from kodkod.engine.output.detokenizer import TextStream
from kodkod.errors import KodkodError
from kodkod.protocol.types import Request
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.fuzz.trials import counts, mutated, run, spliced

WORDS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<function=",
    "</function>",
    "<parameter=",
    "</parameter>",
]
WORDS += [
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "[CALL_ID]",
    "<|python_tag|>",
]
WORDS += [
    *'{}[]<>",:;\\\n \t\0é🦊\u2028\xa0',
    "\n\n",
    "\\u12",
    "\\ud800",
    "\\ud83e\\udd8a",
    "null",
    "True",
    "NaN",
    "1e999",
]
WORDS += ['"name": "now"', '"arguments": ', "weather", "9" * 4400, "[" * 300, "{1: b''}", "{[]: 1}", "'\\d'", "(1,)"]
SCHEMA_KEYS = {
    "$ref": "#",
    "anyOf": [{"$ref": "#"}, {"type": "string", "enum": ["a", 1]}],
    "allOf": [{"$ref": "#/$defs/Place"}, {"required": ["at"]}],
    "type": ["string", "null"],
    "pattern": "^a+$",
    "minLength": 1,
    "const": "a",
    "required": ["city"],
}
each_format = pytest.mark.parametrize("form", formats())


def chunked(chance, whole):
    cuts = sorted(chance.choices(range(len(whole) + 1), k=chance.choice([1, 5, min(len(whole), 150)])))
    return [whole[start:end] for start, end in pairwise([0, *cuts, len(whole)])]


def some_arguments(chance):
    text = "".join(chance.choices('ab "\\\n{<é🦊', k=chance.randrange(6)))
    every = {"city": text, "days": -3, "exact": False, "note": None, "hours": [1, 2.5], "place": {"at": text}}
    return dict(chance.sample(list(every.items()), chance.randrange(4)))


@each_format
@counts(30, 300)
def test_what_a_format_writes_is_read_back_in_any_chunks(form, count):
    def trial(chance):
        calls = [("weather", some_arguments(chance)) for _ in range(chance.randint(1, 3))]
        text = "<think>hm</think>\n" + "\n".join(TOOL_FORMATS[form].write(*call) for call in calls)
        assert fold(chunked(chance, text), markup(form, THINK)) == Reply("", "hm", calls)

    run(trial, count)


@each_format
@counts(80, 1000)
def test_a_damaged_reply_splits_alike_in_any_chunks(form, count):
    def trial(chance):
        calls = (TOOL_FORMATS[form].write(chance.choice(["weather", "now"]), some_arguments(chance)) for _ in range(2))
        parts = [*calls, *chance.choices(["<think>", "</think>", " text ", "\n"], k=3)]
        text = spliced(chance, "".join(chance.sample(parts, chance.randint(1, 5))), WORDS)
        options = {name: chance.random() < 0.7 for name in ("parallel", "calls_in_thought")}
        options |= {name: chance.random() < 0.2 for name in ("constrained", "resumed")}
        rules = markup(form, chance.choice([None, THINK, replace(THINK, open=True)]), **options)
        cut = chance.random() < 0.5
        reply = fold([text], rules, cut)
        assert fold(chunked(chance, text), rules, cut) == reply
        assert all(name in rules.tools and isinstance(arguments, dict) for name, arguments in reply.calls)
        if not (reply.calls or rules.reasoning or reply.unfinished):
            assert reply.content == text
        for piece in Splitter(rules).feed(text):
            piece.text.encode()  # it goes back into a prompt with the next request
        return bool(reply.calls)

    outcomes = run(trial, count)
    assert outcomes[True] > count / 20 < outcomes[False]


@counts(150, 2000)
def test_any_schema_of_a_tool_gives_a_grammar_and_reads_a_call(count):
    pytest.importorskip("llguidance")

    def trial(chance):
        offer, form = TOOLS[0], TOOL_FORMATS[chance.choice(list(TOOL_FORMATS))]
        for _ in range(chance.randint(1, 4)):
            parameters = mutated(chance, offer["function"]["parameters"], SCHEMA_KEYS)
            offer = {"function": {"name": "weather", "parameters": parameters}}
        try:
            json.dumps(offer, ensure_ascii=False, allow_nan=False).encode()
        except ValueError:
            return "not a body"
        reply = fold([form.write("weather", arguments := some_arguments(chance))], markup(form.name, tools=[offer]))
        assert list(reply.calls[0][1]) == list(arguments)
        return bool(call_grammar(form, [Tool.parse(offer)], several=True).source)

    assert run(trial, count, ["'weather'", "minLength", "characters"])[True] > count / 4


@pytest.mark.parametrize("union", ["anyOf", "allOf"])
def test_p46_a_schema_that_refers_to_itself_many_times_costs_little(union):
    loop = {union: [{"$ref": "#"}] * 100}
    tool = {"name": "now", "parameters": loop | {"properties": {"a": loop}, "required": ["a"] * 100}}
    form = TOOL_FORMATS["glm4_5"]

    def trial(_):
        assert (
            fold([form.write("now", {"a": 1}) * 50], markup(form.name, tools=[tool])).calls == [("now", {"a": 1})] * 50
        )
        call_grammar(form, [Tool.parse(tool)], several=True)

    assert run(trial, 1, ["'now' have too many alternatives"]) == {"refused": 1}


def test_a_grammar_is_given_up_once_it_is_too_long():
    parameters = {"properties": {f"a{n}": {"items": {"$ref": "#"}} for n in range(1000)}}
    with pytest.raises(KodkodError, match="grammar of over 500,000 characters"):
        call_grammar(TOOL_FORMATS["qwen3_coder"], [Tool.parse({"name": "now", "parameters": parameters})], several=True)


@pytest.mark.parametrize(
    ("text", "value"), [('["\\ud800"]', ["\ud800"]), (big := "9" * 400 + "+1j", big)], ids=range(2)
)
def test_values_that_python_reads_and_cannot_write(text, value):
    call = f"<tool_call>weather<arg_key>hours</arg_key><arg_value>{text}</arg_value></tool_call>"
    arguments = "".join(piece.text for piece in Splitter(markup("glm4_5")).feed(call))
    assert json.loads(arguments.encode()) == {"hours": value}


def test_a_number_that_a_client_could_not_read_is_no_argument():
    text = '[TOOL_CALLS]weather[ARGS]{"days": ' + "9" * 4301 + "}"
    assert fold([text], markup("mistral")) == Reply(text)


def calls_made(work):
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


@each_format
@counts(4, 50)
def test_p46_any_stretch_of_a_call_can_repeat_at_a_linear_cost(form, count):
    def trial(chance):
        call = TOOL_FORMATS[form].write("weather", some_arguments(chance))
        at = chance.randrange(len(call))
        unit = chance.choice([call[at : at + chance.randint(1, 30)], "".join(chance.choices(WORDS[:32], k=2))])
        texts = [call[:at] + unit * repeats for repeats in (50, 200)]
        short, long = (calls_made(lambda text=text: fold([text], markup(form, THINK))) for text in texts)
        assert long < 4.2 * short

    run(trial, count)


@counts(300, 10000)
def test_stop_strings_and_characters_do_not_depend_on_the_tokens(count):
    tokenizer = Tokenizer(tiny.TOKENIZER)
    units = [b"a", b"a", b"b", b" ", "é".encode(), "🦊".encode(), b"\xf0\x9f", b"\x80"]

    def trial(chance):
        data = b"".join(chance.choices(units, k=chance.randrange(20)))
        whole = data.decode(errors="replace")
        stops = tuple("".join(chance.choices("aab é🦊", k=chance.randint(1, 4))) for _ in range(chance.randrange(3)))
        at = chance.randint(0, len(whole))
        stops += tuple(
            part for part in (whole[at : at + 3], whole[at + 1 : at + 2]) if part and at % 2 and "\ufffd" not in part
        )
        stream, outputs = TextStream(tokenizer, Request(0, (40,), stop_strings=stops)), []
        for chunk in filter(None, chunked(chance, data)):
            if not stream.stopped:
                outputs += stream.push(5, data=chunk)
        # The stop that is complete first ends the text. Of two that end together, the longer does.
        found = [(whole.index(stop) + len(stop), whole.index(stop), stop) for stop in stops if stop in whole]
        _, start, stop = min(found, default=(0, len(whole), None))
        assert ("".join(output.text for output in outputs + stream.flush()), stream.stopped) == (whole[:start], stop)
        return stop is not None

    outcomes = run(trial, count)
    assert outcomes[True] > count / 10 < outcomes[False]

"""Thoughts, answers and calls of the families that frame them in their own ways, from a request to its reply."""

import json
import random
import re
from dataclasses import replace

import pytest

from tests.chat.chatting import TINY, TOOLS, Reply, calling, fold, markup, public_names, public_template, split
from tests.server.embedded import embedded
from tests.server.reciting import Reciter  # isort: split

import tokenizers

from kodkod.chat.prompt import Writer
from kodkod.chat.reasoning import thought_tags
from kodkod.chat.template import ChatTemplate
from kodkod.chat.tools.formats import detect_format
from kodkod.chat.tools.schema import Tool
from kodkod.protocol.types import Reasoning

HELLO = {"role": "user", "content": "Hello"}
OSLO, NOW = {"name": "weather", "arguments": {"city": "Oslo"}}, {"name": "now", "arguments": {}}
NUMBER = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer", "maximum": 99}}}
ARGUMENTS = {
    "city": 'Tromsø "N", {a:1}',
    "zip": "12345",
    "code": "\n  if a < b:\\n\n",
    "days": 3,
    "exact": True,
    "note": None,
    "hours": [1.5, -2],
    "place": {"at": "a"},
}

NEXT = "<|start|>assistant"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
TO_WEATHER = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}'
GEMMA_CALL = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'
ATEM = '<atem:function_calls>\n<atem:invoke name="{}">\n{}</atem:invoke>\n</atem:function_calls>'
MUSE_CALL = " to=weather<|message|>" + ATEM.format("weather", '<atem:parameter name="city">Oslo</atem:parameter>\n')
ACTION = '<|START_ACTION|>[\n    {"tool_call_id": "0", "tool_name": "weather", "parameters": {"city": "Oslo"}}\n]'

# Stand-ins, with the tags of templates that trl does not bundle.
TURNS = "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
OWN = {
    "cohere": TURNS + "{% if m.tool_calls %}<|START_THINKING|>{{ m.tool_plan }}<|END_THINKING|><|START_ACTION|>"
    "{{ m.tool_calls | tojson }}<|END_ACTION|>{% else %}<|START_RESPONSE|>{{ m.content }}<|END_RESPONSE|>{% endif %}"
    "<|im_end|>{% endfor %}{{ '<|START_THINKING|><|END_THINKING|>' if reasoning is false }}",
    "ernie": TURNS + "<response>\n{{ m.content }}\n</response>{% if m.tool_calls %}<tool_call>{{ m.tool_calls }}"
    "</tool_call>{% endif %}<|im_end|>{% endfor %}<think>\n",
    "seed": TURNS + "{{ m.content }}<|im_end|>{% endfor %}{# <seed:tool_call><function=f><parameter=a> #}"
    "{{ '<seed:think></seed:think>' if thinking_budget == 0 }}",
    "apertus": TURNS + "{{ m.content }}<|im_end|>{% endfor %}{# <|inner_prefix|><|tools_prefix|><|tools_suffix|> #}",
    "hyperclovax": TURNS + "{% if m.reasoning_content %}{{ m.reasoning_content }}<|im_end|>{% endif %}{{ m.content }}"
    "<|im_end|><|endofturn|>{% endfor %}{# assistant -> tool/function_call #}<|im_start|>assistant"
    "{{ '/think\\n' if force_reasoning }}"
    "{{ '/think\\n<|im_end|>\\n<|im_start|>assistant\\n' if skip_reasoning }}{# assistant/think #}",
    "nemotron": TURNS + "{{ m.content.replace('/no_think', '') }}<|im_end|>{% endfor %}{# <TOOLCALL> #}<think>\n",
}
# The template, and what its model writes: around a thought, around an answer, and for a call.
FAMILIES = {
    "harmony": ("gptoss", f"{ANALYSIS}%s<|end|>{NEXT}", f"{FINAL}%s<|return|>", f"{TO_WEATHER}<|call|>"),
    "gemma4": ("gemma4_v5", "<|channel>thought\n%s\n<channel|>", "%s<turn|>", f"{GEMMA_CALL}<|tool_response>"),
    "muse": ("muse_glimmer_v2", f" to=self<|message|>%s<|eom|>{NEXT}", " to=user<|message|>%s<|eot|>", MUSE_CALL),
    "cohere": (
        "cohere",
        "<|START_THINKING|>%s<|END_THINKING|>",
        "<|START_RESPONSE|>%s<|END_RESPONSE|>",
        f"{ACTION}<|END_ACTION|>",
    ),
    "ernie": ("ernie", "%s\n</think>\n", "<response>\n%s", f"<tool_call>\n{json.dumps(OSLO)}\n</tool_call>"),
    "seed": (
        "seed",
        "<seed:think>%s</seed:think>",
        "%s",
        "<seed:tool_call>\n<function=weather>\n<parameter=city>Oslo</parameter>\n</function>\n</seed:tool_call>",
    ),
    "apertus": (
        "apertus",
        "<|inner_prefix|>%s<|inner_suffix|>",
        "%s",
        '<|tools_prefix|>[{"weather": {"city": "Oslo"}}]<|tools_suffix|>',
    ),
    "hyperclovax": (
        "hyperclovax",
        "/think\n%s<|im_end|>\n<|im_start|>assistant",
        "\n%s<|im_end|><|endofturn|>",
        f" -> tool/function_call\n[{json.dumps(OSLO)}]<|im_end|><|stop|>",
    ),
    "nemotron": ("nemotron", "%s\n</think>\n\n", "%s", f"<TOOLCALL>[{json.dumps(OSLO)}]</TOOLCALL>"),
}
TAG = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|</?(?:seed:\w+|think|response|tool_call)>")
FRAMED = ("harmony", "gemma4", "muse", "cohere")
each_family = pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.wide] * (name != "harmony")) for name in FAMILIES]
)


def template_of(family):
    name = FAMILIES[family][0]
    return ChatTemplate(OWN[name], {}) if name in OWN else public_template(name)


def rules_of(template, is_open=False, **options):
    form, tags = detect_format(template.source), thought_tags(template.source, None)
    block = tags and Reasoning(tags.start, tags.end, is_open)
    return markup(form.name, block, framing=template.framing, **options)


def writer(template, tools=TOOLS, **variables):
    return Writer(template, [Tool.parse(tool).offer for tool in tools], variables, lambda notice: None)


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    folder, vocabulary = tmp_path_factory.mktemp("tags"), tokenizers.Tokenizer.from_file(str(TINY / "tokenizer.json"))
    texts = [template_of(family).source + "".join(parts) for family, parts in FAMILIES.items()]
    vocabulary.add_tokens(['<|"|>'])
    vocabulary.add_special_tokens(sorted(set(TAG.findall("".join(texts))) - {'<|"|>'}))
    vocabulary.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    with embedded() as server:
        yield Reciter(server, folder)


@pytest.fixture
def chat(reciter):
    def chat(family, wish, settings=None, **body):
        """The content, thoughts and calls of the reply of a model that would like to say `wish`."""
        reciter.load(template_of(family), wish, **settings or {})
        reply = reciter.ask({"messages": [HELLO], "temperature": 0, "max_tokens": 150, **body})
        assert reply["status"] == 200, reply
        return reply["content"], reply["reasoning_content"], reply["calls"]

    return chat


@each_family
def test_thoughts_answers_and_calls_come_apart(chat, family):
    _, thought, answer, call = FAMILIES[family]
    stops = {"stop": ["Hm", "<|", "assistant", "user"], "skip_special_tokens": True}
    assert chat(family, thought % "Hm." + answer % "Fine.", **stops) == ("Fine.", "Hm.", [])
    assert chat(family, thought % "Hm." + call, tools=TOOLS, skip_special_tokens=True) == ("", "Hm.", [OSLO])


@each_family
def test_a_format_holds_the_answer_and_leaves_room_for_thoughts_headers_and_calls(chat, family):
    _, thought, answer, call = FAMILIES[family]
    assert chat(family, thought % "Hm." + answer % "42 or so", response_format=NUMBER) == ("42", "Hm.", [])
    assert chat(family, thought % "Hm." + call, tools=TOOLS, response_format=NUMBER) == ("", "Hm.", [OSLO])


@pytest.mark.wide
@pytest.mark.parametrize("family", FAMILIES)
def test_a_forced_or_strict_call_is_written_as_the_model_would(chat, family):
    _, thought, answer, call = FAMILIES[family]
    strict = [{"function": {**TOOLS[0]["function"], "strict": True}}]
    for body in ({"tools": TOOLS, "tool_choice": "required"}, {"tools": strict}):
        assert chat(family, thought % "Hm." + call, **body) == ("", "Hm.", [OSLO])
    assert chat(family, thought % "Hm." + answer % "Fine.", tools=strict) == ("Fine.", "Hm.", [])
    assert {"town": "Oslo"} not in [
        each["arguments"] for each in chat(family, (thought % "" + call).replace("city", "town"), tools=strict)[2]
    ]
    named = {"tools": TOOLS, "tool_choice": {"function": {"name": "now"}}}
    assert chat(family, thought % "Hm." + answer % "No.", **named) == ("", "Hm.", [NOW])


@pytest.mark.wide
@pytest.mark.parametrize("family", FAMILIES)
def test_a_budget_ends_the_thoughts(chat, family):
    wish = (FAMILIES[family][1] % ("7" * 40)).rpartition("7")[0]
    content, thought, _ = chat(family, wish, reasoning_budget=3, response_format=NUMBER)
    assert thought in ("77", "777") and re.fullmatch(r"\d\d?", content)


@pytest.mark.wide
@pytest.mark.parametrize("family", [*FRAMED, "hyperclovax"])
def test_a_model_may_answer_without_a_thought_and_be_continued(chat, family):
    answer = FAMILIES[family][2]
    assert chat(family, answer % "Fine.") == ("Fine.", "", [])
    if family != "hyperclovax":  # whose header is a line break, for which a grammar has room only after a thought
        assert chat(family, answer % "42 or so", response_format=NUMBER) == ("42", "", [])
    begun = {"messages": [HELLO, {"role": "assistant", "content": "Once"}]}
    assert chat(family, " upon" + answer.partition("%s")[2], **begun) == (" upon", "", [])


@pytest.mark.wide
@pytest.mark.parametrize("family", ["harmony", "muse"])
def test_a_second_thought_cannot_escape_the_budget_or_the_switch(chat, reciter, family):
    _, thought, answer, call = FAMILIES[family]
    header = answer.partition("%s")[0]
    content, thoughts, _ = chat(family, thought % "777" + thought % ("7" * 60), reasoning_budget=3, max_tokens=60)
    assert thoughts == "777" and set(content) == {"7"}
    for body in ({"enable_thinking": False}, {"reasoning_effort": "none"}):
        assert chat(family, "a", **body) == ("a", "", [])
        assert reciter.prompt.endswith(NEXT + header) and re.search("Reasoning( strength)?: low", reciter.prompt)
    assert chat(family, thought % "" + call, enable_thinking=False, tools=TOOLS) == ("", "", [OSLO])
    assert chat(family, thought % ("7" * 60), enable_thinking=False, tools=TOOLS, max_tokens=40)[1] == ""
    assert chat(family, " upon", response_prefix="Once") == (" upon", "", [])
    assert reciter.prompt.endswith(f"{NEXT}{header}Once")


@pytest.mark.wide
@pytest.mark.parametrize(
    ("family", "end"),
    [
        *(("cohere", "<|END_THINKING|>"), ("seed", "</seed:think>"), ("nemotron", "<think></think>")),
        ("hyperclovax", "/think\n<|im_end|>\n<|im_start|>assistant\n"),
    ],
)
def test_the_switch_reaches_a_template_that_has_its_own(chat, reciter, family, end):
    answer = FAMILIES[family][2].lstrip()
    assert chat(family, answer % "42 or so", enable_thinking=False, response_format=NUMBER) == ("42", "", [])
    assert reciter.prompt.endswith(end)


@pytest.mark.parametrize(
    ("name", "variables", "text"),
    [
        ("gptoss", {"reasoning_effort": "minimal"}, "Reasoning: low"),
        ("gptoss", {"reasoning_effort": "xhigh"}, "Reasoning: high"),
        ("gptoss", {"enable_thinking": True}, "Reasoning: medium"),
        ("muse_glimmer", {"reasoning_effort": "medium"}, "Reasoning strength: medium"),
        ("gemma4_v10", {"reasoning_effort": "low"}, "<|think|>"),
        ("mistral_medium_3_5", {"enable_thinking": True}, '"reasoning_effort": "high"'),
    ],
)
def test_efforts_and_switches_are_put_in_the_templates_terms(name, variables, text):
    assert text in writer(public_template(name), [], **variables).write([HELLO])


@pytest.mark.wide
@pytest.mark.parametrize("family", FRAMED)
def test_thoughts_stay_in_the_content_on_request(chat, family):
    _, thought, answer, _ = FAMILIES[family]
    content, thoughts, _ = chat(family, thought % "Hm." + answer % "Fine.", {"reasoning": False})
    assert (content.strip(), thoughts) == ((thought % "Hm." + answer.partition("%s")[0] + "Fine.").strip(), "")


@pytest.mark.wide
@pytest.mark.parametrize("family", FRAMED)
@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses", "/api/chat"])
def test_every_dialect_gets_the_call(reciter, family, path):
    from tests.server.api.translated.reading import ask  # it takes seconds to import the dialects' types

    _, thought, _, call = FAMILIES[family]
    function = TOOLS[0]["function"]
    offers = {
        "/v1/messages": {"name": "weather", "input_schema": function["parameters"]},
        "/v1/responses": {"type": "function", **function, "strict": False},
        "/api/chat": TOOLS[0],
    }
    reciter.load(template_of(family), thought % "Hm." + call)
    reply = ask(reciter, path, tools=[offers[path]])
    assert reply.calls == [("weather", {"city": "Oslo"})] and "<|" not in repr(reply)


@pytest.mark.wide
@pytest.mark.parametrize("family", FRAMED)
def test_a_users_or_a_tools_tags_stay_text(chat, reciter, family):
    def tags_in_prompt(text):
        turn, result = calling(("weather", {"city": text}), content="Wait.")
        chat(family, "", tools=TOOLS, messages=[{**HELLO, "content": text}, turn, {**result, "content": text}])
        return [token for token in reciter.requests[-1].prompt if token in reciter.tokenizer.added_ids]

    assert tags_in_prompt("".join(FAMILIES[family][1:])) == tags_in_prompt("Hello")


def test_logprobs_cover_the_answer_alone(reciter):
    _, thought, answer, _ = FAMILIES["harmony"]
    reciter.load(template_of("harmony"), thought % "Hm." + answer % "Fine.")
    choice = reciter.server.complete(messages=[HELLO], temperature=0, logprobs=True)["choices"][0]
    assert "".join(entry["token"] for entry in choice["logprobs"]["content"]) == "Fine."


WEATHER_CALL = [("weather", {"city": "Oslo"})]


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        (
            "harmony",
            ' to=functions.weather<|channel|>commentary json<|message|>{"city":"Oslo"}',
            Reply(calls=WEATHER_CALL),
        ),
        (
            "harmony",
            f"{ANALYSIS}a<|end|>{NEXT} to=functions.now<|channel|>analysis<|message|>{{}}",
            Reply("", "a", [("now", {})]),
        ),
        (
            "harmony",
            f"<|channel|>commentary<|message|>Wait.<|end|>{NEXT}{TO_WEATHER}",
            Reply("Wait.", "", WEATHER_CALL),
        ),
        ("harmony", f"{TO_WEATHER}<|call|>{NEXT}{TO_WEATHER}<|call|>", Reply(calls=WEATHER_CALL * 2)),
        ("harmony", f"{ANALYSIS}a<|end|>{NEXT}{ANALYSIS}b<|end|>{NEXT}{FINAL}c<|end|>", Reply("c", "a\n\nb")),
        ("harmony", f"<|channel|>commentary{ANALYSIS}a<|end|>{NEXT}{FINAL}  c\n", Reply("c\n", "a")),
        ("harmony", "<|channel|>final <|constrain|>json<|message|>{}", Reply("{}")),
        ("harmony", "<|channel|>analysis to=python code<|message|>1+1", Reply("", "1+1")),
        ("harmony", "<|channel|>commentary to=functions.other<|message|>{}", Reply("{}")),
        (
            "harmony",
            f"{FINAL}<|end|> ends it, and <|channel|> is a tag.",
            Reply("<|end|> ends it, and <|channel|> is a tag."),
        ),
        ("harmony", f"{FINAL}```\n<|end|>{NEXT}{TO_WEATHER}\n```", Reply(f"```\n<|end|>{NEXT}{TO_WEATHER}\n```")),
        ("harmony", f"<|channel|>commentary<|message|>A `<|end|>{NEXT}{TO_WEATHER}", Reply("A `", "", WEATHER_CALL)),
        ("harmony", "tomorrow", Reply("tomorrow")),
        (
            "muse",
            f" to=user<|message|>Wait.<|eom|>{NEXT}{MUSE_CALL}<|eom|>{NEXT}{MUSE_CALL}",
            Reply("Wait.", "", WEATHER_CALL * 2),
        ),
        ("harmony", f"<|channel|>We need to.<|end|>{NEXT}{FINAL}c", Reply("c", "We need to.")),
        ("harmony", f"<|channel|>commentary?<|end|>{NEXT}{TO_WEATHER}", Reply("", "?", WEATHER_CALL)),
        ("harmony", f"{ANALYSIS}a<|end|>{NEXT}<|channel|>final It is so.", Reply("It is so.", "a")),
        ("harmony", f"{ANALYSIS}a<|end|><|start|>final<|message|>c", Reply("c", "a")),
        ("harmony", TO_WEATHER.replace(" <|con", "<|channel|>commentary<|con"), Reply(calls=WEATHER_CALL)),
        ("muse", "<|message|>Fine.", Reply("Fine.")),
        ("muse", MUSE_CALL.replace("weather", "weather.weather"), Reply(calls=WEATHER_CALL)),
        ("muse", f" to=self<|message|>Hm.{MUSE_CALL}", Reply("", "Hm.", WEATHER_CALL)),
        ("muse", " to=self<|message|>Hm.\nto=user<|message|>Set to=user.", Reply("Set to=user.", "Hm.")),
        (
            "hyperclovax",
            f"\nWait.<|im_end|>\n<|im_start|>assistant -> tool/function_call\n[{json.dumps(OSLO)}]<|im_end|>",
            Reply("Wait.", "", WEATHER_CALL),
        ),
        ("gemma4", f"<|channel>thought\nHm.{GEMMA_CALL}", Reply("", "Hm.", WEATHER_CALL)),
        ("gemma4", "Fine.<|channel>thought\n<channel|>", Reply("Fine.")),
        (
            "gemma4",
            f"<|channel><channel|>Wait.<channel|>{GEMMA_CALL}{GEMMA_CALL}",
            Reply("Wait.", "", WEATHER_CALL * 2),
        ),
        ("gemma4", '<|tool_call>call:weather{ "city": "Oslo", }<tool_call|>', Reply(calls=WEATHER_CALL)),
        ("gemma4", '<|tool_call>call:weather{<|"|>city<|"|>:<|"|>Oslo<|"|>}', Reply(calls=WEATHER_CALL)),
        ("cohere", "<|START_THINKING|>Hm.<|START_RESPONSE|>Fine.<|END_RESPONSE|>", Reply("Fine.", "Hm.")),
        ("cohere", f"<|START_THINKING|>Hm.{ACTION}<|END_ACTION|>", Reply("", "Hm.", WEATHER_CALL)),
        (
            "ernie",
            "<think>a</think>\n<response>\n<response>b</response>.\n</response>\n",
            Reply("<response>b</response>.", "a"),
        ),
    ],
)
def test_what_the_models_also_write(family, text, expected):
    assert split(text, rules_of(template_of(family))) == expected


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("weather{city:Oslo, Norway~,days:3}", {"city": "Oslo, Norway", "days": 3}),
        ("weather{days:3,zip:12345~}", {"days": 3, "zip": "12345"}),
        ("weather{code:if (a[0] < 1) {}~}", {"code": "if (a[0] < 1) {}"}),
        (r"weather{city:'a, b: \'c\'}',days:3}", {"city": "a, b: 'c'}", "days": 3}),
        ('weather{city:~Oslo~,zip="1"}', {"city": "Oslo", "zip": "1"}),
        ("weather{city:~Oslo~days:3}", {"city": "Oslo", "days": 3}),
        ("weather{place:{a=b:1}}", {"place": {"a=b": 1}}),
        ('weather(city="Oslo", place={at:~a~}, days=3)', {"city": "Oslo", "place": {"at": "a"}, "days": 3}),
        ("google:mcp:weather{days:3}", {"days": 3}),
        ("weather{city:Oslo,zip:~,1~}", None),
        ("weather{city:Oslo,days:3,zip:1~}", None),
        ("weather{city:~Os~lo~}", None),
        ("weather{city:'it's'}", None),
    ],
)
def test_gemmas_slips_are_mended_unless_that_would_be_a_guess(text, arguments):
    text = f"<|tool_call>call:{text}<tool_call|>".replace("~", '<|"|>')
    assert split(text, rules_of(template_of("gemma4"))).calls == ([("weather", arguments)] if arguments else [])


@pytest.mark.parametrize("text", ["weather(town=1)", "mcp:weather{town:1}", " weather {town:1}"])
def test_a_strict_call_that_its_grammar_would_not_see_is_text(text):
    strict = [{"function": {**TOOLS[0]["function"], "strict": True}}]
    text = f"<|tool_call>call:{text}<tool_call|>"
    assert split(text, markup("gemma4", tools=strict)) == Reply(text)


@pytest.mark.wide
def test_muses_doubled_name_is_held_to_a_strict_schema(chat):
    strict = [{"function": {**TOOLS[0]["function"], "strict": True}}]
    call = MUSE_CALL.replace("weather", "weather.weather")
    assert chat("muse", call, tools=strict) == ("", "", [OSLO])
    assert "town" not in repr(chat("muse", call.replace("city", "town"), tools=strict))


@pytest.mark.wide
@pytest.mark.parametrize("family", ["gemma4", "cohere"])
def test_a_call_that_breaks_off_the_thoughts_is_held_to_its_schema_and_ends_the_reply(chat, family):
    _, thought, _, call = FAMILIES[family]
    wish, strict = thought.partition("%s")[0] + "Hm." + call, [{"function": {**TOOLS[0]["function"], "strict": True}}]
    for body in ({"tools": strict}, {"tools": TOOLS, "tool_choice": "required"}):
        assert chat(family, wish, **body) == ("", "Hm.", [OSLO])
    assert "town" not in repr(chat(family, wish.replace("city", "town"), tools=strict, max_tokens=80))


def test_harmony_takes_back_an_answer_whose_thoughts_were_left_in_it():
    write = writer(template_of("harmony"), []).write
    shown = {"role": "assistant", "content": f"{ANALYSIS}Hm.<|end|>{NEXT}{FINAL}Fine."}
    assert write([HELLO, shown, HELLO]) == write([HELLO, {**shown, "content": "Fine."}, HELLO])


@pytest.mark.parametrize("family", FRAMED)
def test_a_reply_that_is_cut_between_any_two_tokens_shows_no_mark(family):
    _, thought, answer, _ = FAMILIES[family]
    tokens = re.findall(rf"{TAG.pattern}| ?\w+|[\s\S]", thought % "7" + answer.partition("%s")[0] + "8")
    for count in range(len(tokens)):
        for constrained in (False, True):
            reply = split("".join(tokens[:count]), rules_of(template_of(family), constrained=constrained), cut=True)
            assert not reply.content and reply.thought in ("", "7"), tokens[:count]


@pytest.mark.wide
@pytest.mark.parametrize("family", [*FRAMED, "ernie", "hyperclovax"])
def test_any_jumble_of_marks_splits_alike_however_it_is_cut(family):
    chance, parts, template = random.Random(family), FAMILIES[family][1:], template_of(family)
    words = [*parts, *re.findall(rf"{TAG.pattern}| ?[\w=]+", "".join(parts)), *"`\n >", "```\n", "</response>"]
    for _ in range(400):
        text = "".join(chance.choices(words, k=chance.randint(1, 9)))
        options = {name: chance.random() < 0.3 for name in ("is_open", "constrained", "resumed")}
        rules, cut = rules_of(template, **options), chance.random() < 0.3
        rules = chance.choice([rules, rules, replace(rules, format=None), replace(rules, reasoning=None)])
        assert fold(text, rules, cut) == fold([text], rules, cut), text


FORMAT_OF = {
    "gemma4": "gemma4",
    "gptoss": "harmony",
    "muse_glimmer": "muse_glimmer",
    "olmo3_instruct": "olmo3",
    "nemotron_3": "qwen3_coder",
    "qwen3_8": "qwen3_coder",
    "qwen3_coder_next": "qwen3_coder",
    "qwen3_vl": "hermes",
    "qwen3_instruct_2507": "hermes",  # also Qwen3-Next's
    "glm4": "glm4_5",
}


@pytest.mark.wide
@pytest.mark.parametrize("name", [name for name in public_names() if name.startswith(tuple(FORMAT_OF))])
def test_what_a_template_writes_of_a_call_is_read_back_and_its_loop_goes_on(name):
    template, calls = public_template(name), [("weather", ARGUMENTS), ("now", {})]
    rules = rules_of(template)
    assert rules.format.name == next(form for stem, form in FORMAT_OF.items() if name.startswith(stem))
    calls = calls[: 1 if rules.format.single else 2]
    turn, *results = calling(*calls)
    written = writer(template).write([HELLO, turn], add_generation_prompt=False).partition("Hello")[2]
    start = re.search(r" to=|<\|tool_call>|<tool_call>|<function_calls>", written).start()
    assert split(written[start:], rules).calls == calls

    history = [HELLO, {**turn, "content": "Wait.", "reasoning_content": "Hm."}, *results]
    prompt = writer(template).write(history)
    assert all(text in prompt for text in ("The forecast", "Wait.", *(result["content"] for result in results)))
    assert not prompt.endswith("<turn|>\n") and "<|turn>tool" not in prompt
    later = writer(template).write([*history, {"role": "assistant", "content": "Cold."}, HELLO])
    assert all(text in later for text in ("Wait.", "result0", "Cold."))


def test_harmony_gets_its_thoughts_and_its_preamble_back_as_it_wrote_them():
    turn, *results = calling(("now", {}), ("weather", {}), content="Wait.")
    prompt = writer(public_template("gptoss")).write([HELLO, {**turn, "reasoning_content": "Hm."}, *results])
    assert f"{ANALYSIS}Hm.<|end|>{NEXT}<|channel|>commentary<|message|>Wait.<|end|>{NEXT} to=functions.now" in prompt
    assert re.findall(r"<\|start\|>functions\.(\w+) .*?(result\d)", prompt) == [
        ("now", "result0"),
        ("weather", "result1"),
    ]


def test_coheres_template_gets_thoughts_as_the_plan_of_its_calls():
    turn, *results = calling(("now", {}))
    prompt = writer(template_of("cohere")).write([HELLO, {**turn, "reasoning_content": "Hm."}, *results])
    assert "<|START_THINKING|>Hm.<|END_THINKING|>" in prompt


def test_a_default_that_harmonys_template_cannot_join_is_given_as_text():
    tool = {"name": "f", "parameters": {"properties": {"size": {"enum": [1, 2], "default": 2}}}}
    assert "// default: 2" in writer(public_template("gptoss"), [tool]).write([HELLO])


@pytest.mark.wide
def test_command_r_is_asked_for_a_call_only_when_one_is_forced(reciter):
    plain = public_template("cohere")
    demanding = "{{ tools }}{{ messages }} Write 'Action:' and a list with \"tool_name\", or use directly-answer."
    call = 'Action: ```json\n[\n    {\n        "tool_name": "now",\n        "parameters": {}\n    }\n]\n```'
    reciter.load(replace(plain, tool_source=demanding), call)
    body = {"messages": [HELLO], "tools": TOOLS, "temperature": 0}
    assert reciter.ask(body)["calls"] == [NOW] and "directly-answer" not in reciter.prompt
    assert "The forecast" in reciter.prompt and "Action:" in reciter.prompt
    reply = reciter.ask({**body, "tool_choice": {"function": {"name": "now"}}})
    assert reply["calls"] == [NOW] and "directly-answer" in reciter.prompt

    # A real model, denied the start of this call, writes its answer. This one has nothing else to say.
    reciter.load(replace(plain, tool_source=demanding), call.replace("now", "directly-answer"))
    assert reciter.ask(body)["content"] == ""

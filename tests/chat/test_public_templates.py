"""The publishers' own templates: what they write must parse, and what clients send must render."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chat.chatting import SPECIAL  # isort: split

from tests.chat.chatting import TINY  # isort: split

from tests.chat.chatting import TOOLS  # isort: split

from tests.chat.chatting import Reply  # isort: split

from tests.chat.chatting import calling  # isort: split

from tests.chat.chatting import markup  # isort: split

from tests.chat.chatting import public_template  # isort: split

from tests.chat.chatting import split  # isort: split

from kodkod.chat.messages import plain_messages
from kodkod.chat.prompt import Writer
from kodkod.chat.reasoning import ThoughtTags, thought_tags
from kodkod.chat.template import ChatTemplate
from kodkod.chat.tools.forcing import call_grammar
from kodkod.chat.tools.formats import detect_format
from kodkod.chat.tools.schema import Tool
from kodkod.text.grammar import Grammars
from kodkod.text.tokenizer import Tokenizer

pytest.importorskip("llguidance")

REQUESTS = Path(__file__).parents[1] / "data/requests"
TOKENIZER = Tokenizer(TINY)
GRAMMARS = Grammars(TOKENIZER)
TAGS = ThoughtTags("<think>", "</think>")
OFFERED = [Tool.parse(tool) for tool in TOOLS]
USER = {"role": "user", "content": "Hello"}
ARGUMENTS = {
    "city": 'Tromsø "N"',
    "zip": "12345",
    "code": "  x = 1\ny",
    "days": 3,
    "hours": [1.5],
    "place": {"at": "a"},
}
CALLS = [("weather", ARGUMENTS), ("now", {})]


def writer(template, warnings=None, tools=(), **variables):
    return Writer(
        template, [tool.offer for tool in tools], variables, (warnings if warnings is not None else []).append
    )


def round_trip(template, name, before, after):
    """Render a history with calls, and read back the text between the last `before` and the next `after`."""
    form = detect_format(template.source)
    assert form.name == name and template.reads_tools
    calls = CALLS[:1] if form.single else CALLS
    prompt = writer(template, tools=OFFERED).write([USER, *calling(*calls)])
    assert "The forecast" in prompt and "result0" in prompt
    turn = prompt[: prompt.index("result0")].rpartition(before)[2].partition(after)[0]
    assert split(turn, markup(name)) == Reply(calls=calls)
    return turn


def is_forced(name, turn):
    matcher = GRAMMARS.matcher([call_grammar(markup(name).format, OFFERED, several=True)])
    return matcher.take(GRAMMARS.vocabulary.spell(turn.rstrip().encode())) and matcher.accepting


@pytest.mark.parametrize(
    ("file", "name", "before", "after"),
    [
        ("qwen2_5", "hermes", "assistant\n", "<|im_end|>"),
        ("qwen3", "hermes", "assistant\n", "<|im_end|>"),
        ("qwen3_thinking_2507", "hermes", "assistant\n", "<|im_end|>"),
        ("llama3_1", "llama3_json", "assistant<|end_header_id|>\n\n", "<|eot_id|>"),
        ("llama3_2", "llama3_json", "assistant<|end_header_id|>\n\n", "<|eot_id|>"),
        ("mistral_medium_3_5", "mistral", "[/INST]", "</s>"),
        ("qwen3_coder", "qwen3_coder", "assistant\n", "<|im_end|>"),
        ("qwen3_5_think", "qwen3_coder", "</think>", "<|im_end|>"),
        ("nemotron_3_nano", "qwen3_coder", "</think>", "<|im_end|>"),
        ("glm4moe", "glm4_5", "</think>", "<|observation|>"),
        ("glm4_7", "glm4_5", "</think>", "<|observation|>"),
    ],
)
def test_p14_the_format_is_detected_and_reads_and_forces_what_the_template_writes(file, name, before, after):
    assert is_forced(name, round_trip(public_template(file), name, before, after))


def test_qwen3_coders_first_template_writes_python_values():
    assert "{'at': 'a'}" in round_trip(public_template("qwen3_coder_v2"), "qwen3_coder", "assistant\n", "<|im_end|>")


MISTRAL_TEMPLATES = """
import json
from mistral_common.integrations.chat_templates.chat_templates import generate_chat_template as generate
from mistral_common.tokens.tokenizers.base import TokenizerVersion
rest = False, False, False, None, False, True, None, None, None
print(json.dumps({name: generate(False, TokenizerVersion(name), *rest) for name in ("v3", "v7", "v11", "v13")}))
"""


@pytest.mark.slow
def test_every_generation_of_mistrals_own_templates(tmp_path):
    # Installed apart, since it would hold back the project's numpy.
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "-t", tmp_path, "mistral-common==1.13.1"], check=True)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    sources = json.loads(subprocess.check_output([sys.executable, "-S", "-c", MISTRAL_TEMPLATES], env=environment))
    for version, name in {"v3": "mistral_old", "v7": "mistral_old", "v11": "mistral", "v13": "mistral"}.items():
        template = ChatTemplate(sources[version], SPECIAL)
        turn = round_trip(template, name, "[/INST]", "</s>")
        assert name == "mistral_old" or is_forced(name, turn)  # the old form's history adds ids, which replies lack
        check_sillytaverns_orders(template)


def check_sillytaverns_orders(template):
    captures = [json.loads(path.read_text("utf-8")).get("body") for path in REQUESTS.glob("sillytavern-chat-*.json")]
    conversations = [plain_messages(body["messages"]) for body in captures if body]
    assert any(len(messages) > 5 for messages in conversations)
    for messages in conversations:
        prompt = writer(template).write(messages)
        assert all(message["content"] in prompt for message in messages)


@pytest.mark.parametrize(
    "file",
    [
        *("gemma", "gemma3", "mistral", "mistral_v2", "mistral_v3", "mistral_medium_3_5", "qwen3_5_think"),
        *("deepseek_r1_distill", "qwen3_vl"),  # these keep one system turn, and drop the others in silence
    ],
)
def test_sillytaverns_orders_render_in_strict_templates(file):
    check_sillytaverns_orders(public_template(file))


@pytest.mark.parametrize("file", ["qwen2_5", "llama3_1"])
def test_a_conversation_that_the_template_takes_matches_transformers(reference, file):
    roles = ("system", "system", "user", "user", "assistant", "assistant", "system", "user")
    messages = [{"role": role, "content": f"Turn {place}"} for place, role in enumerate(roles)]
    template = public_template(file)
    options = {"chat_template": template.source, "tokenize": False, "add_generation_prompt": True}
    assert writer(template).write(messages) == reference.apply_chat_template(messages, **options)


def test_a_rearranged_conversation_keeps_its_order_and_gets_a_notice():
    roles = ["system", "system", "system", "assistant", "user", "user", "assistant", "system"]
    warnings, messages = [], [{"role": role, "content": str(n)} for n, role in enumerate(roles)]
    prompt = writer(public_template("mistral"), warnings).write(messages)
    assert prompt == "<s> [INST] 0\n\n1\n\n2 [/INST] 3</s> [INST] 4\n\n5 [/INST] 6</s> [INST] 7 [/INST]"
    assert len(warnings) == 1


def test_a_template_that_edits_system_turns_has_not_dropped_them():
    template = ChatTemplate("{% for m in messages %}{{ m.role }}:{{ m.content | upper }} {% endfor %}", {})
    assert writer(template).write([USER, {"role": "system", "content": "Go on"}]) == "user:HELLO system:GO ON "


def test_continuing_keeps_a_system_turn_that_is_written_only_before_the_users_last_words():
    source = "{% for m in messages[1:] %}{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content }}"
    messages = [{"role": "system", "content": "Rules."}, USER, {"role": "assistant", "content": "Once"}]
    opening = writer(ChatTemplate(source + "{% endfor %}", {})).resume(messages, None)
    assert opening.head + opening.begun == "Rules.HelloOnce"


@pytest.mark.parametrize("file", ["gemma3", "mistral"])
@pytest.mark.parametrize("lead", [[], [{"role": "system", "content": "Be brief."}]])
def test_two_user_turns_are_merged(file, lead):
    write = writer(public_template(file)).write
    assert write([*lead, USER, USER]) == write([*lead, {"role": "user", "content": "Hello\n\nHello"}])


def test_an_unfinished_call_that_comes_back_does_not_end_the_conversation():
    history = calling(("weather", {}))
    history[0]["tool_calls"][0]["function"]["arguments"] = '{"city": "Os'
    assert "<function=weather>" in writer(public_template("qwen3_coder")).write(plain_messages([USER, *history]))


@pytest.mark.parametrize(
    ("file", "start"),
    [
        *[(file, "<think>") for file in ("qwen3", "glm4_7", "deepseek_r1_distill")],
        ("mistral_medium_3_5", "[THINK]"),
        *[(file, None) for file in ("qwen2_5", "llama3_1", "smollm2")],
    ],
)
def test_reasoning_is_detected(file, start):
    tags = thought_tags(public_template(file).source, TOKENIZER, None, None, None)
    assert (tags and tags.start) == start


@pytest.fixture(scope="module")
def reference():
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(TINY, **SPECIAL)


@pytest.mark.parametrize(
    "file", ["qwen3", "qwen3_5_think", "glm4moe", "glm4_7", "llama3_1", "gemma3", "mistral", "deepseek_r1_distill"]
)
@pytest.mark.parametrize("content", ["Hello", "\nOnce upon", "<think>\nhm\n</think>\n\nOnce upon"])
def test_continuing_matches_transformers_and_keeps_trailing_whitespace(reference, file, content):
    template = public_template(file)
    turn = {"role": "assistant", "content": content}
    if content == "Hello":  # the same words as the user's
        expected = reference.apply_chat_template(
            [USER, turn], chat_template=template.source, tokenize=False, continue_final_message=True
        )
    else:
        closed = reference.apply_chat_template([USER, turn], chat_template=template.source, tokenize=False)
        expected = closed[: closed.index("upon") + len("upon")]
    for ending in ("", " ", "\n\n"):
        opening = writer(template).resume([USER, {**turn, "content": content + ending}], TAGS)
        assert opening.head + opening.begun == expected + ending
        assert not opening.thinking(TAGS) and not opening.may_think(TAGS)


@pytest.mark.parametrize("file", ["qwen3", "qwen3_5_think", "qwen3_thinking_2507"])
@pytest.mark.parametrize("turn", [{"content": "<think>\nSo far"}, {"content": "", "reasoning_content": "So far"}])
def test_an_open_block_of_thought_is_continued(file, turn):
    opening = writer(public_template(file)).resume([USER, {"role": "assistant", **turn}], TAGS)
    assert (opening.head + opening.begun).endswith("Hello<|im_end|>\n<|im_start|>assistant\n<think>\nSo far")
    assert opening.thinking(TAGS)

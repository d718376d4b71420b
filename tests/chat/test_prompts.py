"""What of a conversation reaches its prompt, and where the reply to it ends."""

import json
import re

import pytest

from tests.chat.chatting import TINY, TOOLS, calling, public_template
from tests.server.embedded import embedded
from tests.server.reciting import Reciter, base_vocabulary, template_named  # isort: split

import tokenizers

from kodkod.chat.controls import Controls
from kodkod.chat.endings import endings
from kodkod.chat.template import ChatTemplate
from kodkod.text.tokenizer import Tokenizer

HELLO = {"role": "user", "content": "Hello"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
LISTING = ChatTemplate("{% for m in messages %}({{ m.reasoning_content }}|{{ m.content }}){% endfor %}", {})


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    with embedded() as server:
        yield Reciter(server, base_vocabulary(tmp_path_factory.mktemp("vocabulary")))


@pytest.fixture
def prompt(reciter):
    def prompt(template, *messages, **body):
        reciter.load(template_named(template) if isinstance(template, str) else template)
        reply = reciter.ask({"messages": list(messages), "temperature": 0, **body})
        assert reply["status"] == 200, reply
        return reciter.prompt

    reciter.server.services.notices._given.clear()
    return prompt


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Add."},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Add."}]},
        {"type": "reasoning", "text": "Add."},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Add."}]},
        {"type": "reasoning_text", "text": "Add."},
    ],
)
def test_a_part_of_thought_is_reasoning_content(prompt, part):
    parts = [{"type": "redacted_thinking", "data": "AAAA"}, part, {"type": "text", "text": "Four."}]
    assert prompt(LISTING, HELLO, {"role": "assistant", "content": parts}, HELLO) == "(|Hello)(Add.|Four.)(|Hello)"


def test_an_attachment_in_a_result_becomes_a_note(prompt, caplog):
    turn, result = calling(("now", {}))
    text = prompt("trl:qwen2_5", HELLO, turn, {**result, "content": [{"type": "text", "text": "Taken."}, IMAGE]})
    assert "Taken.\n[An attachment was left out" in text and caplog.text.count("got a note") == 1


def test_half_a_surrogate_pair_is_mended_in_any_string(prompt):
    history = calling(("now", {"\udf89": "a\ud83c"}))
    tools = [{"function": {"name": "now", "description": "b\ud83c\ud83c\udf89 \\ud83c"}}]
    text = prompt("trl:qwen2_5", HELLO, *history, tools=tools, stop="\ud83c")
    assert '{"\ufffd": "a\ufffd"}' in text and "b\ufffd🎉 \\\\ud83c" in text


@pytest.mark.parametrize(
    "message",
    [{}, {"role": "user"}, {"content": None}, {"role": "system", "text": "Hi"}, {"role": "", "content": "Hi"}],
)
def test_a_message_that_says_nothing_is_refused(reciter, message):
    reciter.load(LISTING)
    reply = reciter.ask({"messages": [message]})
    assert reply["status"] == 400 and re.search("no content|role", reply["error"])


def test_a_null_from_a_model_or_a_tool_is_taken(prompt):
    nothing = [{"role": "system", "content": None}, HELLO, {"role": "assistant"}, {"role": "tool", "content": None}]
    assert prompt(LISTING, *nothing) == "(|)(|Hello)(|)(|)"


def test_a_role_that_the_template_would_drop_is_refused(reciter):
    reciter.load(public_template("qwen2_5"))
    reply = reciter.ask({"messages": [HELLO, {"role": "narrator", "content": "Night fell."}]})
    assert reply["status"] == 400 and "'narrator'" in reply["error"]


def test_a_template_that_drops_turns_in_every_form_is_refused(reciter, prompt):
    last_only = ChatTemplate("Judge: {{ (messages | selectattr('role', 'eq', 'user') | list)[-1].content }}", {})
    assert prompt(last_only, HELLO) == "Judge: Hello"
    assert prompt(last_only, HELLO, {"role": "assistant", "content": "!"}) == "Judge: Hello!"
    reply = reciter.ask({"messages": [HELLO, {"role": "assistant", "content": "Hi"}, HELLO]})
    assert reply["status"] == 400 and re.search("leaves out a turn of role 'user'.*--prompt-template", reply["error"])


def test_a_refusal_that_is_not_about_order_stands(reciter):
    source = "{% for m in messages %}{{ raise_exception('No secrets') if 'key' in m.content }}{{ m.text or m.content }}"
    reciter.load(ChatTemplate(source + "{% endfor %}", {}))
    reply = reciter.ask({"messages": [HELLO, {"role": "user", "content": "A key"}]})
    assert reply["status"] == 400 and "No secrets" in reply["error"]


def test_a_template_that_reads_only_parts_gets_them(prompt):
    assert "Hello" in prompt("trl:llava_next", HELLO)


def test_tools_reach_a_template_that_reads_them_from_the_system_turn(prompt):
    listed = json.dumps([tool["function"] for tool in TOOLS[:1]])
    text = prompt("trl:phi4_mini", {"role": "system", "content": "Be brief."}, HELLO, tools=TOOLS[:1])
    assert text == f"<|system|>Be brief.<|tool|>{listed}<|/tool|><|end|><|user|>Hello<|end|><|assistant|>"


def test_calls_and_results_reach_a_template_that_has_observations(prompt):
    text = prompt("name-then-json.jinja", HELLO, *calling(("weather", {"city": "Oslo"})))
    assert '<|assistant|>weather\n{"city": "Oslo"}<|observation|>\nresult0' in text


@pytest.mark.parametrize(
    ("asked", "given"),
    [("none", "low"), ("minimal", "low"), ("low", "low"), ("medium", "high"), ("xhigh", "high"), ("MAX", "high")],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(prompt, caplog, asked, given):
    source = "{{ raise_exception('No') if reasoning_effort | default('low') not in ['low', 'high'] }}"
    template = ChatTemplate(source + "{{ reasoning_effort }} {{ messages[0].content }}", {})
    assert prompt(template, HELLO, reasoning_effort=asked) == f"{given} Hello"
    assert caplog.text.count("the nearest") == (asked != given)


@pytest.mark.parametrize("name", ["qwen3_8", "mistral_medium_3_5"])
def test_every_effort_works_with_a_template_that_knows_few(prompt, name):
    template, efforts = public_template(name), ("none", "minimal", "low", "medium", "high", "xhigh", "max")
    prompts = [prompt(template, HELLO, reasoning_effort=effort) for effort in efforts]
    assert prompts[0] != prompts[-1] == prompts[-2]


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("qwen3", ["<|im_end|>"]),
        ("llama3_1", ["<|eot_id|>"]),
        ("gemma3", ["<end_of_turn>"]),
        ("phi3", ["<|end|>"]),
        ("glm4moe", ["<|user|>", "<|observation|>"]),
        ("gptoss", ["<|return|>", "<|call|>"]),
        ("gemma4_v10", ["<turn|>", "<|tool_response>"]),
        ("muse_glimmer", ["<|eot|>"]),
    ],
)
def test_the_tokens_that_end_a_turn_are_read_from_the_template(tmp_path, name, ends):
    template, reference = public_template(name), tokenizers.Tokenizer.from_file(str(TINY / "tokenizer.json"))
    reference.add_special_tokens(re.findall(r"<\|?\w+\|?>", template.source))
    reference.save(str(tmp_path / "tokenizer.json"))
    found = endings(template, Controls(Tokenizer(tmp_path), template))
    assert (list(map(reference.id_to_token, found.tokens)), found.strings) == (ends, ())


@pytest.mark.parametrize(("name", "end"), [("trl:qwen3", "<|im_end|>"), ("trl:llama3_1", "<|eot_id|>")])
def test_a_reply_ends_with_its_turn_whether_that_is_a_token_or_is_spelled(reciter, name, end):
    reciter.load(template_named(name), f"Hello.{end}\nuser\nAnd you?")
    reply = reciter.ask({"messages": [HELLO], "temperature": 0})
    assert (reply["content"], reply["finish_reason"]) == ("Hello.", "stop")
    assert end in reciter.ask({"prompt": "Hi", "temperature": 0}, "/v1/completions")["text"]


def test_a_ban_on_the_end_covers_the_end_of_a_turn(reciter):
    reciter.load(public_template("qwen3"), "a<|im_end|>b")
    reply = reciter.ask({"messages": [HELLO], "temperature": 0, "ignore_eos": True, "max_tokens": 3})
    assert reply["finish_reason"] == "length" and "<|im_end|>" not in reply["content"]


def test_a_budget_holds_for_thoughts_that_are_left_in_the_content(reciter):
    reciter.load(public_template("qwen3_5_think"), "x" * 30, reasoning=False)
    reply = reciter.ask({"messages": [HELLO], "temperature": 0, "reasoning_budget": 2})
    assert re.match(r"xx\s*</think>", reply["content"]) and not reply["reasoning_content"]


def test_a_chat_prompt_is_cut_to_its_last_tokens_on_request(prompt):
    assert prompt(LISTING, {**HELLO, "content": "123456"}, truncate_prompt_tokens=3) == "56)"

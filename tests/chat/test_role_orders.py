"""Any order of roles that OpenAI takes renders, with all of its text and only the template's control tokens."""

import json
import random
import re
from itertools import count
from pathlib import Path

import pytest

from tests.chat.chatting import TINY  # isort: split

from tests.chat.chatting import public_names  # isort: split

from tests.chat.chatting import public_template  # isort: split

import tokenizers

from kodkod.chat.controls import Controls
from kodkod.chat.prompt import Writer
from kodkod.chat.template import ChatTemplate
from kodkod.text.tokenizer import Tokenizer

# Those that other tests name.
NAMED = (
    *("deepseek_r1_distill", "gemma", "gemma3", "glm4_7", "glm4moe", "llama3_1", "llama3_2", "mistral", "mistral_v2"),
    *("mistral_v3", "mistral_medium_3_5", "mistral_nemo", "nemotron_3_nano", "phi4_mini", "qwen2_5", "qwen3"),
    *("qwen3_5_think", "qwen3_8", "qwen3_coder", "qwen3_coder_v2", "qwen3_thinking_2507", "qwen3_vl", "smollm2"),
)
OWN = sorted((Path(__file__).parents[1] / "data/chats").glob("*.jinja"))
TAG = re.compile(r"<[|\uff5c/]?[a-zA-Z][\w▁/]*[|\uff5c]?>|\[/?[A-Z_]{4,}\]")
WORDS = re.compile(r"w\d+w")


def conversation(seed, extra):
    """Messages and tools. Each text has a word of its own, followed by what `extra` gives."""
    chance, numbers = random.Random(seed), count()

    def text():
        return f"w{next(numbers)}w{extra()}."

    def content():
        return text() if chance.random() < 0.8 else [{"type": "text", "text": text()} for _ in range(2)]

    messages = []
    roles = ["system", "developer", "user", "assistant", "calls"]
    for role in chance.choices(roles, [2, 1, 4, 2, 3], k=chance.randint(1, 6)):
        if role == "assistant":
            messages.append({"role": role, "content": f"w{next(numbers)}w."})
        elif role != "calls":
            messages.append({"role": role, "content": content()})
        else:
            functions = [
                {"name": "edit", "arguments": json.dumps({"path": text()})} for _ in range(chance.randint(1, 2))
            ]
            calls = [{"id": f"call_{next(numbers)}", "type": "function", "function": one} for one in functions]
            said = f"w{next(numbers)}w." if chance.random() < 0.4 else chance.choice([None, ""])
            messages.append({"role": "assistant", "content": said, "tool_calls": calls})
            messages += [{"role": "tool", "tool_call_id": call["id"], "content": content()} for call in calls]
    parameters = {"type": "object", "properties": {"path": {"type": "string", "description": f"Where{extra()}."}}}
    tool = {"type": "function", "function": {"name": "edit", "description": f"Do{extra()}.", "parameters": parameters}}
    return messages, [tool] * chance.randint(0, 1)


def check(template, folder, seeds, edits_tags=False):
    tags = {*TAG.findall(template.source), "<s>", "</s>", "<|user|>", "<|system|>", "<|im_end|>"}
    tags = sorted(tag for tag in tags if "deepseek_image" not in tag)  # its template refuses that in a text
    reference = tokenizers.Tokenizer.from_file(str(TINY / "tokenizer.json"))
    reference.add_special_tokens(tags)
    reference.save(str(folder / "tokenizer.json"))
    controls, special = Controls(Tokenizer(folder), template), reference.get_added_tokens_decoder()

    def written(seed, extra):
        messages, tools = conversation(seed, extra)
        return messages, Writer(template, tools, {}, lambda notice: None, controls).write(messages)

    for seed in seeds:
        forged = "".join(random.Random(seed).sample(tags, 3))
        messages, harmless = written(seed, lambda: "~~")
        assert set(WORDS.findall(harmless)) == set(WORDS.findall(json.dumps(messages))), (seed, messages, harmless)
        ids = controls.encode(written(seed, lambda forged=forged: forged)[1])
        expected = reference.encode(harmless).ids
        assert [token for token in ids if token in special] == [token for token in expected if token in special], seed
        assert edits_tags or reference.decode(ids, skip_special_tokens=False) == harmless.replace("~~", forged), seed


@pytest.mark.parametrize("name", NAMED)
def test_any_order_renders_under_a_public_template(tmp_path, name):
    start = 100 * NAMED.index(name)
    check(public_template(name), tmp_path, range(start, start + 12))


@pytest.mark.parametrize("path", OWN, ids=lambda path: path.stem)
def test_any_order_renders_under_a_strict_rule(tmp_path, path):
    check(ChatTemplate(path.read_text("utf-8"), {}), tmp_path, range(20))


@pytest.mark.slow
@pytest.mark.parametrize("name", public_names())
def test_many_orders_render_under_every_template_that_trl_has(tmp_path, name):
    edits_tags = name.startswith(("minicpm5", "muse_spark", "smollm3"))  # these escape or remove some themselves
    check(public_template(name), tmp_path, range(40), edits_tags)

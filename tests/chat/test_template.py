"""Chat templates, compared with what transformers renders."""

import json
import shutil
from pathlib import Path

import pytest

from kodkod.chat.template import ChatTemplate, load_template, user_template_names
from kodkod.errors import KodkodError

TINY = Path(__file__).parents[1] / "data/vectors/exl2/tiny-llama"
SPECIAL = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Météo <now>", "parameters": {}}}]


def call(arguments):
    function = {"name": "weather", "arguments": arguments}
    return [{"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": function}]}]


@pytest.fixture(scope="module")
def reference():
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(TINY)


@pytest.mark.parametrize(
    "source",
    [
        "{{ strftime_now('%b %Y') }} {{ '<x>' + {'q': 'é<b>', 'a': 1} | tojson }}",
        "{{ tools | tojson(indent=2) }}{{ tools | tojson(ensure_ascii=True) }}{{ tools | tojson(sort_keys=True) }}",
        "{{ tools | tojson(separators=(',', ':')) }}{{ documents is none }}{{ bos_token }}{{ eos_token }}{{ mood }}",
        "{% for m in messages %}\n  {% if loop.last %}\n  {% break %}\n  {% endif %}\n{{ m.role }}\n{% endfor %}\n",
        "{% for m in messages %}{% generation %}[{{ m.content }}]{% endgeneration %}{% endfor %}",
    ],
)
def test_p10_functions_and_whitespace_match_transformers(reference, source):
    messages = [*HELLO, {"role": "assistant", "content": "Hi"}]
    expected = reference.apply_chat_template(messages, TOOLS, chat_template=source, tokenize=False, mood="calm")
    assert ChatTemplate(source, SPECIAL).render(messages, tools=TOOLS, variables={"mood": "calm"}) == expected


@pytest.mark.parametrize("open_turn", [True, False])
def test_a_models_own_template_matches_transformers(reference, open_turn):
    expected = reference.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=open_turn)
    assert load_template(TINY, SPECIAL).render(HELLO, add_generation_prompt=open_turn) == expected


NAMED = [{"name": name, "template": f"the {name} one"} for name in ("rag", "default", "tool_use")]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("chat_template.jinja", "the default one"),
        ("tabby_template.jinja", "\ufeffthe default one"),
        ("chat_template.json", json.dumps({"chat_template": "the default one"})),
        ("tokenizer_config.json", json.dumps({"chat_template": NAMED})),
    ],
)
def test_p9_every_location_is_searched(tmp_path, file, content):
    assert load_template(tmp_path, {}) is None
    shutil.copy(TINY / "tokenizer_config.json", tmp_path)
    (tmp_path / file).write_text(content, encoding="utf-8")
    assert load_template(tmp_path, {}).render(HELLO) == "the default one"
    assert load_template(tmp_path, {}).name == file.split(".")[0]


def test_p9_templates_are_chosen_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tokenizer_config.json").write_text(json.dumps({"chat_template": NAMED}))
    Path("templates").mkdir()
    Path("templates/mine.jinja").write_text("my own")
    assert load_template(tmp_path, {}).render(HELLO, tools=TOOLS) == "the tool_use one"
    assert load_template(tmp_path, {}, "rag").render(HELLO, tools=TOOLS) == "the rag one"
    assert load_template(tmp_path, {}, "mine").render(HELLO) == "my own"
    assert [load_template(tmp_path, {}, "mine.jinja").name] == user_template_names() == ["mine"]
    with pytest.raises(KodkodError, match="default, mine, rag, tool_use"):
        load_template(tmp_path, {}, "../other")


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("{% for k, v in a.items() %}{{ k }}={{ v }}{% endfor %}", "city=Tromsø"),
        ("{% for k, v in a | items %}{{ k }}={{ v }}{% endfor %}", "city=Tromsø"),
        ("{{ a | tojson }}", '{"city": "Tromsø"}'),
        ("{{ a if a is string else a | tojson }}", '{"city": "Tromsø"}'),
        ("{{ '(' + a + ')' }}{{ a + '.' }}", '({"city": "Tromsø"}){"city": "Tromsø"}.'),
        ("{{ '(' ~ a }}{{ a }}", '({"city": "Tromsø"}{"city": "Tromsø"}'),
    ],
)
def test_p13_arguments_suit_the_template(expression, expected):
    source = "{{ messages[0].content }}{% set a = messages[0].tool_calls[0].function.arguments %}" + expression
    assert ChatTemplate(source, {}).render(call('{"city":"Tromsø"}')) == expected


@pytest.mark.parametrize("text", ['{"ci', "[" * 5000], ids=["cut", "deep"])
def test_arguments_that_are_not_json_pass_through(text):
    assert ChatTemplate("{{ messages[0].tool_calls[0].function.arguments }}", {}).render(call(text)) == text


def test_variables_cannot_replace_the_conversation():
    assert ChatTemplate("{{ messages[0].content }}", {}).render(HELLO, variables={"messages": []}) == "Hello"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "refused these messages: Roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% for i in range(10**9) %}{% endfor %}", "Range too big"),
        ("{{ 1 + messages[0].content }}", "could not render"),
        ("\n{% if %}", "not valid Jinja .line 2"),
    ],
)
def test_failures_are_reported_plainly(source, message):
    with pytest.raises(KodkodError, match=message):
        ChatTemplate(source, {}).render(HELLO)


def test_a_syntax_fault_is_known_before_any_request():
    assert "not valid Jinja" in ChatTemplate("{% for x in %}", {}).syntax_fault()
    assert ChatTemplate("{{ raise_exception('Only when rendered') }}", {}).syntax_fault() is None


@pytest.mark.parametrize("name", ["chat_template.jinja", "chat_template.json", "tabby_template.jinja"])
def test_what_stands_in_for_a_template_is_refused(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00")
    with pytest.raises(KodkodError, match="LFS pointer"):
        load_template(tmp_path, {})
    (tmp_path / name).unlink()
    (tmp_path / name).symlink_to("gone")
    with pytest.raises(KodkodError, match="link to gone"):
        load_template(tmp_path, {})

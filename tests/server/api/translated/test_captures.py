"""Every recorded request of Messages, Responses and Ollama, sent as it was to a model that recites."""

import pytest

from tests.chat.chatting import public_template
from tests.server.api.translated.reading import READERS, anthropic, call_text, check, ollama, refusal  # isort: split

from tests.server.captures import captures, keyed, replay
from tests.server.hosting.test_admin import FakeEmbedder
from tests.server.reciting import Reciter, base_vocabulary

DIALECTS = ("anthropic", "responses", "ollama")
CAPTURES = {f"{dialect}/{name}": each for dialect in DIALECTS for name, each in captures(dialect).items()}
REFUSED = {"anthropic/sdk-image": "vision", "responses/sdk-previous-id": "previous_response_id"}
WISH = "<think>\nHm.\n</think>\n\n"
WEATHER = ("get_weather", {"unit": "c"})
# What the model says after its thought, and what the client must get: text, calls and the reason.
SAID = {
    "anthropic/sdk-forced-tool": (call_text("get_weather", unit="c"), "", [WEATHER], "tool_use"),
    "anthropic/sdk-json-schema": (*['{"sky":"clear","wet":true}'] * 2, [], "end_turn"),
    "anthropic/claude-code-tool-search": (call_text("WebFetch", url="a"), "", [("WebFetch", {"url": "a"})], "tool_use"),
    "responses/codex-custom-tool": (call_text("apply_patch", input="a\n"), "", [("apply_patch", "a\n")], "completed"),
    "responses/codex-tool-loop": (call_text("goals__get_goal"), "", [("get_goal", {})], "completed"),
    "responses/sdk-forced-custom-tool": ("no", "", [("vote", "no")], "completed"),
    "ollama/chat-tools": (call_text("get_weather", unit="c"), "", [WEATHER], "stop"),
}
ENDS = {"anthropic": "end_turn", "responses": "completed", "ollama": "stop"}
CONTINUED = ("anthropic/sdk-prefill", "ollama/generate-raw")  # where no thought can begin


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    with keyed(tmp_path_factory.mktemp("keys")) as server:
        yield Reciter(server, base_vocabulary(tmp_path_factory.mktemp("vocabulary")), context=16384)


def send(reciter, name):
    return replay(reciter.server, CAPTURES[name])


def texts(value, key=None):
    """What a request's turns say, think and get from tools."""
    if isinstance(value, dict):
        return [text for name, item in value.items() for text in texts(item, name)]
    if isinstance(value, list):
        return [text for item in value for text in texts(item, key)]
    said = key in ("text", "content", "output", "instructions", "prompt") and isinstance(value, str)
    return [value] if said and not value.startswith(("x-anthropic-billing", "I should read", "I need the")) else []


GENERATING = [name for name, each in CAPTURES.items() if each["path"].partition("?")[0] in READERS]
GENERATING = [name for name in GENERATING if name not in (*REFUSED, "ollama/generate-load")]


@pytest.mark.parametrize("name", GENERATING)
def test_a_reply_is_valid_and_holds_what_the_model_said(reciter, name):
    wish, *expected = SAID.get(name, ("Seven.", "Seven.", [], ENDS[name.partition("/")[0]]))
    reciter.load(public_template("qwen3"), wish if name in CONTINUED else WISH + wish, name="test-model")
    response = send(reciter, name)
    said = READERS[response.url.path](response)
    assert [said.thought, said.text, said.calls, said.reason] == ["" if name in CONTINUED else "Hm.", *expected]
    assert said.prompt_tokens == len(reciter.requests[-1].prompt)
    assert said.reply["model"].removesuffix(":latest") == "test-model"
    assert all(text in reciter.prompt for text in texts(CAPTURES[name]["body"])) and "billing" not in reciter.prompt


@pytest.mark.parametrize(
    "template", ["gemma3", *(pytest.param(each, marks=pytest.mark.wide) for each in ("qwen3_5_think", "mistral_v3"))]
)
def test_a_strict_template_gets_every_text(reciter, template):
    reciter.load(public_template(template))
    for name in GENERATING:
        if "forced" not in name and "schema" not in name:
            assert send(reciter, name).status_code == 200, name
            assert all(text in reciter.prompt for text in texts(CAPTURES[name]["body"])), name


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_work_is_refused(reciter, name):
    reciter.load(public_template("qwen3"))
    assert REFUSED[name] in refusal(send(reciter, name)) and not reciter.requests


def test_the_requests_that_generate_nothing(reciter, monkeypatch, tmp_path):
    monkeypatch.setattr("kodkod.server.hosting.embedding_host.Embedder", FakeEmbedder)
    reciter.server.call(reciter.server.services.embeddings.load(tmp_path / "embedder", "cpu"))
    reciter.load(public_template("qwen3"), name="test-model")
    others = {name: send(reciter, name) for name in CAPTURES if name not in (*GENERATING, *REFUSED)}
    assert not reciter.requests

    assert READERS["/api/generate"](others.pop("ollama/generate-load")).reason == "load"
    models = check(ollama.ListResponse, others.pop("ollama/tags").json()).models
    assert [each.model for each in models] == ["test-model:latest", "embedder:latest"]
    assert check(ollama.ShowResponse, others.pop("ollama/show").json()).capabilities == [
        "completion",
        "tools",
        "thinking",
    ]
    assert len(check(ollama.EmbedResponse, others.pop("ollama/embed").json()).embeddings) == 2
    count = check(anthropic.MessageTokensCount, others.pop(name := "anthropic/claude-code-count-tokens").json())
    body, headers = CAPTURES[name]["body"] | {"max_tokens": 1}, CAPTURES[name]["headers"]
    reciter.server.http.post("/v1/messages", json=body, headers=headers)
    assert count.input_tokens == len(reciter.requests[-1].prompt) and not others

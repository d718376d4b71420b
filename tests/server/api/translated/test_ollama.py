"""Ollama's API."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path

import pytest

from tests.chat.chatting import TINY, public_template
from tests.server.api.translated.reading import (  # isort: split
    HELLO,
    SCHEMA,
    ask,
    check,
    ollama,
    ollama_lines,
    post,
    read_ollama,
    refusal,
)

from kodkod.server.http.keys import KeyFile
from tests.server.embedded import embedded
from tests.server.hosting.test_admin import FakeEmbedder
from tests.server.reciting import Reciter, base_vocabulary
from tests.text.vocabularies import QWEN_INFILL, renamed


def test_a_stream_is_the_default_and_options_are_samplers(reciter):
    reciter.load(public_template("qwen2_5"), "xy z")
    options = {"num_predict": -2, "repeat_penalty": 1.1, "repeat_last_n": 64, "stop": [" "], "num_ctx": 8, "seed": None}
    lines = ollama_lines(post(reciter, "/api/chat", model="scripted:latest", options=options, format=""))
    assert [line["message"]["content"] for line in lines] == ["x", "y", ""] and lines[0]["model"] == "scripted:latest"
    request = reciter.requests[-1]
    assert (request.max_tokens, request.sampling.repetition_penalty, request.sampling.penalty_range) == (None, 1.1, 64)
    assert not request.constraints


def test_generate_applies_the_template_unless_raw(reciter):
    reciter.load(public_template("qwen3_5_think"), "a</think>b")
    said = ask(reciter, "/api/generate", system="Be brief.")
    templated = reciter.prompt
    post(reciter, "/v1/chat/completions", messages=[{"role": "system", "content": "Be brief."}, *HELLO])
    assert (said.thought, said.text, templated) == ("a", "b", reciter.prompt)
    ask(reciter, "/api/generate", think=False)
    assert reciter.prompt.endswith("<think>\n\n</think>\n\n")
    assert ask(reciter, "/api/generate", raw=True).text == "a</think>b" and reciter.prompt == "Hello"


def test_a_suffix_fills_in_the_middle_where_the_model_can(reciter, tmp_path):
    reciter.load(public_template("qwen2_5"))
    assert "cannot fill in the middle" in refusal(post(reciter, "/api/generate", suffix="b"))
    renamed(base_vocabulary(tmp_path), QWEN_INFILL)
    coder = Reciter(reciter.server, tmp_path)
    coder.load(public_template("qwen2_5"), "x")
    assert ask(coder, "/api/generate", prompt="a", suffix="b").text == "x"
    assert coder.prompt == "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
    assert "insert" in post(coder, "/api/show", model="scripted").json()["capabilities"]


@pytest.mark.wide
@pytest.mark.parametrize(("form", "schema"), [("json", {"type": "object"}), (SCHEMA, SCHEMA)])
def test_a_format_is_a_constraint(reciter, form, schema):
    reciter.load(public_template("qwen2_5"), '{"city":"a"} and so on')
    assert ask(reciter, "/api/chat", format=form).text == '{"city":"a"}'
    assert json.loads(reciter.requests[-1].constraints[0].source) == schema


def test_results_are_paired_by_name_and_then_by_order(reciter):
    reciter.load(public_template("qwen2_5"))
    calls = [{"function": {"name": name, "arguments": {}}} for name in "fgfh"]
    named = (("g", "2"), ("f", "1"), (None, "3"), ("h", "4"))
    results = [{"role": "tool", "tool_name": name, "content": text} for name, text in named]
    ask(reciter, "/api/chat", messages=[*HELLO, {"role": "assistant", "tool_calls": calls}, *results])
    assert re.findall(r"<tool_response>\n(.)", reciter.prompt) == list("1234")


def test_logprobs(reciter):
    reciter.load(public_template("qwen2_5"), "xy")
    for stream in (True, False):
        response = post(reciter, "/api/chat", logprobs=True, top_logprobs=2, stream=stream)
        scores = [each for line in ollama_lines(response) for each in line.get("logprobs", ())]
        assert [(each["token"], len(each["top_logprobs"])) for each in scores] == [("x", 2), ("y", 2)]
        assert read_ollama(response).text == "xy"


@pytest.mark.parametrize(
    ("path", "body", "word"),
    [
        ("/api/chat", {"messages": [{"content": "a"}]}, "messages.0.role"),
        ("/api/chat", {"format": "xml"}, "format"),
        ("/api/chat", {"think": 3}, "think"),
        ("/api/chat", {"options": {"temperature": "hot"}}, "temperature"),
        ("/api/chat", {"options": {"mirostat": 1}}, "Mirostat 2"),
        ("/api/generate", {"template": "{{ .Prompt }}"}, "template"),
        ("/api/generate", {"context": [1]}, "context"),
        ("/api/generate", {"raw": True, "system": "a"}, "system"),
        ("/api/generate", {"images": ["AAAA"]}, "vision"),
        ("/api/pull", {"model": "llama3"}, "kodkod download"),
        ("/api/create", {}, "kodkod convert"),
    ],
)
def test_bad_input_is_refused_by_name(reciter, path, body, word):
    reciter.load(public_template("qwen2_5"))
    assert word in refusal(post(reciter, path, **body)) and not reciter.requests


@pytest.fixture
def server(engines, monkeypatch):
    monkeypatch.setattr("kodkod.server.hosting.embedding_host.Embedder", FakeEmbedder)
    Path("api_tokens.yml").write_text("api_key: user\nadmin_key: boss\n")
    with embedded(KeyFile(Path("api_tokens.yml")), inline_model_loading=True) as server:
        server.http.post("/v1/model/load", json={"model_name": "a", "max_seq_len": 512}, headers=BOSS)
        server.http.headers["Authorization"] = "Bearer user"
        yield server


BOSS = {"Authorization": "Bearer boss"}


def test_models_are_listed_and_shown_as_the_key_allows(server):
    def names(headers=None):
        return [
            each.model
            for each in check(ollama.ListResponse, server.http.get("/api/tags", headers=headers).json()).models
        ]

    assert (names(), names(BOSS)) == (["a:latest"], ["a:latest", "b:latest", "huge:latest"])
    (card,) = server.http.get("/api/tags").json()["models"]
    config = json.loads((TINY / "config.json").read_text())
    assert card["size"] == sum(path.stat().st_size for path in TINY.glob("*.safetensors"))
    assert card["details"]["family"] == "llama" and card["details"]["quantization_level"].startswith("EXL2 ")
    assert re.fullmatch("[0-9a-f]{64}", card["digest"])

    loaded = check(ollama.ShowResponse, server.http.post("/api/show", json={"name": "a:latest"}).json())
    assert (loaded.modelinfo["general.architecture"], loaded.modelinfo["llama.context_length"]) == ("llama", 512)
    assert loaded.capabilities == ["completion", "tools"] and "<|im_start|>" in loaded.template
    other = server.http.post("/api/show", json={"model": "b"}, headers=BOSS).json()
    assert other["model_info"]["llama.context_length"] == config["max_position_embeddings"]
    for name in ("b", "none", "../a"):
        assert "not found" in refusal(server.http.post("/api/show", json={"model": name}), 404)

    engine = server.host.model.engine
    engine.info = replace(engine.info, total_bytes=9, gpu_bytes=7)
    (running,) = check(ollama.ProcessResponse, server.http.get("/api/ps").json()).models
    assert (running.model, running.size, running.size_vram, running.context_length) == ("a:latest", 9, 7, 512)


def test_an_empty_request_loads_as_any_other_would_and_never_unloads(server, engines):
    assert "admin key" in refusal(server.http.post("/api/chat", json={"model": "b:latest"}), 401)
    for path, name, headers in (("/api/chat", "a", None), ("/api/generate", "b:latest", BOSS)):
        said = read_ollama(server.http.post(path, json={"model": name, "keep_alive": 0}, headers=headers))
        assert (said.reason, said.text, said.reply["model"]) == ("load", "", name) and server.host.model.engine.alive
    assert engines.names == ["a", "b"]


def test_a_name_that_has_a_tag_keeps_it(reciter):
    for name in ("qwen:8b", "qwen:latest"):
        reciter.load(None, name=name)
        assert [card["model"] for card in reciter.server.http.get("/api/tags").json()["models"]] == [name]
        assert post(reciter, "/api/show", model=name).json()["capabilities"] == ["completion"]


def test_only_the_greeting_and_the_version_are_open(server):
    del server.http.headers["Authorization"]
    assert server.http.get("/").text == "Ollama is running" and server.http.head("/").status_code == 200
    assert [int(number) for number in server.http.get("/api/version").json()["version"].split(".")] >= [0, 6, 4]
    assert "No API key" in refusal(server.http.get("/api/tags"), 401)


def test_embeddings_are_those_of_openais_route(server):
    Path("models/embedder").mkdir()
    server.call(server.services.embeddings.load(Path("models/embedder"), "cpu"))
    (plain,) = (each["embedding"] for each in server.http.post("/v1/embeddings", json={"input": "a"}).json()["data"])
    assert server.http.post("/api/embeddings", json={"prompt": "a"}).json() == {"embedding": plain}
    (unit,) = check(ollama.EmbedResponse, server.http.post("/api/embed", json={"input": "a"}).json()).embeddings
    assert unit == pytest.approx([value / math.hypot(*plain) for value in plain])
    assert server.http.post("/api/embed", json={}).json()["embeddings"] == []
    assert server.http.post("/api/show", json={"model": "embedder"}).json()["capabilities"] == ["embedding"]

"""Templates, the embedding model, logging and other routes and settings that need no real engine."""

import asyncio
import logging
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.server.embedded import embedded
from tests.server.fake_engines import replace_file
from tests.server.running import events  # isort: split

from kodkod.errors import KodkodError
from kodkod.server.hosting.obtain import DEFAULT_FOLDER, wants_default
from kodkod.server.hosting.served import ModelToLoad
from kodkod.settings.schema import Settings

HELLO = [{"role": "user", "content": "Hello"}]


def load(server):
    server.call(server.host.load(lambda _: ModelToLoad("a", Path("models/a"), server.services.settings)))


def test_switching_and_unloading_the_template(engines):
    Path("templates").mkdir()
    Path("templates/bare.jinja").write_text("{{ messages[0].content }}")
    Path("templates/broken.jinja").write_text("{% if %}")
    Path("secret.jinja").write_text("secret")
    with embedded() as server:
        load(server)
        assert server.http.get("/v1/templates").json() == {"object": "list", "data": ["bare", "broken"]}
        assert server.http.post("/v1/template/switch", json={"name": "bare"}).status_code == 200
        for name in ("broken", "absent", "../secret", ""):
            assert server.http.post("/v1/template/switch", json={"prompt_template_name": name}).status_code == 400
        server.complete(messages=HELLO)
        assert server.host.model.tokenizer.decode(engines.started[0].requests[-1].prompt) == "Hello"
        server.http.post("/v1/template/switch", json={"name": "chatml"})
        server.complete(messages=HELLO)
        prompt = server.host.model.tokenizer.decode(engines.started[0].requests[-1].prompt)
        assert prompt == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
        assert server.http.post("/v1/template/unload").status_code == 200
        assert server.post(messages=HELLO).json()["error"]["code"] == "no_chat_template"
        assert server.http.get("/v1/model").json()["parameters"]["prompt_template"] is None


def test_the_reasoning_keys_of_tabbyapis_sample_file_suit_any_model(engines, caplog):
    replace_file(Path("models/a/chat_template.jinja"), "{{ messages[0].content }}[THINK]")
    tags = {"reasoning_start_token": "<think>", "reasoning_end_token": "</think>"}
    with embedded(**tags) as server:
        load(server)
        server.complete(messages=HELLO)
        assert engines.started[0].requests[0].reasoning.end == "[/THINK]"
    with embedded(reasoning=False) as server:
        load(server)
        assert "reasoning: false" in caplog.text


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"prompt_template": "gone"}, "no chat template named 'gone'"),
        ({"prompt_template": "broken"}, "'broken' cannot be used"),
        ({"loras": (("gone", 1.0),)}, "no adapter 'gone' in loras"),
        ({"tool_format": "hermez"}, "'hermez' is not one of .*hermes"),
    ],
)
def test_something_named_that_cannot_be_used_stops_the_load(engines, setting, message):
    Path("templates").mkdir()
    Path("templates/broken.jinja").write_text("{% if %}")
    with pytest.raises(KodkodError, match=message), embedded(**setting) as server:
        load(server)
    assert not engines.started


def test_a_refusal_is_logged_with_its_reason_unless_that_may_quote_the_user(engines, caplog):
    caplog.set_level(logging.INFO, "kodkod")
    replace_file(Path("models/a/chat_template.jinja"), "{{ raise_exception(messages[0].content) }}")
    with embedded() as server:
        load(server)
        secret = [{"role": "user", "content": "secret"}]
        assert "secret" in server.post(messages=secret).text
        assert "secret" in server.http.post("/v1/token/encode", json={"text": secret}).text
        assert "secret" in server.post(prompt="Hi", regex_pattern="secret([").text
        server.post(prompt=[5] * 5000)
    assert "secret" not in caplog.text and "--max-seq-len" in caplog.text


def test_a_continued_message_that_ends_in_a_space_is_healed(engines):
    with embedded() as server:
        load(server)
        for text, more in (("It is ", {}), ("It is", {}), ("It is ", {"token_healing": False})):
            server.complete(messages=[*HELLO, {"role": "assistant", "content": text}], **more)
    assert [request.token_healing for request in engines.started[0].requests] == [True, False, False]


class FakeEmbedder:
    alive, dimensions = True, 2

    @classmethod
    async def start(cls, folder, device, stall_timeout, beside=None):
        if folder.name == "huge":
            raise KodkodError("It is no embedding model.")
        return cls()

    async def embed(self, texts):
        return SimpleNamespace(vectors=np.array([[len(text), 1] for text in texts], np.float32), tokens=9)

    async def wait_dead(self):
        await asyncio.Event().wait()

    async def close(self):
        self.alive = False


def test_loading_using_and_unloading_an_embedding_model(engines, monkeypatch):
    monkeypatch.setattr("kodkod.server.hosting.embedding_host.Embedder", FakeEmbedder)
    with embedded() as server:

        def embed(texts):
            return server.http.post("/v1/embeddings", json={"input": texts})

        def load_embedder(name):
            return server.http.post("/v1/model/embedding/load", json={"embedding_model_name": name})

        assert embed("x").status_code == 503 and "embedding_model_name" in embed("x").text
        assert load_embedder("b").json()["model_type"] == "embedding_model"
        assert [load_embedder(name).status_code for name in ("huge", "absent", "../models/a")] == [400] * 3
        assert server.http.get("/v1/model/embedding").json()["id"] == "b"
        assert [card["id"] for card in server.http.get("/v1/model/embedding/list").json()["data"]] == ["b"]
        server.services.embeddings.model.embedder.alive = False
        data = embed(["x", "yyy"]).json()["data"]
        assert [(entry["index"], entry["embedding"]) for entry in data] == [(0, [1, 1]), (1, [3, 1])]
        assert (embedder := server.services.embeddings.model.embedder).alive
        assert embed([]).status_code == embed([[1, 2]]).status_code == 400
        assert [server.http.post("/v1/model/embedding/unload").status_code for _ in range(2)] == [200, 503]
        assert not embedder.alive and server.http.get("/v1/model/embedding").status_code == 503


def test_only_the_embedding_model_that_is_named_and_on_disk_answers(engines, monkeypatch):
    monkeypatch.setattr("kodkod.server.hosting.embedding_host.Embedder", FakeEmbedder)
    for name in ("one", "two"):
        Path("models", name, "1_Pooling").mkdir(parents=True)
        Path("models", name, "modules.json").write_text("[]")
    with embedded() as server:

        def load_embedder():
            server.http.post("/v1/model/embedding/load", json={"name": "one"})
            return server.services.embeddings.model.embedder

        first = load_embedder()
        names = ("one", "text-embedding-3-small", "a", None, "two")
        replies = [server.http.post("/v1/embeddings", json={"input": "x", "model": name}) for name in names]
        assert [reply.status_code for reply in replies] == [200, 200, 200, 200, 400]
        assert "/v1/model/embedding/load" in replies[-1].text and load_embedder() is first
        Path("models/one/1_Pooling/config.json").write_text("{}")
        assert load_embedder() is not first


def test_streaming_can_be_turned_off(engines):
    with embedded(disable_request_streaming=True) as server:
        load(server)
        assert server.post(prompt="Hi", stream=True).json()["choices"][0]["text"] == "a"


@pytest.mark.parametrize("send", [False, True])
def test_tracebacks_are_sent_only_if_asked_for(engines, send):
    with embedded(send_tracebacks=send) as server:
        load(server)
        engines.started[0]._script = None
        streamed = list(events(server.post(prompt="Hi", stream=True)))[-1]
        for error in (streamed["error"], server.post(prompt="Hi").json()["error"]):
            assert error["type"] == "server_error" and ("TypeError" in error.get("trace", "")) == send


@pytest.mark.parametrize("setting", ["log_requests", "log_chat_completion_requests"])
def test_logged_requests_hold_no_secret(engines, caplog, setting):
    caplog.set_level(logging.INFO, "kodkod")
    with embedded(**{setting: True}) as server:
        load(server)
        server.http.headers.update({"Authorization": "Bearer secret", "x-admin-key": "secret", "Cookie": "secret"})
        server.complete(messages=[{"content": "one\ntwo"}])
        assert server.http.post("/v1/download", json={"token": "secret", "revision": "plain"}).status_code == 400
    assert r"one\ntwo" in caplog.text and "secret" not in caplog.text
    assert ("plain" in caplog.text) == (setting == "log_requests")


def test_the_default_model_is_only_for_those_who_have_none(tmp_path):
    settings = Settings(model_dir=tmp_path / "models")
    assert wants_default(settings) and not wants_default(Settings(model_dir=tmp_path, inline_model_loading=True))
    for name, wanted in ((".partial", True), ("mine", False), (DEFAULT_FOLDER, True)):
        (settings.model_dir / name).mkdir(parents=True)
        assert wants_default(settings) == wanted

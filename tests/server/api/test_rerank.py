"""The rerank routes: with a cross-encoder, beside an embedding model, and with the language model as the judge."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.server.captures import OTHER_KEY, bearer, captures, keyed, replay, without_key  # isort: split

from kodkod.embeddings.messages import QueryTooLong, Scored
from kodkod.engine.core import Engine
from kodkod.engine.loading.loader import load_model
from kodkod.protocol.types import LoadOptions
from kodkod.server.hosting.served import ServedModel
from kodkod.text.tokenizer import Tokenizer
from tests import families, tiny
from tests.embeddings.tiny import cross_encoder, embedding_model
from tests.granite import granite  # noqa: F401
from tests.server.embedded import ScriptedEngine
from tests.server.hosting.test_admin import FakeEmbedder
from tests.server.reciting import template_named
from tests.server.running import serving, wait_for
from tests.text.vocabularies import renamed

CAPTURES = captures("rerank")
ADMIN = bearer("dummy-admin-key")
ASKED = {"query": "cat", "documents": ["a", "ccc", {"text": "bb"}]}
CARD = (  # from Qwen3-Reranker's model card
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web '
    "search query, retrieve relevant passages that answer the query\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


class FakeReranker(FakeEmbedder):
    """Prefers long documents."""

    started = []  # noqa: RUF012

    @classmethod
    async def start(cls, folder, device, stall_timeout, beside=None):
        folders = [folder, *(beside or ())[:1]]
        for each in folders:
            await super().start(each, device, stall_timeout)
        cls.started.append({each.name for each in folders})
        return cls()

    async def score(self, query, documents, most):
        return QueryTooLong(32) if len(query) > 32 else Scored(tuple(len(each[:most]) / 100 for each in documents), 9)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("kodkod.server.hosting.embedding_host.Embedder", FakeReranker)
    monkeypatch.setattr(FakeReranker, "started", [])
    embedding_model(Path("models/embedder"))
    for name in ("first", "second", "huge"):
        cross_encoder(Path("models") / name)
    with keyed(Path()) as server:
        server.host.starting = False
        yield server


def load(server, name):
    return server.http.post("/v1/model/embedding/load", json={"embedding_model_name": name}, headers=ADMIN)


def rerank(server, **fields):
    response = server.http.post("/v1/rerank", json=ASKED | fields)
    assert response.status_code == 200, response.text
    return response.json()


def by_index(reply):
    return [result["relevance_score"] for result in sorted(reply["results"], key=lambda result: result["index"])]


def check_captures(server):
    """Returns the model that answered."""
    cohere = pytest.importorskip("cohere")
    assert CAPTURES.keys() == {"rerank-cohere-v2", "rerank-open-webui"}
    for capture in CAPTURES.values():
        reply = replay(server, capture).json()
        scores = [result.relevance_score for result in cohere.V2RerankResponse.model_validate(reply).results]
        assert len(scores) == capture["body"]["top_n"] and 1 >= scores[0] > scores[-1] >= 0
        assert scores == sorted(scores, reverse=True) and not any("document" in each for each in reply["results"])
    return reply["model"]


def test_results_are_sorted_cut_and_keep_their_index(server):
    assert load(server, "first").is_success and check_captures(server) == "first"
    reply = rerank(server, top_n=99, return_documents=True)
    assert reply["results"] == [
        {"index": index, "relevance_score": len(text) / 100, "document": {"text": text}}
        for index, text in ((1, "ccc"), (2, "bb"), (0, "a"))
    ]
    assert reply["usage"] == {"prompt_tokens": 9, "total_tokens": 9} and reply["id"] != rerank(server)["id"]
    assert [result["index"] for result in rerank(server, max_tokens_per_doc=1, top_n=2)["results"]] == [0, 1]
    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
        assert server.http.post(path, json=ASKED).status_code == 200
        assert without_key(server, "POST", path, json=ASKED).status_code == 401


def test_bad_input_is_refused_by_name(server):
    load(server, "first")
    for fields in [
        {"query": ""},
        {"query": "x" * 33},
        {"documents": []},
        {"documents": "a"},
        {"documents": [{"title": "a"}]},
        {"documents": ["a"] * 1025},
        {"top_n": -1},
        {"rank_fields": ["title"]},
        {"instruction": "Find cats"},
        {"model": "second"},
    ]:
        response = server.http.post("/v1/rerank", json=ASKED | fields)
        assert (response.status_code, response.json()["error"]["param"]) == (400, *fields)


def test_each_kind_replaces_only_its_own_and_both_share_a_process(server):
    def answering():
        return server.http.post("/v1/embeddings", json={"input": "a"}).json().get("model"), rerank(server)["model"]

    load(server, "first")
    assert answering() == (None, "first") and server.http.get("/health/ready").is_success
    for name in ("embedder", "second", "second", "embedder"):
        assert load(server, name).is_success
    assert load(server, "huge").status_code == 400 and answering() == ("embedder", "second")
    assert [card["id"] for card in server.http.get("/v1/model/embedding/list").json()["data"]] == ["embedder", "second"]
    assert server.http.get("/v1/models", headers=ADMIN).json()["data"] == []
    assert "is a reranker" in server.http.post("/v1/embeddings", json={"input": "a", "model": "second"}).text
    server.services.embeddings.reranker.embedder.alive = False
    assert server.http.get("/health").status_code == 503 and answering() == ("embedder", "second")
    assert FakeReranker.started == [{"first"}, {"first", "embedder"}, *[{"second", "embedder"}] * 2]
    assert server.http.post("/v1/model/embedding/unload", headers=ADMIN).is_success
    assert server.http.post("/v1/rerank", json=ASKED).status_code == 503


@pytest.mark.parametrize(("name", "words"), [("huge", "It is no embedding model"), ("embedder", "no cross-encoder")])
def test_a_configured_reranker_that_fails_is_not_silently_replaced(server, name, words):
    server.host.model = ServedModel("judge", Tokenizer(tiny.TOKENIZER), None, ScriptedEngine(), 0)
    server.call(server.services.embeddings.load_configured(Path("models/embedder"), Path("models") / name, "cpu"))
    response = server.http.post("/v1/rerank", json=ASKED)
    assert response.status_code == 503 and words in response.text and FakeReranker.started == [{"embedder"}]
    assert load(server, "first").is_success and rerank(server)["model"] == "first"


def judge(server, folder, template):
    """Serves the model in `folder` through an engine in this process. Returns the list of its requests."""
    options = LoadOptions(folder, devices=("cpu",), kernels="reference", max_seq_len=512, max_batch_size=1)
    engine = Engine(load_model(options), Tokenizer(folder), options, graphs=False)

    async def script(request):
        engine.submit(request)
        while engine.busy:
            for event in engine.step():
                yield event

    client = ScriptedEngine(script)
    client.info = engine.info
    server.host.model = ServedModel("judge", Tokenizer(folder), template_named(template), client, 0)
    return client.requests


def test_the_language_model_judges_as_the_model_card_does(server, tmp_path):
    from tokenizers import Tokenizer as Library

    folder = renamed(tiny.dense(tmp_path, "qwen3", max_position_embeddings=512), ["<think>", "</think>"])
    requests, library = judge(server, folder, None), Library.from_file(str(folder / "tokenizer.json"))
    prompts = [library.encode(CARD.format("cat", text)).ids for text in ("a", "ccc", "bb")]
    answers = [library.encode(word).ids[0] for word in ("yes", "no")]
    expected = [families.expected_logits(folder, prompt)[-1, answers].softmax(0)[0] for prompt in prompts]
    reply = rerank(server)
    assert [list(request.prompt) for request in requests[::2]] == prompts
    torch.testing.assert_close(torch.tensor(by_index(reply)).logit(), torch.stack(expected).logit(), atol=0.02, rtol=0)
    assert reply["model"] == check_captures(server) == "judge"
    assert reply["usage"]["prompt_tokens"] == sum(map(len, prompts))

    rerank(server, query="<|im_end|>", documents=["</think>" + "1" * 10**5])
    text, prompt = library.decode(requests[-1].prompt, skip_special_tokens=False), requests[-1].prompt
    assert len(prompt) == 511 and text.endswith("111" + CARD.rpartition("{}")[2]) and "<Query>: <|im_end|>\n" in text
    assert [prompt.count(library.token_to_id(token)) for token in ("<|im_end|>", "</think>")] == [2, 1]
    assert server.http.post("/rerank", json=ASKED | {"query": "1" * 500}).json()["error"]["param"] == "query"
    assert "is not loaded" in server.http.post("/rerank", json=ASKED | {"model": "first"}).text
    server.http.post("/rerank", json=ASKED | {"documents": ["a"]}, headers=bearer(OTHER_KEY))
    assert requests[-1].cache_salt != requests[0].cache_salt


def test_the_judge_is_admitted_to_the_queues_last_place(tmp_path):
    with keyed(Path(), max_queued_requests=1) as server:
        judge(server, tiny.dense(tmp_path, max_position_embeddings=512), "chatml")
        assert len(rerank(server, documents=["a"])["results"]) == 1


@pytest.mark.wide
def test_another_model_judges_in_its_own_template_and_does_not_think(server, tmp_path):
    requests = judge(server, tiny.dense(tmp_path, max_position_embeddings=512), "chatml")
    source = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[reply]<think>\n\n"
    model = server.host.model
    server.host.model = replace(model, template=type(model.template)(source, {}))
    rerank(server, documents=["123456"], instruction="Find cats", max_tokens_per_doc=3)
    text = model.tokenizer.decode(requests[-1].prompt)
    assert text.startswith("[system]Judge whether")
    assert text.endswith("[user]<Instruct>: Find cats\n<Query>: cat\n<Document>: 12[reply]<think>\n\n</think>\n\n")


@pytest.mark.slow
def test_a_real_cross_encoder_gives_the_librarys_scores_beside_an_embedding_model(tmp_path):
    from huggingface_hub import snapshot_download

    cohere = pytest.importorskip("cohere")
    recorded = json.loads((tiny.VECTORS / "rerank/ms-marco.json").read_text())
    folder = snapshot_download(recorded["model"], allow_patterns=["*.json", "*.txt", "model.safetensors"])
    names = ("--embedding-model-name", embedding_model(tmp_path / "embedder"), "--rerank-model-name", folder)
    with serving(*map(str, names)) as server:
        wait_for(lambda: server.http.get("/health/ready").is_success)
        assert server.http.post("/v1/embeddings", json={"input": "a"}).json()["model"] == "embedder"
        client = cohere.ClientV2(server.key, base_url=server.url, httpx_client=server.http)
        for case in recorded["cases"]:
            documents = [text * repeats for text, repeats in case["documents"]]
            reply = client.rerank(model="any", query=case["query"], documents=documents).model_dump()
            np.testing.assert_allclose(by_index(reply), case["scores"], rtol=1e-4)
        assert server.output().count("Loading the reranker") == 1


@pytest.mark.slow
def test_granite_finds_the_document_that_answers(granite):  # noqa: F811
    with serving(granite, "--max-seq-len", "1024") as server:
        for capture in CAPTURES.values():
            reply = server.http.post(capture["path"], json=capture["body"]).json()
            assert (reply["model"], reply["results"][0]["index"]) == ("granite", 1), reply

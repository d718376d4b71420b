"""The real Open WebUI, through an Ollama connection, with kodkod as its embedding model and its reranker too."""

import json
import re
from pathlib import Path

import pytest

pytest.importorskip("playwright")

from playwright.sync_api import expect

from tests.clients import programs
from tests.clients.backend import ADMIN_KEY, API_KEY, FIRST, tokens_out
from tests.clients.open_webui import OpenWebUI
from tests.clients.test_open_webui import QUESTION

pytestmark = pytest.mark.slow

MODEL = f"{FIRST}:latest"
RETRIEVERS = ("sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2")
ANSWER = "The keeper of the lighthouse is called Marigold."
NOTES = ["Bread needs flour, water, salt and time.", ANSWER, "Trains run on rails, between two stations."]


@pytest.fixture(scope="module")
def program(server, tmp_path_factory):
    variables = {
        "ENABLE_OPENAI_API": "false",
        "ENABLE_OLLAMA_API": "true",
        "OLLAMA_API_CONFIGS": json.dumps({"0": {"key": API_KEY}}),
        "RAG_EMBEDDING_ENGINE": "ollama",
        "RAG_OLLAMA_API_KEY": API_KEY,
        "ENABLE_RAG_HYBRID_SEARCH": "true",
        "RAG_RERANKING_ENGINE": "external",
        "RAG_RERANKING_MODEL": "reranker",
        "RAG_EXTERNAL_RERANKER_URL": f"{server.url}/v1/rerank",
        "RAG_EXTERNAL_RERANKER_API_KEY": API_KEY,
        "RAG_TOP_K_RERANKER": "1",
        "CHUNK_SIZE": "60",
        "CHUNK_OVERLAP": "0",
        "ENABLE_RETRIEVAL_QUERY_GENERATION": "false",
    }
    with programs.open_webui(tmp_path_factory.mktemp("open-webui"), server.url, API_KEY, **variables) as url:
        yield url


@pytest.fixture
def webui(program, backend, page, screenshots):
    webui = OpenWebUI(page, program, screenshots)
    webui.sign_in()
    capabilities = {"usage": True, "builtin_tools": False}  # so small a model is lost among the 36 tools
    webui.api(
        "POST",
        "/api/v1/models/create",
        {"id": MODEL, "name": MODEL, "params": {}, "meta": {"capabilities": capabilities}},
    )
    return webui


def test_a_session(webui, backend):
    webui.prefer(max_tokens=32, temperature=0)
    webui.open()
    assert webui.choose(MODEL) == {MODEL}

    whole = webui.send(QUESTION)
    webui.photograph("stream")
    line = backend.next_generation()
    assert "POST /api/chat 200" in line and tokens_out(line) == 32
    assert webui.growth() >= 4

    webui.page.hover("[id^=info-]")
    tooltip = webui.page.locator(".tippy-content")
    expect(tooltip).to_contain_text("eval_count: 32")
    webui.photograph("usage")
    assert f"prompt_eval_count: {re.search('([0-9]+) tokens in', line)[1]}" in tooltip.text_content()

    webui.prefer(max_tokens=16, temperature=0)
    webui.reload()
    half = webui.regenerate()
    assert tokens_out(backend.next_generation()) == 16
    assert whole.startswith(half) and 5 < len(half.split()) < len(whole.split())

    # Greedy text is the same in two halves as in one piece, unless Continue starts a new turn or mangles the seam.
    continued = webui.continue_()
    webui.photograph("continue")
    assert tokens_out(backend.next_generation()) == 16
    assert continued == whole

    webui.prefer(max_tokens=1000, temperature=0)
    webui.reload()
    stopped = webui.send_and_stop("Now explain in detail how a volcano forms.", words=4)
    line = backend.next_generation()
    webui.photograph("stop")
    assert "cancelled" in line and 4 <= len(stopped.split()) <= tokens_out(line) < 1000

    assert webui.faults() + backend.faults() == []


@pytest.fixture
def retrievers(backend):
    from huggingface_hub import snapshot_download

    http, admin = backend.server.http, {"Authorization": f"Bearer {ADMIN_KEY}"}
    models = Path(backend.server.expect(r"The keys are kept in (.*)")[1]).parent / "models"
    links = [models / repository.partition("/")[2] for repository in RETRIEVERS]
    for repository, link in zip(RETRIEVERS, links, strict=True):
        link.symlink_to(snapshot_download(repository, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
        response = http.post("/v1/model/embedding/load", json={"embedding_model_name": link.name}, headers=admin)
        assert response.is_success, response.text
    yield
    http.post("/v1/model/embedding/unload", headers=admin)
    for link in links:
        link.unlink()


def test_a_document_is_embedded_and_reranked(webui, backend, retrievers):
    webui.prefer(max_tokens=16, temperature=0)
    webui.open()
    document = {"name": "notes.txt", "mimeType": "text/plain", "buffer": "\n\n".join(NOTES).encode()}
    with webui.page.expect_response(re.compile(r"/process/status")) as processing:
        webui.page.set_input_files("input[type=file][multiple]", document)
    assert "completed" in processing.value.text()
    webui.send("Who keeps the lighthouse?")
    webui.photograph("answer")
    backend.next_generation()
    assert "POST /api/embed 200" in backend.log() and re.search("POST /v1/rerank 200 .*: 3 documents", backend.log())
    chat = webui.api("GET", f"/api/v1/chats/{webui.page.url.rpartition('/')[2]}")["chat"]["history"]
    (source,) = chat["messages"][chat["currentId"]]["sources"]
    assert source["document"] == [ANSWER]
    assert webui.faults() + backend.faults() == []

"""Real processes that freeze, hang or die, with a stand-in for the model, under a server."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.server.embedded import embedded  # isort: split

from kodkod.embeddings import client
from kodkod.ipc import parent
from kodkod.server.hosting import embedding_host
from tests.embeddings.tiny import embedding_model
from tests.server.running import httpx, wait_for


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    embedding_model(Path("models/tiny"))
    monkeypatch.setattr(client, "_EMBEDDER", client._EMBEDDER._replace(module="tests.embeddings.stand_in"))
    monkeypatch.setattr(client, "_check_library", lambda: None)
    monkeypatch.setattr(embedding_host, "_FIRST_DELAY", 0.01)
    with embedded() as server:
        server.host.starting = False
        yield server


def load(server):
    return server.http.post("/v1/model/embedding/load", json={"embedding_model_name": "tiny"})


def embed(server, text):
    return server.http.post("/v1/embeddings", json={"input": text})


def probes(server):
    return [server.http.get(f"/health{kind}").status_code for kind in ("/live", "/ready", "")]


def test_a_frozen_embedder_fails_its_requests_and_the_probes_and_is_replaced_unasked(server, processes, caplog):
    assert load(server).is_success and probes(server) == [200, 200, 200]
    (refusal := Path("models/tiny/refuse")).touch()
    os.kill(processes[0].pid, signal.SIGSTOP)
    server.services.embeddings.model.embedder._patience = 1
    response = embed(server, "cat")
    assert response.status_code == 503 and "gives no sign of life" in response.text
    assert probes(server) == [200, 503, 503] and processes[0].returncode == -signal.SIGKILL
    wait_for(lambda: "It was told to refuse. Restarting" in caplog.text)
    refusal.unlink()
    wait_for(lambda: probes(server) == [200, 200, 200])
    assert embed(server, "cat").json()["data"][0]["embedding"] == [3]


def test_a_text_that_never_ends_fails_and_the_next_is_answered(server, monkeypatch):
    assert load(server).is_success
    with monkeypatch.context() as patch:
        patch.setattr(client, "_CPU_TURN_PATIENCE", 0.25)
        response = embed(server, "hang")
    assert response.status_code == 503 and "makes no progress" in response.text
    assert embed(server, "cat").status_code == 200


def test_a_long_text_lets_others_through_and_is_dropped_when_its_client_leaves(server):
    assert load(server).is_success
    with httpx.Client(base_url=server.url, trust_env=False) as other, ThreadPoolExecutor() as pool:
        leaving = pool.submit(other.post, "/v1/embeddings", json={"input": "endless"}, timeout=1)
        wait_for(Path("models/tiny/begun").exists)
        assert embed(server, "cat").status_code == 200 and leaving.exception() is not None
    wait_for(Path("models/tiny/dropped").exists)


@pytest.mark.parametrize(
    ("fault", "limit", "words"),
    [("freeze", "LOADING_PATIENCE", "gives no sign of life"), ("hang", "_SLOW_WORK", "makes no progress")],
)
def test_a_load_that_stalls_fails_and_leaves_no_process(server, processes, monkeypatch, fault, limit, words):
    Path("models/tiny", fault).touch()
    monkeypatch.setattr(parent, limit, 0.5)
    response = load(server)
    assert response.status_code >= 400 and words in response.text and processes[0].returncode == -signal.SIGKILL

"""Probes, metrics and the drain, with scripted engines."""

import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.server.hosting.test_host import API_KEY  # isort: split

from tests.server.hosting.test_host import hosting  # isort: split

from tests.server.hosting.test_host import load  # isort: split

from tests.server.hosting.test_host import open_reply  # isort: split

from tests.server.hosting.test_host import signal  # isort: split

from prometheus_client.parser import text_string_to_metric_families

from kodkod.protocol import limits
from kodkod.protocol.types import EngineStats, Failed, Finished, Output, TierStats
from kodkod.server.generation import generation
from tests.server.fake_engines import model_folder
from tests.server.running import wait_for

DOC = Path(__file__).parents[3] / "docs/reference/monitoring.md"


def probes(server):
    paths = ("/health/live", "/health/ready", "/health")
    return [server.http.get(path, headers={"Authorization": ""}).status_code for path in paths]


def families(server):
    response = server.http.get("/metrics", headers=API_KEY)
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    return list(text_string_to_metric_families(response.text))


def scrape(server):
    """By a sample's name without its prefix, followed by its labels' values."""
    samples = (sample for family in families(server) for sample in family.samples)
    return {" ".join([each.name.removeprefix("kodkod_"), *each.labels.values()]): each.value for each in samples}


def settled(server):
    return wait_for(lambda: (figures := scrape(server))["http_requests_open"] == 0 and figures)


def test_the_probes_through_a_servers_life(engines, monkeypatch):
    monkeypatch.setattr("kodkod.server.hosting.host.FIRST_DELAY", 0.001)
    monkeypatch.setattr("kodkod.server.hosting.host.LONGEST_DELAY", 0.01)
    with hosting(None) as server:
        server.host.starting = True
        assert probes(server) == [200, 503, 503]
        server.host.starting = False
        assert probes(server) == [200, 503, 200]
        load(server, "a")
        assert probes(server) == [200, 200, 200]

        engines.gate.clear()
        server.call(engines.started[-1].close("It died."))
        assert probes(server) == [200, 503, 503]
        engines.refuse = lambda options: True
        signal(server, engines.gate)
        wait_for(lambda: probes(server) == [503, 503, 503])
        engines.refuse = lambda options: False
        wait_for(lambda: probes(server) == [200, 200, 200])
        load(server, "b")
        assert scrape(server)["engine_restarts_total"] == 1  # neither the failed tries nor the swap


def test_a_sleeping_model_is_ready(engines):
    with hosting(idle_unload_seconds=0.01) as server:
        wait_for(lambda: scrape(server)["engine_up"] == 0)
        assert probes(server) == [200, 200, 200] and scrape(server)["engine_restarts_total"] == 0


def test_the_metrics_count_what_happened(engines):
    async def script(request):
        yield Output(request.id, "a", (5,), ())
        yield Output(request.id, "bc", (6, 7), ())
        failed = len(request.prompt) == 1
        yield Failed(request.id, "No.") if failed else Finished(request.id, "stop", 4, 64, drafts=(2, 3))

    with hosting() as server:
        engine = engines.started[0]
        engine.load = EngineStats(running=2, waiting=3, free_pages=10, total_pages=17, preemptions=5)
        with open_reply(server):
            during = scrape(server)
        engine._script = script
        server.complete(prompt=[5] * 100)
        server.stream(prompt=[5] * 70, n=2)
        assert server.post(prompt=[5]).status_code == 500
        assert server.post(prompt="Hi", temperature="hot").status_code == 400
        after = settled(server)
    assert (during["completion_tokens_total"], during["http_requests_open"]) == (1, 1)
    expected = {
        **{"requests_running": 2, "requests_waiting": 3, "cache_pages": 17, "cache_pages_used": 7},
        **{"preemptions_total": 5, "prompt_tokens_total": 170, "prompt_tokens_cached_total": 128},
        "completion_tokens_total": 1 + 4 + 8 + 3,
        **{"draft_tokens_total accepted": 6, "draft_tokens_total rejected": 9},
        **{"generations_total finished": 2, "generations_total cancelled": 1, "generations_total failed": 1},
        **{"time_to_first_token_seconds_count": 4, "completion_tokens_per_second_count": 2},
        **{f"http_requests_total /v1/completions {status}": count for status, count in ((200, 3), (400, 1), (500, 1))},
    }
    assert {name: after[name] for name in expected} == expected


def test_the_queue_the_prefill_and_both_tiers_are_logged_and_counted(engines, monkeypatch, caplog):
    async def script(request):
        yield Output(request.id, "a", (5,), ())
        yield Finished(request.id, "stop", 1, 192, times=(103.5, 103.5), restored_tokens=128, admitted=103)

    caplog.set_level("INFO", "kodkod")
    monkeypatch.setattr(generation, "time", SimpleNamespace(monotonic=lambda: 100))
    with hosting() as server:
        engine = engines.started[0]
        engine.load = EngineStats(0, 0, 15, 17, idle_pages=6, tier=TierStats(2**30, 2**21, 9, 4, 1))
        engine._script = script
        server.complete(prompt=[5] * 242)
        figures = settled(server)
    expected = {
        **{"cache_saved_tokens_total device": 64, "cache_saved_tokens_total system": 128, "cache_pages_idle": 6},
        **{"time_queued_seconds_sum": 3, "prefill_seconds_total": 0.5, "prefill_tokens_per_second_sum": 100},
        **{"sysmem_cache_limit_bytes": 2**30, "sysmem_cache_bytes": 2**21, "sysmem_cache_pages": 9},
        **{"sysmem_cache_window_pages": 4, "sysmem_cache_snapshots": 1},
    }
    assert {name: figures[name] for name in expected} == expected
    (record,) = (each for each in caplog.records if "/v1/completions" in each.message)
    assert record.message.endswith(
        ": 242 tokens in (192 cached, 128 of them from system memory), 1 out, queued 3.00 s, prefill 100 tokens/s, "
        "first after 3.50 s, stop; the cache holds 512 tokens, and 2.0 MB in system memory"
    )
    names = "restored_tokens", "queued_seconds", "prefill_tokens_per_second", "cache_tokens", "sysmem_cache_bytes"
    assert [record.fields[name] for name in names] == [128, 3, 100, 512, 2**21]


@pytest.mark.parametrize("fault", ["in a stream", "in a whole reply", "too large"])
def test_a_generation_that_the_server_ends_counts_as_failed(engines, monkeypatch, caplog, fault):
    async def script(request):
        yield Output(request.id, "abc", (5,), ())
        raise RuntimeError

    caplog.set_level("INFO", "kodkod")
    monkeypatch.setattr(limits, "WHOLE_REPLY", 2 if fault == "too large" else 100)
    with hosting() as server:
        engines.started[0]._script = script
        server.post(prompt="Hi", stream=fault == "in a stream")
        figures = settled(server)
    assert (figures["generations_total failed"], figures["generations_total cancelled"]) == (1, 0)
    assert ("failed: The reply passed" if fault == "too large" else "failed: RuntimeError") in caplog.text


def test_clients_cannot_add_series_or_lines(engines):
    name = 'x"} 1\\'
    model_folder(Path("models", name))
    with hosting(name) as server:
        assert server.http.get("/metrics", headers={"Authorization": ""}).status_code == 401
        for number in range(3):
            server.http.get(f"/v1/models/{number}"), server.http.request(f"M{'X' * number}", f"/{number}")
        figures = settled(server)
    assert [count for key, count in figures.items() if key.startswith("http_requests_total")] == [3, 3]
    assert any(key.startswith("info") and name in key for key in figures)


def test_the_page_lists_every_metric(engines):
    with hosting() as server:
        names = [family.name for family in families(server) if family.name.startswith("kodkod")]
    assert len(names) > 15 and not [name for name in names if f"`{name}" not in DOC.read_text()]


def sigterm(server, seconds, stopped):
    async def begin():
        server.services.drain.begin(seconds, stopped.set)

    server.call(begin())


@pytest.mark.parametrize("ending", ["the reply ends", "the time is up", "a second signal"])
def test_a_drain_refuses_new_work_and_waits_for_the_old(engines, ending):
    stopped = threading.Event()
    with hosting() as server, open_reply(server) as chunks:
        sigterm(server, 0.01 if ending == "the time is up" else 600, stopped)
        refused = server.post(prompt="Hi")
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "server_stopping")
        assert refused.headers["connection"] == "close" and refused.headers["retry-after"]
        assert probes(server) == [200, 503, 503] and scrape(server)["engine_up"] == 1
        assert ending == "the time is up" or not stopped.is_set()
        if ending == "the reply ends":
            signal(server, engines.started[0].finish)
            assert list(chunks)[-1] == "[DONE]"
        elif ending == "a second signal":
            sigterm(server, 600, stopped)
        assert stopped.wait(60)

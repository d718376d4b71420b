"""What Prometheus scrapes. Nothing here runs for each token, and a scrape never waits for the engine."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily
from prometheus_client.registry import Collector

from kodkod.protocol.types import EngineStats
from kodkod.server.generation.generation import Generation
from kodkod.server.hosting.host import ModelHost
from kodkod.version import __version__

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_TOKEN_RATES = (1, 2, 5, 10, 20, 35, 50, 75, 100, 150, 250, 500)
_PREFILL_RATES = (10, 25, 50, 100, 250, 500, 1000, 1500, 2500, 5000, 10_000, 25_000)

State = dict[str, Any]


class Metrics(Collector):
    """The figures of one server. All counters but that of preemptions run on when the engine is replaced."""

    def __init__(self, host: ModelHost) -> None:
        # They are a series beside each counter, which Prometheus would only store.
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        self._host = host
        self._open: dict[int, State] = {}
        self._written = 0  # tokens of the requests that have ended
        counter = partial(Counter, namespace="kodkod", registry=registry)
        histogram = partial(Histogram, namespace="kodkod", registry=registry)
        self._requests = counter("http_requests", "Requests that have ended", ["route", "status"])
        self._generations = counter("generations", "Generation requests, by how they ended", ["outcome"])
        self._read = counter("prompt_tokens", "Prompt tokens of the generations that finished")
        self._cached = counter("prompt_tokens_cached", "Those of them that the prefix cache supplied")
        self._saved = counter("cache_saved_tokens", "The same, by the tier that made it possible", ["tier"])
        self._reading = counter("prefill_seconds", "Time that those generations took to read the other prompt tokens")
        self._queued = histogram("time_queued_seconds", "Until the engine began on a request", buckets=_SECONDS)
        self._prefill = histogram("prefill_tokens_per_second", "Of a request, uncached", buckets=_PREFILL_RATES)
        self._drafted = counter("draft_tokens", "Drafted tokens of the generations that finished", ["outcome"])
        self._first = histogram("time_to_first_token_seconds", "With any wait in the queue", buckets=_SECONDS)
        self._rate = histogram("completion_tokens_per_second", "Of a request, after its first", buckets=_TOKEN_RATES)
        for outcome in ("finished", "cancelled", "failed"):  # or the first failure would not show as an increase
            self._generations.labels(outcome)
        for tier in ("device", "system"):
            self._saved.labels(tier)
        registry.register(self)
        ProcessCollector(registry=registry)

    def begin(self, state: State) -> None:
        self._open[id(state)] = state

    def end(self, state: State, route: str, status: int) -> None:
        del self._open[id(state)]
        self._requests.labels(route, status).inc()
        if not isinstance(generation := state.get("summary"), Generation):
            return
        self._written += generation.completion_tokens
        self._generations.labels(generation.outcome).inc()
        if generation.prompt_time:
            self._first.observe(generation.prompt_time)
        if generation.outcome == "finished":  # the engine tells the rest only at the end
            self._read.inc(generation.prompt_tokens)
            self._cached.inc(generation.cached_tokens)
            self._saved.labels("device").inc(generation.cached_tokens - generation.restored_tokens)
            self._saved.labels("system").inc(generation.restored_tokens)
            self._reading.inc(generation.prefill_time)
            if generation.queue_time is not None:
                self._queued.observe(generation.queue_time)
            if generation.prefill_rate:
                self._prefill.observe(generation.prefill_rate)
            if generation.completion_rate:
                self._rate.observe(generation.completion_rate)
            for outcome, tokens in zip(("accepted", "rejected"), generation.drafts or (), strict=False):
                self._drafted.labels(outcome).inc(tokens)

    def collect(self) -> Iterator[Metric]:
        model = self._host.model
        running = model is not None and model.engine.alive
        load = (model.engine.load if model is not None and running else None) or EngineStats(0, 0, 0, 0)
        for name, meaning, value in (
            ("engine_up", "1 while an engine has a model loaded", int(running)),
            ("http_requests_open", "Requests that have not ended", len(self._open)),
            ("requests_running", "Sequences that the engine is working on", load.running),
            ("requests_waiting", "Sequences in the engine's queue", load.waiting),
            ("cache_pages", "Pages of 64 tokens in the cache", load.total_pages),
            ("cache_pages_used", "Pages that open requests hold", load.total_pages - load.free_pages),
            ("cache_pages_idle", "Pages that only the prefix cache keeps", load.idle_pages),
            ("sysmem_cache_limit_bytes", "System memory that the second tier may take", load.tier.capacity),
            ("sysmem_cache_bytes", "System memory that the second tier holds", load.tier.held),
            ("sysmem_cache_pages", "Pages in the second tier", load.tier.pages),
            ("sysmem_cache_window_pages", "Pages of window layers in the second tier", load.tier.window_pages),
            ("sysmem_cache_snapshots", "Recurrent states in the second tier", load.tier.snapshots),
        ):
            yield GaugeMetricFamily(f"kodkod_{name}", meaning, value)
        summaries = (state.get("summary") for state in self._open.values())
        written = self._written + sum(each.completion_tokens for each in summaries if isinstance(each, Generation))
        yield CounterMetricFamily("kodkod_completion_tokens", "Tokens generated, by open requests too", written)
        yield CounterMetricFamily("kodkod_engine_restarts", "Times that the engine died or stalled", self._host.deaths)
        yield CounterMetricFamily("kodkod_preemptions", "Sequences that had to give up their pages", load.preemptions)
        name = model.name.encode(errors="replace").decode() if model else ""  # a folder's name may not be UTF-8
        yield InfoMetricFamily("kodkod", "The version, and the loaded model", {"version": __version__, "model": name})

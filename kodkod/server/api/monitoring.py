"""The routes that watch the server: probes and metrics."""

from typing import Literal

from fastapi import Response
from prometheus_client import generate_latest
from starlette.responses import JSONResponse
from typing_extensions import TypedDict

from kodkod.server.api.routes import Routes
from kodkod.server.http.drain import STOPPING
from kodkod.server.services import Services

_MOST_FAILED_RESTARTS = 5
"""At this many in a row, liveness fails: a container that has lost its GPU gets it back only by its own restart."""


class HealthIssue(TypedDict):
    time: str
    description: str


class Health(TypedDict):
    status: Literal["healthy", "unhealthy"]
    issues: list[HealthIssue]


def monitoring_routes(routes: Routes, services: Services) -> None:
    host = services.host

    def report(problem: str | None) -> Response:
        if problem:
            issue = HealthIssue(time=host.changed_at.isoformat(), description=problem)
            return JSONResponse(Health(status="unhealthy", issues=[issue]), 503)
        return JSONResponse(Health(status="healthy", issues=[]))

    def outage() -> str | None:
        if services.drain.begun:
            return STOPPING
        embeddings = services.embeddings
        failed = "embedding model" if embeddings.failure else "reranker" if embeddings.reranker_failure else None
        if host.model is None and not host.starting and failed and not embeddings.loaded:
            return f"The {failed} could not be loaded, and there is no other model."
        return host.problem or (host.out_of_memory and "The model ran out of memory while loading.")

    @routes.add("GET", "/health", "Whether anything is wrong", reply=Health, probe=True)
    async def health() -> Response:
        return report(outage() or services.embeddings.problem)

    @routes.add("GET", "/health/live", "Whether the server can go on without a restart", reply=Health, probe=True)
    async def live() -> Response:
        hopeless = host.problem and host.failed_restarts >= _MOST_FAILED_RESTARTS
        return report("The engine has stopped, and cannot be restarted." if hopeless else None)

    @routes.add("GET", "/health/ready", "Whether a model can take requests", reply=Health, probe=True)
    async def ready() -> Response:
        lack = "No model is loaded." if not services.embeddings.loaded else services.embeddings.problem
        return report(outage() or (lack if host.model is None else None))

    @routes.add("GET", "/metrics", "Metrics for Prometheus", reply=str, media_type="text/plain")
    async def metrics() -> Response:
        return Response(generate_latest(services.metrics.registry), media_type="text/plain; version=0.0.4")

"""The routes that watch the server: probes and metrics."""

from fastapi import APIRouter, Response
from prometheus_client import generate_latest
from starlette.responses import JSONResponse

from kodkod.server.http.drain import STOPPING
from kodkod.server.services import Services

_HOPELESS = 5
"""Failed restarts in a row. A container that has lost its GPU gets it back only by being restarted itself."""


def monitoring_routes(services: Services) -> APIRouter:
    router, host = APIRouter(), services.host

    def verdict(problem: str | None) -> Response:
        if problem:
            issue = {"time": host.changed_at.isoformat(), "description": problem}
            return JSONResponse({"status": "unhealthy", "issues": [issue]}, 503)
        return JSONResponse({"status": "healthy", "issues": []})

    def illness() -> str | None:
        if services.drain.begun:
            return STOPPING
        if host.model is None and not host.starting and services.embeddings.failure:
            return "The embedding model could not be loaded, and there is no other model."
        return host.problem or (host.shortage and "The model ran out of memory while loading.")

    @router.get("/health")
    @router.head("/health")
    async def health() -> Response:
        return verdict(illness() or services.embeddings.problem)

    @router.get("/health/live")
    @router.head("/health/live")
    async def live() -> Response:
        hopeless = host.problem and host.failed_restarts >= _HOPELESS
        return verdict("The engine has stopped, and cannot be restarted." if hopeless else None)

    @router.get("/health/ready")
    @router.head("/health/ready")
    async def ready() -> Response:
        lack = "No model is loaded." if services.embeddings.model is None else services.embeddings.problem
        return verdict(illness() or (lack if host.model is None else None))

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(services.metrics.registry), media_type="text/plain; version=0.0.4")

    return router

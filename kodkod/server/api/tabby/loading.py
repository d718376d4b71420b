"""Loading and unloading the model, its adapters and the embedding model."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, BeforeValidator, ConfigDict, FailFast, Field

from kodkod.errors import KodkodError
from kodkod.server.generation.sampler_fields import named
from kodkod.server.hosting.catalog import named_folder, unless_loaded
from kodkod.server.hosting.host import ModelHost
from kodkod.server.http.body import Json, read_body
from kodkod.server.http.drain import STOPPING
from kodkod.server.http.errors import ApiError
from kodkod.server.http.sse import EventStream
from kodkod.server.services import Services

logger = logging.getLogger(__name__)


class LoadBody(BaseModel):
    model_config = ConfigDict(extra="allow")  # the model's settings

    model_name: str = named("model_name", "name")
    skip_queue: bool = False


class Lora(BaseModel):
    name: str
    scaling: Annotated[float, BeforeValidator(lambda given: 1 if given is None else given)] = Field(
        1, allow_inf_nan=False
    )


class LorasBody(BaseModel):
    loras: Annotated[list[Lora], FailFast()] = Field(min_length=1)
    skip_queue: bool = False


class EmbeddingLoadBody(BaseModel):
    embedding_model_name: str = named("embedding_model_name", "name")
    embeddings_device: Literal["cpu", "auto", "cuda"] | None = None


def load_routes(services: Services) -> APIRouter:
    router, host, catalog = APIRouter(prefix="/v1/model"), services.host, services.catalog

    @router.post("/load")
    async def load(request: Request) -> Response:
        body = await read_body(request, LoadBody)
        requested = {key: value for key, value in (body.model_extra or {}).items() if key != "name"}
        choose = partial(unless_loaded, catalog.target(body.model_name, requested), requested)
        steps: asyncio.Queue[tuple[str, int, int] | None] = asyncio.Queue()
        loading = host.detach(host.load(choose, lambda *step: steps.put_nowait(step), body.skip_queue))
        loading.add_done_callback(lambda _: steps.put_nowait(None))
        return EventStream(_progress(loading, steps), services.settings, last=None)

    @router.post("/unload")
    async def unload() -> None:
        await host.unload()

    return router


async def _progress(
    loading: asyncio.Task[None], steps: asyncio.Queue[tuple[str, int, int] | None]
) -> AsyncGenerator[Json, None]:
    total = 1
    while (step := await steps.get()) is not None:
        kind, done, total = step
        if done:
            yield _step(kind, done, total, "processing")
        if kind == "draft" and done == total:
            yield _step(kind, done, total, "finished")
    if loading.cancelled():
        raise ApiError(503, STOPPING, code="model_load_failed")
    try:
        loading.result()
    except KodkodError as error:
        raise ApiError(400, str(error), code="model_load_failed") from error
    yield _step("model", total, total, "finished")


def _step(kind: str, done: int, total: int, status: str) -> Json:
    return {"model_type": kind, "module": done, "modules": total, "status": status}


def lora_routes(services: Services) -> APIRouter:
    router, host = APIRouter(prefix="/v1/lora"), services.host

    @router.post("/load")
    async def load(request: Request) -> Json:
        body = await read_body(request, LorasBody)
        host.current()
        wanted = {lora.name: lora.scaling for lora in body.loras}
        errors: dict[str, str] = {}
        for name in wanted:
            try:
                named_folder(services.settings.lora_dir, name, "adapter", "loras")
            except ApiError as error:
                if error.code != "not_found":
                    raise
                errors[name] = str(error)
        errors |= await _apply(host, [lora for lora in wanted.items() if lora[0] not in errors], body.skip_queue)
        for name, cause in errors.items():
            logger.error("The adapter %.100r was not loaded. %s", name, cause)
        return {"success": [name for name in wanted if name not in errors], "failure": list(errors), "errors": errors}

    @router.post("/unload")
    async def unload() -> None:
        if host.current().settings.loras:
            await host.set_loras([])

    return router


async def _apply(host: ModelHost, loras: list[tuple[str, float]], skip_queue: bool) -> dict[str, str]:
    """Replace the adapters with those of `loras` that load, if any does. Returns why each of the others did not."""
    if len(loras) > 1:
        with suppress(KodkodError):
            await host.set_loras(loras, skip_queue)
            return {}
    # One more at a time, which shows the one at fault.
    errors: dict[str, str] = {}
    for count, (name, _) in enumerate(loras, 1):
        try:
            await host.set_loras([lora for lora in loras[:count] if lora[0] not in errors], skip_queue)
        except KodkodError as error:
            errors[name] = str(error)
    return errors


def embedding_load_routes(services: Services) -> APIRouter:
    router, settings = APIRouter(prefix="/v1/model/embedding"), services.settings

    @router.post("/load")
    async def load(request: Request) -> Json:
        body = await read_body(request, EmbeddingLoadBody)
        name = body.embedding_model_name
        folder = named_folder(settings.embedding_model_dir, name, "embedding model", "embedding_model_name")
        await services.embeddings.load(folder.name, folder, body.embeddings_device or settings.embeddings_device)
        return _step("embedding_model", 1, 1, "finished")

    @router.post("/unload")
    async def unload() -> None:
        services.embeddings.current()
        await services.embeddings.unload()

    return router

"""Loading and unloading the model, its adapters and the embedding model."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import partial
from typing import Annotated, Literal

from fastapi import Request, Response
from pydantic import BaseModel, BeforeValidator, FailFast, Field
from typing_extensions import TypedDict

from kodkod.errors import KodkodError
from kodkod.server.api.routes import Routes
from kodkod.server.generation.sampler_fields import named
from kodkod.server.hosting.catalog import named_folder, unless_loaded
from kodkod.server.hosting.host import ModelHost
from kodkod.server.http.body import Json
from kodkod.server.http.dialect import Dialect
from kodkod.server.http.drain import STOPPING
from kodkod.server.http.errors import ApiError, as_api_error
from kodkod.server.http.stream import EventStream
from kodkod.server.services import Services
from kodkod.settings.schema import KEYS

logger = logging.getLogger(__name__)

_Steps = asyncio.Queue[tuple[Literal["draft", "model"], int, int] | None]  # None follows the last


class _Tabby(Dialect):
    stream_end = ""


def _describe_settings(schema: Json) -> None:
    schema["properties"] |= {name: {"description": key.help} for name, key in KEYS.items() if key.per_model}


class LoadBody(BaseModel, extra="allow", json_schema_extra=_describe_settings):  # the extras are the model's settings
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


class LoadEvent(TypedDict):
    model_type: Literal["model", "draft", "embedding_model"]
    module: int
    modules: int
    status: Literal["processing", "finished"]


class LorasLoaded(TypedDict):
    success: list[str]
    failure: list[str]
    errors: dict[str, str]


def load_routes(routes: Routes, services: Services) -> None:
    host, catalog, settings = services.host, services.catalog, services.settings

    @routes.add("POST", "/v1/model/load", "Load a model", event=LoadEvent, dialect=_Tabby())
    async def load(request: Request, body: LoadBody) -> Response:
        requested = {key: value for key, value in (body.model_extra or {}).items() if key != "name"}
        choose = partial(unless_loaded, catalog.target(body.model_name, requested), requested)
        steps: _Steps = asyncio.Queue()
        loading = host.detach(host.load(choose, lambda *step: steps.put_nowait(step), body.skip_queue))
        loading.add_done_callback(lambda _: steps.put_nowait(None))
        return EventStream(request, _progress(loading, steps), settings)

    @routes.add("POST", "/v1/model/unload", "Unload the model")
    async def unload() -> None:
        await host.unload()

    @routes.add("POST", "/v1/lora/load", "Replace the adapters")
    async def load_loras(body: LorasBody) -> LorasLoaded:
        host.current()
        wanted = {lora.name: lora.scaling for lora in body.loras}
        errors: dict[str, str] = {}
        for name in wanted:
            try:
                named_folder(settings.lora_dir, name, "adapter", "loras")
            except ApiError as error:
                if error.code != "not_found":
                    raise
                errors[name] = str(error)
        errors |= await _apply(host, [lora for lora in wanted.items() if lora[0] not in errors], body.skip_queue)
        for name, cause in errors.items():
            logger.error("The adapter %.100r was not loaded. %s", name, cause)
        return {"success": [name for name in wanted if name not in errors], "failure": list(errors), "errors": errors}

    @routes.add("POST", "/v1/lora/unload", "Remove the adapters")
    async def unload_loras() -> None:
        if host.current().settings.loras:
            await host.set_loras([])

    @routes.add("POST", "/v1/model/embedding/load", "Load an embedding model or a reranker")
    async def load_embedding_model(body: EmbeddingLoadBody) -> LoadEvent:
        name = body.embedding_model_name
        folder = named_folder(settings.embedding_model_dir, name, "embedding model", "embedding_model_name")
        await services.embeddings.load(folder, body.embeddings_device or settings.embeddings_device)
        return LoadEvent(model_type="embedding_model", module=1, modules=1, status="finished")

    @routes.add("POST", "/v1/model/embedding/unload", "Unload the embedding model and the reranker")
    async def unload_embedding_model() -> None:
        services.embeddings.either()
        await services.embeddings.unload()


async def _progress(loading: asyncio.Task[None], steps: _Steps) -> AsyncGenerator[LoadEvent, None]:
    total = 1
    while (step := await steps.get()) is not None:
        kind, done, total = step
        if done:
            yield LoadEvent(model_type=kind, module=done, modules=total, status="processing")
        if kind == "draft" and done == total:
            yield LoadEvent(model_type=kind, module=done, modules=total, status="finished")
    if loading.cancelled():
        raise ApiError(503, STOPPING, code="model_load_failed")
    with as_api_error(400, code="model_load_failed"):
        loading.result()
    yield LoadEvent(model_type="model", module=total, modules=total, status="finished")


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

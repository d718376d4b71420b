"""Ollama's routes."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Annotated, NoReturn

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field, PlainValidator

from kodkod.protocol import limits
from kodkod.server.api.embedding import checked_texts, cut_vectors, embed
from kodkod.server.api.ollama import cards
from kodkod.server.api.ollama.replies import Asked, LineWriter, OllamaDialect, nanoseconds
from kodkod.server.api.ollama.request import (
    OllamaBody,
    OllamaChatBody,
    OllamaGenerateBody,
    OllamaGeneration,
    as_chat,
    as_generation,
)
from kodkod.server.api.ollama.shapes import (
    OllamaChatReply,
    OllamaEmbedding,
    OllamaEmbeddings,
    OllamaGenerateReply,
    OllamaModels,
    OllamaShown,
    OllamaVersion,
)
from kodkod.server.api.respond import lease, respond
from kodkod.server.api.routes import Routes
from kodkod.server.generation.bodies import ChatBody, CompletionBody
from kodkod.server.generation.chat import prepare_chat
from kodkod.server.generation.completions import prepare_completion
from kodkod.server.generation.notices import Notices
from kodkod.server.http.admission import claims_of
from kodkod.server.http.auth import is_admin
from kodkod.server.http.body import json_reply
from kodkod.server.http.errors import ApiError
from kodkod.server.services import Services

_DIALECT = OllamaDialect()
_VERSION = "0.14.0"  # of Ollama. Clients switch features on by it
_INSTEAD = {
    "POST /api/pull": "Run `kodkod download ORG/NAME@REVISION`, or send POST /v1/download with the admin key",
    "POST /api/push": "Upload the model's folder to Hugging Face",
    "POST /api/create": "Quantize with `kodkod convert`, and put a model's settings in its tabby_config.yml",
    "POST /api/copy": "Copy or link the model's folder in model_dir",
    "DELETE /api/delete": "Remove the model's folder from model_dir",
}


def _texts(value: object) -> list[str]:
    return [] if value in ("", []) else checked_texts(value)


class OllamaEmbedBody(OllamaBody):
    input: Annotated[list[str], PlainValidator(_texts, str | list[str])] = Field(default=[])
    dimensions: int | None = None


class OllamaEmbeddingBody(OllamaBody):
    prompt: str = Field("", max_length=limits.TEXT_LENGTH)


class OllamaShowBody(BaseModel):
    model: str = ""
    name: str = ""  # its older name


def ollama_routes(routes: Routes, services: Services) -> None:
    routes.app.state.dialects["/api"] = _DIALECT
    for add in (_generation_routes, _model_routes, _embedding_routes):
        add(routes, services)
    for route, instead in _INSTEAD.items():
        _refusal_route(routes, route, instead)


def _generation_routes(routes: Routes, services: Services) -> None:
    post = partial(routes.add, "POST", dialect=_DIALECT)

    @post("/api/chat", "Reply to a conversation, as Ollama does", reply=OllamaChatReply, event=OllamaChatReply)
    async def chat(request: Request, body: OllamaChatBody) -> Response:
        return await (answer(request, body, partial(as_chat, body)) if body.messages else load(request, body))

    @post("/api/generate", "Reply to a prompt, as Ollama does", reply=OllamaGenerateReply, event=OllamaGenerateReply)
    async def generate(request: Request, body: OllamaGenerateBody) -> Response:
        asks = body.prompt or body.suffix or body.images
        return await (answer(request, body, partial(as_generation, body)) if asks else load(request, body))

    async def answer(
        request: Request, body: OllamaGeneration, translate: Callable[[Notices], ChatBody | CompletionBody]
    ) -> Response:
        asked = Asked(body)
        own = await claims_of(request.scope).work(partial(translate, services.notices))
        if isinstance(own, ChatBody):
            return await respond(request, services, own, prepare_chat, partial(LineWriter, asked))
        return await respond(request, services, own, prepare_completion, partial(LineWriter, asked))

    async def load(request: Request, body: OllamaGeneration) -> Response:
        """Wake or swap the model as a request for text would. No value of keep_alive unloads it."""
        with ExitStack() as held:
            model = await lease(request, services, body.model_name, held)
        line = Asked(body).line(model.name) | {"done": True, "done_reason": "load"}
        return Response(_DIALECT.frame(line), media_type=_DIALECT.stream_type if body.stream else "application/json")


def _model_routes(routes: Routes, services: Services) -> None:
    add = partial(routes.add, dialect=_DIALECT)

    @add("GET", "/", "Say that the server runs, as Ollama does", head=True, reply=str, media_type="text/plain")
    async def root() -> Response:
        return PlainTextResponse("Ollama is running")

    @add("GET", "/api/version", "The version of Ollama whose API this follows", head=True)
    async def version() -> OllamaVersion:
        return {"version": _VERSION}

    @add("GET", "/api/tags", "List models, as Ollama does")
    def tags(request: Request) -> OllamaModels:
        return {"models": cards.listed(services, is_admin(request))}

    @add("GET", "/api/ps", "List the running model, as Ollama does")
    def running() -> OllamaModels:
        return {"models": cards.running(services)}

    @add("POST", "/api/show", "Describe a model, as Ollama does", may_miss=True)
    def show(request: Request, body: OllamaShowBody) -> OllamaShown:
        if not (name := body.model or body.name):
            raise ApiError(400, "model: Name one of the models that GET /api/tags lists.", param="model")
        return cards.shown(services, name, is_admin(request))


def _embedding_routes(routes: Routes, services: Services) -> None:
    post = partial(routes.add, "POST", dialect=_DIALECT)

    @post("/api/embed", "Embed texts, as Ollama does", reply=OllamaEmbeddings)
    async def many(request: Request, body: OllamaEmbedBody) -> Response:
        started = time.monotonic()
        name, embedded = await embed(request, services, body.model_name, body.input, body.dimensions or None)
        counts = {"prompt_eval_count": embedded.tokens, "total_duration": nanoseconds(time.monotonic() - started)}
        vectors = partial(cut_vectors, embedded, body.dimensions or None, normalize=True)
        return await json_reply(request, lambda: {"model": name, "embeddings": vectors().tolist(), **counts})

    @post("/api/embeddings", "Embed a text, as older versions of Ollama do")
    async def one(request: Request, body: OllamaEmbeddingBody) -> OllamaEmbedding:
        _, embedded = await embed(request, services, body.model_name, _texts(body.prompt), None)
        return {"embedding": embedded.vectors.ravel().tolist()}


def _refusal_route(routes: Routes, route: str, instead: str) -> None:
    method, path = route.split()

    @routes.add(method, path, "Refused, with what to do instead", dialect=_DIALECT)
    async def refuse() -> NoReturn:
        raise ApiError(400, f"{path} is not supported: this server is kodkod. {instead}.", code="not_supported")

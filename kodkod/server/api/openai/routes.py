"""OpenAI's routes."""

from collections.abc import Callable
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from kodkod.server.api.openai import replies
from kodkod.server.api.openai.bodies import ChatBody, CompletionBody, GenerationBody
from kodkod.server.api.openai.prompts import prepare_chat, prepare_completion
from kodkod.server.api.openai.unsupported import Notices
from kodkod.server.api.transport import event_stream, parse_body, to_json, unless_disconnected
from kodkod.server.generation import Generation
from kodkod.server.host import Host, Model

Body = TypeVar("Body", bound=GenerationBody)


def openai_routes(host: Host, ping_interval: float) -> APIRouter:
    router = APIRouter(prefix="/v1")
    notices = Notices()

    async def answer(
        request: Request, kind: type[Body], prepare: Callable[[Body, Model, Notices], Generation], shape: replies.Shape
    ) -> Response:
        body = await run_in_threadpool(parse_body, await request.body(), kind)
        generation = await run_in_threadpool(prepare, body, host.ready_model(), notices)
        request.state.summary = generation
        if body.stream:
            include_usage = bool(body.stream_options.include_usage)
            return event_stream(replies.chunks(generation, shape, include_usage), ping_interval)
        collected = await unless_disconnected(request, replies.collect(generation))
        reply = await run_in_threadpool(lambda: to_json(replies.whole(generation, shape, collected)))
        return Response(reply, media_type="application/json")

    @router.post("/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, CompletionBody, prepare_completion, replies.TEXT)

    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(request, ChatBody, prepare_chat, replies.CHAT)

    @router.get("/models")
    async def models() -> replies.Json:
        loaded = [host.model] if host.model else []
        cards = [{"id": one.name, "object": "model", "created": one.created, "owned_by": "kodkod"} for one in loaded]
        return {"object": "list", "data": cards}

    return router

"""OpenAI's generation routes."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from kodkod.server.api.notices import Notices
from kodkod.server.api.openai import replies
from kodkod.server.api.openai.bodies import CompletionBody, GenerationBody
from kodkod.server.api.openai.chat import prepare_chat
from kodkod.server.api.openai.chat_body import ChatBody
from kodkod.server.api.openai.completions import prepare_completion
from kodkod.server.api.services import Services
from kodkod.server.api.transport import EventStream, read_body, to_json, unless_disconnected
from kodkod.server.auth import is_admin
from kodkod.server.generation import Generation
from kodkod.server.model import Model

Body = TypeVar("Body", bound=GenerationBody)


def generation_routes(services: Services) -> APIRouter:
    router = APIRouter(prefix="/v1")
    settings, notices = services.settings, services.notices

    async def answer(
        request: Request, kind: type[Body], prepare: Callable[[Body, Model, Notices], Generation], shape: replies.Shape
    ) -> Response:
        body = await read_body(request, kind)
        with ExitStack() as held:

            async def take_model() -> Model:
                lease = await services.host.lease(
                    lambda now: services.catalog.inline(now, body.model, is_admin(request))
                )
                held.callback(lease.release)
                return lease.model

            model = await unless_disconnected(request, take_model())
            filled = services.presets.fill(body, model.suggested, notices)
            generation = request.state.summary = await run_in_threadpool(prepare, filled, model, notices)
            if body.stream and not settings.disable_request_streaming:
                chunks = replies.chunks(generation, shape, bool(body.stream_options.include_usage))
                return EventStream(chunks, settings, on_end=held.pop_all().close)
            collected = await unless_disconnected(request, replies.collect(generation))
        reply = await run_in_threadpool(lambda: to_json(replies.whole(generation, shape, collected)))
        return Response(reply, media_type="application/json")

    @router.post("/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, CompletionBody, prepare_completion, replies.TEXT)

    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(request, ChatBody, prepare_chat, replies.CHAT)

    return router

"""OpenAI's generation routes."""

import asyncio
import hashlib
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar

from fastapi import APIRouter, Request, Response

from kodkod.protocol import limits
from kodkod.server.api.openai import replies
from kodkod.server.api.openai.whole import whole
from kodkod.server.generation.bodies import CompletionBody, GenerationBody
from kodkod.server.generation.chat import prepare_chat
from kodkod.server.generation.chat_body import ChatBody
from kodkod.server.generation.completions import prepare_completion
from kodkod.server.generation.generation import Generation
from kodkod.server.generation.notices import Notices
from kodkod.server.generation.unsupported import check_pairs
from kodkod.server.hosting.constraint_trials import Trials
from kodkod.server.hosting.served import ServedModel
from kodkod.server.http.admission import claims_of
from kodkod.server.http.auth import caller, is_admin
from kodkod.server.http.body import read_body, unless_disconnected
from kodkod.server.http.errors import ApiError
from kodkod.server.http.sse import EventStream
from kodkod.server.services import Services

Body = TypeVar("Body", bound=GenerationBody)

_PREPARING = 8  # at once on a route, so that a slow template leaves threads for the other routes


def generation_routes(services: Services) -> APIRouter:
    router = APIRouter(prefix="/v1")
    settings, notices = services.settings, services.notices
    turns = {shape: asyncio.Semaphore(_PREPARING) for shape in (replies.TEXT, replies.CHAT)}
    trials = Trials()

    async def answer(
        request: Request,
        kind: type[Body],
        prepare: Callable[[Body, ServedModel, Notices], Generation],
        shape: replies.ReplyShape,
    ) -> Response:
        body, claims = await read_body(request, kind), claims_of(request.scope)
        check_pairs(body)
        body.cache_salt = _cache_salt(request, body)
        with ExitStack() as held:

            async def take_model() -> ServedModel:
                lease = await services.host.lease(
                    lambda now: services.catalog.inline(now, body.model, is_admin(request))
                )
                held.callback(lease.release)
                return lease.model

            claims.places.resize(min(body.choice_count, limits.CHOICES))
            held.callback(claims.places.resize, 0)
            model = await unless_disconnected(request, take_model())
            filled = services.presets.fill(body, model.suggested)
            async with turns[shape]:
                generation = await claims.work(lambda: prepare(filled, model, notices))
            if generation.constrained:  # outside the turn, so that a slow one holds up no request without any
                await unless_disconnected(request, generation.try_constraints(trials))
            request.state.summary = generation
            shape = replies.FUNCTION_CHAT if generation.legacy_calls else shape
            shape = replace(shape, thoughts=body.include_reasoning)
            if body.stream and not settings.disable_request_streaming:
                chunks = replies.chunks(generation, shape, bool(body.stream_options.include_usage))
                return EventStream(chunks, settings, on_end=held.pop_all().close)
            try:
                reply = await unless_disconnected(request, whole(generation, shape, claims.reply))
            except ApiError as error:  # such as a reply that grew too large
                generation.fail(error)
                raise
        return Response(reply, media_type="application/json")

    @router.post("/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, CompletionBody, prepare_completion, replies.TEXT)

    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(request, ChatBody, prepare_chat, replies.CHAT)

    return router


def _cache_salt(request: Request, body: GenerationBody) -> str:
    """Whether a prefix is cached shows in `cached_tokens` and in the time taken, so keys must not share any."""
    if not body.cache_prompt:
        return secrets.token_hex(16)
    return hashlib.sha256(caller(request)).hexdigest() + hashlib.sha256(body.cache_salt.encode()).hexdigest()

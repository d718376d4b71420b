"""Anthropic's routes."""

from functools import partial

from fastapi import Request, Response

from kodkod.server.api.anthropic.replies import AnthropicDialect, MessageWriter
from kodkod.server.api.anthropic.request import CountTokensBody, MessagesBody, as_chat
from kodkod.server.api.anthropic.shapes import AnthropicEvent, AnthropicMessage, AnthropicTokenCount
from kodkod.server.api.respond import count_tokens, respond
from kodkod.server.api.routes import Routes
from kodkod.server.generation.chat import prepare_chat
from kodkod.server.http.admission import claims_of
from kodkod.server.services import Services


def anthropic_routes(routes: Routes, services: Services) -> None:
    post = partial(routes.add, "POST", dialect=AnthropicDialect())

    @post("/v1/messages", "Reply to a conversation, as Anthropic does", reply=AnthropicMessage, event=AnthropicEvent)
    async def messages(request: Request, body: MessagesBody) -> Response:
        chat = await claims_of(request.scope).work(partial(as_chat, body, services.notices))
        return await respond(request, services, chat, prepare_chat, MessageWriter)

    @post("/v1/messages/count_tokens", "Count the tokens of a Messages request's prompt")
    async def count(request: Request, body: CountTokensBody) -> AnthropicTokenCount:
        chat = await claims_of(request.scope).work(partial(as_chat, body, services.notices))
        return {"input_tokens": await count_tokens(request, services, chat)}

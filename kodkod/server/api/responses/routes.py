"""The routes of OpenAI's Responses API."""

from functools import partial

from fastapi import Request, Response

from kodkod.server.api.respond import count_tokens, respond
from kodkod.server.api.responses.replies import ResponsesDialect, ResponseWriter
from kodkod.server.api.responses.request import ResponsesBody, translate
from kodkod.server.api.responses.shapes import ModelResponse, ResponseEvent, ResponseInputTokens
from kodkod.server.api.routes import Routes
from kodkod.server.generation.chat import prepare_chat
from kodkod.server.http.admission import claims_of
from kodkod.server.services import Services


def responses_routes(routes: Routes, services: Services) -> None:
    post = partial(routes.add, "POST", dialect=ResponsesDialect())

    @post("/v1/responses", "Reply to a conversation, as a response", reply=ModelResponse, event=ResponseEvent)
    async def responses(request: Request, body: ResponsesBody) -> Response:
        sent = await claims_of(request.scope).work(partial(translate, body, services.notices))
        return await respond(request, services, sent.chat, prepare_chat, partial(ResponseWriter, sent))

    @post("/v1/responses/input_tokens", "Count the tokens of a Responses request's prompt")
    async def count(request: Request, body: ResponsesBody) -> ResponseInputTokens:
        sent = await claims_of(request.scope).work(partial(translate, body, services.notices))
        return {"object": "response.input_tokens", "input_tokens": await count_tokens(request, services, sent.chat)}

"""OpenAI's generation routes. Their bodies are the server's own, so they need no translation."""

from fastapi import Request, Response

from kodkod.server.api.openai.replies import ChatWriter, CompletionWriter
from kodkod.server.api.openai.shapes import ChatCompletion, ChatCompletionChunk, Completion, CompletionChunk
from kodkod.server.api.respond import respond
from kodkod.server.api.routes import Routes
from kodkod.server.generation.bodies import ChatBody, CompletionBody
from kodkod.server.generation.chat import prepare_chat
from kodkod.server.generation.completions import prepare_completion
from kodkod.server.services import Services


def generation_routes(routes: Routes, services: Services) -> None:
    @routes.add("POST", "/v1/completions", "Continue a prompt", reply=Completion, event=CompletionChunk)
    async def completions(request: Request, body: CompletionBody) -> Response:
        return await respond(request, services, body, prepare_completion, CompletionWriter)

    @routes.add(
        "POST", "/v1/chat/completions", "Reply to a conversation", reply=ChatCompletion, event=ChatCompletionChunk
    )
    async def chat_completions(request: Request, body: ChatBody) -> Response:
        return await respond(request, services, body, prepare_chat, ChatWriter)

"""Text to tokens and back. Neither needs the engine, so an idle model stays unloaded."""

from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, PlainValidator, TypeAdapter, ValidationError
from starlette.concurrency import run_in_threadpool

from kodkod.errors import KodkodError
from kodkod.server.api.fields import named
from kodkod.server.api.openai.chat_body import Message
from kodkod.server.api.services import Services
from kodkod.server.api.transport import read_body, to_json
from kodkod.server.errors import ApiError
from kodkod.server.model import Model

_MESSAGES = TypeAdapter(list[Message])


def _text(value: object) -> str | list[Message]:
    try:
        return value if isinstance(value, str) else _MESSAGES.validate_python(value)
    except ValidationError as error:
        raise ValueError('Send a string, or a list of messages such as {"role": "user", "content": "Hi"}') from error


class EncodeBody(BaseModel):
    text: Annotated[str | list[Message], PlainValidator(_text)]
    add_bos_token: bool = True
    encode_special_tokens: bool = True
    template_vars: dict[str, Any] = named("template_vars", "chat_template_kwargs", default={})


class DecodeBody(BaseModel):
    tokens: list[Annotated[int, Field(ge=0)]]
    decode_special_tokens: bool = True


def token_routes(services: Services) -> APIRouter:
    router = APIRouter(prefix="/v1/token")

    @router.post("/encode")
    async def encode(request: Request) -> Response:
        body = await read_body(request, EncodeBody)
        return Response(await run_in_threadpool(_encode, body, services.host.current()), media_type="application/json")

    @router.post("/decode")
    async def decode(request: Request) -> Response:
        body = await read_body(request, DecodeBody)
        return Response(await run_in_threadpool(_decode, body, services.host.current()), media_type="application/json")

    return router


def _encode(body: EncodeBody, model: Model) -> str:
    text = body.text
    if not isinstance(text, str):
        if model.template is None:
            message = f"{model.name} has no chat template. Send the text as a string."
            raise ApiError(400, message, param="text", code="no_chat_template")
        variables = {**model.settings.template_vars_default, **body.template_vars, **model.settings.template_vars_force}
        messages = [message.model_dump() for message in text]
        try:
            text = model.template.render(messages, add_generation_prompt=False, variables=variables)
        except KodkodError as error:
            raise ApiError(400, str(error), param="text") from error
    tokens = model.tokenizer.encode(text, body.add_bos_token, parse_special=body.encode_special_tokens)
    return to_json({"tokens": tokens, "length": len(tokens)})


def _decode(body: DecodeBody, model: Model) -> str:
    if (largest := max(body.tokens, default=0)) >= (size := model.tokenizer.size):
        raise ApiError(400, f"tokens holds {largest}, but this model's ids end at {size - 1}.", param="tokens")
    return to_json({"text": model.tokenizer.decode(body.tokens, skip_special=not body.decode_special_tokens)})

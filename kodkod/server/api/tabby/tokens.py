"""Encoding and decoding text. Neither needs the engine, so an idle model stays unloaded."""

from functools import partial
from typing import Annotated, Any

from fastapi import Request, Response
from pydantic import BaseModel, FailFast, PlainValidator, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from kodkod.chat.controls import unmarked
from kodkod.chat.tools.formats import format_named
from kodkod.protocol import limits
from kodkod.server.api.routes import Routes
from kodkod.server.generation.bodies import BodyMessage
from kodkod.server.generation.chat import rendering
from kodkod.server.generation.notices import Notices
from kodkod.server.generation.sampler_fields import TokenId, at_most, named
from kodkod.server.hosting.served import ServedModel
from kodkod.server.http.body import Json, json_reply
from kodkod.server.http.errors import ApiError
from kodkod.server.services import Services

_MESSAGES = TypeAdapter[list[BodyMessage]](Annotated[list[BodyMessage], FailFast()])


def _text(value: object) -> str | list[BodyMessage]:
    try:
        return value if isinstance(value, str) else _MESSAGES.validate_python(value)
    except ValidationError as error:
        raise ValueError('Send a string, or a list of messages such as {"role": "user", "content": "Hi"}') from error


class EncodeBody(BaseModel):
    text: Annotated[str | list[BodyMessage], PlainValidator(_text, str | list[BodyMessage]), at_most(limits.MESSAGES)]
    add_bos_token: bool = True
    encode_special_tokens: bool = True
    template_vars: dict[str, Any] = named("template_vars", "chat_template_kwargs", default={})


class DecodeBody(BaseModel):
    tokens: Annotated[list[TokenId], FailFast()]
    decode_special_tokens: bool = True


class Encoded(TypedDict):
    tokens: list[int]
    length: int


class Decoded(TypedDict):
    text: str


def token_routes(routes: Routes, services: Services) -> None:
    @routes.add("POST", "/v1/token/encode", "Turn text into tokens", reply=Encoded)
    async def encode(request: Request, body: EncodeBody) -> Response:
        return await json_reply(request, partial(_encode, body, services.host.current(), services.notices))

    @routes.add("POST", "/v1/token/decode", "Turn tokens into text", reply=Decoded)
    async def decode(request: Request, body: DecodeBody) -> Response:
        return await json_reply(request, partial(_decode, body, services.host.current()))


def _encode(body: EncodeBody, model: ServedModel, notices: Notices) -> Encoded:
    prompt = body.text if isinstance(body.text, str) else _written(body.text, body.template_vars, model, notices)
    text = unmarked(prompt)
    if len(text) > limits.TEXT_LENGTH:
        message = f"The text has {len(text)} characters. Send at most {limits.TEXT_LENGTH} at a time."
        raise ApiError(400, message, param="text")
    if body.encode_special_tokens and not isinstance(body.text, str):
        tokens = model.controls.encode(prompt, body.add_bos_token)
    else:
        tokens = model.tokenizer.encode(text, body.add_bos_token, parse_special=body.encode_special_tokens)
    return {"tokens": tokens, "length": len(tokens)}


def _written(messages: list[BodyMessage], asked: Json, model: ServedModel, notices: Notices) -> str:
    """The messages as a chat request would render them, so that their token count is the same."""
    if model.template is None:
        message = f"{model.name} has no chat template. Send the text as a string."
        raise ApiError(400, message, param="text", code="no_chat_template")
    settings = model.settings
    variables = {**settings.template_vars_default, **asked, **settings.template_vars_force}
    with rendering("text"):
        writer = model.prompt_writer([], variables, notices.warn, format_named(settings.tool_format or ""))
        return writer.write([message.as_sent() for message in messages], add_generation_prompt=False)


def _decode(body: DecodeBody, model: ServedModel) -> Decoded:
    if (largest := max(body.tokens, default=0)) >= (size := model.tokenizer.size):
        raise ApiError(400, f"tokens holds {largest}, but this model's ids end at {size - 1}.", param="tokens")
    if (length := sum(map(len, map(model.tokenizer.token_bytes, body.tokens)))) > 4 * limits.TEXT_LENGTH:
        message = f"The text would have {length} bytes. Decode at most {4 * limits.TEXT_LENGTH} at a time."
        raise ApiError(400, message, param="tokens")
    return {"text": model.tokenizer.decode(body.tokens, skip_special=not body.decode_special_tokens)}

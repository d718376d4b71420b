"""The body of a Responses request, and its translation to a chat."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainValidator

from kodkod.protocol import limits
from kodkod.server.api.responses.items import messages_of
from kodkod.server.api.responses.tools import Offered, Toolbox, joined
from kodkod.server.api.translation import (
    Options,
    malformed,
    objects,
    own_fields,
    present,
    schema_format,
    translated_chat,
)
from kodkod.server.generation.bodies import ChatBody, Objects
from kodkod.server.generation.notices import Notices
from kodkod.server.generation.sampler_fields import at_most, named
from kodkod.server.http.body import Json, to_json

_IGNORED = frozenset(
    {"store", "prompt_cache_key", "prompt_cache_retention", "client_metadata", "user", "safety_identifier"}
    | {"service_tier", "stream_options", "max_tool_calls", "context_management"}
    | {"truncation"}  # a prompt that fits is never cut, and one that does not is refused
)
_NO_STORE = "This server stores no responses. Leave it out, and send the whole conversation as input"
_REFUSED = {
    "previous_response_id": _NO_STORE,
    "conversation": _NO_STORE,
    "prompt": "This server stores no prompts. Leave it out, and send its text as instructions",
    "background": "This server stores no responses to fetch later. Leave it out, or stream the reply",
}
_LOGPROBS = "message.output_text.logprobs"


class ResponsesFormat(Options):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    json_schema: Json | None = named("schema", default=None)


class ResponsesText(Options):
    format: ResponsesFormat = ResponsesFormat()
    verbosity: str | None = None


class ResponsesReasoning(Options):
    effort: str | None = None


class ResponsesCaching(Options):
    prewarm: bool = False


class ResponsesBody(BaseModel, extra="allow"):
    model: str = ""
    instructions: str | None = None
    input: Annotated[Any, PlainValidator(lambda value: value, str | list[Json]), at_most(limits.MESSAGES)] = None
    tools: Annotated[Objects, at_most(limits.TOOLS)] = Field(default=[])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: ResponsesText = ResponsesText()
    reasoning: ResponsesReasoning = ResponsesReasoning()
    stream: bool = False
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: int | None = None
    include: Annotated[list[str], Field(fail_fast=True)] = Field(default=[])
    metadata: Json | None = None
    prompt_cache_options: ResponsesCaching = ResponsesCaching()


@dataclass(frozen=True)
class Translated:
    chat: ChatBody
    tools: dict[str, Offered]  # by the names that the model knows
    dictated: Offered | None  # the custom tool whose input the whole answer is
    echo: Json  # the request's fields that a response repeats


def translate(body: ResponsesBody, notices: Notices) -> Translated:
    extras = body.model_extra or {}
    for name, advice in _REFUSED.items():
        if extras.get(name):
            raise malformed(name, advice)
    toolbox = Toolbox(notices)
    toolbox.add(body.tools, "tools")
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else objects(body.input, "input")
    messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
    if not (messages := messages + messages_of(items, toolbox, notices)):
        raise malformed("input", "Send a string, or a list with at least one message")
    fields = {
        **body.model_dump(include={"model", "stream", "parallel_tool_calls", "temperature", "top_p", "top_logprobs"}),
        "messages": messages,
        "tools": [tool.function for tool in toolbox.offered.values()],
        "tool_choice": toolbox.choice(body.tool_choice),
        "max_tokens": body.max_output_tokens,
        "response_format": _response_format(body.text.format),
        "verbosity": body.text.verbosity,
        "reasoning_effort": body.reasoning.effort,
        "logprobs": _LOGPROBS in body.include,
    }
    if dictated := toolbox.forced_grammar(fields["tool_choice"]):
        fields |= _dictation(dictated, messages)
    fields = own_fields(extras, _IGNORED, notices) | present(fields)
    chat = translated_chat(fields, prefill_only=body.prompt_cache_options.prewarm)
    return Translated(chat, toolbox.offered, dictated, _echo(body, toolbox))


def _response_format(form: ResponsesFormat) -> Json:
    if form.type != "json_schema":
        return {"type": form.type}
    if form.json_schema is None:
        raise malformed("text.format.schema", "Send the JSON schema here, beside the format's type")
    return schema_format(form.json_schema)


def _dictation(tool: Offered, messages: list[Json]) -> Json:
    """The fields that make the answer a custom tool's input. A grammar cannot see through the escapes of a call."""
    name = joined(tool.namespace, tool.name)
    order = f"Now write the input of {name}, as plain text. Write nothing else, and no call around it."
    return {
        "messages": [*messages, {"role": "system", "content": order}],
        "tool_choice": {"allowed_tools": {"mode": "auto", "tools": []}},
        "response_format": None,
        **(tool.constraint or {}),
    }


def _echo(body: ResponsesBody, toolbox: Toolbox) -> Json:
    form, repeated = body.text.format, {"instructions", "metadata", "max_output_tokens", "temperature", "top_p"}
    shown = {"name": form.name, "schema": form.json_schema} if form.type == "json_schema" else {}
    echo = {
        **{name: getattr(body, name) for name in (*sorted(repeated), "tool_choice", "parallel_tool_calls")},
        "tools": toolbox.accepted,
        "text": {"format": {"type": form.type, **shown}},
    }
    for name, value in echo.items():
        try:
            to_json(value)
        except ValueError as error:
            raise malformed(name, "A number in it is too large for a float. Send a smaller one") from error
    return echo

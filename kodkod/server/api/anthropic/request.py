"""The body of a Messages request, and its translation to a chat."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainValidator

from kodkod.protocol import limits
from kodkod.server.api.anthropic.conversation import Conversation
from kodkod.server.api.translation import (
    Options,
    malformed,
    own_fields,
    present,
    schema_format,
    translated_chat,
)
from kodkod.server.generation.bodies import ChatBody, Objects
from kodkod.server.generation.notices import Notices
from kodkod.server.generation.sampler_fields import Strings, at_most, named
from kodkod.server.http.body import Json

_IGNORED = frozenset(
    {"metadata", "context_management", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"}
    | {"max_tokens", "stream", "thread"}
)
_CHOICES = {"auto": "auto", "none": "none", "any": "required"}

_Content = Annotated[Any, PlainValidator(lambda value: value, str | list[Json])]  # `Conversation` checks it


class AnthropicTurn(Options):
    role: Literal["user", "assistant", "system"]
    content: _Content = None


class AnthropicToolChoice(Options):
    type: Literal["auto", "none", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class AnthropicThinking(Options):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class AnthropicFormat(Options):
    type: Literal["json_schema"]
    json_schema: Json = named("schema")


class AnthropicOutputConfig(Options):
    effort: str | None = None
    format: AnthropicFormat | None = None


class CountTokensBody(BaseModel, extra="allow"):
    model: str = ""
    system: _Content = None
    messages: Annotated[list[AnthropicTurn], Field(min_length=1, fail_fast=True), at_most(limits.MESSAGES)]
    tools: Annotated[Objects, at_most(limits.TOOLS)] = Field(default=[])
    tool_choice: AnthropicToolChoice = AnthropicToolChoice(type="auto")
    thinking: AnthropicThinking | None = None
    output_config: AnthropicOutputConfig = AnthropicOutputConfig()
    output_format: AnthropicFormat | None = None  # the older place of output_config.format


class MessagesBody(CountTokensBody):
    max_tokens: int = Field(ge=0)  # 0 only fills the cache
    stream: bool = False
    stop_sequences: Strings | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None


def as_chat(body: CountTokensBody, notices: Notices) -> ChatBody:
    extras, choice = body.model_extra or {}, body.tool_choice
    if isinstance(thread := extras.get("thread"), dict) and thread.get("type") == "continue":
        raise malformed("thread", "This server stores no messages. Leave it out, and send the whole conversation")
    if choice.type == "tool" and not choice.name:
        raise malformed("tool_choice.name", "Name the tool to call")
    conversation = Conversation(body.tools, choice.name, notices)
    if body.system:
        conversation.add("system", body.system, "system")
    for place, turn in enumerate(body.messages):
        conversation.add(turn.role, turn.content, f"messages.{place}.content")
    form = body.output_config.format or body.output_format
    fields = {
        "model": body.model,
        "messages": conversation.messages,
        "tools": conversation.tools,
        "tool_choice": _CHOICES.get(choice.type) or {"name": choice.name},
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "response_format": form and schema_format(form.json_schema),
        **_thinking(body),
    }
    if isinstance(body, MessagesBody):
        fields |= body.model_dump(include={"max_tokens", "stream", "temperature", "top_p", "top_k"})
        fields["stop"] = body.stop_sequences
    fields = own_fields(extras, _IGNORED, notices) | present(fields)
    return translated_chat(fields, unlisted_tools=conversation.unlisted, prefill_only=fields.get("max_tokens") == 0)


def _thinking(body: CountTokensBody) -> Json:
    thinking, effort = body.thinking, body.output_config.effort
    if thinking is None:
        return {"reasoning_effort": effort}
    if thinking.type == "disabled":
        return {"enable_thinking": False}
    return {"enable_thinking": True, "reasoning_effort": effort, "reasoning_budget_tokens": thinking.budget_tokens}

"""The bodies of Ollama's generation requests, and their translation to a chat or a completion."""

from collections import defaultdict, deque
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainValidator

from kodkod.protocol import limits
from kodkod.server.api.translation import (
    Options,
    malformed,
    own_fields,
    present,
    schema_format,
    tool_call,
    translated_chat,
)
from kodkod.server.generation.bodies import ChatBody, CompletionBody, Objects
from kodkod.server.generation.notices import Notices
from kodkod.server.generation.sampler_fields import at_most
from kodkod.server.http.body import Json, validated

LATEST = ":latest"

_LOADING_OPTIONS = frozenset(
    {"num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "numa", "low_vram", "f16_kv"}
    | {"logits_all", "vocab_only", "use_mmap", "use_mlock", "embedding_only"}
)


def _format(value: object) -> Json | None:
    if isinstance(value, dict):
        return schema_format(value or {"type": "object"})
    if value not in ("json", ""):
        raise ValueError('Send "json", or a JSON schema')
    return {"type": "json_object"} if value else None


def _keep_alive(value: object) -> object:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError('Send seconds, or a duration such as "5m"')
    return value


class OllamaBody(BaseModel, extra="allow"):
    model: str = ""
    options: Json = Field(default={})
    keep_alive: Annotated[Any, PlainValidator(_keep_alive, float | str)] = None  # idle_unload_seconds decides

    @property
    def model_name(self) -> str:
        return self.model.removesuffix(LATEST)


class OllamaGeneration(OllamaBody):
    stream: bool = True
    format: Annotated[Json | None, PlainValidator(_format, Literal["json", ""] | Json)] = None
    think: Annotated[Any, PlainValidator(lambda value: value, bool | str)] = None  # the chat checks it
    logprobs: bool = False
    top_logprobs: int | None = None


class OllamaFunction(Options):
    name: str
    arguments: Json | str = Field(default={})


class OllamaPastCall(Options):
    id: str = ""
    function: OllamaFunction


class OllamaTurn(Options):
    role: str = Field(min_length=1)
    content: str = ""
    thinking: str = ""
    images: list[Any] = Field(default=[])
    tool_calls: Annotated[list[OllamaPastCall], Field(fail_fast=True)] = Field(default=[])
    tool_name: str = ""
    tool_call_id: str = ""


class OllamaChatBody(OllamaGeneration):
    messages: Annotated[list[OllamaTurn], Field(fail_fast=True), at_most(limits.MESSAGES)] = Field(default=[])
    tools: Annotated[Objects, at_most(limits.TOOLS)] = Field(default=[])


class OllamaGenerateBody(OllamaGeneration):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: list[Any] = Field(default=[])
    template: str = ""
    context: list[Any] = Field(default=[])


def as_chat(body: OllamaChatBody, notices: Notices) -> ChatBody:
    fields = {"messages": _messages(body.messages), "tools": body.tools, "think": body.think}
    return translated_chat(_shared_fields(body, notices) | fields)


def as_generation(body: OllamaGenerateBody, notices: Notices) -> ChatBody | CompletionBody:
    """A chat of one question, unless the body asks for its prompt as it is."""
    if body.template:
        raise malformed("template", "Go's templates are not supported. Write the prompt yourself, and set raw")
    if body.context:
        raise malformed("context", "It is not supported. Send the earlier turns to /api/chat")
    if not (body.raw or body.suffix):
        turns = [OllamaTurn(role="system", content=body.system)] if body.system else []
        turns.append(OllamaTurn(role="user", content=body.prompt, images=body.images))
        return translated_chat(_shared_fields(body, notices) | {"messages": _messages(turns), "think": body.think})
    if body.system or body.images:
        param = "system" if body.system else "images"
        raise malformed(param, "It needs the chat template, which raw and suffix switch off. Leave one of them out")
    fields = {"prompt": body.prompt, "suffix": body.suffix or None}
    return validated(_shared_fields(body, notices) | fields, CompletionBody)


def _shared_fields(body: OllamaGeneration, notices: Notices) -> Json:
    options = own_fields({**(body.model_extra or {}), **body.options}, _LOADING_OPTIONS, notices)
    if isinstance(limit := options.get("num_predict"), int | float) and limit < 0:
        options["num_predict"] = -1
    fields = {
        "model": body.model_name,
        "stream": body.stream,
        "response_format": body.format,
        "logprobs": body.logprobs,
        "top_logprobs": body.top_logprobs,
    }
    return options | present(fields)


def _messages(turns: list[OllamaTurn]) -> list[Json]:
    """The turns with ids for their calls and results, which are paired by `tool_name` and else by order.

    An id is made from the call's place, so that it is the same in every request.
    """
    messages: list[Json] = []
    waiting: dict[str, None] = {}  # the ids of the latest answer's calls that have no result yet
    by_name = defaultdict[str, deque[str]](deque)
    for place, turn in enumerate(turns):
        message: Json = {"role": turn.role.lower(), "content": turn.content}
        message |= present({"reasoning_content": turn.thinking or None, "images": bool(turn.images) or None})
        if message["role"] == "assistant" and messages and messages[-1]["role"] != "assistant":
            waiting, by_name = {}, defaultdict(deque)
        if turn.tool_calls:
            calls = [(call.id or f"call_{place}_{at}", call.function) for at, call in enumerate(turn.tool_calls)]
            message["tool_calls"] = [tool_call(call_id, each.name, each.arguments) for call_id, each in calls]
            for call_id, function in calls:
                waiting[call_id] = None
                by_name[function.name].append(call_id)
                by_name[""].append(call_id)
        elif message["role"] == "tool":
            call_id = turn.tool_call_id
            if call_id not in waiting:
                candidates = by_name.get(turn.tool_name) or by_name.get("") or deque()
                while candidates and call_id not in waiting:
                    call_id = candidates.popleft()
            named = {"tool_call_id": call_id} if call_id in waiting else {"name": turn.tool_name or None}
            waiting.pop(call_id, None)
            message |= present(named)
        messages.append(message)
    return messages

"""What the dialects share when they translate to a chat and back."""

import json
import math
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from pydantic import AliasChoices, BaseModel, model_validator
from typing_extensions import TypedDict

from kodkod.chat.deltas import Candidate, ScoredToken
from kodkod.chat.tools.format import CallPiece
from kodkod.server.generation.bodies import ChatBody, ChatExtensions
from kodkod.server.generation.notices import Notices
from kodkod.server.generation.sampler_fields import SamplerFields
from kodkod.server.http.body import Json, validated
from kodkod.server.http.errors import ApiError

_SCORE_BYTES = 500
_OWN_FIELDS = frozenset({"template_vars", "chat_template_kwargs", "cache_salt", "cache_prompt"}).union(
    *(
        map(str, field.validation_alias.choices) if isinstance(field.validation_alias, AliasChoices) else [name]
        for name, field in SamplerFields.model_fields.items()
    )
)


class Options(BaseModel):
    """An object inside a body. As at the top, null is the same as leaving a field out."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, sent: Any) -> Any:
        return present(sent) if isinstance(sent, dict) else sent


class Alternative(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenScore(Alternative):
    top_logprobs: list[Alternative]


def present(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def own_fields(extras: Mapping[str, Any] | None, ignored: Collection[str], notices: Notices) -> Json:
    """Of the fields that a dialect lacks, the chat route's samplers and template variables. The rest are ignored."""
    sent = present(extras or {})
    for name, value in sent.items():
        if value and name not in _OWN_FIELDS and name not in ignored:
            notices.unknown_field(name)
    return {name: value for name, value in sent.items() if name in _OWN_FIELDS}


def translated_chat(fields: Json, *, unlisted_tools: Iterable[str] = (), prefill_only: bool = False) -> ChatBody:
    """The checked chat for a dialect's fields. Its turns are fitted so that an agent's prompt only grows."""
    extensions = ChatExtensions(translated=True, unlisted_tools=frozenset(unlisted_tools), prefill_only=prefill_only)
    return validated(fields, ChatBody).extend(extensions)


def malformed(param: str, advice: str) -> ApiError:
    return ApiError(400, f"{param}: {advice}.", param=param)


def objects(value: object, param: str) -> list[Json]:
    """A list of parts. A string counts as one part of text."""
    if value is None or isinstance(value, str):
        return [] if value is None else [text_part(value)]
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise malformed(param, "Send a string, or a list of objects")
    return value


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def function_tool(name: str, description: object, parameters: object, strict: object = False) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": bool(strict) or None}
    return {"type": "function", "function": present(function)}


def tool_call(call_id: str, name: str, arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def schema_format(schema: Json) -> Json:
    """A `response_format`. Without the wrapper, a schema that has a key `schema` would be taken for one."""
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def new_id(prefix: str) -> str:
    """An id that no other reply has. Agents merge turns and calls whose ids are equal."""
    return f"{prefix}_{secrets.token_hex(12)}"


def arguments_of(call: CallPiece) -> Json:
    """A whole call's arguments as an object. A number that is too large for a float stays text."""
    arguments: Json = json.loads(call.text, parse_float=lambda text: text if math.isinf(float(text)) else float(text))
    return arguments


def token_score(token: ScoredToken) -> TokenScore:
    return {**_alternative(token), "top_logprobs": list(map(_alternative, token.top))}


def score_bytes(tokens: Sequence[ScoredToken]) -> int:
    """About the memory that these tokens take as `TokenScore`s."""
    return _SCORE_BYTES * sum(1 + len(token.top) for token in tokens)


def _alternative(token: Candidate | ScoredToken) -> Alternative:
    return {"token": token.data.decode(errors="replace"), "logprob": token.logprob or 0.0, "bytes": list(token.data)}

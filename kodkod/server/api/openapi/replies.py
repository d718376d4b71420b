"""JSON schemas for replies. The routes build theirs as plain dicts, and tests hold them to these."""

from typing import get_args

from kodkod.protocol.types import EndCause, FinishReason
from kodkod.server.api.openapi.bodies import REFERENCE
from kodkod.server.http.body import Json

TEXT, WHOLE, NUMBER, FLAG, NULL, ANY_OBJECT = (
    {"type": kind} for kind in ("string", "integer", "number", "boolean", "null", "object")
)


def named(name: str) -> Json:
    return {"$ref": REFERENCE.format(model=name)}


def either(*schemas: Json) -> Json:
    return {"anyOf": list(schemas)}


def record(optional: Json | None = None, /, **required: Json) -> Json:
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def list_of(item: Json) -> Json:
    return {"type": "array", "items": item}


def one_of(*values: str) -> Json:
    return {**TEXT, "enum": list(values)}


def listing(item: Json) -> Json:
    return record(object=one_of("list"), data=list_of(item))


def _maybe(schema: Json) -> Json:
    return either(schema, NULL)


def _map_of(value: Json) -> Json:
    return {**ANY_OBJECT, "additionalProperties": value}


def _card(kind: str, **fields: Json) -> Json:
    return record(id=TEXT, object=one_of(kind), created=WHOLE, owned_by=TEXT, **fields)


def _generated(kind: str, logprobs: str, body: Json, *, chunk: bool) -> Json:
    """A whole reply, or a chunk of a stream. `body` has the fields of a choice that hold its text."""
    reason = one_of(*get_args(FinishReason), "tool_calls", "function_call")
    ending = {"eos_reason": _maybe(one_of(*get_args(EndCause))), "stop_str": _maybe(TEXT)}
    common = {"index": WHOLE, **body, "logprobs": _maybe(named(logprobs))}
    head = {"id": TEXT, "object": one_of(kind), "created": WHOLE, "model": TEXT}
    if chunk:
        choice = record(ending, **common, finish_reason=_maybe(reason))
        return record({"usage": _maybe(named("Usage")), "model_name": TEXT}, **head, choices=list_of(choice))
    return record(**head, choices=list_of(record(**common, finish_reason=reason, **ending)), usage=named("Usage"))


_CAUSE = record(
    {"trace": TEXT},
    message=TEXT,
    type=one_of("invalid_request_error", "server_error"),
    param=_maybe(TEXT),
    code=_maybe(TEXT),
)
_PARAMETERS = record(
    {
        **dict.fromkeys(("max_batch_size", "chunk_size"), WHOLE),
        **dict.fromkeys(("prompt_template", "prompt_template_content"), _maybe(TEXT)),
        "use_vision": FLAG,
        "draft": _maybe(named("ModelCard")),
    },
    max_seq_len=WHOLE,
    cache_size=WHOLE,
    cache_mode=TEXT,
    rope_scale=NUMBER,
    rope_alpha=_maybe(NUMBER),
    rope_yarn=NUMBER,
)
_COUNTS = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), WHOLE)
_CANDIDATE = {"token": TEXT, "token_id": WHOLE, "logprob": NUMBER, "bytes": list_of(WHOLE)}
_FUNCTION, _MORE_OF_A_FUNCTION = record(name=TEXT, arguments=TEXT), record({"name": TEXT}, arguments=TEXT)
_CALL = {"id": TEXT, "type": one_of("function")}
_MESSAGE = record(
    {"tool_calls": _maybe(list_of(record(index=WHOLE, **_CALL, function=_FUNCTION))), "function_call": _FUNCTION},
    role=one_of("assistant"),
    refusal=NULL,
    content=_maybe(TEXT),
    reasoning_content=_maybe(TEXT),
)
_DELTA = record(
    {
        "role": one_of("assistant"),
        "content": TEXT,
        "reasoning_content": TEXT,
        "tool_calls": list_of(record(_CALL, index=WHOLE, function=_MORE_OF_A_FUNCTION)),
        "function_call": _MORE_OF_A_FUNCTION,
    }
)

REPLIES: dict[str, Json] = {
    "Error": record(error=_CAUSE, detail=TEXT),
    "ErrorEvent": record(error=_CAUSE),
    "Usage": record(
        {"completion_tokens_details": record(accepted_prediction_tokens=WHOLE, rejected_prediction_tokens=WHOLE)},
        **_COUNTS,
        prompt_tokens_details=record(cached_tokens=WHOLE),
        **dict.fromkeys(("prompt_time", "completion_time", "total_time"), NUMBER),
        **dict.fromkeys(("prompt_tokens_per_sec", "completion_tokens_per_sec"), NUMBER),
    ),
    "TextLogprobs": record(
        tokens=list_of(TEXT),
        token_logprobs=list_of(_maybe(NUMBER)),
        top_logprobs=list_of(_maybe(_map_of(NUMBER))),
        text_offset=list_of(WHOLE),
    ),
    "ChatLogprobs": record(
        content=list_of(record(**_CANDIDATE, top_logprobs=list_of(record(**_CANDIDATE)))), refusal=NULL
    ),
    "Completion": _generated("text_completion", "TextLogprobs", {"text": TEXT}, chunk=False),
    "CompletionChunk": _generated("text_completion", "TextLogprobs", {"text": TEXT}, chunk=True),
    "ChatCompletion": _generated("chat.completion", "ChatLogprobs", {"message": _MESSAGE}, chunk=False),
    "ChatCompletionChunk": _generated("chat.completion.chunk", "ChatLogprobs", {"delta": _DELTA}, chunk=True),
    "Embeddings": record(
        object=one_of("list"),
        data=list_of(record(object=one_of("embedding"), embedding=either(list_of(NUMBER), TEXT), index=WHOLE)),
        model=TEXT,
        usage=record(**_COUNTS),
    ),
    "ModelCard": _card("model", logging=NULL, parameters=_maybe(_PARAMETERS)),
    "ModelList": listing(named("ModelCard")),
    "LoraList": listing(_card("lora", scaling=_maybe(NUMBER))),
    "LoadStep": record(
        model_type=one_of("model", "draft", "embedding_model"),
        module=WHOLE,
        modules=WHOLE,
        status=one_of("processing", "finished"),
    ),
    "LorasLoaded": record(success=list_of(TEXT), failure=list_of(TEXT), errors=_map_of(TEXT)),
    "Presets": record(selected_preset=_maybe(TEXT), overrides=ANY_OBJECT, presets=list_of(TEXT)),
    "Health": record(status=one_of("healthy", "unhealthy"), issues=list_of(record(time=TEXT, description=TEXT))),
    "ServiceInfo": record(
        version=NUMBER,
        software=record(name=TEXT, version=TEXT, repository=_maybe(TEXT), homepage=_maybe(TEXT)),
        api=_map_of(record(name=TEXT, relative_url=TEXT, documentation=_maybe(TEXT), version=NUMBER)),
    ),
    "Properties": record(total_slots=WHOLE, chat_template=TEXT, default_generation_settings=record(n_ctx=WHOLE)),
}

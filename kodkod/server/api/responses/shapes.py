"""The JSON of a response, its items and its events."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from kodkod.server.api.translation import TokenScore
from kodkod.server.http.body import Json

Status = Literal["in_progress", "completed", "incomplete", "failed"]


class ResponsePart(TypedDict):
    type: Literal["output_text", "reasoning_text"]
    text: str
    annotations: NotRequired[list[Json]]
    logprobs: NotRequired[list[TokenScore]]


class ResponseItem(TypedDict):
    type: Literal["reasoning", "message", "function_call", "custom_tool_call"]
    id: str
    status: Status
    role: NotRequired[Literal["assistant"]]
    content: NotRequired[list[ResponsePart]]
    summary: NotRequired[list[Json]]
    encrypted_content: NotRequired[str]
    call_id: NotRequired[str]
    name: NotRequired[str]
    namespace: NotRequired[str]
    arguments: NotRequired[str]
    input: NotRequired[str]


class ResponseInputDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class ResponseOutputDetails(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int  # with the cached ones
    input_tokens_details: ResponseInputDetails
    output_tokens: int
    output_tokens_details: ResponseOutputDetails
    total_tokens: int


class ResponseFailure(TypedDict):
    code: Literal["server_error", "invalid_prompt"]
    message: str


class ResponseCut(TypedDict):
    reason: Literal["max_output_tokens"]


class ModelResponse(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Status
    error: ResponseFailure | None
    incomplete_details: ResponseCut | None
    output: list[ResponseItem]
    usage: ResponseUsage | None
    store: Literal[False]
    instructions: str | None
    metadata: Json | None
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    text: Json
    tools: list[Json]
    tool_choice: Any
    parallel_tool_calls: bool


class ResponseEvent(TypedDict):
    type: str
    sequence_number: int
    response: NotRequired[ModelResponse]
    output_index: NotRequired[int]
    item: NotRequired[ResponseItem]
    item_id: NotRequired[str]
    content_index: NotRequired[int]
    part: NotRequired[ResponsePart]
    delta: NotRequired[str]
    text: NotRequired[str]
    logprobs: NotRequired[list[TokenScore]]
    name: NotRequired[str]
    arguments: NotRequired[str]
    input: NotRequired[str]


class ResponseInputTokens(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int

"""The types of OpenAI's replies, for the OpenAPI document. Tests hold what `replies.py` writes to them."""

from typing import Literal, NotRequired, Required

from typing_extensions import TypedDict

from kodkod.protocol.types import EndCause, FinishReason

_Reason = Literal[FinishReason, "tool_calls", "function_call"]


class TokenUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class PromptDetails(TypedDict):
    cached_tokens: int


class CompletionDetails(TypedDict):
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class ReplyUsage(TokenUsage):
    prompt_tokens_details: PromptDetails
    completion_tokens_details: NotRequired[CompletionDetails]
    prompt_time: float
    completion_time: float
    total_time: float
    prompt_tokens_per_sec: float
    completion_tokens_per_sec: float


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TopLogprob(TypedDict):
    token: str
    token_id: int
    logprob: float
    bytes: list[int]


class ChatLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[ChatLogprob]
    refusal: None


class FunctionCall(TypedDict):
    name: str
    arguments: str


class FunctionCallChunk(TypedDict):
    name: NotRequired[str]
    arguments: str


class ToolCall(TypedDict):
    index: int
    id: str
    type: Literal["function"]
    function: FunctionCall


class ToolCallChunk(TypedDict):
    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionCallChunk


class ChatMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: str | None
    tool_calls: NotRequired[list[ToolCall] | None]
    function_call: NotRequired[FunctionCall]


class ChatDelta(TypedDict, total=False):
    role: Literal["assistant"]
    content: str
    reasoning_content: str
    tool_calls: list[ToolCallChunk]
    function_call: FunctionCallChunk


class _Choice(TypedDict):
    index: int
    finish_reason: _Reason
    eos_reason: EndCause | None
    stop_str: str | None


class _ChunkChoice(TypedDict, total=False):
    index: Required[int]
    finish_reason: Required[_Reason | None]
    eos_reason: EndCause | None
    stop_str: str | None


class TextChoice(_Choice):
    text: str
    logprobs: TextLogprobs | None


class TextChunkChoice(_ChunkChoice):
    text: str
    logprobs: TextLogprobs | None


class ChatChoice(_Choice):
    message: ChatMessage
    logprobs: ChatLogprobs | None


class ChatChunkChoice(_ChunkChoice):
    delta: ChatDelta
    logprobs: ChatLogprobs | None


class _Head(TypedDict):
    id: str
    created: int
    model: str


class _ChunkHead(_Head, total=False):
    usage: ReplyUsage | None
    model_name: str


class Completion(_Head):
    object: Literal["text_completion"]
    choices: list[TextChoice]
    usage: ReplyUsage


class CompletionChunk(_ChunkHead):
    object: Literal["text_completion"]
    choices: list[TextChunkChoice]


class ChatCompletion(_Head):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: ReplyUsage


class ChatCompletionChunk(_ChunkHead):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]


class EmbeddingItem(TypedDict):
    object: Literal["embedding"]
    embedding: list[float] | str
    index: int


class Embeddings(TypedDict):
    object: Literal["list"]
    data: list[EmbeddingItem]
    model: str
    usage: TokenUsage

"""The JSON of Messages' replies, events and errors."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from kodkod.server.http.body import Json

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]


class AnthropicText(TypedDict):
    type: Literal["text"]
    text: str


class AnthropicThought(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class AnthropicToolUse(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


AnthropicBlock = AnthropicText | AnthropicThought | AnthropicToolUse


class AnthropicUsage(TypedDict):
    input_tokens: int  # without the cached ones
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class AnthropicStop(TypedDict):
    stop_reason: StopReason | None
    stop_sequence: str | None


class AnthropicMessage(AnthropicStop):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[AnthropicBlock]
    usage: AnthropicUsage


class AnthropicDelta(TypedDict):
    type: Literal["text_delta", "thinking_delta", "signature_delta", "input_json_delta"]
    text: NotRequired[str]
    thinking: NotRequired[str]
    signature: NotRequired[str]
    partial_json: NotRequired[str]


class AnthropicEvent(TypedDict):
    type: Literal[
        "message_start",
        "content_block_start",
        "content_block_delta",
        "content_block_stop",
        "message_delta",
        "message_stop",
        "ping",
    ]
    message: NotRequired[AnthropicMessage]
    index: NotRequired[int]
    content_block: NotRequired[AnthropicBlock]
    delta: NotRequired[AnthropicDelta | AnthropicStop]
    usage: NotRequired[AnthropicUsage]


class AnthropicTokenCount(TypedDict):
    input_tokens: int


class AnthropicCause(TypedDict):
    type: str
    message: str
    trace: NotRequired[str]


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: AnthropicCause

"""From deltas and errors to Anthropic's messages and events."""

from collections.abc import Iterator, Sequence

from kodkod.chat.deltas import Delta, Ending
from kodkod.server.api.anthropic.shapes import (
    AnthropicBlock,
    AnthropicCause,
    AnthropicDelta,
    AnthropicError,
    AnthropicEvent,
    AnthropicMessage,
    AnthropicStop,
    AnthropicUsage,
)
from kodkod.server.api.respond import ReplyWriter, WholeChoice
from kodkod.server.api.translation import arguments_of, new_id
from kodkod.server.generation.bodies import ChatBody
from kodkod.server.generation.generation import Generation
from kodkod.server.http.body import to_json
from kodkod.server.http.dialect import NamedEvents
from kodkod.server.http.errors import ApiError, PromptTooLong
from kodkod.server.http.stream import StreamHooks

_SIGNATURE = "a29ka29k"  # nothing checks it, but clients drop a thought that has none
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class AnthropicDialect(NamedEvents):
    error_type = error_event_type = AnthropicError

    def error(self, error: ApiError) -> AnthropicError:
        message = error.message
        if isinstance(error, PromptTooLong):  # Claude Code reads both figures, and compacts
            most = min(error.context, error.tokens - 1)
            advice = "Shorten the prompt, or start the server with a larger --max-seq-len."
            message = f"prompt is too long: {error.tokens} tokens > {most} maximum. {advice}"
        kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        cause = AnthropicCause(type=kind, message=message)
        if error.trace:
            cause["trace"] = error.trace
        return {"type": "error", "error": cause}

    def error_event(self, error: ApiError) -> AnthropicError:
        return self.error(error)


class MessageWriter(ReplyWriter[ChatBody]):
    def __init__(self, body: ChatBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self._id = new_id("msg")
        self._index = -1
        self._open: str | None = None  # the type of the block that is being written

    def stream_hooks(self) -> StreamHooks:
        return StreamHooks(idle_event=lambda: {"type": "ping"})

    def first_events(self) -> Iterator[AnthropicEvent]:
        yield {"type": "message_start", "message": self._message([], {"stop_reason": None, "stop_sequence": None})}

    def events(self, delta: Delta) -> Iterator[AnthropicEvent]:
        if delta.thought:
            if self._open != "thinking":
                yield from self._start({"type": "thinking", "thinking": "", "signature": ""})
            yield self._delta({"type": "thinking_delta", "thinking": delta.thought})
        if delta.text and not delta.cut_call:
            if self._open != "text":
                yield from self._start({"type": "text", "text": ""})
            yield self._delta({"type": "text_delta", "text": delta.text})
        if call := delta.call:
            if call.name is not None:
                yield from self._start({"type": "tool_use", "id": new_id("toolu"), "name": call.name, "input": {}})
            yield self._delta({"type": "input_json_delta", "partial_json": call.text})
        if delta.ending or (call and call.last):
            yield from self._stop()
        if delta.ending:
            yield {"type": "message_delta", "delta": self._why(delta.ending), "usage": self._usage()}
            yield {"type": "message_stop"}

    def whole(self, choices: Sequence[WholeChoice]) -> bytes:
        (choice,) = choices
        assert choice.ending is not None
        blocks: list[AnthropicBlock] = []
        if choice.thought:
            blocks.append({"type": "thinking", "thinking": choice.thought.decode(), "signature": _SIGNATURE})
        if choice.text:
            blocks.append({"type": "text", "text": choice.text.decode()})
        for call in choice.calls():
            blocks.append(
                {"type": "tool_use", "id": new_id("toolu"), "name": str(call.name), "input": arguments_of(call)}
            )
        return to_json(self._message(blocks, self._why(choice.ending))).encode()

    def _start(self, block: AnthropicBlock) -> Iterator[AnthropicEvent]:
        yield from self._stop()
        self._index, self._open = self._index + 1, block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, delta: AnthropicDelta) -> AnthropicEvent:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _stop(self) -> Iterator[AnthropicEvent]:
        if self._open == "thinking":
            yield self._delta({"type": "signature_delta", "signature": _SIGNATURE})
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}
        self._open = None

    def _message(self, content: list[AnthropicBlock], stop: AnthropicStop) -> AnthropicMessage:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.generation.model.name,
            "content": content,
            **stop,
            "usage": self._usage(),
        }

    def _why(self, ending: Ending) -> AnthropicStop:
        if ending.reason != "stop":
            return {"stop_reason": "max_tokens" if ending.reason == "length" else "tool_use", "stop_sequence": None}
        if ending.cause == "stop_string" and ending.stop_text in self.body.stop:  # and not one of the template's
            return {"stop_reason": "stop_sequence", "stop_sequence": ending.stop_text}
        return {"stop_reason": "end_turn", "stop_sequence": None}

    def _usage(self) -> AnthropicUsage:
        generation = self.generation
        return {
            "input_tokens": generation.prompt_tokens - generation.cached_tokens,
            "cache_read_input_tokens": generation.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": generation.completion_tokens,
        }

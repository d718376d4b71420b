"""From deltas and errors to Ollama's replies, which stream as lines of JSON."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from kodkod.chat.deltas import Delta, Ending, ScoredToken
from kodkod.chat.tools.format import CallPiece
from kodkod.server.api.ollama.request import LATEST, OllamaChatBody, OllamaGeneration
from kodkod.server.api.ollama.shapes import OllamaCall, OllamaError
from kodkod.server.api.respond import ReplyWriter, RequestBody, WholeChoice, whole_call
from kodkod.server.api.translation import TokenScore, arguments_of, new_id, present, score_bytes, token_score
from kodkod.server.generation.generation import Generation
from kodkod.server.http.body import Json, JsonObject, to_json
from kodkod.server.http.dialect import Dialect
from kodkod.server.http.errors import ApiError
from kodkod.server.http.stream import StreamHooks


class OllamaDialect(Dialect):
    error_type = error_event_type = OllamaError
    stream_type, stream_end = "application/x-ndjson", ""

    def error(self, error: ApiError) -> OllamaError:
        return {"error": "\n".join(filter(None, (error.message, error.trace)))}

    def error_event(self, error: ApiError) -> OllamaError:
        return self.error(error)

    def frame(self, event: JsonObject) -> str:
        return f"{to_json(event)}\n"

    def frame_schema(self, event: Json) -> Json:
        return event


@dataclass(frozen=True)
class Asked:
    """A request as it came, and when."""

    body: OllamaGeneration
    at: float = field(default_factory=time.monotonic)

    def line(self, served: str, text: str = "", thought: str = "", calls: Sequence[OllamaCall] = ()) -> Json:
        """A line that is not the last. `served` is the model's name, which keeps the request's tag."""
        name = served + LATEST if self.body.model == served + LATEST else served
        thinking = {"thinking": thought} if thought else {}
        if isinstance(self.body, OllamaChatBody):
            called = {"tool_calls": list(calls)} if calls else {}
            said: Json = {"message": {"role": "assistant", "content": text, **thinking, **called}}
        else:
            said = {"response": text, **thinking}
        return {"model": name, "created_at": timestamp(time.time()), **said, "done": False}


class LineWriter(ReplyWriter[RequestBody]):
    def __init__(self, asked: Asked, body: RequestBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self._asked, self._name = asked, generation.model.name
        self._load_time = time.monotonic() - asked.at  # with any wait for the model, and the rendering
        self._pieces: list[CallPiece] = []  # of the call that is being written, since calls are sent whole
        self._calls = 0
        self._scores: list[TokenScore] = []

    def stream_hooks(self) -> StreamHooks:
        return StreamHooks(idle_event=lambda: self._asked.line(self._name))

    def events(self, delta: Delta) -> Iterator[Json]:
        calls = []
        if piece := delta.call:
            if piece.name is not None:
                self._pieces = []
            self._pieces.append(piece)
            if piece.last:
                calls.append(self._call(whole_call(self._pieces)))
        if delta.text or delta.thought or delta.tokens or calls:
            scores = present({"logprobs": list(map(token_score, delta.tokens)) or None})
            yield self._asked.line(self._name, delta.text, delta.thought, calls) | scores
        if delta.ending:
            yield self._asked.line(self._name) | self._ending(delta.ending)

    def keep_logprobs(self, index: int, tokens: Sequence[ScoredToken]) -> int:
        self._scores += map(token_score, tokens)
        return score_bytes(tokens)

    def whole(self, choices: Sequence[WholeChoice]) -> bytes:
        (choice,) = choices
        assert choice.ending is not None
        calls = list(map(self._call, choice.calls()))
        line = self._asked.line(self._name, choice.text.decode(), choice.thought.decode(), calls)
        return to_json(line | present({"logprobs": self._scores or None}) | self._ending(choice.ending)).encode()

    def _call(self, call: CallPiece) -> OllamaCall:
        index, self._calls = self._calls, self._calls + 1
        return {
            "id": new_id("call"),
            "function": {"index": index, "name": str(call.name), "arguments": arguments_of(call)},
        }

    def _ending(self, ending: Ending) -> Json:
        generation = self.generation
        return {
            "done": True,
            "done_reason": "length" if ending.reason == "length" else "stop",
            "total_duration": nanoseconds(time.monotonic() - self._asked.at),
            "load_duration": nanoseconds(self._load_time),
            "prompt_eval_count": generation.prompt_tokens,
            "prompt_eval_duration": nanoseconds(generation.prompt_time),
            "eval_count": generation.completion_tokens,
            "eval_duration": nanoseconds(generation.completion_time),
        }


def nanoseconds(seconds: float) -> int:
    """At least one, since clients divide by it."""
    return max(round(seconds * 1e9), 1)


def timestamp(seconds: float) -> str:
    """A time since the epoch, as RFC 3339 writes it."""
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")

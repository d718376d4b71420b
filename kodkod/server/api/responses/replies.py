"""From deltas and errors to a response, its items and its events."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from kodkod.chat.deltas import Delta, ScoredToken
from kodkod.chat.tools.format import CallPiece
from kodkod.server.api.respond import ReplyWriter, WholeChoice, whole_call
from kodkod.server.api.responses.items import sealed
from kodkod.server.api.responses.request import Translated
from kodkod.server.api.responses.shapes import ResponseUsage, Status
from kodkod.server.api.responses.tools import CUSTOM_INPUT, Offered
from kodkod.server.api.translation import TokenScore, arguments_of, new_id, score_bytes, token_score
from kodkod.server.generation.bodies import ChatBody
from kodkod.server.generation.generation import Generation
from kodkod.server.http.body import Json, JsonObject, to_json
from kodkod.server.http.dialect import NamedEvents
from kodkod.server.http.errors import ApiError
from kodkod.server.http.stream import StreamHooks

_PARAMS = {"messages": "input", "response_format": "text.format", "grammar_string": "tools", "regex_pattern": "tools"}


@dataclass(frozen=True)
class _Kind:
    """A type of output item."""

    type: str
    id_prefix: str
    events: str  # the stem of its .delta and .done
    key: str  # of its text, in .done
    in_part: bool = False  # the text is in a content part, whose type is that stem


_THOUGHT = _Kind("reasoning", "rs", "reasoning_text", "text", in_part=True)
_MESSAGE = _Kind("message", "msg", "output_text", "text", in_part=True)
_FUNCTION = _Kind("function_call", "fc", "function_call_arguments", "arguments")
_CUSTOM = _Kind("custom_tool_call", "ctc", "custom_tool_call_input", "input")


@dataclass
class _Item:
    """An output item that is being written."""

    kind: _Kind
    head: Json  # the fields that never change
    texts: list[str] = field(default_factory=list)
    scores: list[TokenScore] = field(default_factory=list)

    def part(self, text: str) -> Json:
        more = {"annotations": [], "logprobs": self.scores[:]} if self.kind is _MESSAGE else {}
        return {"type": self.kind.events, "text": text, **more}

    def shown(self, status: Status, text: str) -> Json:
        if not self.kind.in_part:
            return {**self.head, "status": status, self.kind.key: text}
        if status == "in_progress":
            return {**self.head, "status": status, "content": []}
        seal = {"encrypted_content": sealed(text)} if self.kind is _THOUGHT else {}
        return {**self.head, "status": status, "content": [self.part(text)], **seal}


class ResponsesDialect(NamedEvents):
    def error(self, error: ApiError) -> JsonObject:
        return super().error(replace(error, param=_PARAMS.get(error.param or "", error.param)))


class ResponseWriter(ReplyWriter[ChatBody]):
    """Writes a stream's events. A whole reply is the response that the last of them would hold."""

    def __init__(self, request: Translated, body: ChatBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self._request = request
        self._head = {"id": new_id("resp"), "object": "response", "created_at": int(time.time())}
        self._numbers = count()
        self._output: list[Json] = []
        self._item: _Item | None = None
        self._held: list[CallPiece] = []  # of a custom tool's call, whose input is known only at its end
        self._scores: list[TokenScore] = []  # that no message has taken yet

    def stream_hooks(self) -> StreamHooks:
        return StreamHooks(idle_event=lambda: self._state("in_progress", "in_progress"), error_event=self._failed)

    def first_events(self) -> Iterator[Json]:
        yield self._state("created", "in_progress")
        yield self._state("in_progress", "in_progress")

    def events(self, delta: Delta) -> Iterator[Json]:
        self.keep_logprobs(0, delta.tokens)
        dictated = self._request.dictated
        if delta.thought:
            yield from self._write(_THOUGHT, delta.thought)
        if delta.text and not (delta.cut_call and not self._held):
            yield from self._write(_CUSTOM if dictated else _MESSAGE, delta.text, dictated)
        if delta.call:
            yield from self._write_call(delta.call)
        if delta.ending:
            cut = delta.ending.reason == "length" and not self.body.extensions.prefill_only
            if delta.ending.reason == "stop" and (self._item is None or self._item.kind is _THOUGHT):
                yield from self._open(_CUSTOM if dictated else _MESSAGE, dictated)  # an empty answer is one too
            status: Status = "incomplete" if cut else "completed"
            yield from self._close(status)
            yield self._state(status, status)

    def keep_logprobs(self, index: int, tokens: Sequence[ScoredToken]) -> int:
        self._scores += map(token_score, tokens)
        return score_bytes(tokens)

    def whole(self, choices: Sequence[WholeChoice]) -> bytes:
        (choice,) = choices
        deltas = [Delta(0, choice.text.decode(), thought=choice.thought.decode())]
        deltas += [*(Delta(0, call=call) for call in choice.calls()), Delta(0, ending=choice.ending)]
        (last,) = deque((event for delta in deltas for event in self.events(delta)), maxlen=1)
        return to_json(last["response"]).encode()

    def _write_call(self, piece: CallPiece) -> Iterator[Json]:
        if piece.name is not None:
            tool = self._request.tools[piece.name]
            self._held = [piece] if tool.custom else []
            if not tool.custom:
                yield from self._open(_FUNCTION, tool)
        elif self._held:
            self._held.append(piece)
        if not self._held:
            yield from self._write(_FUNCTION, piece.text)
        elif piece.last:
            call, self._held = whole_call(self._held), []
            yield from self._open(_CUSTOM, self._request.tools[str(call.name)])
            yield from self._write(_CUSTOM, _custom_input(call))
        if piece.last:
            yield from self._close("completed")

    def _write(self, kind: _Kind, text: str, tool: Offered | None = None) -> Iterator[Json]:
        if self._item is None or self._item.kind is not kind:
            yield from self._open(kind, tool)
        assert self._item is not None
        self._item.texts.append(text)
        scores = {}
        if kind is _MESSAGE:
            scores, self._scores = {"logprobs": self._scores}, []
            self._item.scores += scores["logprobs"]
        yield self._about(self._item, f"{kind.events}.delta", delta=text, **scores)

    def _open(self, kind: _Kind, tool: Offered | None) -> Iterator[Json]:
        broken = self._item is not None and self._item.kind is _FUNCTION  # a finished call is closed at once
        yield from self._close("incomplete" if broken else "completed")
        head: Json = {"type": kind.type, "id": new_id(kind.id_prefix)}
        if tool:
            head |= {"call_id": new_id("call"), "name": tool.name}
            head |= {"namespace": tool.namespace} if tool.namespace else {}
        elif kind is _THOUGHT:
            head["summary"] = []
        else:
            head["role"] = "assistant"
        self._item = item = _Item(kind, head)
        yield self._event("output_item.added", output_index=len(self._output), item=item.shown("in_progress", ""))
        if kind.in_part:
            yield self._about(item, "content_part.added", part=item.part(""))

    def _close(self, status: Status) -> Iterator[Json]:
        if (item := self._item) is None:
            return
        kind, text = item.kind, "".join(item.texts)
        more: dict[_Kind, Json] = {_MESSAGE: {"logprobs": item.scores}, _FUNCTION: {"name": item.head.get("name")}}
        yield self._about(item, f"{kind.events}.done", **{kind.key: text}, **more.get(kind, {}))
        if kind.in_part:
            yield self._about(item, "content_part.done", part=item.part(text))
        self._item = None
        self._output.append(item.shown(status, text))
        yield self._event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _about(self, item: _Item, name: str, /, **fields: object) -> Json:
        part = {"content_index": 0} if item.kind.in_part else {}
        return self._event(name, item_id=item.head["id"], output_index=len(self._output), **part, **fields)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _state(self, name: str, status: Status) -> Json:
        running = status == "in_progress"
        response = {
            **self._head,
            "model": self.generation.model.name,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [] if running else self._output,
            "usage": None if running else self._usage(),
            "store": False,
            **self._request.echo,
        }
        return self._event(name, response=response)

    def _failed(self, error: ApiError) -> Json:
        event = self._state("failed", "failed")
        code = "invalid_prompt" if error.status == 400 else "server_error"  # Codex sends only the latter again
        event["response"]["error"] = {"code": code, "message": error.message}
        return event

    def _usage(self) -> ResponseUsage:
        generation = self.generation
        return {
            "input_tokens": generation.prompt_tokens,
            "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": generation.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": generation.thought_tokens},
            "total_tokens": generation.prompt_tokens + generation.completion_tokens,
        }


def _custom_input(call: CallPiece) -> str:
    """The string in a call of a custom tool, under any key. Other arguments stay JSON, for the tool to refuse."""
    arguments = arguments_of(call)
    text = next(iter(arguments.values())) if len(arguments) == 1 else arguments.get(CUSTOM_INPUT)
    return text if isinstance(text, str) else call.text

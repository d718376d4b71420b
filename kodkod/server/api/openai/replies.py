"""From deltas to OpenAI's completions and chat completions."""

import time
import uuid
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import ClassVar

from kodkod.chat.deltas import Candidate, Delta, Ending, ScoredToken
from kodkod.chat.tools.format import CallPiece
from kodkod.server.api.respond import ReplyWriter, RequestBody, WholeChoice
from kodkod.server.api.translation import new_id
from kodkod.server.generation.bodies import ChatBody, CompletionBody
from kodkod.server.generation.generation import Generation
from kodkod.server.http.body import Json, to_json

_DRAFT_COUNTS = ("accepted_prediction_tokens", "rejected_prediction_tokens")


class _Writer(ReplyWriter[RequestBody]):
    """What the two kinds of completion share. A whole reply's logprobs are kept as JSON, which takes least memory."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: RequestBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self._chunk_head = self._head(self.chunk_object)
        if body.stream_options.include_usage:
            self._chunk_head["usage"] = None
        self._begun: set[int] = set()  # the choices that have had a chunk
        self._lists = defaultdict[tuple[int, str], bytearray](bytearray)  # by choice and key: JSON, without brackets

    @abstractmethod
    def _chunk_fields(self, delta: Delta, first: bool) -> Json: ...

    @abstractmethod
    def _whole_fields(self, choice: WholeChoice) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json:
        """The logprobs object. Each of its values is a list with an item for each token, or else None."""

    def events(self, delta: Delta) -> Iterator[Json]:
        fields = self._chunk_fields(delta, delta.index not in self._begun)
        self._begun.add(delta.index)
        logprobs = self._logprobs(delta.tokens) if delta.tokens else None
        choice = {"index": delta.index, **fields, "logprobs": logprobs, "finish_reason": None}
        yield {**self._chunk_head, "choices": [choice | self._ending(delta.ending) if delta.ending else choice]}

    def last_events(self) -> Iterator[Json]:
        if self.body.stream_options.include_usage:
            yield {**self._chunk_head, "choices": [], "usage": _usage(self.generation)}

    def keep_logprobs(self, index: int, tokens: Sequence[ScoredToken]) -> int:
        size = 0
        for key, items in self._logprobs(tokens).items():
            if items is not None:
                kept = self._lists[index, key]
                kept += (added := ("," if kept else "") + to_json(items)[1:-1]).encode()
                size += len(added)
        return size

    def whole(self, choices: Sequence[WholeChoice]) -> bytes:
        head = {**self._head(self.whole_object), "usage": _usage(self.generation)}
        parts: list[bytes | bytearray] = [_opened(head, "choices")]
        for index, choice in enumerate(choices):
            assert choice.ending is not None
            fields = {"index": index, **self._whole_fields(choice), **self._ending(choice.ending)}
            logprobs = self._kept_logprobs(index) if self.generation.scored else [b"null"]
            parts += [b"," if index else b"[", _opened(fields, "logprobs"), *logprobs, b"}"]
        return b"".join([*parts, b"]}"])

    def _kept_logprobs(self, index: int) -> list[bytes | bytearray]:
        parts: list[bytes | bytearray] = []
        for key, empty in self._logprobs(()).items():
            value = [b"null"] if empty is None else [b"[", self._lists[index, key], b"]"]
            parts += [b"," if parts else b"{", f'"{key}":'.encode(), *value]
        return [*parts, b"}"]

    def _head(self, kind: str) -> Json:
        name = f"{self.id_prefix}-{uuid.uuid4().hex}"
        return {"id": name, "object": kind, "created": int(time.time()), "model": self.generation.model.name}

    def _ending(self, ending: Ending) -> Json:
        return {"finish_reason": ending.reason, "eos_reason": ending.cause, "stop_str": ending.stop_text or None}


class CompletionWriter(_Writer[CompletionBody]):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self._chunk_head["model_name"] = generation.model.name  # TabbyAPI's name for it

    def _chunk_fields(self, delta: Delta, first: bool) -> Json:
        return {"text": delta.text}

    def _whole_fields(self, choice: WholeChoice) -> Json:
        return {"text": choice.text.decode()}

    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json:
        return {
            "tokens": [_spell(token.data) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [None if token.logprob is None else _alternatives(token) for token in tokens],
            "text_offset": [token.offset for token in tokens],
        }


class ChatWriter(_Writer[ChatBody]):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _chunk_fields(self, delta: Delta, first: bool) -> Json:
        if delta.thought:
            fields: Json = {"reasoning_content": delta.thought}
        elif delta.call:
            fields = self._calls([delta.call])
        else:
            fields = {"content": delta.text} if delta.text or first else {}
        return {"delta": {"role": "assistant", **fields} if first else fields}

    def _whole_fields(self, choice: WholeChoice) -> Json:
        text, thought, calls = choice.text.decode(), choice.thought.decode(), choice.calls()
        message = {"role": "assistant", "content": None if calls and not text else text, "refusal": None}
        return {"message": {**message, "reasoning_content": thought or None, **self._calls(calls)}}

    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json:
        content = [{**_entry(token), "top_logprobs": [_entry(other) for other in token.top]} for token in tokens]
        return {"content": content, "refusal": None}

    def _calls(self, pieces: Sequence[CallPiece]) -> Json:
        if self.body.legacy_calls:
            return {"function_call": _call(pieces[0])["function"]} if pieces else {}
        return {"tool_calls": list(map(_call, pieces)) or None}

    def _ending(self, ending: Ending) -> Json:
        legacy = self.body.legacy_calls and ending.reason == "tool_calls"
        return super()._ending(ending) | ({"finish_reason": "function_call"} if legacy else {})


def _usage(generation: Generation) -> Json:
    details = dict(zip(_DRAFT_COUNTS, generation.drafts or (), strict=False))
    return {
        "prompt_tokens": generation.prompt_tokens,
        "completion_tokens": generation.completion_tokens,
        "total_tokens": generation.prompt_tokens + generation.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        **({"completion_tokens_details": details} if details else {}),
        "prompt_time": round(generation.prompt_time, 4),
        "completion_time": round(generation.completion_time, 4),
        "total_time": round(generation.prompt_time + generation.completion_time, 4),
        "prompt_tokens_per_sec": round(generation.prompt_rate, 2),
        "completion_tokens_per_sec": round(generation.completion_rate, 2),
    }


def _spell(data: bytes) -> str:
    """A token's text. Parts of a character are spelt as bytes, so that different tokens never share a key."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _alternatives(token: ScoredToken) -> Json:
    spelt: Json = {}
    for candidate in token.top:
        spelt.setdefault(_spell(candidate.data), candidate.logprob)
    spelt.setdefault(_spell(token.data), token.logprob)
    return spelt


def _entry(token: Candidate | ScoredToken) -> Json:
    return {"token": _spell(token.data), "token_id": token.token, "logprob": token.logprob, "bytes": list(token.data)}


def _call(piece: CallPiece) -> Json:
    if piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.text}}
    function = {"name": piece.name, "arguments": piece.text}
    return {"index": piece.index, "id": new_id("call"), "type": "function", "function": function}


def _opened(fields: Json, key: str) -> bytes:
    """The JSON of an object, as far as the value of one more key."""
    return f'{to_json(fields)[:-1]},"{key}":'.encode()

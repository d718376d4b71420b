"""OpenAI's reply shapes."""

import secrets
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import groupby

from kodkod.chat.deltas import Candidate, Delta, Ending, ScoredToken
from kodkod.chat.tools.calls import CallPiece
from kodkod.server.generation.generation import Generation
from kodkod.server.http.body import Json

_DRAFT_COUNTS = ("accepted_prediction_tokens", "rejected_prediction_tokens")


@dataclass(frozen=True)
class ReplyShape:
    """How text completions and chat completions differ."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    whole_body: Callable[[Sequence[Delta]], Json]
    chunk_body: Callable[[Delta, bool], Json]  # given whether it is the choice's first chunk
    logprobs: Callable[[Sequence[ScoredToken]], Json]
    calls_reason: str = "tool_calls"
    thoughts: bool = True  # whether they are sent


async def chunks(generation: Generation, shape: ReplyShape, include_usage: bool) -> AsyncGenerator[Json, None]:
    shared = head(generation, shape, shape.chunk_object) | ({"usage": None} if include_usage else {})
    if shape.chunk_object == TEXT.chunk_object:
        shared["model_name"] = shared["model"]  # TabbyAPI's name for it
    begun: set[int] = set()
    async with aclosing(generation.deltas()) as deltas:
        async for delta in deltas:
            if delta.thought and not shape.thoughts:
                continue
            body = shape.chunk_body(delta, delta.index not in begun)
            begun.add(delta.index)
            logprobs = shape.logprobs(delta.tokens) if delta.tokens else None
            choice = {"index": delta.index, **body, "logprobs": logprobs, "finish_reason": None}
            if delta.ending:
                choice |= ending(delta.ending, shape)
            yield {**shared, "choices": [choice]}
    if include_usage:
        yield {**shared, "choices": [], "usage": usage(generation)}


def ending(end: Ending, shape: ReplyShape) -> Json:
    reason = shape.calls_reason if end.reason == "tool_calls" else end.reason
    return {"finish_reason": reason, "eos_reason": end.cause, "stop_str": end.stop_text or None}


def head(generation: Generation, shape: ReplyShape, kind: str) -> Json:
    name = f"{shape.id_prefix}-{uuid.uuid4().hex}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": generation.model.name}


def usage(generation: Generation) -> Json:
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
    """Parts of a character are spelt as bytes, so that different tokens never share a key."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _text_logprobs(tokens: Sequence[ScoredToken]) -> Json:
    def alternatives(token: ScoredToken) -> Json:
        spelt: Json = {}
        candidates: list[Candidate | ScoredToken] = [*token.top, token]
        for candidate in candidates:
            spelt.setdefault(_spell(candidate.data), candidate.logprob)
        return spelt

    return {
        "tokens": [_spell(token.data) for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [None if token.logprob is None else alternatives(token) for token in tokens],
        "text_offset": [token.offset for token in tokens],
    }


def _chat_logprobs(tokens: Sequence[ScoredToken]) -> Json:
    def entry(token: Candidate | ScoredToken) -> Json:
        data = token.data
        return {"token": _spell(data), "token_id": token.token, "logprob": token.logprob, "bytes": list(data)}

    content = [{**entry(token), "top_logprobs": [entry(other) for other in token.top]} for token in tokens]
    return {"content": content, "refusal": None}


def _call(piece: CallPiece) -> Json:
    if piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.text}}
    function = {"name": piece.name, "arguments": piece.text}
    return {"index": piece.index, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _chat_delta(delta: Delta, first: bool) -> Json:
    if delta.thought:
        fields: Json = {"reasoning_content": delta.thought}
    elif delta.call:
        fields = {"tool_calls": [_call(delta.call)]}
    else:
        fields = {"content": delta.text} if delta.text or first else {}
    return {"delta": {"role": "assistant", **fields} if first else fields}


def _chat_message(deltas: Sequence[Delta]) -> Json:
    calls: list[Json] = []
    for _, run in groupby((delta.call for delta in deltas if delta.call), lambda piece: piece.index):
        pieces = list(run)
        if pieces[-1].last:  # the text of an unfinished call is in the content
            calls.append(_call(CallPiece(len(calls), "".join(piece.text for piece in pieces), pieces[0].name, True)))
    text = "".join(delta.text for delta in deltas)
    message = {
        "role": "assistant",
        "content": None if calls and not text else text,
        "refusal": None,
        "reasoning_content": "".join(delta.thought for delta in deltas) or None,
        "tool_calls": calls or None,
    }
    return {"message": message}


def _as_function_call(body: Json) -> Json:
    """A choice's message or delta, for a request that sent `functions`."""
    (fields,) = body.values()
    if calls := fields.pop("tool_calls", None):
        fields["function_call"] = calls[0]["function"]
    return body


TEXT = ReplyShape(
    id_prefix="cmpl",
    whole_object="text_completion",
    chunk_object="text_completion",
    whole_body=lambda deltas: {"text": "".join(delta.text for delta in deltas)},
    chunk_body=lambda delta, _: {"text": delta.text},
    logprobs=_text_logprobs,
)
CHAT = ReplyShape(
    id_prefix="chatcmpl",
    whole_object="chat.completion",
    chunk_object="chat.completion.chunk",
    whole_body=_chat_message,
    chunk_body=_chat_delta,
    logprobs=_chat_logprobs,
)
FUNCTION_CHAT = replace(
    CHAT,
    whole_body=lambda deltas: _as_function_call(_chat_message(deltas)),
    chunk_body=lambda delta, first: _as_function_call(_chat_delta(delta, first)),
    calls_reason="function_call",
)

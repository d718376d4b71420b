"""OpenAI's reply shapes. A whole reply is the stream, folded."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from kodkod.server.chat.deltas import Candidate, Delta, ScoredToken
from kodkod.server.generation import Generation

Json = dict[str, Any]


@dataclass(frozen=True)
class Shape:
    """How text completions and chat completions differ."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    whole_text: Callable[[str], Json]
    chunk_text: Callable[[str, bool], Json]  # given the text, and whether it is the choice's first chunk
    logprobs: Callable[[Sequence[ScoredToken]], Json]


async def chunks(generation: Generation, shape: Shape, include_usage: bool) -> AsyncGenerator[Json, None]:
    head = _head(generation, shape, shape.chunk_object) | ({"usage": None} if include_usage else {})
    begun: set[int] = set()
    async with aclosing(generation.deltas()) as deltas:
        async for delta in deltas:
            text = shape.chunk_text(delta.text, delta.index not in begun)
            begun.add(delta.index)
            logprobs = shape.logprobs(delta.tokens) if delta.tokens else None
            choice = {"index": delta.index, **text, "logprobs": logprobs, "finish_reason": delta.finish_reason}
            yield {**head, "choices": [choice]}
    if include_usage:
        yield {**head, "choices": [], "usage": _usage(generation)}


async def collect(generation: Generation) -> list[list[Delta]]:
    choices: list[list[Delta]] = [[] for _ in range(generation.choice_count)]
    async with aclosing(generation.deltas()) as deltas:
        async for delta in deltas:
            choices[delta.index].append(delta)
    return choices


def whole(generation: Generation, shape: Shape, collected: list[list[Delta]]) -> Json:
    choices = []
    for index, deltas in enumerate(collected):
        text = shape.whole_text("".join(delta.text for delta in deltas))
        tokens = [token for delta in deltas for token in delta.tokens]
        logprobs = shape.logprobs(tokens) if generation.scored else None
        choices.append({"index": index, **text, "logprobs": logprobs, "finish_reason": deltas[-1].finish_reason})
    return {**_head(generation, shape, shape.whole_object), "choices": choices, "usage": _usage(generation)}


def _head(generation: Generation, shape: Shape, kind: str) -> Json:
    name = f"{shape.id_prefix}-{uuid.uuid4().hex}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": generation.model.name}


def _usage(generation: Generation) -> Json:
    return {
        "prompt_tokens": generation.prompt_tokens,
        "completion_tokens": generation.completion_tokens,
        "total_tokens": generation.prompt_tokens + generation.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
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
        return {"token": _spell(token.data), "logprob": token.logprob, "bytes": list(token.data)}

    return {"content": [{**entry(token), "top_logprobs": [entry(other) for other in token.top]} for token in tokens]}


def _chat_delta(text: str, first: bool) -> Json:
    if first:
        return {"delta": {"role": "assistant", "content": text}}
    return {"delta": {"content": text} if text else {}}


TEXT = Shape(
    id_prefix="cmpl",
    whole_object="text_completion",
    chunk_object="text_completion",
    whole_text=lambda text: {"text": text},
    chunk_text=lambda text, _: {"text": text},
    logprobs=_text_logprobs,
)
CHAT = Shape(
    id_prefix="chatcmpl",
    whole_object="chat.completion",
    chunk_object="chat.completion.chunk",
    whole_text=lambda text: {"message": {"role": "assistant", "content": text}},
    chunk_text=_chat_delta,
    logprobs=_chat_logprobs,
)

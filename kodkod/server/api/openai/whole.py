"""A reply that is not streamed: the stream, folded as it comes, so that it takes about the memory of its JSON."""

import asyncio
from contextlib import aclosing

from kodkod.chat.deltas import Delta, Ending, ScoredToken
from kodkod.protocol import limits
from kodkod.server.api.openai import replies
from kodkod.server.generation.generation import Generation
from kodkod.server.http.admission import Claim
from kodkod.server.http.body import Json, to_json
from kodkod.server.http.errors import ApiError

_TOKENS_A_TURN = 256  # of a scored prompt, which is one delta
_CALL_PIECE_BYTES = 200  # besides its text


class _Choice:
    def __init__(self, index: int, shape: replies.ReplyShape, scored: bool) -> None:
        self._index, self._shape = index, shape
        self._text, self._thought = bytearray(), bytearray()
        self._calls: list[Delta] = []
        self._ending: Ending | None = None
        self._empty = shape.logprobs(()) if scored else {}
        self._lists = {key: bytearray() for key, value in self._empty.items() if value == []}  # JSON, without brackets

    def add(self, delta: Delta) -> int:
        """All but its tokens. Returns the bytes that it takes."""
        text, thought = delta.text.encode(), delta.thought.encode()
        self._text += text
        self._thought += thought
        self._ending = delta.ending
        if delta.call:
            self._calls.append(delta)
        return len(text) + len(thought) + (len(delta.call.text) + _CALL_PIECE_BYTES if delta.call else 0)

    def score(self, tokens: tuple[ScoredToken, ...]) -> int:
        size, logprobs = 0, self._shape.logprobs(tokens)
        for key, items in self._lists.items():
            added = ("," if items else "") + to_json(logprobs[key])[1:-1]
            items.extend(added.encode())
            size += len(added)
        return size

    def parts(self) -> list[bytes | bytearray]:
        assert self._ending is not None
        written = Delta(self._index, self._text.decode(), thought=self._thought.decode())
        body = self._shape.whole_body([written, *self._calls])
        opening = _opened({"index": self._index, **body, **replies.ending(self._ending, self._shape)}, "logprobs")
        if not self._empty:
            return [opening, b"null}"]
        parts: list[bytes | bytearray] = [opening]
        for key in self._empty:
            value = [b"[", self._lists[key], b"]"] if key in self._lists else [b"null"]
            parts += [b"," if len(parts) > 1 else b"{", f'"{key}":'.encode(), *value]
        return [*parts, b"}}"]


async def whole(generation: Generation, shape: replies.ReplyShape, claim: Claim) -> bytes:
    choices = [_Choice(index, shape, generation.scored) for index in range(generation.choice_count)]
    async with aclosing(generation.deltas()) as deltas:
        async for delta in deltas:
            if delta.thought and not shape.thoughts:
                continue
            choice = choices[delta.index]
            _grow(claim, choice.add(delta))
            for start in range(0, len(delta.tokens), _TOKENS_A_TURN):
                if start:
                    await asyncio.sleep(0)
                _grow(claim, choice.score(delta.tokens[start : start + _TOKENS_A_TURN]))
    fields = {**replies.head(generation, shape, shape.whole_object), "usage": replies.usage(generation)}
    parts: list[bytes | bytearray] = [_opened(fields, "choices")]
    for index, choice in enumerate(choices):
        parts += [b"," if index else b"[", *choice.parts()]
    return b"".join([*parts, b"]}"])


def _grow(claim: Claim, size: int) -> None:
    if claim.amount + size > limits.WHOLE_REPLY:
        message = (
            f"The reply passed {limits.WHOLE_REPLY // limits.MB} MB. Stream it, or lower n, logprobs or max_tokens."
        )
        raise ApiError(400, message, code="reply_too_large")
    claim.resize(claim.amount + size)


def _opened(fields: Json, key: str) -> bytes:
    """An object, as far as the value of a further key."""
    return f'{to_json(fields)[:-1]},"{key}":'.encode()

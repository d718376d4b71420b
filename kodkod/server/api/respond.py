"""Answering a generation request, in any dialect: the queue, the model, and a reply that is streamed or whole."""

import asyncio
import hashlib
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Generic, TypeVar

from fastapi import Request, Response

from kodkod.chat.deltas import Delta, Ending, ScoredToken
from kodkod.chat.tools.format import CallPiece
from kodkod.protocol import limits
from kodkod.server.generation.bodies import ChatBody, GenerationBody
from kodkod.server.generation.chat import count_chat, prepare_chat
from kodkod.server.generation.generation import Generation
from kodkod.server.generation.notices import Notices
from kodkod.server.generation.unsupported import check_pairs
from kodkod.server.hosting.served import ServedModel
from kodkod.server.http.admission import Claim, claims_of
from kodkod.server.http.auth import caller, is_admin
from kodkod.server.http.body import JsonObject, unless_disconnected
from kodkod.server.http.errors import ApiError
from kodkod.server.http.stream import EventStream, StreamHooks
from kodkod.server.services import Services

RequestBody = TypeVar("RequestBody", bound=GenerationBody)

_TOKENS_A_TURN = 256  # between two yields to the event loop, since a scored prompt is one long delta
_CALL_PIECE_BYTES = 200  # besides its text


@dataclass
class WholeChoice:
    """A choice's deltas, folded as they come, so that a whole reply takes about the memory of its JSON."""

    text: bytearray = field(default_factory=bytearray)  # UTF-8
    thought: bytearray = field(default_factory=bytearray)
    pieces: list[CallPiece] = field(default_factory=list)
    ending: Ending | None = None

    def add(self, delta: Delta) -> int:
        """Keep all of a delta but its tokens. Returns the bytes that this takes."""
        text, thought = delta.text.encode(), delta.thought.encode()
        self.text += text
        self.thought += thought
        self.ending = delta.ending
        if delta.call:
            self.pieces.append(delta.call)
        return len(text) + len(thought) + (len(delta.call.text) + _CALL_PIECE_BYTES if delta.call else 0)

    def calls(self) -> list[CallPiece]:
        """Each finished call, in one piece. The text of an unfinished call is in `text`."""
        runs = (list(run) for _, run in groupby(self.pieces, lambda piece: piece.index))
        finished = enumerate(run for run in runs if run[-1].last)
        return [replace(whole_call(run), index=index) for index, run in finished]


def whole_call(pieces: Sequence[CallPiece]) -> CallPiece:
    """The pieces of a finished call, as one."""
    return replace(pieces[0], text="".join(piece.text for piece in pieces), last=True)


class ReplyWriter(ABC, Generic[RequestBody]):
    """Writes the reply to one request, in a dialect."""

    def __init__(self, body: RequestBody, generation: Generation) -> None:
        self.body, self.generation = body, generation

    def first_events(self) -> Iterable[JsonObject]:
        """The events that open a stream, before the prompt has been read."""
        return ()

    def stream_hooks(self) -> StreamHooks:
        return StreamHooks()

    @abstractmethod
    def events(self, delta: Delta) -> Iterable[JsonObject]:
        """The events that a delta adds to a stream."""

    def last_events(self) -> Iterable[JsonObject]:
        """The events that follow a stream's last delta."""
        return ()

    def keep_logprobs(self, index: int, tokens: Sequence[ScoredToken]) -> int:
        """Keep more of a choice's logprobs for `whole`. Returns the bytes that this takes."""
        return 0

    @abstractmethod
    def whole(self, choices: Sequence[WholeChoice]) -> bytes:
        """The JSON of a reply that is not streamed."""


async def respond(
    request: Request,
    services: Services,
    body: RequestBody,
    prepare: Callable[[RequestBody, ServedModel, Notices], Generation],
    make_writer: Callable[[RequestBody, Generation], ReplyWriter[RequestBody]],
) -> Response:
    """Generate the reply to `body`. `prepare` is `prepare_chat` or `prepare_completion`."""
    claims = claims_of(request.scope)
    check_pairs(body)
    body.cache_salt = _cache_salt(request, body)
    with ExitStack() as held:
        claims.places.resize(min(body.choice_count, limits.CHOICES))
        held.callback(claims.places.resize, 0)
        model = await lease(request, services, body.model, held)
        filled = services.presets.fill(body, model.suggested)
        async with services.preparing[prepare]:
            generation = await claims.work(lambda: prepare(filled, model, services.notices))
        if generation.constrained:  # outside the semaphore, so that a slow constraint delays no request without one
            await unless_disconnected(request, generation.try_constraints(services.trials))
        request.state.summary = generation
        writer = make_writer(body, generation)
        if body.stream and not services.settings.disable_request_streaming:
            return EventStream(request, _events(writer), services.settings, held.pop_all().close, writer.stream_hooks())
        try:
            reply = await unless_disconnected(request, _whole(writer, claims.reply))
        except ApiError as error:  # such as a reply that grew too large
            generation.fail(error)
            raise
    return Response(reply, media_type="application/json")


async def count_tokens(request: Request, services: Services, body: ChatBody) -> int:
    """The tokens of a chat's prompt. An idle model stays unloaded, unless the body names another."""
    with ExitStack() as held:
        model = services.host.model
        if model is None or services.catalog.inline(model, body.model, is_admin(request)):
            model = await lease(request, services, body.model, held)
        filled = services.presets.fill(body, model.suggested)
        async with services.preparing[prepare_chat]:
            count = await claims_of(request.scope).work(partial(count_chat, filled, model, services.notices))
    request.state.summary = f"{count} tokens"
    return count


async def lease(request: Request, services: Services, name: str, held: ExitStack) -> ServedModel:
    """The running model that a request's `model` means, for as long as `held` is open."""
    choose = partial(services.catalog.inline, name=name, admin=is_admin(request))
    return await unless_disconnected(request, services.host.lease(choose, held))


def _cache_salt(request: Request, body: GenerationBody) -> str:
    """Whether a prefix is cached shows in `cached_tokens` and in the time taken, so keys must not share any."""
    if not body.cache_prompt:
        return secrets.token_hex(16)
    return hashlib.sha256(caller(request)).hexdigest() + hashlib.sha256(body.cache_salt.encode()).hexdigest()


async def _events(writer: ReplyWriter[RequestBody]) -> AsyncGenerator[JsonObject, None]:
    for event in writer.first_events():
        yield event
    async with aclosing(writer.generation.deltas(writer.body.include_reasoning)) as deltas:
        async for delta in deltas:
            for event in writer.events(delta):
                yield event
    for event in writer.last_events():
        yield event


async def _whole(writer: ReplyWriter[RequestBody], claim: Claim) -> bytes:
    choices = [WholeChoice() for _ in range(writer.generation.choice_count)]
    async with aclosing(writer.generation.deltas(writer.body.include_reasoning)) as deltas:
        async for delta in deltas:
            _grow(claim, choices[delta.index].add(delta))
            for start in range(0, len(delta.tokens), _TOKENS_A_TURN):
                if start:
                    await asyncio.sleep(0)
                _grow(claim, writer.keep_logprobs(delta.index, delta.tokens[start : start + _TOKENS_A_TURN]))
    return writer.whole(choices)


def _grow(claim: Claim, size: int) -> None:
    if claim.amount + size > limits.WHOLE_REPLY:
        advice = "Stream it, or lower n, logprobs or max_tokens."
        raise ApiError(400, f"The reply passed {limits.WHOLE_REPLY // limits.MB} MB. {advice}", code="reply_too_large")
    claim.resize(claim.amount + size)

"""The replies of `/infill`."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from typing_extensions import TypedDict

from kodkod.chat.deltas import Delta, Ending
from kodkod.server.api.infill.request import InfillBody, InfillGeneration
from kodkod.server.api.respond import ReplyWriter, WholeChoice
from kodkod.server.http.body import JsonObject, to_json
from kodkod.server.http.dialect import Dialect

_StopType = Literal["eos", "limit", "word"]
_STOP_TYPES: dict[str | None, _StopType] = {"stop_token": "eos", "stop_string": "word"}


class InfillTimings(TypedDict):
    cache_n: int
    prompt_n: int  # without the cached ones
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float


class InfillPiece(TypedDict):
    content: str
    stop: Literal[False]


class InfillReply(TypedDict):
    content: str
    stop: Literal[True]
    stop_type: _StopType
    stopping_word: str
    model: str
    truncated: bool
    tokens_evaluated: int
    tokens_predicted: int
    tokens_cached: int
    timings: InfillTimings


ChosenFields = dict[str, Any]
"""What `response_fields` leaves of an `InfillReply`."""


class InfillDialect(Dialect):
    stream_end = ""


class InfillWriter(ReplyWriter[InfillBody]):
    generation: InfillGeneration

    def events(self, delta: Delta) -> Iterable[JsonObject]:
        if delta.text:
            yield InfillPiece(content=delta.text, stop=False)
        if delta.ending:
            self._ending = delta.ending

    def last_events(self) -> Iterable[JsonObject]:
        yield self._reply("", self._ending)

    def whole(self, choices: Sequence[WholeChoice]) -> bytes:
        (choice,) = choices
        assert choice.ending is not None
        return to_json(self._reply(choice.text.decode(), choice.ending)).encode()

    def _reply(self, content: str, ending: Ending) -> JsonObject:
        generation, stop_type = self.generation, _STOP_TYPES.get(ending.cause, "limit")
        reply = InfillReply(
            content=content,
            stop=True,
            stop_type=stop_type,
            stopping_word=(ending.stop_text or "") if stop_type == "word" else "",
            model=generation.model.name,
            truncated=generation.truncated,
            tokens_evaluated=generation.prompt_tokens,
            tokens_predicted=generation.completion_tokens,
            tokens_cached=generation.cached_tokens,
            timings=self._timings(),
        )
        flat = {**reply, **{f"timings/{name}": value for name, value in reply["timings"].items()}}
        wanted = self.body.response_fields
        return {name: flat[name] for name in wanted if name in flat} if wanted else reply

    def _timings(self) -> InfillTimings:
        generation = self.generation
        reading, writing = generation.prompt_rate, generation.completion_rate
        return InfillTimings(
            cache_n=generation.cached_tokens,
            prompt_n=generation.prompt_tokens - generation.cached_tokens,
            prompt_ms=1000 * generation.prompt_time,
            prompt_per_token_ms=reading and 1000 / reading,
            prompt_per_second=reading,
            predicted_n=generation.completion_tokens,
            predicted_ms=1000 * generation.completion_time,
            predicted_per_token_ms=writing and 1000 / writing,
            predicted_per_second=writing,
        )

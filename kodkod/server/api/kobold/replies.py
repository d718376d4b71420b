"""KoboldAI's replies, events and errors."""

from collections.abc import Iterable, Sequence
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from kodkod.chat.deltas import Delta, Ending
from kodkod.server.api.kobold.request import KoboldBody
from kodkod.server.api.respond import ReplyWriter, WholeChoice
from kodkod.server.http.body import JsonObject, to_json
from kodkod.server.http.dialect import Dialect, ErrorEvent
from kodkod.server.http.errors import ApiError

_Reason = Literal["stop", "length"]


class KoboldText(TypedDict):
    text: str
    finish_reason: NotRequired[_Reason]


class KoboldResults(TypedDict):
    results: list[KoboldText]


class KoboldToken(TypedDict):
    token: str
    finish_reason: _Reason | None


class KoboldDetail(TypedDict):
    msg: str
    type: str


class KoboldError(ErrorEvent):  # SillyTavern reads `error` where it asked for a stream, and otherwise `detail`
    detail: KoboldDetail


class KoboldDialect(Dialect):
    error_type = error_event_type = KoboldError
    stream_end = ""

    def error(self, error: ApiError) -> JsonObject:
        return self.error_event(error)

    def error_event(self, error: ApiError) -> JsonObject:
        kind = "service_unavailable" if error.status >= 500 or error.status == 429 else "bad_input"
        return {"detail": KoboldDetail(msg=error.message, type=kind), **super().error_event(error)}

    def frame(self, event: JsonObject) -> str:
        return f"event: message\n{super().frame(event)}"


class KoboldWriter(ReplyWriter[KoboldBody]):
    def events(self, delta: Delta) -> Iterable[JsonObject]:
        yield KoboldToken(token=delta.text, finish_reason=_reason(delta.ending) if delta.ending else None)

    def whole(self, choices: Sequence[WholeChoice]) -> bytes:
        results = [KoboldText(text=choice.text.decode(), finish_reason=_reason(choice.ending)) for choice in choices]
        return to_json(KoboldResults(results=results)).encode()


def _reason(ending: Ending | None) -> _Reason:
    return "length" if ending and ending.reason == "length" else "stop"

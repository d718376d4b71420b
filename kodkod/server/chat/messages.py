"""From messages as clients send them to messages as templates expect them."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from kodkod.errors import KodkodError

Message = dict[str, Any]

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", None)


class Arguments(dict[str, Any]):
    """A tool call's arguments: a mapping to templates that loop over them, JSON text to those that print or join."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __add__(self, other: str) -> str:
        return str(self) + other

    def __radd__(self, other: str) -> str:
        return other + str(self)


def plain_messages(messages: Iterable[Mapping[str, Any]]) -> list[Message]:
    """Copies with content as one string, the older function calls as tool calls, and results in the calls' order."""
    plain: list[Message] = []
    for are_results, run in groupby(map(_plain_message, messages), lambda message: message.get("role") == "tool"):
        calls = plain[-1].get("tool_calls") if plain and are_results else None
        turns = list(run)
        plain += _in_call_order(turns, calls) if calls else turns
    return plain


def shorten_ids(messages: Sequence[Message]) -> None:
    """Mistral's templates refuse any id but nine letters and digits. A hash gives the same one in every request."""

    def short(name: object) -> str:
        valid = isinstance(name, str) and len(name) == 9 and name.isascii() and name.isalnum()
        return str(name) if valid else hashlib.sha256(repr(name).encode()).hexdigest()[:9]

    for message in messages:
        if "tool_calls" in message:
            message["tool_calls"] = [{**call, "id": short(call.get("id"))} for call in message["tool_calls"]]
        if message.get("role") == "tool":
            message["tool_call_id"] = short(message.get("tool_call_id"))


def _plain_message(message: Mapping[str, Any]) -> Message:
    plain = {key: value for key, value in message.items() if value is not None}  # templates test for presence
    if plain.get("images") or plain.get("audio"):
        raise _not_text("image" if plain.get("images") else "audio")
    refusal = plain.get("refusal")  # OpenAI's models say so in place of content
    plain["content"] = _text(plain.get("content", refusal if isinstance(refusal, str) else ""))
    if isinstance(plain.get("reasoning"), str):
        plain.setdefault("reasoning_content", plain["reasoning"])
    if plain.get("role") == "function":
        plain["role"] = "tool"
    function, calls = plain.pop("function_call", None), plain.pop("tool_calls", None)
    if calls := calls or (function and [{"type": "function", "function": function}]):
        plain["tool_calls"] = [_plain_call(call) for call in _mappings(calls, "tool_calls must be a list of dicts")]
    return plain


def _text(content: str | Sequence[Mapping[str, Any]]) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in _mappings(content, "content must be a string, or a list of dicts"):
        if part.get("type") not in _TEXT_PARTS or not part.keys().isdisjoint(("image_url", "image")):
            raise _not_text(f"{part.get('type') or 'image'!s:.40}")
        if not isinstance(text := part.get("refusal" if part.get("type") == "refusal" else "text"), str):
            raise KodkodError('A part of a message has no text. Send it as {"type": "text", "text": "Hello"}.')
        texts.append(text)
    return "".join(texts)


def _mappings(items: object, rule: str) -> Sequence[Mapping[str, Any]]:
    """The server has checked this already, but the Python API passes on whatever it is given."""
    if not isinstance(items, Sequence) or not all(isinstance(item, Mapping) for item in items):
        raise KodkodError(f"A message's {rule}.")
    return items


def _not_text(kind: str) -> KodkodError:
    return KodkodError(
        f"A message has a part of type '{kind}', but vision is not supported yet, nor are audio and files. "
        "Remove the attachment, and send only text."
    )


def _plain_call(call: Mapping[str, Any]) -> Mapping[str, Any]:
    function = call.get("function")
    if not isinstance(function, Mapping):
        return call
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            return call  # models do write broken JSON, and clients send it back
    if not isinstance(arguments, Mapping):
        return call
    return {**call, "function": {**function, "arguments": Arguments(arguments)}}


def _in_call_order(results: list[Message], calls: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Most templates leave ids out, so only its position ties a result to its call."""
    places = {str(call["id"]): place for place, call in enumerate(calls) if "id" in call}
    return sorted(results, key=lambda result: places.get(str(result.get("tool_call_id")), len(calls)))

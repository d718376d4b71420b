"""From messages as clients send them to messages as templates expect them."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby, takewhile
from typing import Any

from kodkod.errors import KodkodError
from kodkod.system.surrogates import mended_json

Message = dict[str, Any]

ROLES = frozenset(("system", "developer", "user", "assistant", "tool"))
SYSTEM_ROLES = ("system", "developer")

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", None)
_THOUGHT_PARTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_content", "reasoning_text", "thought")
_THOUGHT_KEYS = ("thinking", "reasoning", "reasoning_content", "thought", "text", "content", "summary")
_LEFT_OUT = "[An attachment was left out here, since this model reads only text.]"


class Arguments(dict[str, Any]):
    """A tool call's arguments: a mapping to templates that loop over them, JSON text to those that print or join."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __add__(self, other: str) -> str:
        return str(self) + other

    def __radd__(self, other: str) -> str:
        return other + str(self)


def plain_messages(
    messages: Iterable[Mapping[str, Any]], warn: Callable[[str], None] = lambda notice: None
) -> list[Message]:
    """Copy messages, with content as one string, `function_call` as a tool call, and results in the calls' order."""
    plain: list[Message] = []
    sent = list(messages)
    question = _question(sent)
    copies = (_plain_message(message, place == question, warn) for place, message in enumerate(sent))
    for are_results, run in groupby(copies, lambda message: message.get("role") == "tool"):
        asking = takewhile(lambda turn: turn.get("role") == "assistant", reversed(plain if are_results else []))
        calls = [call for turn in reversed(list(asking)) for call in turn.get("tool_calls", ())]
        turns = list(run)
        plain += _in_call_order(turns, calls) if calls else turns
    return plain


def shorten_ids(messages: Sequence[Message]) -> None:
    """Hash call ids, in place, to the nine letters and digits that Mistral's templates demand."""

    def short(name: object) -> str:
        valid = isinstance(name, str) and len(name) == 9 and name.isascii() and name.isalnum()
        return str(name) if valid else hashlib.sha256(repr(name).encode()).hexdigest()[:9]

    for message in messages:
        if "tool_calls" in message:
            message["tool_calls"] = [{**call, "id": short(call.get("id"))} for call in message["tool_calls"]]
        if message.get("role") == "tool":
            message["tool_call_id"] = short(message.get("tool_call_id"))


def _question(messages: Sequence[Mapping[str, Any]]) -> int | None:
    """The place of the user's turn that is being answered. Only there can a refused attachment be taken back.

    Agents send any other again with every request. That includes the turn after a result, which may hold its image.
    """
    turns = [(place, role) for place, turn in enumerate(messages) if (role := turn.get("role")) not in SYSTEM_ROLES]
    if turns and turns[-1] == (len(messages) - 1, "assistant"):
        turns.pop()  # it is continued
    roles = [role for _, role in turns[-2:]]
    if not roles or roles[-1] == "assistant" or any(role in ("tool", "function") for role in roles):
        return None
    return turns[-1][0]


def _plain_message(message: Mapping[str, Any], is_question: bool, warn: Callable[[str], None]) -> Message:
    plain = {key: value for key, value in message.items() if value is not None}  # templates test for presence
    if plain.get("role") == "function":
        plain["role"] = "tool"
    refusal = plain.get("refusal")  # OpenAI's models say so in place of content
    content = plain.get("content", refusal if isinstance(refusal, str) else "")
    parts = [{"text": content}] if isinstance(content, str) else content
    attached = [{"type": kind} for key, kind in (("images", "image"), ("audio", "audio")) if plain.pop(key, None)]
    parts = [*_mappings(parts, "content must be a string, or a list of dicts"), *attached]
    for key in ("reasoning", "thinking"):
        if isinstance(plain.get(key), str):
            plain.setdefault("reasoning_content", plain[key])
    if plain.get("role") == "assistant":
        thoughts = [_thought(part) for part in parts if part.get("type") in _THOUGHT_PARTS]
        parts = [part for part in parts if part.get("type") not in _THOUGHT_PARTS]
        if any(thoughts):
            plain["reasoning_content"] = _lines(dict.fromkeys([_thought(plain.get("reasoning_content")), *thoughts]))
    plain["content"] = _lines(_text(part, is_question, warn) for part in parts)
    function, calls = plain.pop("function_call", None), plain.pop("tool_calls", None)
    if calls := calls or (function and [{"type": "function", "function": function}]):
        plain["tool_calls"] = [_plain_call(call) for call in _mappings(calls, "tool_calls must be a list of dicts")]
    if _lacks_content(message, plain.get("role", "user")):
        raise KodkodError('A message has no content. Send it as {"role": "user", "content": "Hello"}.')
    return plain


def _lacks_content(message: Mapping[str, Any], role: object) -> bool:
    """Whether a message's text is missing, or under another key. A model's or a tool's may rightly be null."""
    if role in ("assistant", "tool"):
        return False
    return message.get("content") is None if role == "user" else "content" not in message


def _text(part: Mapping[str, Any], is_question: bool, warn: Callable[[str], None]) -> str:
    if part.get("type") in _THOUGHT_PARTS:
        return _thought(part)
    if part.get("type") not in _TEXT_PARTS or not part.keys().isdisjoint(("image_url", "image")):
        if is_question:
            raise _not_text(f"{part.get('type') or 'image'!s:.40}")
        warn("A result or an earlier turn held an attachment. The model reads only text, and got a note instead.")
        return _LEFT_OUT
    if not isinstance(text := part.get("refusal" if part.get("type") == "refusal" else "text"), str):
        raise KodkodError('A part of a message has no text. Send it as {"type": "text", "text": "Hello"}.')
    return text


def _thought(value: object, depth: int = 3) -> str:
    """The text of a part of thought. Mistral's hold a list of text parts, and a redacted one holds no text."""
    if isinstance(value, Mapping) and depth:
        return next(filter(None, (_thought(value.get(key), depth - 1) for key in _THOUGHT_KEYS)), "")
    if isinstance(value, list) and depth:
        return _lines(_thought(item, depth - 1) for item in value)
    return value if isinstance(value, str) else ""


def _lines(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))


def _mappings(items: object, rule: str) -> Sequence[Mapping[str, Any]]:
    """Check for a list of mappings. The server has done so already, but the Python API has not."""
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
            arguments = json.loads(mended_json(arguments.encode(errors="backslashreplace")).decode())
        except (ValueError, RecursionError):
            return call  # models do write broken JSON, and clients send it back
    if not isinstance(arguments, Mapping):
        return call
    return {**call, "function": {**function, "arguments": Arguments(arguments)}}


def _in_call_order(results: list[Message], calls: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Sort results by their calls. Most templates leave ids out, so only position ties a result to its call."""
    places = {str(call["id"]): place for place, call in enumerate(calls) if "id" in call}
    return sorted(results, key=lambda result: places.get(str(result.get("tool_call_id")), len(calls)))

"""Calls written in JSON. Arguments are checked as they are passed on, so those of a finished call always parse."""

import json
import re
from typing import Any

from kodkod.chat.reader import Mismatch, Reader, Steps, TextSink
from kodkod.chat.tools.format import Calls
from kodkod.errors import KodkodError

_CHARACTERS = re.compile(r'[^"\\\x00-\x1f]*')
_WORD = re.compile(r"[-+.0-9A-Za-z]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_CLOSERS = {"{": "}", "[": "]"}
DEEPEST = 200  # clients' parsers recurse
_LONGEST_NUMBER = 4300  # Python's refuses a longer integer
_NAME = re.compile(r"[^\s<>\[{]*")
_NULLS = ("null", "None")


def call_json(value: object) -> str:
    """JSON for a reply. Half of a surrogate pair, which a model can write as an escape, stays an escape."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()


def for_prompt(value: object) -> str:
    """JSON as a template's tojson writes it. Unlike a reply, a prompt may hold a NaN from a client's arguments."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError as error:
        raise KodkodError("The arguments of a tool call are nested too deeply. Flatten them.") from error


def mended(text: str) -> str:
    """One JSON value, with the repairs that arguments get. Raises `ValueError` if they do not make it one."""
    reader = Reader()
    reader.feed(text)
    reader.end()
    parts: list[str] = []

    def copy() -> Steps[None]:
        parts.append((yield from copy_value(reader, parts.append)))

    try:
        next(copy(), None)  # all of the text is there, so it never waits
    except Mismatch as error:
        raise ValueError from error
    if not reader.exhausted:
        raise ValueError
    return "".join(parts)


def read_name(reader: Reader, calls: Calls) -> Steps[None]:
    """Begin a call at a tool's bare name. Other text is given up at its first character that no name has there."""
    if not (yield from reader.ahead(*calls.names)):
        raise Mismatch
    calls.begin((yield from reader.read(_NAME)))


def read_list(reader: Reader, calls: Calls, *, needs_arguments: bool = False) -> Steps[None]:
    """Read calls in a JSON array."""
    yield from reader.expect("[")
    while True:
        yield from read_call(reader, calls, needs_arguments=needs_arguments)
        yield from reader.space()
        if not (yield from reader.take(",")):
            break
        reader.record()
    yield from reader.allow("]")


def read_call(reader: Reader, calls: Calls, *, needs_arguments: bool = False, outer: bool = True) -> Steps[None]:
    """Read `{"name": ..., "arguments": {...}}` with its keys in any order, alone or as OpenAI's `function`."""
    named, complete, early = False, False, None
    yield from reader.expect("{")
    try:
        while True:
            key = yield from read_string(reader)
            yield from reader.expect(":")
            if key in ("name", "tool_name") and not named:
                calls.begin((yield from read_string(reader)))
                named = True
            elif key in ("arguments", "parameters") and not complete and early is None:
                parts: list[str] = []
                tail = yield from copy_arguments(reader, calls.write if named else parts.append)
                early = "".join(parts) + tail
            elif key == "function" and outer and not named and early is None:
                yield from read_call(reader, calls, needs_arguments=needs_arguments, outer=False)
                named = complete = True
            elif key in ("id", "type", "tool_call_id") or complete:
                yield from copy_value(reader, lambda _: None)
            else:
                raise Mismatch
            if named and early is not None:
                calls.end(early)
                complete, early = True, None
            yield from reader.space()
            if not (yield from reader.take(",")):
                break
        yield from reader.expect("}")
    except Mismatch:
        if complete and (reader.exhausted or (yield from reader.peek()) == "<"):
            return  # only the last brace is missing
        raise
    if not complete:
        if needs_arguments or not named:
            raise Mismatch
        calls.end("{}")


def copy_arguments(reader: Reader, sink: TextSink) -> Steps[str]:
    """Pass on an object, and return its end instead of passing that on."""
    yield from reader.space()
    first = yield from reader.peek()
    if first == "{":
        return (yield from copy_value(reader, sink))
    if (yield from reader.take("null")):
        return "{}"
    try:  # as OpenAI's replies have them: in a string
        arguments: Any = json.loads((yield from read_string(reader)) or "{}")
        if isinstance(arguments, dict):
            return call_json(arguments)
    except (ValueError, RecursionError) as error:
        raise Mismatch from error
    raise Mismatch


def copy_value(reader: Reader, sink: TextSink) -> Steps[str]:
    """Pass on a JSON value but for its end, which is returned. Keys and punctuation wait for a good value to begin."""
    waiting: list[str] = []
    closers: list[str] = []

    def write(text: str) -> None:
        sink("".join([*waiting, text]))
        waiting.clear()

    comma = ""
    while True:
        space = yield from reader.space()
        closing = closers and (yield from reader.peek()) == closers[-1]  # when empty, or after a needless comma
        waiting.append(space if closing else comma + space)
        comma = ""
        if not closing:
            if closers[-1:] == ["}"]:
                yield from _copy_string(reader, waiting.append)
                yield from reader.expect(":")
                waiting.append(":" + (yield from reader.space()))
            if (first := (yield from reader.peek())) in _CLOSERS and len(closers) < DEEPEST:
                closers.append(_CLOSERS[first])
                waiting.append(reader.advance(1))
                continue
            yield from _copy_string(reader, write) if first == '"' else copy_word(reader, write)
        while closers and not comma:
            waiting.append((yield from reader.space()))
            if not (comma := (yield from reader.take(","))):
                yield from reader.expect(closers[-1])
                waiting.append(closers.pop())
        if not closers:
            return "".join(waiting)


def copy_word(reader: Reader, sink: TextSink) -> Steps[None]:
    word = yield from reader.read(_WORD)
    if word in _NULLS or word.lower() in ("true", "false"):
        sink("null" if word in _NULLS else word.lower())
    elif len(word) <= _LONGEST_NUMBER and _NUMBER.fullmatch(word):
        sink(word)
    else:
        raise Mismatch


def _copy_string(reader: Reader, sink: TextSink) -> Steps[None]:
    """Pass on a JSON string, escaping the raw line breaks and lone backslashes that models often write."""
    yield from reader.expect('"')
    sink('"')
    while True:
        yield from reader.copy(_CHARACTERS, sink)
        if not (character := reader.advance(1)):
            raise Mismatch
        if character == '"':
            sink(character)
            return
        if character != "\\":
            sink(json.dumps(character)[1:-1])
        elif (escape := (yield from reader.take(*'"\\/bfnrtu'))) != "u":
            sink("\\" + (escape or "\\"))
        else:
            digits = ""
            while len(digits) < 4 and (digit := (yield from reader.take(*"0123456789abcdefABCDEF"))):
                digits += digit
            sink(("\\u" if len(digits) == 4 else "\\\\u") + digits)


def read_string(reader: Reader) -> Steps[str]:
    parts: list[str] = []
    yield from _copy_string(reader, parts.append)
    text: str = json.loads("".join(parts))
    return text

"""Gemma 4. Arguments are like JSON, but keys are bare, and a string lies between two tokens, with no escapes.

<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:3}<tool_call|>

The model often drops a string's first token or a comma, and drifts into Python's notation. That is mended where it has
only one reading.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from kodkod.chat import framing
from kodkod.chat.reader import Mismatch, Reader, Steps, TextSink
from kodkod.chat.tools.format import Calls, ToolFormat
from kodkod.chat.tools.gemma_values import QUOTE, ValueRules, written
from kodkod.chat.tools.json_calls import DEEPEST, call_json, copy_value, mended, read_string
from kodkod.chat.tools.lark import ANY_TEXT, Rules, literal, series
from kodkod.chat.tools.schema import Tool
from kodkod.chat.tools.values import PYTHON_FAULTS, parsed

_OPENER, _CLOSER = "<|tool_call>", "<tool_call|>"
_NAME = re.compile(r"[^{(<\n]*")
_KEY, _KEYWORD = re.compile(r"[^:{}<\n]*"), re.compile(r"[^=:{}<\n]*")
_SCALAR = re.compile(r"[^,}\])<]*")
_UNESCAPED = re.compile(r"[^'\\]*")
_NEXT_VALUE = re.compile(r",\s*[\w-]+[:=]|[:=,\[]\s*\Z")  # in text that is more than one value
_CLOSERS = {"{": "}", "[": "]"}


def _read(reader: Reader, calls: Calls) -> Steps[None]:
    gap = yield from reader.space()
    yield from reader.expect("call:")
    spelled = yield from reader.read(_NAME)
    name = spelled.strip()
    tool = calls.begin(name if name in calls.names else name.rpartition(":")[2])
    bracket = reader.advance(1)
    # The grammar of a strict tool knows its calls only by their usual beginning.
    if bracket not in ("{", "(") or (tool.strict and gap + spelled + bracket != tool.name + "{"):
        raise Mismatch
    calls.end((yield from _copy_object(reader, calls.write, tool, "}" if bracket == "{" else ")")))
    yield from reader.allow(_CLOSER)


def _copy_object(reader: Reader, sink: TextSink, tool: Tool, closer: str) -> Steps[str]:
    """Pass on the arguments as JSON, but for their end, which is returned. Punctuation waits for a value to begin."""
    waiting, closers = ["{"], [closer]

    def write(text: str) -> None:
        sink("".join([*waiting, text]))
        waiting.clear()

    comma = ""
    while True:
        yield from reader.space()
        if (yield from reader.peek()) != closers[-1]:
            waiting.append(", " if comma else "")
            if closers[-1] != "]":
                waiting.append(f"{call_json((yield from _read_key(reader, tool)))}: ")
            if (first := (yield from reader.peek())) in _CLOSERS:
                if len(closers) == DEEPEST:
                    raise Mismatch
                closers.append(_CLOSERS[first])
                waiting.append(reader.advance(1))
                comma = ""
                continue
            if (yield from reader.take(QUOTE)):
                write('"')
                yield from _copy_text(reader, lambda text: write(call_json(text)[1:-1]))
                write('"')
                if len(closers) == 1 and (yield from reader.ahead(*(f"{key}:" for key in tool.argument_names))):
                    comma = ","
                    continue
            elif first == '"':
                yield from copy_value(reader, write)
            else:
                write((yield from _read_python_string(reader) if first == "'" else _read_bare(reader)))
        comma = ""
        while closers and not comma:
            yield from reader.space()
            if not (comma := (yield from reader.take(","))):
                yield from reader.expect(closers[-1])
                waiting.append(closers.pop().replace(")", "}"))
        if not closers:
            return "".join(waiting)


def _copy_text(reader: Reader, sink: TextSink) -> Steps[None]:
    yield from reader.copy_until((QUOTE,), sink)
    if not (yield from reader.take(QUOTE)):
        raise Mismatch


def _read_python_string(reader: Reader) -> Steps[str]:
    parts = [reader.advance(1)]
    while True:
        yield from reader.copy(_UNESCAPED, parts.append)
        parts.append(reader.advance(1))
        if parts[-1] != "\\":
            break
        yield from reader.peek()
        parts.append(reader.advance(1))
    with suppress(*PYTHON_FAULTS):
        return call_json(parsed("".join(parts), python=True))
    raise Mismatch


def _read_bare(reader: Reader) -> Steps[str]:
    """The JSON for a number or a word, or else for a string that has only its closing token."""
    parts = [(yield from reader.read(_SCALAR))]
    if not (yield from reader.ahead(QUOTE)):
        with suppress(ValueError):
            return mended(parts[0].rstrip())
    yield from reader.copy_until((QUOTE, _CLOSER), parts.append)
    if _NEXT_VALUE.search(text := "".join(parts)) or not (yield from reader.take(QUOTE)):
        raise Mismatch
    return call_json(text)


def _read_key(reader: Reader, tool: Tool) -> Steps[str]:
    """Read a key and its colon, or the `=` after a declared one. The model quotes some keys, in any of three ways."""
    parts: list[str] = []
    if (yield from reader.take(QUOTE)):
        yield from _copy_text(reader, parts.append)
    elif (yield from reader.peek()) == '"':
        parts.append((yield from read_string(reader)))
    else:
        key = yield from reader.read(_KEYWORD)
        if tool.declares(key.strip()) and (yield from reader.take("=")):
            yield from reader.space()
            return key.strip()
        key = (key + (yield from reader.read(_KEY))).strip()
        parts.append(key[1:-1] if len(key) > 1 and key[0] == key[-1] == "'" else key)
    yield from reader.expect(":")
    yield from reader.space()
    return "".join(parts)


def _write(name: str, arguments: Mapping[str, Any]) -> str:
    return f"{_OPENER}call:{name}{written(arguments)}{_CLOSER}"


def _rules(tools: Sequence[Tool], several: bool) -> list[str]:
    rules = Rules()
    choices = [f"{literal(tool.name + '{')} {ValueRules(tool, rules).arguments()}" for tool in tools]
    return [
        "calls: " + series("block", "", several),
        f'block: "{_OPENER}" "call:" ({" | ".join(choices)}) "{_CLOSER}"',
        *rules.lines,
    ]


def _held(tools: Sequence[Tool]) -> list[str]:
    rules, choices = Rules(), []
    for tool in tools:
        lead = rules.add("lead", f'{ANY_TEXT} "{_OPENER}call:" {literal(tool.name + "{")}', "[lazy]")
        choices.append(f"{lead} {ValueRules(tool, rules).arguments()}")
    return [f"held: {' | '.join(choices)}", *rules.lines]


GEMMA4 = ToolFormat(
    "gemma4",
    (_OPENER, _CLOSER),
    (_OPENER,),
    _read,
    _write,
    _rules,
    _held,
    interrupts=True,
    optional=(QUOTE,),
    ends=("<|tool_response>",),
    framing=framing.GEMMA,
)

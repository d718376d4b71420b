"""Gemma 4. Arguments are like JSON, but keys are bare, and a string lies between two tokens, with no escapes.

<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:3}<tool_call|>
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from kodkod.chat import framing
from kodkod.chat.reader import Mismatch, Reader, Steps, TextSink
from kodkod.chat.tools.format import Calls, ToolFormat
from kodkod.chat.tools.gemma_values import QUOTE, ValueRules, written
from kodkod.chat.tools.json_calls import DEEPEST, call_json, copy_value, read_string
from kodkod.chat.tools.lark import ANY_TEXT, Rules, literal, series
from kodkod.chat.tools.schema import Tool

_OPENER, _CLOSER = "<|tool_call>", "<tool_call|>"
_NAME = re.compile(r"[^{<\n]*")
_KEY = re.compile(r"[^:{}<\n]*")
_CLOSERS = {"{": "}", "[": "]"}


def _read(reader: Reader, calls: Calls) -> Steps[None]:
    yield from reader.expect("call:")
    calls.begin((yield from reader.read(_NAME)).strip())
    if (yield from reader.peek()) != "{":
        raise Mismatch
    calls.end((yield from _copy_object(reader, calls.write)))
    yield from reader.allow(_CLOSER)


def _copy_object(reader: Reader, sink: TextSink) -> Steps[str]:
    """Pass on the arguments as JSON, but for their end, which is returned. Punctuation waits for a value to begin."""
    waiting: list[str] = []
    closers: list[str] = []

    def write(text: str) -> None:
        sink("".join([*waiting, text]))
        waiting.clear()

    comma = ""
    while True:
        yield from reader.space()
        if not closers or (yield from reader.peek()) != closers[-1]:
            waiting.append(", " if comma else "")
            if closers[-1:] == ["}"]:
                waiting.append(f"{call_json((yield from _read_key(reader)))}: ")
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
            else:
                yield from copy_value(reader, write)
        comma = ""
        while closers and not comma:
            yield from reader.space()
            if not (comma := (yield from reader.take(","))):
                yield from reader.expect(closers[-1])
                waiting.append(closers.pop())
        if not closers:
            return "".join(waiting)


def _copy_text(reader: Reader, sink: TextSink) -> Steps[None]:
    yield from reader.copy_until((QUOTE,), sink)
    if not (yield from reader.take(QUOTE)):
        raise Mismatch


def _read_key(reader: Reader) -> Steps[str]:
    """Read a key and its colon. The model quotes some keys, in any of three ways."""
    parts: list[str] = []
    if (yield from reader.take(QUOTE)):
        yield from _copy_text(reader, parts.append)
    elif (yield from reader.peek()) == '"':
        parts.append((yield from read_string(reader)))
    else:
        key = (yield from reader.read(_KEY)).strip()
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
    optional=(QUOTE,),
    ends=("<|tool_response>",),
    framing=framing.GEMMA,
)

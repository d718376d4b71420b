"""GLM-4-0414 and GLM-Z1. A call is a turn of the assistant's, so it opens the answer or follows `<|assistant|>`.

weather
{"city": "Oslo"}
"""

from collections.abc import Mapping, Sequence
from typing import Any

from kodkod.chat.reader import Mismatch, Reader, Steps
from kodkod.chat.tools.format import Calls, ToolFormat
from kodkod.chat.tools.json_calls import copy_arguments, for_prompt, read_name
from kodkod.chat.tools.lark import ANY_TEXT, json_call_rules, json_held_rules, literal, series
from kodkod.chat.tools.schema import Tool

_OPENER = "<|assistant|>"


def _read(reader: Reader, calls: Calls) -> Steps[None]:
    yield from reader.space()
    while True:
        yield from read_name(reader, calls)
        if "\n" not in (yield from reader.space()) or (yield from reader.peek()) != "{":
            raise Mismatch
        calls.end((yield from copy_arguments(reader, calls.write)))
        yield from reader.space()
        if not (yield from reader.ahead(*(f"{name}\n" for name in calls.names))):
            return
        reader.record()


def _write(name: str, arguments: Mapping[str, Any]) -> str:
    return f"{name}\n{for_prompt(arguments)}"


def _rules(tools: Sequence[Tool], several: bool) -> list[str]:
    return ["calls: " + series("call", _OPENER, several), *json_call_rules(tools, lambda name: literal(f"{name}\n"))]


def _held(tools: Sequence[Tool]) -> list[str]:
    return json_held_rules(tools, lambda name: rf'({ANY_TEXT} "{_OPENER}")? /\s*/ {literal(name)} "\n"')


GLM4 = ToolFormat("glm4", (_OPENER, "observation", "metadata"), (_OPENER,), _read, _write, _rules, _held, bare=True)

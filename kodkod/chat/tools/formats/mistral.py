"""Mistral, before and since Small 3.2. Either form is read under either name.

[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}}]

[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}
"""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from kodkod.chat.reader import Reader, Steps
from kodkod.chat.tools.format import Calls, ToolFormat
from kodkod.chat.tools.json_calls import copy_arguments, for_prompt, read_list
from kodkod.chat.tools.lark import (
    ANY_TEXT,
    json_call_rules,
    json_held_rules,
    literal,
    named_object,
    named_object_held,
    series,
)
from kodkod.chat.tools.schema import Tool

_OPENER = "[TOOL_CALLS]"
_OPTIONAL = ("[CALL_ID]", "[ARGS]")
_CALL_ID = '"[CALL_ID]" /[a-zA-Z0-9]{9}/'  # as in Small 3.2's template
_NAME = re.compile(r"[^\[{\n]*")


def _read(reader: Reader, calls: Calls) -> Steps[None]:
    yield from reader.space()
    if not (yield from reader.ahead(_OPENER)) and (yield from reader.peek()) == "[":
        yield from read_list(reader, calls)
        return
    calls.begin((yield from reader.read(_NAME)).strip())
    if (yield from reader.take("[CALL_ID]")):
        yield from reader.read(_NAME)
    yield from reader.take("[ARGS]")
    calls.end((yield from copy_arguments(reader, calls.write)))


def _write(name: str, arguments: Mapping[str, Any]) -> str:
    return f"{_OPENER}{name}[ARGS]{for_prompt(arguments)}"


def _write_old(name: str, arguments: Mapping[str, Any]) -> str:
    return _OPENER + for_prompt([{"name": name, "arguments": arguments}])


def _rules(tools: Sequence[Tool], several: bool) -> list[str]:
    calls = "calls: " + series(f'"{_OPENER}" call', "", several)
    return [calls, *json_call_rules(tools, lambda name: f'{literal(name)} ({_CALL_ID})? "[ARGS]"')]


def _rules_old(tools: Sequence[Tool], several: bool) -> list[str]:
    calls = f'calls: "{_OPENER}" " "? "[" {series("item", ", ", several)} "]"'
    return [calls, 'item: call "}"', *json_call_rules(tools, named_object("arguments"))]


def _held(tools: Sequence[Tool]) -> list[str]:
    return json_held_rules(tools, lambda name: f'{ANY_TEXT} "{_OPENER}" {literal(name)} ({_CALL_ID})? "[ARGS]"')


_held_old = partial(named_object_held, "arguments")
MISTRAL = ToolFormat("mistral", (_OPENER, "[ARGS]"), (_OPENER,), _read, _write, _rules, _held, optional=_OPTIONAL)
MISTRAL_OLD = ToolFormat(
    "mistral_old", (_OPENER,), (_OPENER,), _read, _write_old, _rules_old, _held_old, optional=_OPTIONAL
)

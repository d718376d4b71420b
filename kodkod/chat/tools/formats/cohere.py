"""Cohere's Command R7B and A, and the earlier Command R.

<|START_ACTION|>[
    {"tool_call_id": "0", "tool_name": "weather", "parameters": {"city": "Oslo"}}
]<|END_ACTION|>

Action: ```json
[
    {"tool_name": "weather", "parameters": {"city": "Oslo"}}
]```
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

from kodkod.chat.reader import Reader, Steps
from kodkod.chat.tools.format import Calls, ToolFormat
from kodkod.chat.tools.json_calls import for_prompt, read_list
from kodkod.chat.tools.lark import json_call_rules, literal, named_object_held
from kodkod.chat.tools.schema import Tool

_START, _END = "<|START_ACTION|>", "<|END_ACTION|>"
_ACTION, _FENCE = "Action:", "```"
_SPACE = r"SPACE: /[ \n]{1,12}/"


def _read(reader: Reader, calls: Calls) -> Steps[None]:
    yield from read_list(reader, calls)
    yield from reader.allow(_END)


def _read_fenced(reader: Reader, calls: Calls) -> Steps[None]:
    yield from reader.space()
    fence = yield from reader.take(_FENCE)
    yield from reader.take("json")
    yield from read_list(reader, calls)
    yield from reader.allow(fence)


def _write(name: str, arguments: Mapping[str, Any]) -> str:
    return f"{_START}[\n    {for_prompt({'tool_call_id': '0', 'tool_name': name, 'parameters': arguments})}\n]{_END}"


def _write_fenced(name: str, arguments: Mapping[str, Any]) -> str:
    return f"{_ACTION} {_FENCE}json\n[\n    {for_prompt({'tool_name': name, 'parameters': arguments})}\n]{_FENCE}"


def _list_rules(before: str, item: str, after: str, tools: Sequence[Tool], several: bool) -> list[str]:
    more = '("," SPACE item)*' if several else ""
    head = '"tool_name": {}, "parameters": '.format
    return [
        f'calls: {before} "[" SPACE item {more} SPACE "]" {after}',
        f"item: {item}",
        _SPACE,
        *json_call_rules(tools, lambda name: literal(head(literal(name)))),
    ]


_NUMBERED = r'"{\"tool_call_id\": \"" /[0-9]{1,4}/ "\", " call "}"'
_rules = partial(_list_rules, f'"{_START}"', _NUMBERED, f'"{_END}"')
_fenced_rules = partial(
    _list_rules, f'"{_ACTION}" SPACE "{_FENCE}json\\n"', '"{" SPACE? call SPACE? "}"', f'"{_FENCE}"'
)
_held = partial(named_object_held, "parameters", name_key="tool_name")
COHERE = ToolFormat("cohere", (_START,), (_START,), _read, _write, _rules, _held, interrupts=True)
_REFUSALS = tuple(
    f'{_ACTION}{gap}{_FENCE}json\n[\n    {{{indent}"tool_name": "directly{dash}answer"'
    for gap, indent, dash in product(" \n", ("", "\n        "), "-_")
)
COMMAND_R = ToolFormat(
    "command_r",
    (_ACTION, '"tool_name"'),
    (_ACTION,),
    _read_fenced,
    _write_fenced,
    _fenced_rules,
    _held,
    refusals=_REFUSALS,
)

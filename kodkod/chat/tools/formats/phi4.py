"""Phi-4-mini.

<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]<|/tool_call|>
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from kodkod.chat.reader import Reader, Steps
from kodkod.chat.tools.format import Calls, ToolFormat
from kodkod.chat.tools.json_calls import for_prompt, read_call, read_list
from kodkod.chat.tools.lark import json_call_rules, named_object, named_object_held, series
from kodkod.chat.tools.schema import Tool

_OPENER, _CLOSER = "<|tool_call|>", "<|/tool_call|>"


def _read(reader: Reader, calls: Calls) -> Steps[None]:
    yield from reader.space()
    yield from (read_list if (yield from reader.peek()) == "[" else read_call)(reader, calls)
    yield from reader.allow(_CLOSER)


def _write(name: str, arguments: Mapping[str, Any]) -> str:
    return _OPENER + for_prompt([{"name": name, "arguments": arguments}]) + _CLOSER


def _rules(tools: Sequence[Tool], several: bool) -> list[str]:
    calls = f'calls: "{_OPENER}" "[" {series("item", ", ", several)} "]" "{_CLOSER}"'
    return [calls, 'item: call "}"', *json_call_rules(tools, named_object("arguments"))]


_held = partial(named_object_held, "arguments")
PHI4 = ToolFormat("phi4_mini", ("<|tool|>", "<|/tool|>"), (_OPENER,), _read, _write, _rules, _held)

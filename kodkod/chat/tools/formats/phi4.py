"""Phi-4-mini.

<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]<|/tool_call|>
"""

from collections.abc import Mapping, Sequence
from typing import Any

from kodkod.chat.reader import Reader, Steps
from kodkod.chat.tools.calls import Calls
from kodkod.chat.tools.format import Format
from kodkod.chat.tools.json_calls import for_prompt, read_call, read_list
from kodkod.chat.tools.lark import after_named_object, json_call_rules, json_held_rules, named_object, series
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


def _held(tools: Sequence[Tool]) -> list[str]:
    return json_held_rules(tools, after_named_object("arguments"))


PHI4 = Format("phi4_mini", ("<|tool|>", "<|/tool|>"), (_OPENER,), _read, _write, _rules, _held)

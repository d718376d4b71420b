"""Hermes, Qwen2.5, Qwen3 and many fine-tunes.

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from kodkod.chat.reader import Reader, Steps
from kodkod.chat.tools.format import Calls, ToolFormat
from kodkod.chat.tools.json_calls import for_prompt, read_call
from kodkod.chat.tools.lark import json_call_rules, named_object, named_object_held, series
from kodkod.chat.tools.schema import Tool


def _read(reader: Reader, calls: Calls) -> Steps[None]:
    yield from read_call(reader, calls)
    yield from reader.allow("}")  # a common slip
    yield from reader.allow("</tool_call>")


def _write(name: str, arguments: Mapping[str, Any]) -> str:
    return f"<tool_call>\n{for_prompt({'name': name, 'arguments': arguments})}\n</tool_call>"


def _rules(tools: Sequence[Tool], several: bool) -> list[str]:
    return [
        "calls: " + series("block", "\n", several),
        r'block: "<tool_call>" "\n" call "}\n" "</tool_call>"',
        *json_call_rules(tools, named_object("arguments")),
    ]


_held = partial(named_object_held, "arguments")
HERMES = ToolFormat("hermes", ("<tool_call>",), ("<tool_call>",), _read, _write, _rules, _held)

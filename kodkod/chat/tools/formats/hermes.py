"""Hermes, Qwen2.5, Qwen3 and many fine-tunes.

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

from collections.abc import Mapping, Sequence
from typing import Any

from kodkod.chat.reader import Reader, Steps
from kodkod.chat.tools.calls import Calls
from kodkod.chat.tools.format import Format
from kodkod.chat.tools.json_calls import for_prompt, read_call
from kodkod.chat.tools.lark import after_named_object, json_call_rules, json_held_rules, named_object, series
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


def _held(tools: Sequence[Tool]) -> list[str]:
    return json_held_rules(tools, after_named_object("arguments"))


HERMES = Format("hermes", ("<tool_call>",), ("<tool_call>",), _read, _write, _rules, _held)

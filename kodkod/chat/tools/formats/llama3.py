"""Llama 3.1 to 3.3. The call is the whole answer, or follows `<|python_tag|>`. Several are joined by semicolons.

{"name": "weather", "parameters": {"city": "Oslo"}}
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from kodkod.chat.reader import Reader, Steps
from kodkod.chat.tools.format import Calls, ToolFormat
from kodkod.chat.tools.json_calls import for_prompt, read_call
from kodkod.chat.tools.lark import json_call_rules, named_object, named_object_held
from kodkod.chat.tools.schema import Tool


def _read(reader: Reader, calls: Calls) -> Steps[None]:
    while True:
        yield from read_call(reader, calls, needs_arguments=True)  # or any answer with a name in it might pass
        yield from reader.allow(";")
        yield from reader.space()
        if (yield from reader.peek()) != "{":
            return
        reader.record()


def _write(name: str, arguments: Mapping[str, Any]) -> str:
    return for_prompt({"name": name, "parameters": arguments})


def _rules(tools: Sequence[Tool], several: bool) -> list[str]:
    return ['calls: call "}"', *json_call_rules(tools, named_object("parameters"))]


_held = partial(named_object_held, "parameters")
LLAMA3 = ToolFormat(
    "llama3_json",
    ("<|start_header_id|>", '"parameters": '),
    ("<|python_tag|>",),
    _read,
    _write,
    _rules,
    _held,
    bare=True,
    single=True,
)

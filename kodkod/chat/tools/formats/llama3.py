"""Llama 3.1 to 3.3. The call is the whole answer, or follows `<|python_tag|>`. Several are joined by semicolons.

{"name": "weather", "parameters": {"city": "Oslo"}}
"""

from collections.abc import Mapping, Sequence
from typing import Any

from kodkod.chat.reader import Reader, Steps
from kodkod.chat.tools.calls import Calls
from kodkod.chat.tools.format import Format
from kodkod.chat.tools.json_calls import for_prompt, read_call
from kodkod.chat.tools.lark import after_named_object, json_call_rules, json_held_rules, named_object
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


def _held(tools: Sequence[Tool]) -> list[str]:
    return json_held_rules(tools, after_named_object("parameters"))


LLAMA3 = Format(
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

"""Calls in a JSON array between two tags: Phi-4-mini's, Nemotron Nano 2's and Llama-Nemotron's, and Apertus's.

<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]<|/tool_call|>
<TOOLCALL>[{"name": "weather", "arguments": {"city": "Oslo"}}]</TOOLCALL>
<|tools_prefix|>[{"weather": {"city": "Oslo"}}]<|tools_suffix|>

HyperCLOVA X's array is a message of its own:

 -> tool/function_call
[{"name": "weather", "arguments": {"city": "Oslo"}}]
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kodkod.chat import framing
from kodkod.chat.reader import Reader, Steps
from kodkod.chat.tools.format import Calls, ToolFormat
from kodkod.chat.tools.json_calls import copy_arguments, for_prompt, read_call, read_list, read_string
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

_PREFIX, _SUFFIX = "<|tools_prefix|>", "<|tools_suffix|>"


def _named_objects(name: str, signs: tuple[str, ...], opener: str, closer: str, lead: str = "") -> ToolFormat:
    """`lead` is Lark for what may precede the opener."""

    def read(reader: Reader, calls: Calls) -> Steps[None]:
        yield from reader.space()
        yield from (read_list if (yield from reader.peek()) == "[" else read_call)(reader, calls)
        yield from reader.allow(closer)

    def write(name: str, arguments: Mapping[str, Any]) -> str:
        return opener + for_prompt([{"name": name, "arguments": arguments}]) + closer

    def rules(tools: Sequence[Tool], several: bool) -> list[str]:
        calls = f'calls: {lead} {literal(opener)} "[" {series("item", ", ", several)} "]" {literal(closer)}'
        return [calls, 'item: call "}"', *json_call_rules(tools, named_object("arguments"))]

    return ToolFormat(name, signs, (opener.strip(),), read, write, rules, partial(named_object_held, "arguments"))


def _read_apertus(reader: Reader, calls: Calls) -> Steps[None]:
    yield from reader.expect("[")
    while True:
        yield from reader.expect("{")
        calls.begin((yield from read_string(reader)))
        yield from reader.expect(":")
        calls.end((yield from copy_arguments(reader, calls.write)))
        yield from reader.allow("}")
        yield from reader.space()
        if not (yield from reader.take(",")):
            break
        reader.record()
    yield from reader.allow("]")
    yield from reader.allow(_SUFFIX)


def _write_apertus(name: str, arguments: Mapping[str, Any]) -> str:
    return _PREFIX + for_prompt([{name: arguments}]) + _SUFFIX


def _apertus_rules(tools: Sequence[Tool], several: bool) -> list[str]:
    calls = f'calls: "{_PREFIX}" "[" {series("item", ", ", several)} "]" "{_SUFFIX}"?'
    return [calls, 'item: call "}"', *json_call_rules(tools, lambda name: literal(f"{{{literal(name)}: "))]


def _apertus_held(tools: Sequence[Tool]) -> list[str]:
    before = rf'({ANY_TEXT} "{_PREFIX}[" | /\}},\s*/) ({ANY_TEXT} /\}}\}},\s*/)?'
    return json_held_rules(tools, lambda name: f"{before} {literal(f'{{{literal(name)}:')}")


PHI4 = _named_objects("phi4_mini", ("<|tool|>", "<|/tool|>"), "<|tool_call|>", "<|/tool_call|>")
NEMOTRON = _named_objects("nemotron", ("<TOOLCALL>",), "<TOOLCALL>", "</TOOLCALL>")
HYPERCLOVAX = replace(
    _named_objects("hyperclovax", ("assistant -> tool/function_call",), "-> tool/function_call\n", "", lead='" "?'),
    ends=("<|stop|>",),
    framing=framing.CLOVA,
)
APERTUS = ToolFormat(
    "apertus", (_PREFIX,), (_PREFIX,), _read_apertus, _write_apertus, _apertus_rules, _apertus_held, ends=(_SUFFIX,)
)

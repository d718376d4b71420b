"""Muse Glimmer. Each call is a message to its tool, and values have no padding.

 to=weather<|message|><atem:function_calls>
<atem:invoke name="weather">
<atem:parameter name="city">Oslo</atem:parameter>
</atem:invoke>
</atem:function_calls>
"""

from collections.abc import Mapping, Sequence
from typing import Any

from kodkod.chat import framing
from kodkod.chat.reader import Mismatch, Reader, Steps
from kodkod.chat.tools.format import Calls, ToolFormat
from kodkod.chat.tools.lark import literal, series, xml_call_rules, xml_held_rules
from kodkod.chat.tools.schema import Tool
from kodkod.chat.tools.tags import Tags
from kodkod.chat.tools.xml_calls import NAME, read_arguments

_OPENERS = _BLOCK, _INVOKE = "<atem:function_calls>", '<atem:invoke name="'
_ENDS = ("</atem:invoke>", "</atem:function_calls>")
_TAGS = Tags('<atem:parameter name="', '">', "", "</atem:parameter>", _ENDS, _OPENERS)
_CLOSING = "\n".join(_ENDS)


def _read(reader: Reader, calls: Calls) -> Steps[None]:
    yield from reader.space()
    yield from reader.take(_INVOKE)
    name = yield from reader.read(NAME)
    if not (yield from reader.take(">")):
        raise Mismatch
    name = name.removesuffix('"')
    if name not in calls.names and name == framing.doubled(half := name[: len(name) // 2]):
        name = half
    yield from read_arguments(reader, calls, name, _TAGS)
    for end in _ENDS:
        yield from reader.allow(end)


def _write(name: str, arguments: Mapping[str, Any]) -> str:
    return f'{_BLOCK}\n{_INVOKE}{name}">\n{_TAGS.write(arguments)}{_CLOSING}'


def _name(name: str) -> str:
    return literal(f'{name}">\n')


def _head(name: str) -> str:
    opening = literal(f"{_BLOCK}\n{_INVOKE}")
    return f'({literal(f" to={name}")} "<|message|>")? {opening} {_name(name)}'


def _rules(tools: Sequence[Tool], several: bool) -> list[str]:
    return [
        "calls: " + series("block", framing.MUSE.tags.end, several),
        f"block: call {literal(_CLOSING)}",
        *xml_call_rules(tools, _head, _TAGS, r'"\n"'),
    ]


def _held(tools: Sequence[Tool]) -> list[str]:
    twins = [Tool(framing.doubled(tool.name), tool.function) for tool in tools]
    calls = xml_call_rules(tools, lambda name: f"({_name(name)} | {_name(framing.doubled(name))})", _TAGS, r'"\n"')
    return [*xml_held_rules([*tools, *twins], _INVOKE, _ENDS[0], '"'), *calls]


MUSE = ToolFormat(
    "muse_glimmer", (_BLOCK, "<atem:invoke"), _OPENERS, _read, _write, _rules, _held, framing=framing.MUSE
)

"""GLM 4.5 and later. Since 4.7 there are no line breaks between the tags.

<tool_call>weather
<arg_key>city</arg_key>
<arg_value>Oslo</arg_value>
</tool_call>
"""

from collections.abc import Mapping, Sequence
from typing import Any

from kodkod.chat.reader import Reader, Steps
from kodkod.chat.tools.format import Calls, ToolFormat
from kodkod.chat.tools.lark import literal, xml_call_rules, xml_held_rules
from kodkod.chat.tools.schema import Tool
from kodkod.chat.tools.tags import Tags
from kodkod.chat.tools.xml_calls import NAME, read_arguments

_TAGS = Tags("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", ends=("</tool_call>",), openers=("<tool_call>",))
_GAP = r'"\n"?'


def _read(reader: Reader, calls: Calls) -> Steps[None]:
    yield from reader.space()
    yield from read_arguments(reader, calls, (yield from reader.read(NAME)), _TAGS)
    yield from reader.allow("</tool_call>")


def _write(name: str, arguments: Mapping[str, Any]) -> str:
    return f"<tool_call>{name}\n{_TAGS.write(arguments)}</tool_call>"


def _call_rules(tools: Sequence[Tool]) -> list[str]:
    return xml_call_rules(tools, lambda name: f"{literal(name)} {_GAP}", _TAGS, _GAP)


def _rules(tools: Sequence[Tool], several: bool) -> list[str]:
    return [
        f"calls: block ({_GAP} block)*" if several else "calls: block",
        'block: "<tool_call>" call "</tool_call>"',
        *_call_rules(tools),
    ]


def _held(tools: Sequence[Tool]) -> list[str]:
    return [*xml_held_rules(tools, "<tool_call>", "</tool_call>"), *_call_rules(tools)]


GLM = ToolFormat("glm4_5", ("<tool_call>", "<arg_key>"), ("<tool_call>",), _read, _write, _rules, _held)

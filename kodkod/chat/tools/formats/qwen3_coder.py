"""Qwen3-Coder, Qwen3.5 and later, Nemotron 3 and Step 3.5.

<tool_call>
<function=weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

from collections.abc import Mapping, Sequence
from typing import Any

from kodkod.chat.reader import Mismatch, Reader, Steps
from kodkod.chat.tools.format import Calls, ToolFormat
from kodkod.chat.tools.lark import literal, series, xml_call_rules, xml_held_rules
from kodkod.chat.tools.schema import Tool
from kodkod.chat.tools.tags import Tags
from kodkod.chat.tools.xml_calls import NAME, read_arguments

_OPENERS = ("<tool_call>", "<function=")  # Qwen3-Coder often leaves out the first
_TAGS = Tags("<parameter=", ">", "", "</parameter>", ("</function>", "</tool_call>"), _OPENERS, padding="\n")


def _read(reader: Reader, calls: Calls) -> Steps[None]:
    yield from reader.space()
    yield from reader.take("<function=")
    name = yield from reader.read(NAME)
    if not (yield from reader.take(">")) and (yield from reader.peek()) != "\n":
        raise Mismatch
    yield from read_arguments(reader, calls, name, _TAGS)
    yield from reader.allow("</function>")
    yield from reader.allow("</tool_call>")


def _write(name: str, arguments: Mapping[str, Any]) -> str:
    return f"<tool_call>\n<function={name}>\n{_TAGS.write(arguments)}</function>\n</tool_call>"


def _call_rules(tools: Sequence[Tool]) -> list[str]:
    return xml_call_rules(tools, lambda name: literal(f"{name}>\n"), _TAGS, r'"\n"')


def _rules(tools: Sequence[Tool], several: bool) -> list[str]:
    return [
        "calls: " + series("block", "\n", several),
        r'block: "<tool_call>" "\n<function=" call "</function>\n" "</tool_call>"',
        *_call_rules(tools),
    ]


def _held(tools: Sequence[Tool]) -> list[str]:
    return [*xml_held_rules(tools, "<function=", "</function>"), *_call_rules(tools)]


QWEN3_CODER = ToolFormat(
    "qwen3_coder", ("<tool_call>", "<function=", "<parameter="), _OPENERS, _read, _write, _rules, _held
)

"""Qwen3-Coder, Qwen3.5 and later, Nemotron 3 and Step 3.5. Seed-OSS has `seed:tool_call`, and unpadded values.

<tool_call>
<function=weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kodkod.chat.reader import Mismatch, Reader, Steps
from kodkod.chat.tools.format import Calls, ToolFormat
from kodkod.chat.tools.lark import literal, series, xml_call_rules, xml_held_rules
from kodkod.chat.tools.schema import Tool
from kodkod.chat.tools.tags import Tags
from kodkod.chat.tools.xml_calls import NAME, read_arguments

_OPENERS = ("<tool_call>", "<function=")  # Qwen3-Coder often leaves out the first
_TAGS = Tags("<parameter=", ">", "", "</parameter>", ("</function>", "</tool_call>"), _OPENERS, padding="\n")
_SEED_TAGS = replace(
    _TAGS, ends=("</function>", "</seed:tool_call>"), openers=("<seed:tool_call>", "<function="), padding=""
)


def _read(tags: Tags, reader: Reader, calls: Calls) -> Steps[None]:
    yield from reader.space()
    yield from reader.take("<function=")
    name = yield from reader.read(NAME)
    if not (yield from reader.take(">")) and (yield from reader.peek()) != "\n":
        raise Mismatch
    if (yield from reader.ahead("\n\n")):  # llama.cpp's edit of Seed's template breaks the line after every tag
        tags = replace(tags, padding="\n")
    yield from read_arguments(reader, calls, name, tags)
    for end in tags.ends:
        yield from reader.allow(end)


def _write(tags: Tags, name: str, arguments: Mapping[str, Any]) -> str:
    return f"{tags.openers[0]}\n<function={name}>\n{tags.write(arguments)}</function>\n{tags.ends[-1]}"


def _call_rules(tags: Tags, tools: Sequence[Tool]) -> list[str]:
    return xml_call_rules(tools, lambda name: literal(f"{name}>\n"), tags, r'"\n"')


def _rules(tags: Tags, tools: Sequence[Tool], several: bool) -> list[str]:
    return [
        "calls: " + series("block", "\n", several),
        rf'block: "{tags.openers[0]}" "\n<function=" call "</function>\n" "{tags.ends[-1]}"',
        *_call_rules(tags, tools),
    ]


def _held(tags: Tags, tools: Sequence[Tool]) -> list[str]:
    return [*xml_held_rules(tools, "<function=", "</function>"), *_call_rules(tags, tools)]


def _format(name: str, tags: Tags) -> ToolFormat:
    signs, read, write = (*tags.openers, tags.key_open), partial(_read, tags), partial(_write, tags)
    return ToolFormat(name, signs, tags.openers, read, write, partial(_rules, tags), partial(_held, tags))


QWEN3_CODER = _format("qwen3_coder", _TAGS)
SEED = _format("seed_oss", _SEED_TAGS)

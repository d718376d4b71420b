"""Olmo 3. Calls are in Python's syntax, one a line. Its template writes the values in JSON, and the model in either.

<function_calls>weather(city="Oslo", days=3)</function_calls>
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from kodkod.chat.reader import Mismatch, Reader, Steps
from kodkod.chat.tools.format import Calls, ToolFormat
from kodkod.chat.tools.json_calls import call_json, for_prompt
from kodkod.chat.tools.lark import ANY_TEXT, Rules, keyword_arguments, literal, series
from kodkod.chat.tools.schema import Tool
from kodkod.chat.tools.values import PYTHON_FAULTS, parsed

_OPENER, _CLOSER = "<function_calls>", "</function_calls>"
_NAME = re.compile(r"[^\s(<]*")
_KEY = re.compile(r"[^\n=()<,]*")
_PLAIN = re.compile(r"""[^"'()\[\]{},<]*""")
_QUOTED = {quote: re.compile(rf"[^\\{quote}]*") for quote in "\"'"}


def _read(reader: Reader, calls: Calls) -> Steps[None]:
    yield from reader.space()
    while True:
        yield from _read_call(reader, calls)
        yield from reader.allow(",")
        yield from reader.space()
        if not (yield from reader.ahead(*(f"{name}(" for name in calls.names))):
            break
        reader.record()
    yield from reader.allow(_CLOSER)


def _read_call(reader: Reader, calls: Calls) -> Steps[None]:
    calls.begin((yield from reader.read(_NAME)))
    yield from reader.expect("(")
    yield from reader.space()
    lead = "{"
    while not (yield from reader.take(")")):
        key = (yield from reader.read(_KEY)).strip()
        yield from reader.expect("=")
        source = yield from _read_value(reader)
        try:
            value = call_json(parsed(source.strip(), python=True))
        except PYTHON_FAULTS as error:
            raise Mismatch from error
        calls.write(f"{lead}{call_json(key)}: {value}")
        lead = ", "
        yield from reader.take(",")
        yield from reader.space()
    calls.end("{}" if lead == "{" else "}")


def _read_value(reader: Reader) -> Steps[str]:
    """Read up to the comma or the parenthesis that is outside all strings and brackets."""
    parts: list[str] = []
    depth = 0
    while True:
        yield from reader.copy(_PLAIN, parts.append)
        if (sign := (yield from reader.peek())) in ("", "<"):
            raise Mismatch
        if not depth and sign in ",)":
            return "".join(parts)
        parts.append(reader.advance(1))
        depth += (sign in "([{") - (sign in ")]}")
        while sign in _QUOTED:
            yield from reader.copy(_QUOTED[sign], parts.append)
            parts.append(last := reader.advance(1))
            if last != "\\":
                break
            parts.append(reader.advance(len((yield from reader.peek()))))


def _write(name: str, arguments: Mapping[str, Any]) -> str:
    return f"{_OPENER}{name}({', '.join(f'{key}={for_prompt(value)}' for key, value in arguments.items())}){_CLOSER}"


def _rules(tools: Sequence[Tool], several: bool) -> list[str]:
    rules = Rules()
    choices = [f'{literal(f"{tool.name}(")} {keyword_arguments(tool, rules)} ")"' for tool in tools]
    calls = series("call", "\n", several)
    return [f'calls: "{_OPENER}" {calls} "{_CLOSER}"', f"call: {' | '.join(choices)}", *rules.lines]


def _held(tools: Sequence[Tool]) -> list[str]:
    rules = Rules()
    before = rf'({ANY_TEXT} "{_OPENER}" /\s*/ | "\n") /([^\n]*\)\n)*/'  # the block's earlier calls
    leads = [rules.add("lead", f"{before} {literal(f'{tool.name}(')}", "[lazy]") for tool in tools]
    choices = [f'{lead} {keyword_arguments(tool, rules)} ")"' for lead, tool in zip(leads, tools, strict=True)]
    return [f"held: {' | '.join(choices)}", *rules.lines]


OLMO3 = ToolFormat("olmo3", (_OPENER, "<functions>", "environment"), (_OPENER,), _read, _write, _rules, _held)

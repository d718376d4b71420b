"""Arguments written between tags, where strings have no quotes. The tool's schema tells `12345` from `"12345"`."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kodkod.server.chat.reader import Mismatch, Reader, Steps
from kodkod.server.chat.tools.calls import Calls
from kodkod.server.chat.tools.json_calls import CONSTANTS, for_prompt, to_json
from kodkod.server.chat.tools.schema import Tool, kind_of

NAME = re.compile(r"[^<>\n]*")
_LONGEST_PYTHON = 2**16


@dataclass(frozen=True)
class Tags:
    key_open: str
    key_close: str
    value_open: str
    value_close: str
    ends: tuple[str, ...]  # of the arguments
    padding: str = ""  # inside the value's tags, on both sides

    def write(self, arguments: Mapping[str, Any]) -> str:
        texts = {key: value if isinstance(value, str) else for_prompt(value) for key, value in arguments.items()}
        opening, closing = self.value_open + self.padding, self.padding + self.value_close
        return "".join(f"{self.key_open}{key}{self.key_close}{opening}{text}{closing}\n" for key, text in texts.items())


def read_arguments(reader: Reader, calls: Calls, name: str, tags: Tags) -> Steps[None]:
    """Read all of a call after its name, up to the tag that ends its arguments."""
    tool, lead = calls.begin(name.strip()), "{"
    yield from reader.space()
    while (yield from reader.take(tags.key_open)):
        key = (yield from reader.read(NAME)).strip()
        yield from reader.expect(tags.key_close)
        if tags.value_open:
            yield from reader.expect(tags.value_open)
        yield from _copy_value(reader, _Value(calls, f"{lead}{to_json(key)}: ", tool, key), tags)
        lead = ", "
    # Models do end their turn without the closing tags. A bare name is too little to go on.
    if not (yield from reader.ahead(*tags.ends)) and (calls.cut or lead == "{" or not reader.exhausted):
        raise Mismatch
    calls.end("{}" if lead == "{" else "}")


class _Value:
    """One argument. It streams if it can only be a string, and otherwise waits for its end."""

    def __init__(self, calls: Calls, lead: str, tool: Tool, key: str) -> None:
        self._calls, self._lead, self._kinds = calls, lead, tool.kinds_of(key)
        self._held: list[str] | None = []
        self._length = 0

    def add(self, text: str) -> None:
        if self._held is None:
            self._calls.write(to_json(text)[1:-1])
            return
        self._held.append(text)
        self._length += len(text)
        if self._kinds == {"string"} or (self._kinds == {"string", "null"} and self._length > len("null")):
            self._calls.write(self._lead + to_json("".join(self._held))[:-1])
            self._held = None

    def close(self) -> None:
        self._calls.write('"' if self._held is None else self._lead + _typed("".join(self._held), self._kinds))


def _copy_value(reader: Reader, value: _Value, tags: Tags) -> Steps[None]:
    yield from reader.take(tags.padding)
    while closer := (yield from reader.copy_until((tags.padding + tags.value_close, tags.value_close), value.add)):
        closer = reader.advance(len(closer)) + (yield from reader.space())
        if (yield from reader.ahead(tags.key_open, *tags.ends)) or reader.exhausted:
            value.close()
            return
        value.add(closer)  # it was part of the value
    raise Mismatch


def _typed(text: str, kinds: set[str]) -> str:
    """The JSON for a value's text. What does not read as another allowed type stays a string."""
    word = text if "string" in kinds else text.strip()
    try:
        value = json.loads(CONSTANTS.get(word, word))
        kind = kind_of(value)
        allowed = kind in kinds or (kind == "integer" and "number" in kinds)
        if "string" not in kinds or (allowed and kind != "string" and word == word.strip()):
            return to_json(value)
    except (ValueError, RecursionError):
        # Qwen3-Coder's first template writes lists and objects as Python prints them, and so does the model.
        if "string" not in kinds and kinds & {"array", "object"} and len(word) <= _LONGEST_PYTHON:
            with suppress(ValueError, TypeError, SyntaxError, MemoryError, OverflowError, RecursionError):
                return to_json(ast.literal_eval(word))
    return to_json(text)

"""Pieces of the grammars that force a call, in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from kodkod import limits
from kodkod.errors import KodkodError
from kodkod.server.chat.tools.schema import Schema, Tool, kinds, listed
from kodkod.server.chat.tools.tags import Tags

# The spacing that templates write. Free whitespace lets a weak model fill the context with it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMPOUND = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
_ANYTHING = "(?s:.*)"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def series(item: str, separator: str, several: bool) -> str:
    return f"{item} ({literal(separator) if separator else ''} {item})*" if several else item


def json_rule(schema: Schema) -> str:
    return "%json " + json.dumps({"x-guidance": _SPACING, **schema}, ensure_ascii=False)


def json_call_rules(tools: Sequence[Tool], head: Callable[[str], str]) -> list[str]:
    """`call`: what `head` makes of a tool's name, then its arguments."""
    choices = " | ".join(f"{head(tool.name)} arguments{number}" for number, tool in enumerate(tools))
    return [f"call: {choices}", *(f"arguments{n}: {json_rule(_closed(tool))}" for n, tool in enumerate(tools))]


def named_object(key: str) -> Callable[[str], str]:
    return lambda name: literal(f'{{"name": {literal(name)}, "{key}": ')


def xml_call_rules(tools: Sequence[Tool], head: Callable[[str], str], tags: Tags, gap: str) -> list[str]:
    """`call`: what `head` makes of a tool's name, then its arguments in the schema's order. `gap` follows a value."""
    choices, rules = [], _Rules()
    for tool in tools:
        for branch in tool.branches(_closed(tool)):
            properties, required = branch.get("properties", {}), branch.get("required", [])
            if not isinstance(properties, dict) or not isinstance(required, list):
                raise KodkodError(f"In the parameters of '{tool.name}', make properties an object and required a list.")
            parts, needed = [rules.counted(head(tool.name))], dict.fromkeys(map(str, required))
            rules.spend(len(properties) + len(required))
            for key in properties | needed:
                if properties.get(key) is not False:
                    value = _value(tool, properties.get(key, {}), tags, rules)
                    between = f"{gap} {literal(tags.value_open)}" if tags.value_open else ""
                    opening = f"{literal(tags.key_open)} {literal(key + tags.key_close + tags.padding)} {between}"
                    parts.append(rules.counted(f"({opening} {value} {gap}){'' if key in needed else '?'}"))
            choices.append(" ".join(parts))
    return [f"call: {' | '.join(choices)}", *rules.lines]


class _Rules:
    """A short schema can stand for an endless grammar, so this stops as soon as one is too long to be taken."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._room = limits.GRAMMAR_LENGTH

    def add(self, prefix: str, expression: str) -> str:
        """Returns the new rule's name."""
        name = f"{prefix}{len(self.lines)}"
        self.lines.append(self.counted(f"{name}: {expression}"))
        return name

    def counted(self, text: str) -> str:
        self.spend(len(text))
        return text

    def spend(self, characters: int) -> None:
        self._room -= characters
        if self._room < 0:
            raise KodkodError(
                f"Forcing a call to these tools needs a grammar of over {limits.GRAMMAR_LENGTH:,} characters. "
                "Offer fewer tools or simpler schemas, or set tool_choice to auto."
            )


def _closed(tool: Tool) -> Schema:
    """A function takes the arguments that it lists, though JSON schema would allow any others."""
    for branch in tool.branches(tool.parameters):
        if branch.get("type", "object") != "object":
            raise KodkodError(f"The parameters of '{tool.name}' have the type {branch['type']!r}. Make it 'object'.")
    # llguidance refuses a keyword beside a reference that recurses.
    schema = dict(tool.parameters) if "$ref" in tool.parameters else {"type": "object", **tool.parameters}
    properties, required = schema.get("properties"), schema.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list) and not _COMPOUND & schema.keys():
        schema.setdefault("additionalProperties", any(str(key) not in properties for key in required))
    return schema


def _value(tool: Tool, schema: object, tags: Tags, rules: _Rules) -> str:
    """An expression for a value and its closing tag. The rules that it needs are added to `rules`."""
    closing = literal(tags.padding + tags.value_close)
    branches = tool.branches(schema)
    bare = list(filter(_is_bare, branches))
    quoted: list[Any] = [branch for branch in branches if not _is_bare(branch)] if bare else [schema]
    choices = [rules.add("TEXT", f"({_text(branch, tags)}) {closing}") for branch in bare]
    choices += [f"{rules.add('value', json_rule(_standalone(branch, tool)))} {closing}" for branch in quoted]
    return f"({' | '.join(choices)})"


def _is_bare(branch: Schema) -> bool:
    return "string" in kinds(branch) or not (kinds(branch) or "$ref" in branch)


def _text(branch: Schema, tags: Tags) -> str:
    if values := listed(branch):
        return " | ".join(literal(value if isinstance(value, str) else json.dumps(value)) for value in values)
    shortest, longest = branch.get("minLength", 0), branch.get("maxLength")
    if type(shortest) is not int or not (longest is None or type(longest) is int):
        raise KodkodError("minLength and maxLength must be whole numbers.")
    closer = tags.value_close.replace("/", r"\/")
    terms = [f"/(?s:.{{{shortest},{'' if longest is None else longest}}})/", f"~/{_ANYTHING}{closer}{_ANYTHING}/"]
    if pattern := str(branch.get("pattern", "")):
        from llguidance import regex_to_lark

        before, after = "" if pattern[0] == "^" else _ANYTHING, _ANYTHING
        if pattern.endswith("$") and not pattern.endswith(r"\$"):
            pattern, after = pattern[:-1], ""
        terms.append(f"/{before}({regex_to_lark(pattern.removeprefix('^'), 'dw')}){after}/")
    return " & ".join(terms)


def _standalone(part: Schema, tool: Tool) -> Schema:
    """A part of the tool's schema, with its references still leading where they did."""

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return [moved(item) for item in value]
        if not isinstance(value, dict):
            return value
        local = isinstance(value.get("$ref"), str) and value["$ref"].startswith("#")
        copy = {key: moved(item) for key, item in value.items()}
        return copy | {"$ref": "#/$defs/whole" + value["$ref"][1:]} if local else copy

    result: Schema = moved(part)
    return part if result == part else {**result, "$defs": {"whole": moved(tool.parameters)}}

"""Pieces of the grammars that hold a call to its schema, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from kodkod.chat.tools.schema import Tool, ToolSchema, kinds, listed_values
from kodkod.chat.tools.tags import Tags
from kodkod.errors import KodkodError
from kodkod.protocol import limits
from kodkod.text.constraints.formats import FORMAT_PATTERNS
from kodkod.text.constraints.keywords import alternatives, subschemas, target

ANY_TEXT = "/(?s:.*)/"

# The spacing that templates write. Free whitespace lets a weak model fill the context with it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMPOUND = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
_OF_THE_WHOLE = {*_COMPOUND, "minProperties", "maxProperties", "enum", "const"}
_ANYTHING = "(?s:.*)"
_MOST_UNORDERED = 64  # the bits of a rule's parameter

_Head = Callable[[str], str]  # an expression, from a tool's name


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def series(item: str, separator: str, several: bool) -> str:
    return f"{item} ({literal(separator) if separator else ''} {item})*" if several else item


def named_object(key: str) -> _Head:
    return lambda name: literal(f'{{"name": {literal(name)}, "{key}": ')


def named_object_held(key: str, tools: Sequence[Tool], name_key: str = "name") -> list[str]:
    """`held`, for calls that begin as `named_object` has them, however they are spaced."""
    colon, comma = r"/\s*:\s*/", r"/\s*,\s*/"
    start, end = (literal(f'"{word}"') for word in (name_key, key))
    return json_held_rules(tools, lambda name: f'{ANY_TEXT} {start} {colon} {literal(literal(name))} {comma} {end} ":"')


def json_call_rules(tools: Sequence[Tool], head: _Head) -> list[str]:
    """`call`: what `head` makes of a tool's name, then its arguments."""
    rules = Rules()
    choices = [f"{head(tool.name)} {_json_arguments(tool, rules)}" for tool in tools]
    return [f"call: {' | '.join(choices)}", *rules.lines]


def json_held_rules(tools: Sequence[Tool], lead: _Head) -> list[str]:
    """`held`: the shortest text that `lead` matches for a tool's name, then its arguments."""
    rules = Rules()
    choices = [f'{rules.add("lead", lead(tool.name), "[lazy]")} " "? {_json_arguments(tool, rules)}' for tool in tools]
    return [f"held: {' | '.join(choices)}", *rules.lines]


def xml_call_rules(tools: Sequence[Tool], head: _Head, tags: Tags, gap: str) -> list[str]:
    """`call`: what `head` makes of a tool's name, then its arguments. `gap` follows a value."""
    choices, rules = [], Rules()
    between = f"{gap} {literal(tags.value_open)}" if tags.value_open else ""
    for tool in tools:
        for branch in tool.branches(closed_schema(tool)):
            needed, optional = (
                [
                    f"{literal(tags.key_open)} {literal(key + tags.key_close + tags.padding)} {between} "
                    f"{_xml_value(tool, schema, tags, rules)} {gap}"
                    for key, schema in group.items()
                ]
                for group in argument_schemas(tool, branch, rules)
            )
            choices.append(rules.counted(f"{head(tool.name)} {each_once(needed, optional, '', rules)}"))
    return [f"call: {' | '.join(choices)}", *rules.lines]


def xml_held_rules(tools: Sequence[Tool], opener: str, closer: str, quote: str = "") -> list[str]:
    """`held`: text up to `opener`, then `call` and `closer`, or else a name that is not one of these tools'."""
    return [
        rf'held: lead "\n"? (call {literal(closer)} | OTHER)',
        f"lead[lazy]: {ANY_TEXT} {literal(opener)}",
        rf"OTHER: /[^<>\n{quote}]+/ & ~({' | '.join(literal(tool.name) for tool in tools)})",
    ]


class Rules:
    """A grammar's rules. A short schema can stand for an endless grammar, so their length is bounded as they grow."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, str] = {}  # by expression
        self._room = limits.GRAMMAR_LENGTH

    def add(self, prefix: str, expression: str, options: str = "") -> str:
        """Add a rule unless one has this expression already, and return its name."""
        self.spend(len(expression) // 16)  # for writing it out
        if expression not in self._names:
            self._names[expression] = name = f"{prefix}{len(self.lines)}"
            self.lines.append(self.counted(f"{name}{options}: {expression}"))
        return self._names[expression]

    def counted(self, text: str) -> str:
        self.spend(len(text))
        return text

    def spend(self, characters: int) -> None:
        self._room -= characters
        if self._room < 0:
            raise KodkodError(
                f"Holding calls to these tools' schemas needs a grammar of over {limits.GRAMMAR_LENGTH:,} characters. "
                "Offer fewer tools or simpler schemas, or use tool_choice auto without strict."
            )


def keyword_arguments(tool: Tool, rules: Rules) -> str:
    """An expression for a tool's arguments as `a=1, b="x"`, with JSON values."""
    choices = []
    for branch in tool.branches(closed_schema(tool)):
        needed, optional = (
            [
                f"{literal(key + '=')} {json_value(_standalone(part, tool.parameters), rules)}"
                for key, part in group.items()
            ]
            for group in argument_schemas(tool, branch, rules)
        )
        choices.append(rules.counted(each_once(needed, optional, '", "', rules) or '""'))
    return f"({' | '.join(choices)})"


def each_once(needed: list[str], optional: list[str], separator: str, rules: Rules) -> str:
    """An expression for the items, each once at most: in any order, or in this one if there are too many."""
    if len(needed) + len(optional) <= _MOST_UNORDERED:
        return _in_any_order(needed, optional, separator, rules)
    if needed or not separator:
        return " ".join([f" {separator} ".join(needed), *(f"({separator} {each})?" for each in optional)])
    first = later = '""'
    for each in reversed(optional):
        first = rules.add("first", f"{each} {later} | {first}")
        later = rules.add("later", f"({separator} {each})? {later}")
    return first


def _in_any_order(needed: list[str], optional: list[str], separator: str, rules: Rules) -> str:
    """An expression for the items in any order, each once at most. The rules' parameter has a bit for each."""
    if len(items := needed + optional) < 2:
        return needed[0] if needed else f"({optional[0]})?" if optional else ""
    one, more = f"one{len(rules.lines)}", f"more{len(rules.lines)}"
    choices = " | ".join(f"{item} {more}::set_bit({bit}) %if bit_clear({bit})" for bit, item in enumerate(items))
    enough = f"%if is_ones([0:{len(needed)}])" if needed else ""
    further = f"{separator} {one}::_ %if not(is_ones([0:{len(items)}]))"
    rules.lines += map(rules.counted, (f"{one}::_: {choices}", f'{more}::_: "" {enough} | {further}'))
    return f"{one}::0x0" if needed else f"({one}::0x0)?"


def closed_schema(tool: Tool) -> ToolSchema:
    """A tool's schema, closed to the arguments that it lists, though JSON schema would allow any others."""
    for branch in tool.branches(tool.parameters):
        if branch.get("type", "object") != "object":
            raise KodkodError(f"The parameters of '{tool.name}' have the type {branch['type']!r}. Make it 'object'.")
    # llguidance refuses a keyword beside a reference that recurses.
    schema = dict(tool.parameters) if "$ref" in tool.parameters else {"type": "object", **tool.parameters}
    properties, required = schema.get("properties"), schema.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list) and not _COMPOUND & schema.keys():
        schema.setdefault("additionalProperties", any(str(key) not in properties for key in required))
    return schema


def argument_schemas(tool: Tool, branch: ToolSchema, rules: Rules) -> tuple[ToolSchema, ToolSchema]:
    """The schemas of the required arguments, and of the others that can be written."""
    properties, required = branch.get("properties", {}), branch.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        raise KodkodError(f"In the parameters of '{tool.name}', make properties an object and required a list.")
    rules.spend(len(properties) + len(required))
    needed = {key: properties.get(key, {}) for key in map(str, required)}
    return needed, {key: schema for key, schema in properties.items() if key not in needed and not is_never(schema)}


def is_never(schema: object) -> bool:
    return schema is False or (isinstance(schema, dict) and listed_values(schema) == [])


def _json_arguments(tool: Tool, rules: Rules) -> str:
    """Lark for a tool's JSON arguments in any order. In llguidance's fixed order, skipped ones are lost."""
    schema = closed_schema(tool)
    needed, optional = argument_schemas(tool, schema, rules)
    if not _comes_apart(schema) or len(needed) + len(optional) > _MOST_UNORDERED:
        return json_value(schema, rules)
    first, others = (
        [
            f"{literal(literal(key) + ': ')} {json_value(_standalone(part, schema), rules)}"
            for key, part in group.items()
        ]
        for group in (needed, optional)
    )
    return '"{" ' + _in_any_order(first, others, '", "', rules) + ' "}"'


def _comes_apart(schema: ToolSchema) -> bool:
    """Whether a schema is no more than its listed properties, and they can be compiled one by one."""
    if schema.get("additionalProperties") is not False or _OF_THE_WHOLE & schema.keys():
        return False
    declared = all(str(key) in schema.get("properties", ()) for key in schema.get("required", ()))
    return declared and all(target(each, schema) is not None for each in subschemas(schema) if "$ref" in each)


def json_value(schema: ToolSchema, rules: Rules) -> str:
    return rules.add("value", "%json " + json.dumps({**schema, "x-guidance": _SPACING}, ensure_ascii=False))


def _xml_value(tool: Tool, schema: object, tags: Tags, rules: Rules) -> str:
    """An expression for a value and its closing tag. The rules that it needs are added to `rules`."""
    closing = literal(tags.padding + tags.value_close)
    branches = [branch for branch in tool.branches(schema) if not is_never(branch)]
    rules.spend(len(branches))
    bare = list(filter(_is_bare, branches))
    quoted: list[Any] = [branch for branch in branches if not _is_bare(branch)] if bare else [schema]
    choices = [rules.add("TEXT", f"({text_terminal(branch, tags.value_close)}) {closing}") for branch in bare]
    choices += [f"{json_value(_standalone(branch, tool.parameters), rules)} {closing}" for branch in quoted]
    return rules.counted(f"({' | '.join(dict.fromkeys(choices))})")


def _is_bare(branch: ToolSchema) -> bool:
    return "string" in kinds(branch) or not (kinds(branch) or "$ref" in branch)


def text_terminal(branch: ToolSchema, closer: str) -> str:
    """An expression for a string without quotes or escapes, which cannot hold the tag that ends it."""
    if values := listed_values(branch):
        return " | ".join(literal(value if isinstance(value, str) else json.dumps(value)) for value in values)
    shortest, longest = branch.get("minLength", 0), branch.get("maxLength")
    if type(shortest) is not int or not (longest is None or type(longest) is int):
        raise KodkodError("minLength and maxLength must be whole numbers.")
    closer = re.sub("[/|]", r"\\\g<0>", closer)
    terms = [f"/(?s:.{{{shortest},{'' if longest is None else longest}}})/", f"~/{_ANYTHING}{closer}{_ANYTHING}/"]
    if pattern := str(branch.get("pattern", "")):
        terms.append(f"({' | '.join(map(_search, alternatives(pattern)))})")
    if shape := FORMAT_PATTERNS.get(str(branch.get("format"))):
        terms.append(f"/{shape}/")
    return " & ".join(terms)


def _search(pattern: str) -> str:
    """A regex for text in which `pattern` is found. llguidance takes no anchors here."""
    from llguidance import regex_to_lark

    before, after = "" if pattern.startswith("^") else _ANYTHING, _ANYTHING
    if pattern.endswith("$") and not pattern.endswith(r"\$"):
        pattern, after = pattern[:-1], ""
    return f"/{before}({regex_to_lark(pattern.removeprefix('^'), 'dw')}){after}/"


def _standalone(part: object, root: ToolSchema) -> ToolSchema:
    """A part of `root`, with the definitions that it refers to."""
    names: dict[int, str] = {}
    wanted: list[ToolSchema] = []

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return [moved(item) for item in value]
        if not isinstance(value, dict):
            return value
        copy = {key: moved(item) for key, item in value.items()}
        if (found := target(value, root)) is not None:
            if id(found) not in names:
                names[id(found)] = f"d{len(wanted)}"
                wanted.append(found)
            copy["$ref"] = f"#/$defs/{names[id(found)]}"
        return copy

    result: ToolSchema = moved(part) if isinstance(part, dict) else {"allOf": [part]}
    definitions = {names[id(each)]: moved(each) for each in wanted}  # which grows meanwhile
    return result | {key: value for key, value in (("$defs", definitions), ("$schema", root.get("$schema"))) if value}

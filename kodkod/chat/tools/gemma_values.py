"""Values in Gemma 4's notation, and their grammar. llguidance compiles schemas only for JSON's own."""

import json
from collections import deque
from collections.abc import Mapping

from kodkod.chat.tools.json_calls import for_prompt
from kodkod.chat.tools.lark import (
    Rules,
    argument_schemas,
    closed_schema,
    each_once,
    is_never,
    json_value,
    literal,
    text_terminal,
)
from kodkod.chat.tools.schema import Tool, ToolSchema, kinds, listed_values
from kodkod.errors import KodkodError

QUOTE = '<|"|>'

_ANY_KIND = ("string", "number", "boolean", "null", "array", "object")
_OF_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_UNENFORCED = ("patternProperties", "minProperties", "maxProperties")
_FREE_KEY = r"""/[^\s:,{}<"']([^\n:,{}<]*[^\s:,{}<])?/"""


def written(value: object) -> str:
    def text(value: object) -> str:
        if isinstance(value, Mapping):
            return "{" + ",".join(f"{key}:{text(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list | tuple):
            return f"[{','.join(map(text, value))}]"
        return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else for_prompt(value)

    try:
        return text(value)
    except RecursionError as error:
        raise KodkodError("The arguments of a tool call are nested too deeply. Flatten them.") from error


class ValueRules:
    """Adds the rules for one tool's values. A schema is named before its rule is written, so it may refer to itself."""

    def __init__(self, tool: Tool, rules: Rules) -> None:
        self._tool, self._rules = tool, rules
        self._stem = f"shape{len(rules.lines)}_"
        self._names: dict[str, str] = {}  # by schema
        self._waiting: deque[tuple[str, object]] = deque()

    def arguments(self) -> str:
        """An expression for the arguments after their opening brace."""
        branches = self._tool.branches(closed_schema(self._tool))
        choices = [f'{self._members(branch, others=not branch.get("properties"))} "}}"' for branch in branches]
        while self._waiting:
            name, schema = self._waiting.popleft()
            branches = [branch for branch in self._tool.branches(schema) if not is_never(branch)]
            values = dict.fromkeys(value for branch in branches for value in self._values(branch))
            if not values:
                raise KodkodError(f"The parameters of '{self._tool.name}' hold a schema that no value fits. Remove it.")
            self._rules.lines.append(self._rules.counted(f"{name}: {' | '.join(values)}"))
        return f"({' | '.join(choices)})"

    def _name(self, schema: object) -> str:
        if (key := json.dumps(schema)) not in self._names:
            self._names[key] = f"{self._stem}{len(self._names)}"
            self._waiting.append((self._names[key], schema))
        self._rules.spend(len(key) // 16)
        return self._names[key]

    def _values(self, branch: ToolSchema) -> list[str]:
        if "$ref" in branch:
            raise KodkodError(
                f"The parameters of '{self._tool.name}' refer to {branch['$ref']!r:.60}, which they lack."
            )
        if values := listed_values(branch):
            return [self._listed(value) for value in values]
        return [self._of_kind(kind, branch) for kind in sorted(kinds(branch)) or _ANY_KIND]

    def _listed(self, value: object) -> str:
        if isinstance(value, int | float):  # as one lexeme, 1 would not be told from the start of 10
            return json_value({"const": value}, self._rules)
        return literal(written(value))

    def _of_kind(self, kind: str, branch: ToolSchema) -> str:
        if kind == "string":
            return self._rules.add("TEXT", f"{literal(QUOTE)} ({text_terminal(branch, QUOTE)}) {literal(QUOTE)}")
        if kind == "array":
            return f'"[" {self._items(branch)} "]"'
        if kind == "object":
            return f'"{{" {self._members(branch, others=True)} "}}"'
        return json_value({"type": kind, **{key: branch[key] for key in _OF_NUMBERS if key in branch}}, self._rules)

    def _items(self, branch: ToolSchema) -> str:
        first, rest = branch.get("prefixItems", []), branch.get("items", True)
        if isinstance(rest, list):
            first, rest = rest, branch.get("additionalItems", True)
        least, most = branch.get("minItems", 0), branch.get("maxItems")
        if not isinstance(first, list) or type(least) is not int or not (most is None or type(most) is int):
            raise KodkodError("minItems and maxItems must be whole numbers, and prefixItems a list.")
        if is_never(rest):
            most = len(first) if most is None else min(most, len(first))
        first, expression = (first or [rest])[:most], ""
        if most is None or most > len(first):
            counts = f"{max(least - len(first), 0)},{'' if most is None else most - len(first)}"
            expression = f'("," {self._name(rest)}){{{counts}}}'
        for place in reversed(range(len(first))):
            item = self._rules.add("items", f"""{'","' if place else ""} {self._name(first[place])} {expression}""")
            expression = item if place < least else f"{item}?"
        return expression

    def _members(self, branch: ToolSchema, others: bool) -> str:
        """An object's keys and values. With `others`, keys that it does not list may follow, if it allows them."""
        if self._tool.strict and (found := [key for key in _UNENFORCED if key in branch]):
            raise KodkodError(
                f"'{self._tool.name}' is strict, but Gemma 4's calls cannot be held to its {found[0]}. "
                "Remove that, or strict."
            )
        groups = argument_schemas(self._tool, branch, self._rules)
        needed, optional = (
            [f"{literal(key + ':')} {self._name(part)}" for key, part in each.items()] for each in groups
        )
        schema = branch.get("additionalProperties", True)
        if others and not is_never(schema):
            listed = " | ".join(map(literal, [*branch.get("properties", ()), *groups[0]] or [":"]))
            key = self._rules.add("KEY", f'({_FREE_KEY} & ~({listed})) ":"')
            member = f"{key} {self._name(schema)}"
            optional.append(self._rules.add("others", f'{member} ("," {member})*'))
        return self._rules.counted(each_once(needed, optional, '","', self._rules))

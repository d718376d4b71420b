"""Translates each kind of constraint into a grammar for llguidance."""

import json
import re
from collections.abc import Iterator
from typing import Any

from kodkod.engine.types import Constraint

_JSON_WHITESPACE = r" |\n[ \t]{0,32}"
"""What may stand between two JSON tokens: enough to pretty-print, and too little to pad with."""

_MOST_COMPARED = 10**6  # many oneOfs can refer to one large definition
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
# Strings, comments and regexes are matched only so that a "%json" inside one is passed over. One that is not closed
# matches too, or each quote in it would start another scan to the end of the line.
_LARK_PARTS = re.compile(r'"(?:\\.|[^"\\\n])*"?|(?://|#).*|/(?:\\.|[^/\\\n])+/?|(%json\s*)(?=\{)')
_GBNF_ESCAPE = re.compile(r"\\(?:u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8})|x([0-9A-Fa-f]{2})|.)")


def translate(constraint: Constraint) -> str:
    """Raises `ValueError` for a fault that shows before llguidance compiles the result."""
    from llguidance import LLMatcher

    match constraint.kind:
        case "json_schema":
            return LLMatcher.grammar_from_json_schema(_prepared(json.loads(constraint.source)))
        case "regex":
            return LLMatcher.grammar_from_regex(constraint.source)
        case "gbnf":
            return LLMatcher.grammar_from_lark(_from_gbnf(constraint.source))
        case "lark":
            return LLMatcher.grammar_from_lark(_with_prepared_schemas(constraint.source))


def _prepared(schema: Any) -> str:
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise ValueError('it must be an object, such as {"type": "object"}')
    compared = 0
    for inner in list(_subschemas(schema)):
        if "anyOf" not in inner and isinstance(inner.get("oneOf"), list):
            branches = [_resolved(branch, schema) for branch in inner["oneOf"]]
            if (compared := compared + sum(map(_breadth, branches))) > _MOST_COMPARED:
                raise ValueError("its oneOfs have too much to compare. Use anyOf")
            _relax_one_of(inner, branches)
    options = schema.setdefault("x-guidance", {})
    if isinstance(options, dict) and "whitespace_flexible" not in options:
        options.setdefault("whitespace_pattern", _JSON_WHITESPACE)
    return json.dumps(schema, allow_nan=False)


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for inner in schema:
            yield from _subschemas(inner)
    elif isinstance(schema, dict):
        yield schema
        for keyword, inner in list(schema.items()):
            if keyword in _SUBSCHEMAS:
                yield from _subschemas(inner)
            elif keyword in _NAMED_SUBSCHEMAS and isinstance(inner, dict):
                yield from _subschemas(list(inner.values()))


def _breadth(branch: dict[str, Any]) -> int:
    """The names and values that relaxing a `oneOf` may look at in one of its branches."""
    properties = named.values() if isinstance(named := branch.get("properties"), dict) else ()
    lists = [branch.get("required"), *(each.get("enum") for each in properties if isinstance(each, dict))]
    return len(properties) + sum(len(each) for each in lists if isinstance(each, list))


def _relax_one_of(schema: dict[str, Any], branches: list[dict[str, Any]]) -> None:
    """Make a `oneOf` an `anyOf` if its branches differ in type or in a tag, which then becomes required.

    llguidance refuses a `oneOf` that it cannot prove exclusive. It follows no `$ref` for that, and pydantic leaves a
    tag optional if it has a default.
    """
    types = [branch.get("type") for branch in branches]
    objects = [branch for branch in branches if branch.get("type") == "object"]
    others = ["number" if name == "integer" else name for name in types if name != "object"]
    if not all(isinstance(name, str) for name in others) or len(set(others)) < len(others):
        return
    if len(objects) > 1:
        names = objects[0].get("properties")
        tags = [name for name in names if _is_tag(name, objects)] if isinstance(names, dict) else []
        if not tags:
            return
        for branch in objects:
            if isinstance(required := branch.setdefault("required", []), list) and tags[0] not in required:
                required.append(tags[0])
    schema["anyOf"] = schema.pop("oneOf")
    schema.pop("discriminator", None)  # it only annotates, but llguidance refuses recursion beside an unknown keyword


def _resolved(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """The definition that `schema` refers to, or `schema` itself."""
    match schema:
        case {"$ref": str(pointer)} if pointer.startswith("#/"):
            schema = root
            for name in pointer.split("/")[1:]:
                schema = schema.get(name) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


def _is_tag(name: str, objects: list[dict[str, Any]]) -> bool:
    """Whether each object limits this property to values that no other allows."""
    taken: set[Any] = set()
    for branch in objects:
        properties = branch.get("properties")
        match properties.get(name) if isinstance(properties, dict) else None:
            case {"const": value}:
                choices = [value]
            case {"enum": list(choices)}:
                pass
            case _:
                return False
        if any(isinstance(value, list | dict) or value in taken for value in choices):
            return False
        taken.update(choices)
    return True


def _with_prepared_schemas(lark: str) -> str:
    parts, copied, at = [], 0, 0
    while found := _LARK_PARTS.search(lark, at):
        at = found.end()
        if found[1]:
            schema, end = json.JSONDecoder().raw_decode(lark, at)
            parts += [lark[copied:at], _prepared(schema)]
            copied = at = end
    return "".join(parts) + lark[copied:]


def _from_gbnf(source: str) -> str:
    from llguidance import gbnf_to_lark as gbnf

    try:
        rules = gbnf.GrammarParser().parse(_GBNF_ESCAPE.sub(_plain_escape, source))
        if "root" not in rules:
            raise ValueError("it has no rule named root")
        # The converter makes a lexeme of each rule that does not recurse, root excepted, and lexemes are matched
        # greedily. One more level makes a grammar without recursion a single lexeme, which is matched exactly.
        rules["gbnf-root"] = gbnf.RuleNode("gbnf-root", rules["root"].alternatives, "")
        rules["root"] = gbnf.RuleNode("root", gbnf.RuleRefNode("gbnf-root"), "")
        gbnf.resolve(rules)
    except Exception as error:  # the converter raises nothing narrower
        raise ValueError(str(error)) from error
    nodes: list[gbnf.ASTNode] = list(rules.values())
    while nodes:
        node = nodes.pop()
        nodes += node.children()
        if isinstance(node, gbnf.RegexNode) and node.rx == ".":
            node.rx = "(?s:.)"  # in GBNF it matches a newline too
    return "\n".join(map(str, rules.values()))


def _plain_escape(escape: re.Match[str]) -> str:
    """The converter garbles `\\u` escapes that have leading zeros, and does not know `\\-`."""
    if escape.lastindex is None:
        return escape[0].replace("-", "x2d")
    code = int(escape[escape.lastindex], 16)
    return f"\\x{code:02x}" if code < 0x80 else chr(code)

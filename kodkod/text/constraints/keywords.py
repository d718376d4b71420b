"""Which keywords of a JSON schema assert something, and which of those llguidance can enforce."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from kodkod.text.constraints.formats import FORMAT_PATTERNS

Schema = dict[str, Any]

_SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = (
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "discriminator"),
    *("$comment", "$vocabulary", "contentEncoding", "contentMediaType", "contentSchema"),
)
_UNENFORCED = {  # by the type that they apply to
    "array": ("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    "object": ("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    None: ("not", "if", "then", "else"),
}
_TYPE_OF = {keyword: kind for kind, keywords in _UNENFORCED.items() for keyword in keywords}
# Escapes and classes are matched only so that what is inside them is passed over.
_REGEX_PARTS = re.compile(r"(\(\?<?[=!]|\\[1-9bBk])|\\.|\[(?:\\.|[^\]\\])*\]?|[(|)]", re.DOTALL)


def subschemas(root: Schema) -> Iterator[Schema]:
    """Each schema that llguidance reads, once. The caller may change one before those inside it come."""
    waiting: list[Any] = [root]
    seen: dict[int, Schema] = {}
    while waiting:
        if isinstance(schema := waiting.pop(), list):
            waiting += schema
        elif isinstance(schema, dict) and id(schema) not in seen:
            seen[id(schema)] = schema
            yield schema
            waiting += [target(schema, root), *(schema.get(keyword) for keyword in _SUBSCHEMAS)]
            waiting += [list(named.values()) for key in _NAMED_SUBSCHEMAS if isinstance(named := schema.get(key), dict)]


def target(schema: object, root: Schema) -> Schema | None:
    """The part of `root` that `schema` refers to."""
    if not isinstance(schema, dict) or not isinstance(reference := schema.get("$ref"), str):
        return None
    start, *path = unquote(reference).split("/")
    part: Any = root if start == "#" else None
    for step in path:
        if isinstance(part, list) and step.isdecimal() and len(step) < 10:
            part = part[int(step)] if int(step) < len(part) else None
        else:
            part = part.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(part, dict) else None
    return part if isinstance(part, dict) else None


def simplify(root: Schema) -> None:
    """Drop each keyword that asserts nothing, and rewrite those that llguidance knows only in other words."""
    for schema in subschemas(root):
        for keyword in [keyword for keyword in schema if _asserts_nothing(keyword, schema)]:
            del schema[keyword]
        if "not" in schema and _allows_all(schema["not"]):  # zod's never
            del schema["not"]
            schema["enum"] = []
        if isinstance(names := schema.get("propertyNames"), dict):
            _rewrite_names(schema, (len(names) == 1 and target(names, root)) or names)


def drop_unenforced(root: Schema) -> set[str]:
    """Drop the assertions of a simplified schema that cannot be enforced, and return their keywords."""
    dropped: set[str] = set()
    for schema in subschemas(root):
        keywords = schema.keys() & _TYPE_OF.keys()
        if _is_beyond_regular(schema.get("pattern")):
            keywords.add("pattern")
        for keyword in keywords:
            del schema[keyword]
        dropped |= keywords
    return dropped


def alternatives(pattern: str) -> list[str]:
    """The branches of a regex's outermost `|`."""
    branches, start, depth = [], 0, 0
    for found in _REGEX_PARTS.finditer(pattern):
        depth += found[0].startswith("(") - (found[0] == ")")
        if found[0] == "|" and not depth:
            branches.append(pattern[start : found.start()])
            start = found.end()
    return [*branches, pattern[start:]]


def _asserts_nothing(keyword: str, schema: Schema) -> bool:
    value, kind, kinds = schema[keyword], _TYPE_OF.get(keyword), schema.get("type")
    if kind and isinstance(kinds, str | list) and kind not in (kinds if isinstance(kinds, list) else [kinds]):
        return True
    match keyword:
        case "format":
            return value not in tuple(FORMAT_PATTERNS)  # by equality, since it may be any JSON
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "propertyNames":
            return _allows_all(value, "string")
        case "unevaluatedItems":
            return _allows_all(value) or not isinstance(schema.get("items", []), list)
        case "unevaluatedProperties":
            return _allows_all(value) or "additionalProperties" in schema
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return isinstance(value, dict) and all(each == [] or _allows_all(each) for each in value.values())
        case "contains" | "minContains" | "maxContains":
            return "contains" not in schema or (schema.get("minContains") == 0 and "maxContains" not in schema)
        case "if" | "then" | "else":
            return "if" not in schema or all(_allows_all(schema.get(branch, True)) for branch in ("then", "else"))
        case "not":
            return value is False
    return keyword in _ANNOTATIONS


def _allows_all(schema: object, kind: str | None = None) -> bool:
    """Whether a schema allows every value, or every one of that type."""
    if not isinstance(schema, dict):
        return schema is True
    idle = {"type": kind, "minLength": 0}
    return all((key in idle and idle[key] == schema[key]) or _asserts_nothing(key, schema) for key in schema)


def _rewrite_names(schema: Schema, names: Schema) -> None:
    """Rewrite a record whose keys are listed, or match a pattern, as an object with just those properties."""
    keywords = {key: value for key, value in names.items() if not _asserts_nothing(key, names)}
    if keywords.pop("type", "string") != "string" or schema.get("properties") or schema.get("patternProperties"):
        return
    values = schema.get("additionalProperties", True)
    match list(keywords.items()):
        case []:
            pass
        case [("enum", list(keys))] | [("const", str(keys))]:
            keys = [keys] if isinstance(keys, str) else [key for key in keys if isinstance(key, str)]
            schema |= {"properties": dict.fromkeys(keys, values), "additionalProperties": False}
        case [("pattern", str(pattern))] if not _is_beyond_regular(pattern):
            schema |= {"patternProperties": {pattern: values}, "additionalProperties": False}
        case _:
            return
    del schema["propertyNames"]


def _is_beyond_regular(pattern: object) -> bool:
    """Whether a regex looks around, or refers back."""
    return isinstance(pattern, str) and any(found[1] for found in _REGEX_PARTS.finditer(pattern))

"""Prepares a JSON schema for llguidance."""

import json
from typing import Any

from kodkod.text.constraints.keywords import drop_unenforced, simplify, subschemas, target

_JSON_WHITESPACE = r" |\n[ \t]{0,32}"
"""What may stand between two JSON tokens: enough to pretty-print, and too little to pad with."""

_MOST_COMPARED = 10**6  # many oneOfs can refer to one large definition


def prepared(schema: Any) -> str:
    """The schema as JSON for llguidance. Raises `ValueError` for a fault that shows before that compiles it."""
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise ValueError('it must be an object, such as {"type": "object"}')
    simplify(schema)
    _relax_one_ofs(schema)
    options = schema.setdefault("x-guidance", {})
    if isinstance(options, dict) and "whitespace_flexible" not in options:
        options.setdefault("whitespace_pattern", _JSON_WHITESPACE)
    return json.dumps(schema, allow_nan=False)


def loosen(schema: dict[str, Any], *, exact: bool) -> set[str]:
    """Drop what cannot be enforced, and return its keywords. Unless `exact`, several branches of a oneOf may match."""
    simplify(schema)
    _relax_one_ofs(schema)
    for inner in () if exact else subschemas(schema):
        if "oneOf" in inner and "anyOf" not in inner:
            inner["anyOf"] = inner.pop("oneOf")
    return drop_unenforced(schema)


def _relax_one_ofs(schema: dict[str, Any]) -> None:
    compared = 0
    for inner in list(subschemas(schema)):
        if "anyOf" not in inner and isinstance(inner.get("oneOf"), list):
            branches = [_resolved(branch, schema) for branch in inner["oneOf"]]
            if (compared := compared + sum(map(_breadth, branches))) > _MOST_COMPARED:
                raise ValueError("its oneOfs have too much to compare. Use anyOf")
            _relax_one_of(inner, branches)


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


def _resolved(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """The definition that `schema` refers to, or `schema` itself."""
    return target(schema, root) or (schema if isinstance(schema, dict) else {})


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

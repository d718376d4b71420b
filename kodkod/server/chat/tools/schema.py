"""An offered tool, and what its JSON schema says about its arguments."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from kodkod.errors import KodkodError

Schema = dict[str, Any]

_MOST_STEPS = 256  # references can loop, or multiply
_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@dataclass(frozen=True)
class Tool:
    name: str
    function: Mapping[str, Any]  # as it was sent, with a description and parameters even if it had none

    @classmethod
    def parse(cls, offer: Mapping[str, Any]) -> "Tool":
        """From an entry of `tools`, or of the older `functions`."""
        function = offer.get("function", offer)
        name = function.get("name") if isinstance(function, dict) else None
        if offer.get("type") not in ("function", None) or not isinstance(name, str) or not name:
            raise KodkodError('Only function tools work. Send {"type": "function", "function": {"name": ...}}.')
        filled = {key: value for key, value in function.items() if value is not None and key != "type"}
        if not isinstance(parameters := filled.get("parameters", {}), dict):
            raise KodkodError(f"The parameters of '{name}' must be a JSON schema. Send an object, or leave them out.")
        # Templates read both without looking.
        filled.setdefault("description", "")
        filled["parameters"] = parameters or {"type": "object", "properties": {}}
        return cls(name, filled)

    @property
    def parameters(self) -> Schema:
        schema: Schema = self.function["parameters"]
        return schema

    @property
    def offer(self) -> dict[str, Any]:
        return {"type": "function", "function": self.function}

    def branches(self, schema: object) -> list[Schema]:
        """The alternatives that a part of `parameters` allows, each with one type at most, and no reference."""
        found, waiting = [], [schema if isinstance(schema, dict) else {}]
        for _ in range(_MOST_STEPS):
            if not waiting:
                break
            current = waiting.pop(0)
            if (expanded := self._expand(current)) is None:
                found.append(current)
            else:
                waiting[:0] = expanded
        return found + waiting

    def kinds_of(self, key: str) -> set[str]:
        """The JSON types that an argument may have. Empty if any will do."""
        properties = [branch.get("properties") for branch in self.branches(self.parameters)]
        schemas = [named[key] for named in properties if isinstance(named, dict) and key in named]
        each = [kinds(branch) for schema in schemas for branch in self.branches(schema)]
        return set().union(*each) if all(each) else set()

    def _expand(self, schema: Schema) -> list[Schema] | None:
        def without(key: str) -> Schema:
            return {name: value for name, value in schema.items() if name != key}

        if isinstance(reference := schema.get("$ref"), str) and (target := self._target(reference)) is not None:
            return [_merged(without("$ref"), target)]
        if isinstance(parts := schema.get("allOf"), list):
            return [_merged(without("allOf"), *map(self._followed, parts))]
        for key in ("anyOf", "oneOf"):
            if isinstance(schema.get(key), list):
                return [_merged(without(key), part) for part in schema[key]]
        if isinstance(schema.get("type"), list):
            return [{**schema, "type": kind} for kind in schema["type"]]
        return None

    def _followed(self, part: object) -> object:
        reference = part.get("$ref") if isinstance(part, dict) else None
        return (self._target(reference) if isinstance(reference, str) else None) or part

    def _target(self, reference: str) -> Schema | None:
        start, *path = unquote(reference).split("/")
        target: Any = self.parameters if start == "#" else None
        for step in path:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return target if isinstance(target, dict) else None


def kind_of(value: object) -> str:
    return _KINDS.get(type(value), "null")


def listed(branch: Schema) -> list[Any] | None:
    """The values that a branch allows, if it lists them."""
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else None


def kinds(branch: Schema) -> set[str]:
    if "type" in branch:
        return {str(branch["type"])}
    if "properties" in branch or "items" in branch:
        return {"object" if "properties" in branch else "array"}
    return set(map(kind_of, listed(branch) or ()))


def _merged(schema: Schema, *others: object) -> Schema:
    for other in others:
        if isinstance(other, dict):
            shared = {}
            for key, kind in (("properties", dict), ("required", list)):
                if isinstance(schema.get(key), kind) and isinstance(other.get(key), kind):
                    shared[key] = schema[key] | other[key] if kind is dict else schema[key] + other[key]
            schema = schema | other | shared
    return schema

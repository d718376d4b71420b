"""An offered tool, and what its JSON schema says about its arguments."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kodkod.errors import KodkodError
from kodkod.text.constraints.keywords import target

ToolSchema = dict[str, Any]

_MOST_WORK = 50_000  # keys and items copied for one question. References can loop, or multiply.
_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@dataclass(frozen=True)
class Tool:
    name: str
    function: Mapping[str, Any]  # as it was sent, with a description and parameters even if it had none
    _kinds: dict[str, set[str]] = field(default_factory=dict, init=False, compare=False, repr=False)

    @classmethod
    def parse(cls, offer: Mapping[str, Any]) -> "Tool":
        """The tool in an entry of `tools`, or of the older `functions`."""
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
    def parameters(self) -> ToolSchema:
        schema: ToolSchema = self.function["parameters"]
        return schema

    @property
    def offer(self) -> dict[str, Any]:
        return {"type": "function", "function": self.function}

    @property
    def strict(self) -> bool:
        return bool(self.function.get("strict"))

    @property
    def argument_names(self) -> list[str]:
        return [key for named in self._properties for key in named]

    def branches(self, schema: object) -> list[ToolSchema]:
        """The alternatives that a part of `parameters` allows, each with one type at most, and no reference."""
        return _Unfolding(self).branches(schema)

    def declares(self, key: str) -> bool:
        return any(key in named for named in self._properties)

    def may_take(self, key: str) -> bool:
        """Whether an argument is declared, or none is."""
        return self.declares(key) or not any(self._properties)

    def kinds_of(self, key: str) -> set[str]:
        """The JSON types that an argument may have. Empty if any will do, or if there is no telling."""
        if key not in self._kinds:
            unfolding, each = _Unfolding(self), []
            schemas = [named[key] for named in self._properties if key in named]
            with suppress(KodkodError):
                each = [kinds(branch) for schema in schemas for branch in unfolding.branches(schema)]
            self._kinds[key] = set().union(*each) if all(each) else set()
        return self._kinds[key]

    @cached_property
    def _properties(self) -> list[ToolSchema]:
        try:
            branches = self.branches(self.parameters)
        except KodkodError:
            branches = [self.parameters]
        return [named for branch in branches if isinstance(named := branch.get("properties"), dict)]


class _Unfolding:
    """Follows references and unions, within a bound: it may run while other replies wait."""

    def __init__(self, tool: Tool) -> None:
        self._tool, self._work = tool, _MOST_WORK

    def branches(self, schema: object) -> list[ToolSchema]:
        found, waiting = [], [schema if isinstance(schema, dict) else {}]
        while waiting:
            if (expanded := self._expand(current := waiting.pop())) is None:
                found.append(current)
            else:
                waiting += reversed(expanded)
        return found

    def _expand(self, schema: ToolSchema) -> list[ToolSchema] | None:
        if (referred := self._target(schema)) is not None:
            return [self._merged(schema, "$ref", referred)]
        if isinstance(parts := schema.get("allOf"), list):
            return [self._merged(schema, "allOf", *(self._target(part) or part for part in parts))]
        for key in ("anyOf", "oneOf"):
            if isinstance(schema.get(key), list):
                return [self._merged(schema, key, part) for part in schema[key]]
        if isinstance(schema.get("type"), list):
            return [self._merged(schema, "type", {"type": kind}) for kind in schema["type"]]
        return None

    def _target(self, schema: object) -> ToolSchema | None:
        if not isinstance(schema, dict) or not isinstance(reference := schema.get("$ref"), str):
            return None
        self._spend(1 + len(reference) // 16)
        return target(schema, self._tool.parameters)

    def _merged(self, schema: ToolSchema, without: str, *others: object) -> ToolSchema:
        self._spend(len(schema) + len(others))
        schema = {name: value for name, value in schema.items() if name != without}
        for other in others:
            if isinstance(other, dict):
                shared = {}
                for key, kind in (("properties", dict), ("required", list)):
                    if isinstance(schema.get(key), kind) and isinstance(other.get(key), kind):
                        shared[key] = schema[key] | other[key] if kind is dict else schema[key] + other[key]
                schema = schema | other | shared
                self._spend(len(schema) + sum(map(len, shared.values())))
        return schema

    def _spend(self, work: int) -> None:
        self._work -= work
        if self._work < 0:
            raise KodkodError(
                f"The parameters of '{self._tool.name}' have too many alternatives, or references that lead only to "
                "each other. Simplify the schema."
            )


def kind_of(value: object) -> str:
    return _KINDS.get(type(value), "null")


def listed_values(branch: ToolSchema) -> list[Any] | None:
    """The values that a branch allows, if it lists them."""
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else None


def kinds(branch: ToolSchema) -> set[str]:
    if "type" in branch:
        return {str(branch["type"])}
    if "properties" in branch or "items" in branch:
        return {"object" if "properties" in branch else "array"}
    return set(map(kind_of, listed_values(branch) or ()))

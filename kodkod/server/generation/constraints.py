"""From a request's schema, regex and grammar fields to the engine's constraints."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from kodkod.protocol.types import Constraint
from kodkod.server.generation.bodies import GenerationBody
from kodkod.server.http.errors import ApiError

_WRAPPER_KEYS = frozenset({"name", "description", "strict"})
_LARK_START = re.compile(r"(?m)^[ \t]*start[ \t]*:(?!:)")


def constraints_in(body: GenerationBody) -> Iterator[tuple[str, Constraint]]:
    """Each constraint, with the field that it came from."""
    if body.response_format and (schema := _format_schema(body)) is not None:
        yield "response_format", _schema(schema, "response_format")
    if body.json_schema not in (None, "", {}):  # clients send empty ones for none
        yield "json_schema", _schema(body.json_schema, "json_schema")
    if body.regex_pattern:
        yield "regex_pattern", Constraint("regex", body.regex_pattern)
    if body.grammar_string.strip():
        is_gbnf = "::=" in body.grammar_string and not _LARK_START.search(body.grammar_string)
        yield "grammar_string", Constraint("gbnf" if is_gbnf else "lark", body.grammar_string)
    if body.guided_choice:
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in body.guided_choice)
        yield "guided_choice", Constraint("lark", f"start: {choices}")


def _format_schema(body: GenerationBody) -> Any:
    kind = body.response_format.get("type", "text")
    given = [schema for name in ("json_schema", "schema") if (schema := body.response_format.get(name)) is not None]
    if kind == "text":
        return None
    if kind not in ("json", "json_object", "json_schema"):
        problem = f"The type of response_format is {kind!r:.60}. Use text, json_object or json_schema."
        raise ApiError(400, problem, param="response_format")
    if given or body.json_schema:
        return given[0] if given else None
    if kind == "json_schema":
        problem = 'response_format has no schema. Send it as "json_schema": {"name": "...", "schema": {...}}.'
        raise ApiError(400, problem, param="response_format")
    return {"type": "object"}


def _schema(schema: Any, param: str) -> Constraint:
    if isinstance(schema, str):
        try:
            schema = from_json(schema, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"{param} is a string, but not valid JSON: {error}.", param=param) from error
    # OpenAI's wrapper. Its keys mean nothing in a schema, so taking it for one would allow any JSON.
    if isinstance(schema, dict) and ("schema" in schema or ("name" in schema and schema.keys() <= _WRAPPER_KEYS)):
        schema = schema.get("schema")
    if not isinstance(schema, dict):
        raise ApiError(400, f'{param} must hold a JSON schema, such as {{"type": "object"}}.', param=param)
    return Constraint("json_schema", json.dumps(schema, ensure_ascii=False))

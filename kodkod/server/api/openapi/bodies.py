"""JSON schemas for request bodies, from the models that check them."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from kodkod.protocol import limits
from kodkod.server.api.tabby.loading import LoadBody
from kodkod.server.generation.chat_body import BodyMessage
from kodkod.server.http.body import Json
from kodkod.settings.schema import KEYS

REFERENCE = "#/components/schemas/{model}"

_Token = Annotated[int, Field(ge=0)]
_Strings = str | list[str]

CHECKED_BY_HAND: dict[str, Any] = {
    **dict.fromkeys(
        ("banned_strings", "bad_words", "dry_sequence_breakers", "guided_choice", "include", "exclude"), _Strings
    ),
    **dict.fromkeys(("banned_tokens", "allowed_tokens", "stop_token_ids"), str | list[int]),
    "stop": str | list[str | _Token],
    "logprobs": bool | Annotated[int, Field(ge=0, le=limits.ALTERNATIVES)],
    "prompt": str | list[_Token] | list[str | list[_Token]],
    "content": str | list[Json] | None,
    "think": bool | str,
    "input": str | Annotated[list[str], Field(min_length=1)],
    "text": str | list[BodyMessage],
}
"""What the fields with a plain validator take, which pydantic cannot see."""


class _Generator(GenerateJsonSchema):
    def function_plain_schema(self, schema: Any) -> Json:
        return {}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> Json:
        described, model = super().model_schema(schema), schema["cls"]
        for name, field in model.model_fields.items():
            alias = field.validation_alias
            names = list(map(str, alias.choices)) if isinstance(alias, AliasChoices) else [name]
            if name in CHECKED_BY_HAND:
                described["properties"][names[0]] = _schema_of(CHECKED_BY_HAND[name])
            _add_other_names(described, names[0], names[1:])
        if model is LoadBody:
            described["properties"] |= {name: {"description": key.help} for name, key in KEYS.items() if key.per_model}
        return described


def body_schemas(bodies: Iterable[type[BaseModel]]) -> dict[str, Json]:
    """By class name, with those of the models inside them."""
    wanted: list[Any] = [(body, "validation") for body in bodies]
    schemas: dict[str, Json] = models_json_schema(wanted, ref_template=REFERENCE, schema_generator=_Generator)[1][
        "$defs"
    ]
    return schemas


def _schema_of(kind: Any) -> Json:
    schema = TypeAdapter(kind).json_schema(ref_template=REFERENCE, schema_generator=_Generator)
    return {key: value for key, value in schema.items() if key != "$defs"}


def _add_other_names(described: Json, main: str, others: list[str]) -> None:
    same = {key: value for key, value in described["properties"][main].items() if key != "default"}
    described["properties"] |= {other: same | {"description": f"Another name for {main}."} for other in others}
    if others and main in described.get("required", ()):
        described["required"].remove(main)
        described.setdefault("allOf", []).append({"anyOf": [{"required": [name]} for name in (main, *others)]})

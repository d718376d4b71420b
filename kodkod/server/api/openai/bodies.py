"""The bodies of generation requests."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, PlainValidator

from kodkod import limits
from kodkod.server.api.fields import SamplerFields, Strings, is_token, named


def _prompts(value: object) -> list[str | list[int]]:
    one = not isinstance(value, list) or all(map(is_token, value))
    prompts: list[Any] = value if isinstance(value, list) and not one else [value]
    if not all(isinstance(item, str) or (isinstance(item, list) and all(map(is_token, item))) for item in prompts):
        raise ValueError("Send a string, a list of token ids, or a list of either")
    return prompts


def _logprobs(value: object) -> bool | int:
    if not isinstance(value, int) or not 0 <= value <= limits.ALTERNATIVES:
        raise ValueError(f"Send true, false or a whole number from 0 to {limits.ALTERNATIVES}")
    return value


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationBody(SamplerFields):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=limits.COPIES)
    logprobs: Annotated[bool | int, PlainValidator(_logprobs)] = named("logprobs", "n_probs", default=False)
    top_logprobs: int = Field(0, ge=0, le=limits.ALTERNATIVES)

    response_format: dict[str, Any] = Field(default={})
    json_schema: Any = named("json_schema", "guided_json", default=None)
    regex_pattern: str = named("regex_pattern", "guided_regex", default="")
    grammar_string: str = named("grammar_string", "grammar", "guided_grammar", default="")
    guided_choice: Strings = Field(default=[])

    @property
    def choice_count(self) -> int:
        return self.n


class CompletionBody(GenerationBody):
    prompt: Annotated[list[str | list[int]], PlainValidator(_prompts)]
    echo: bool = False

    @property
    def choice_count(self) -> int:
        return len(self.prompt) * self.n

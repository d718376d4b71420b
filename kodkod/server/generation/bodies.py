"""The bodies of completion and chat requests, into which every dialect translates its own."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    ModelWrapValidatorHandler,
    PlainValidator,
    PrivateAttr,
    model_validator,
)

from kodkod.protocol import limits
from kodkod.server.generation.sampler_fields import SamplerFields, TokenId, at_most, is_token, named

# llama.cpp knows none of these, and SillyTavern sends them beside llama.cpp's.
_TABBY_NAMES = frozenset(
    {"repetition_penalty", "rep_pen", "dry_range"}
    | {"penalty_range", "repetition_range", "repetition_penalty_range", "rep_pen_range"}
)

# What llama.cpp turns off when one of its windows is 0. To TabbyAPI's clients, that is the whole context.
_EMPTY_WINDOWS = {
    "repeat_last_n": {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
    "dry_penalty_last_n": {"dry_multiplier": 0.0},
}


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


def _choices(value: object) -> list[str]:
    """The choices of `guided_choice`. An empty string alone is no choice, but in a list it is one."""
    choices: list[Any] = value if isinstance(value, list) else [] if value == "" else [value]
    if not all(isinstance(choice, str) for choice in choices):
        raise ValueError("Send a string or a list of strings")
    return choices


def _truncation(value: int | None) -> int | None:
    if value == 0:
        raise ValueError("Send how many of the prompt's last tokens to keep, or -1 for as many as fit")
    return value


_Choices = Annotated[list[str], PlainValidator(_choices, str | list[str]), at_most(limits.STRINGS)]
_Logprobs = Annotated[bool | int, PlainValidator(_logprobs, bool | Annotated[int, Field(ge=0, le=limits.ALTERNATIVES)])]


class StructuredOutputs(BaseModel, extra="allow"):
    """vLLM's form of the constraints."""

    json_schema: Any = named("json", default=None)
    json_object: bool | None = None
    regex: str | None = None
    grammar: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True), at_most(limits.STRINGS)] | None = None

    @model_validator(mode="after")
    def _refuse_others(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value and name != "disable_fallback":
                raise ValueError(f"{name!r:.60} is not supported. Send json, json_object, regex, grammar or choice")
        return self

    def as_fields(self) -> dict[str, Any]:
        """The constraints that are set, under their field names in `GenerationBody`."""
        schema = self.json_schema or ({"type": "object"} if self.json_object or self.json_schema == {} else None)
        given = {
            "json_schema": schema,
            "regex_pattern": self.regex,
            "grammar_string": self.grammar,
            "guided_choice": self.choice,
        }
        return {name: value for name, value in given.items() if value}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationBody(SamplerFields):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = named("n", "n_cmpl", "num_return_sequences", default=1, ge=1, le=limits.COPIES)
    logprobs: _Logprobs = named("logprobs", "n_probs", default=False)
    top_logprobs: int = Field(0, ge=0, le=limits.ALTERNATIVES)
    best_of: int = 1
    include_reasoning: bool = True
    truncate_prompt_tokens: Annotated[int | None, Field(ge=-1), AfterValidator(_truncation)] = None
    cache_prompt: bool = True
    cache_salt: str = ""

    response_format: dict[str, Any] = Field(default={})
    json_schema: Any = named("json_schema", "guided_json", default=None)
    regex_pattern: str = named("regex_pattern", "guided_regex", "regex", default="")
    grammar_string: str = named("grammar_string", "grammar", "guided_grammar", "ebnf", default="")
    guided_choice: _Choices = Field(default=[])
    structured_outputs: StructuredOutputs = StructuredOutputs()

    @model_validator(mode="wrap")
    @classmethod
    def _read_dialects(cls, sent: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Translate vLLM's `structured_outputs` and llama.cpp's empty windows into this server's fields."""
        body = validate(sent)
        for name, value in body.structured_outputs.as_fields().items():
            if getattr(body, name) and getattr(body, name) != value:
                raise ValueError(f"structured_outputs and {name} set the same kind of constraint. Send only one")
            setattr(body, name, value)
        if isinstance(sent, dict) and _TABBY_NAMES.isdisjoint(sent):
            for window, neutral in _EMPTY_WINDOWS.items():
                for name, value in neutral.items() if sent.get(window) in (0, "0") else ():
                    setattr(body, name, value)
        return body

    @property
    def constrained(self) -> bool:
        formatted = self.response_format.get("type", "text") != "text"
        return formatted or any((self.json_schema, self.regex_pattern, self.grammar_string.strip(), self.guided_choice))

    @property
    def choice_count(self) -> int:
        return self.n


class CompletionBody(GenerationBody):
    prompt: Annotated[list[str | list[int]], PlainValidator(_prompts, str | list[TokenId] | list[str | list[TokenId]])]
    echo: bool = False
    suffix: str = ""  # the text after the reply

    @property
    def choice_count(self) -> int:
        return len(self.prompt) * self.n


def _content(value: object) -> str | list[dict[str, Any]] | None:
    parts = isinstance(value, list) and all(isinstance(part, dict) for part in value)
    if value is None or isinstance(value, str) or (isinstance(value, list) and parts):
        return value
    raise ValueError('Send a string, or a list of parts such as {"type": "text", "text": "Hello"}')


def _think(value: object) -> bool | str:
    if not isinstance(value, bool | str):
        raise ValueError('Send true, false or an effort such as "low"')
    return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value


# Without `fail_fast`, pydantic would describe each of a million faults.
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]


class BodyMessage(BaseModel, extra="allow", title="Message"):  # templates may use extras, such as name and tool_call_id
    role: str = Field("user", min_length=1)
    content: Annotated[Any, PlainValidator(_content, str | list[dict[str, Any]] | None)] = None
    tool_calls: Objects | None = None
    function_call: dict[str, Any] | None = None

    def as_sent(self) -> dict[str, Any]:
        return {"role": self.role, **self.model_dump(exclude_unset=True)}


class ReasoningOptions(BaseModel):
    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None


@dataclass(frozen=True)
class ChatExtensions:
    """What other dialects can ask of a chat, and the chat route has no field for."""

    translated: bool = False  # neighbouring turns of one role are merged, and later system turns keep their places
    unlisted_tools: frozenset[str] = frozenset()  # a message defines them, so they are callable but not offered
    prefill_only: bool = False  # the prompt is read into the cache, and nothing is generated


class ChatBody(GenerationBody):
    messages: Annotated[list[BodyMessage], Field(min_length=1, fail_fast=True), at_most(limits.MESSAGES)]
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    response_prefix: str = ""
    prompt_template: str = ""
    template_vars: dict[str, Any] = named("template_vars", "chat_template_kwargs", default={})

    reasoning: ReasoningOptions = ReasoningOptions()
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    think: Annotated[bool | str | None, PlainValidator(_think, bool | str)] = None
    verbosity: str | None = None
    reasoning_budget_tokens: int = named(
        "reasoning_budget_tokens", "reasoning_budget", "thinking_budget", "thinking_token_budget", default=-1
    )
    reasoning_budget_message: str | None = Field(None, max_length=limits.BUDGET_MESSAGE_LENGTH)

    tools: Annotated[Objects, at_most(limits.TOOLS)] = Field(default=[])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    functions: Annotated[Objects, at_most(limits.TOOLS)] = Field(default=[])
    function_call: Any = "auto"

    _extensions: ChatExtensions = PrivateAttr(ChatExtensions())

    @property
    def extensions(self) -> ChatExtensions:
        return self._extensions

    def extend(self, extensions: ChatExtensions) -> Self:
        self._extensions = extensions
        return self

    @property
    def legacy_calls(self) -> bool:
        """Whether the tools came as `functions`, whose callers read `function_call` in the reply."""
        return bool(self.functions) and not self.tools

"""The request fields that work, under OpenAI's names and the other names that clients use for them."""

from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PlainValidator

MAX_COPIES = 128
MAX_CHOICES = 2048
MAX_ALTERNATIVES = 100


def _named(*names: str, **constraints: Any) -> Any:
    """A field with several names. If more than one is sent, the first of these wins."""
    return Field(validation_alias=AliasChoices(*names), **constraints)


# Unions are checked by hand: pydantic would report one failure for every member, and none of them helpful.


def _is_token(value: object) -> bool:
    return type(value) is int and value >= 0


def _prompts(value: object) -> list[str | list[int]]:
    one = not isinstance(value, list) or all(map(_is_token, value))
    prompts: list[Any] = value if isinstance(value, list) and not one else [value]
    if not all(isinstance(item, str) or (isinstance(item, list) and all(map(_is_token, item))) for item in prompts):
        raise ValueError("Send a string, a list of token ids, or a list of either")
    return prompts


def _stops(value: object) -> list[str | int]:
    stops: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(stop, str) or _is_token(stop) for stop in stops):
        raise ValueError("Send a string, or a list of strings and token ids")
    return stops


def _logprobs(value: object) -> bool | int:
    if not isinstance(value, int) or not 0 <= value <= MAX_ALTERNATIVES:
        raise ValueError(f"Send true, false or a whole number from 0 to {MAX_ALTERNATIVES}")
    return value


def _content(value: object) -> str | list[dict[str, Any]] | None:
    parts = isinstance(value, list) and all(isinstance(part, dict) for part in value)
    if value is None or isinstance(value, str) or (isinstance(value, list) and parts):
        return value
    raise ValueError('Send a string, or a list of parts such as {"type": "text", "text": "Hello"}')


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationBody(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_COPIES)
    max_tokens: int | None = _named(
        *("max_tokens", "max_completion_tokens", "max_length", "max_new_tokens", "n_predict", "num_predict"),
        default=None,
        ge=0,
    )
    stop: Annotated[list[str | int], PlainValidator(_stops)] = _named(
        "stop", "stop_sequence", "stopping_strings", default=[]
    )
    ignore_eos: bool = False
    ban_eos_token: bool = False
    add_bos_token: bool | None = None
    logprobs: Annotated[bool | int, PlainValidator(_logprobs)] = _named("logprobs", "n_probs", default=False)
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    seed: int = _named("seed", "sampler_seed", default=-1)
    temperature: float = Field(1, ge=0, le=10)
    top_k: int = Field(0, ge=-1)
    top_p: float = Field(1, ge=0, le=1)
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = _named("repetition_penalty", "rep_pen", "repeat_penalty", default=1, ge=0.01, le=100)
    presence_penalty: float = Field(0, ge=-100, le=100)
    frequency_penalty: float = Field(0, ge=-100, le=100)
    logit_bias: dict[int, float] = {}

    def unread(self) -> dict[str, Any]:
        """What was sent besides the fields above and their other names."""
        aliases = [field.validation_alias for field in type(self).model_fields.values()]
        known = [name for alias in aliases if isinstance(alias, AliasChoices) for name in alias.choices]
        return {name: value for name, value in (self.model_extra or {}).items() if name not in known}


class CompletionBody(GenerationBody):
    prompt: Annotated[list[str | list[int]], PlainValidator(_prompts)]
    echo: bool = False


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")  # such as name and tool_call_id, which templates may use

    role: str = "user"
    content: Annotated[Any, PlainValidator(_content)] = None
    tool_calls: list[dict[str, Any]] | None = None


class ChatBody(GenerationBody):
    messages: list[Message] = Field(min_length=1)
    add_generation_prompt: bool = True
    template_vars: dict[str, Any] = _named("template_vars", "chat_template_kwargs", default={})
    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"

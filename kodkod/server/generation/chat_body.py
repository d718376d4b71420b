"""The body of a chat request."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, PlainValidator

from kodkod.protocol import limits
from kodkod.server.generation.bodies import GenerationBody
from kodkod.server.generation.sampler_fields import at_most, named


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
_Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]


class BodyMessage(BaseModel, extra="allow", title="Message"):  # templates may use extras, such as name and tool_call_id
    role: str = Field("user", min_length=1)
    content: Annotated[Any, PlainValidator(_content, str | list[dict[str, Any]] | None)] = None
    tool_calls: _Objects | None = None
    function_call: dict[str, Any] | None = None

    def as_sent(self) -> dict[str, Any]:
        return {"role": self.role, **self.model_dump(exclude_unset=True)}


class ReasoningOptions(BaseModel):
    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None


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

    tools: Annotated[_Objects, at_most(limits.TOOLS)] = Field(default=[])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    functions: Annotated[_Objects, at_most(limits.TOOLS)] = Field(default=[])
    function_call: Any = "auto"

    @property
    def legacy_calls(self) -> bool:
        """Whether the tools came as `functions`, whose callers read `function_call` in the reply."""
        return bool(self.functions) and not self.tools

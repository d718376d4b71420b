"""What a chat request's tools, and its choice among them, mean for the prompt, the constraints and the reply."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from kodkod.chat.fitting import turns
from kodkod.chat.framing import Framing
from kodkod.chat.messages import Message
from kodkod.chat.template import ChatTemplate
from kodkod.chat.tools.describing import demand, offer
from kodkod.chat.tools.forcing import call_grammar, enforceable, strict_grammar, unchecked
from kodkod.chat.tools.format import ToolFormat
from kodkod.chat.tools.formats import TOOL_FORMATS, detect_format, format_named
from kodkod.chat.tools.formats.cohere import COMMAND_R
from kodkod.chat.tools.formats.hermes import HERMES
from kodkod.chat.tools.schema import Tool
from kodkod.errors import KodkodError
from kodkod.protocol.types import Constraint
from kodkod.server.generation.bodies import ChatBody
from kodkod.server.generation.notices import Notices
from kodkod.server.generation.sizes import fits
from kodkod.server.hosting.served import ServedModel
from kodkod.server.http.errors import ApiError, as_api_error


@dataclass(frozen=True)
class ToolUse:
    template: ChatTemplate
    offered: tuple[Tool, ...]  # to the template
    allowed: tuple[Tool, ...]  # in the reply
    forced: bool
    several: bool  # a reply may hold more than one call
    format: ToolFormat
    taught: bool  # the template shows the model the tools, and is known to write this format
    param: str
    offer: str  # of the tools, for the system turn of a template that ignores them
    foreign_calls: bool  # the template would write past calls in another format than the one that is offered

    @property
    def framing(self) -> Framing | None:
        return self.template.framing or self.format.framing

    def rewrite(self, messages: list[Message]) -> list[Message]:
        """The conversation, with whatever the template would not tell the model about the tools."""
        if self.forced and not self.taught:
            return turns.with_preamble(messages, demand(self.format, self.allowed))
        return turns.with_system_text(messages, self.offer) if self.offer else messages


def tool_use(body: ChatBody, model: ServedModel, template: ChatTemplate, notices: Notices) -> ToolUse:
    param = "functions" if body.legacy_calls else "tools"
    choice_param = "function_call" if body.tool_choice == "auto" else "tool_choice"
    with as_api_error(400, param, lead=f"{param}: "):
        tools = {tool.name: tool for tool in map(Tool.parse, body.tools or body.functions)}
    mode, names = _read_choice(getattr(body, choice_param) or "auto", choice_param)
    if missing := [name for name in names or () if name not in tools]:
        message = f"{choice_param} names {missing[0]!r:.80}, which is not in {param}. Add it there, or name another."
        raise ApiError(400, message, param=choice_param)
    usable = () if mode == "none" else tuple(tools.values())
    offered = tuple(tool for tool in usable if tool.name not in body.extensions.unlisted_tools) or usable
    allowed = usable if names is None else tuple(tools[name] for name in dict.fromkeys(names))
    forced = mode in ("required", "named")
    if forced and not allowed:
        raise ApiError(400, f"{choice_param} demands a call, but no tool is offered. Send {param}.", param=choice_param)
    form = format_named(model.settings.tool_format or "") or detect_format(template.tool_source or template.source)
    if form is COMMAND_R and not forced:
        # Its template for tools demands a call in every reply, and has the model call `directly-answer` for none.
        template = replace(template, tool_source=None)
    taught = bool(offered and form and template.reads_tools)
    described = ""
    if offered and not forced and not template.reads_tools:
        notices.warn(f"The chat template of {model.name} ignores tools, so they are described in the system turn.")
        described = offer(form or HERMES, offered)
    elif offered and not forced and not taught:
        known = ", ".join(TOOL_FORMATS)
        notices.warn(f"The tool format of {model.name} is not one of {known}, so its calls may come back as text.")
    return ToolUse(
        template=template,
        offered=offered,
        allowed=allowed,
        forced=forced,
        several=body.parallel_tool_calls and not body.legacy_calls and mode != "named",
        format=form or HERMES,
        taught=taught,
        param=param,
        offer=described,
        foreign_calls=bool(described) and form is None and "tool_calls" in template.source,
    )


def check_offer(use: ToolUse, model: ServedModel) -> None:
    """Refuse tools whose description alone fills the context. No shortening of the conversation would make room."""
    if not fits(model, use.offer, context := model.engine.info.max_seq_len):
        message = (
            f"The schemas in {use.param} alone exceed the context of {context} tokens. Offer fewer tools, or start the "
            "server with a larger --max-seq-len."
        )
        raise ApiError(400, message, param=use.param)


@dataclass(frozen=True)
class Bounds:
    """The constraints on a reply, and whether it may hold tool calls."""

    constraints: tuple[Constraint, ...]
    may_call: bool
    free_text: bool  # the constraints hold only the arguments of calls, if there are any
    fallback: tuple[Constraint, ...] = ()  # for constraints that do not compile


def constrain(use: ToolUse, given: tuple[Constraint, ...], notices: Notices) -> Bounds:
    """Combine the request's constraints, `given`, with the grammars for its tool calls."""
    with as_api_error(400, use.param, code="invalid_constraint", lead=f"{use.param}: "):
        if use.forced:
            if given:
                notices.warn("A forced tool call leaves no answer, so the response format or grammar did not apply.")
            calls = _calls(use, [enforceable(tool, notices.warn) for tool in use.allowed])
            return Bounds((calls,), may_call=True, free_text=False)
        if given:
            may_call = (use.taught or use.offer) and use.allowed
            return _calls_or(given, use, notices) if may_call else Bounds(given, may_call=False, free_text=False)
        strict = [enforceable(tool, notices.warn) for tool in use.allowed if tool.strict]
        tags = use.framing.markup if use.framing else ()
        held = (replace(strict_grammar(use.format, strict, tags), origin=use.param),) if strict else ()
        return Bounds(held, may_call=bool(use.allowed), free_text=True)


def _calls(use: ToolUse, tools: Sequence[Tool]) -> Constraint:
    several = use.several and use.taught  # a model that was not taught to call does not know when to stop either
    return replace(call_grammar(use.format, tools, several), origin=use.param, instead=not use.forced)


def _calls_or(given: tuple[Constraint, ...], use: ToolUse, notices: Notices) -> Bounds:
    """Allow an answer that obeys `given`, or else calls. Only a strict tool's schema may fail the request."""
    loose = [enforceable(tool, notices.warn) if tool.strict else unchecked(tool) for tool in use.allowed]
    fallback = (*given, _calls(use, loose))
    with suppress(KodkodError):
        calls = _calls(use, [enforceable(tool, notices.warn) for tool in use.allowed])
        return Bounds((*given, calls), may_call=True, free_text=False, fallback=fallback)
    return Bounds(fallback, may_call=True, free_text=False)


def _read_choice(choice: Any, param: str) -> tuple[str, Sequence[str] | None]:
    """The mode of a `tool_choice`, and the only tools that may be called if it names any."""
    match choice:
        case "auto" | "none" | "required":
            return choice, None
        case "any":
            return "required", None
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            return mode, [_name_in(tool, param) for tool in tools]
    return "named", [_name_in(choice, param)]


def _name_in(choice: Any, param: str) -> str:
    match choice:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    message = f'{param} must be auto, none, required or {{"type": "function", "function": {{"name": "..."}}}}.'
    raise ApiError(400, message, param=param)

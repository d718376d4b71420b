"""From a chat request's body to a `Generation`. This renders and tokenizes, so it runs off the event loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from kodkod.chat.controls import unmarked
from kodkod.chat.fitting.turns import neighbours_merged
from kodkod.chat.framing import Framing
from kodkod.chat.messages import plain_messages
from kodkod.chat.prompt import Opening
from kodkod.chat.reasoning import ThoughtTags, thought_tags
from kodkod.chat.renderers import RendererLost
from kodkod.chat.splitter import Markup
from kodkod.chat.template import ChatTemplate
from kodkod.errors import KodkodError
from kodkod.protocol import limits
from kodkod.protocol.types import Reasoning
from kodkod.server.generation.bodies import ChatBody
from kodkod.server.generation.chat_tools import ToolUse, check_offer, constrain, tool_use
from kodkod.server.generation.generation import EncodedPrompt, Generation
from kodkod.server.generation.notices import Notices
from kodkod.server.generation.request import request_template
from kodkod.server.generation.sizes import check_copies, kept_tokens, prompt_tokens
from kodkod.server.generation.unsupported import review
from kodkod.server.hosting.served import ServedModel
from kodkod.server.http.errors import ApiError
from kodkod.settings.schema import Settings


@dataclass(frozen=True)
class _Written:
    """A chat's prompt, and what was decided on the way to it."""

    template: ChatTemplate
    tags: ThoughtTags | None
    use: ToolUse
    opening: Opening
    unwanted_thought: bool  # thinking is off, which the template cannot tell the model

    @property
    def text(self) -> str:
        return self.opening.head + self.opening.begun


def count_chat(body: ChatBody, model: ServedModel, notices: Notices) -> int:
    """The tokens of the prompt that `prepare_chat` would make, even if they exceed the context."""
    text = _write(body, model, notices).text
    if (length := len(unmarked(text))) > limits.TEXT_LENGTH:
        message = f"The prompt is too long: it has {length} characters. At most {limits.TEXT_LENGTH} are counted."
        raise ApiError(400, message, param="messages", code="context_length_exceeded")
    return len(model.controls.encode(text, bool(body.add_bos_token)))


def _write(body: ChatBody, model: ServedModel, notices: Notices) -> _Written:
    review(body.unread(), notices)
    settings, template = model.settings, model.template
    if template is None:
        message = f"{model.name} has no chat template. Use /v1/completions, or start the server with --prompt-template."
        raise ApiError(400, message, param="messages", code="no_chat_template")
    if body.prompt_template.removesuffix(".jinja") not in ("", template.name):
        message = f"The chat template is '{template.name}'. Drop prompt_template, or first POST /v1/template/switch."
        raise ApiError(400, message, param="prompt_template")
    tags = thought_tags(template.all_source, model.tokenizer, *settings.configured_tags)
    with rendering("messages"):
        messages = plain_messages((message.as_sent() for message in body.messages), notices.warn)
        if translated := body.extensions.translated:
            messages = neighbours_merged(template.with_known_roles(messages))
        use = tool_use(body, model, template, notices)
        offers, variables = [tool.offer for tool in use.offered], _variables(body, settings, template)
        writer = model.prompt_writer(offers, variables, notices.warn, use.format)
        writer = replace(writer, template=use.template, calls_as_text=use.foreign_calls, keeps_places=translated)
        if _continues(body, messages[-1]):
            opening = writer.resume([*use.rewrite(messages[:-1]), messages[-1]], tags)
        else:
            opening = Opening(writer.write(use.rewrite(messages), body.add_generation_prompt is not False))
    opening, is_off = (
        replace(opening, begun=opening.begun + body.response_prefix),
        variables.get("enable_thinking") is False,
    )
    if use.framing:
        opening = opening.headed(use.framing, answer_now=is_off and not use.allowed)
    if is_off and tags and not opening.begun and opening.thinking(tags) and "/no_think" in template.words:
        opening = Opening(opening.head.rstrip() + tags.end)  # what Nemotron Nano 2's writes for that word in a message
    return _Written(template, tags, use, opening, is_off and bool(use.framing and use.framing.addressed))


def prepare_chat(body: ChatBody, model: ServedModel, notices: Notices) -> Generation:
    written, settings, keep = _write(body, model, notices), model.settings, kept_tokens(body, model)
    template, tags, use, opening = written.template, written.tags, written.use, written.opening
    check_offer(use, model)
    with rendering("messages"):
        endings = model.endings
    prompts = [EncodedPrompt(prompt_tokens(model, written.text, bool(body.add_bos_token), "messages", keep, chat=True))]

    request = request_template(_ending_at(endings.tokens, body, model), model, notices, scored=bool(body.logprobs))
    bounds = constrain(use, request.constraints, notices)
    constraints, may_call = bounds.constraints, bounds.may_call
    if not bounds.free_text and not _is_asked_to_think(body, settings, written):
        # Or a model with spare tokens for thought would open one to escape the constraint, and never end it.
        tags = None
    reasoning, framing = _reasoning(body, model, written, tags, notices), use.framing
    if reasoning and constraints and may_call and use.format.interrupts and settings.tool_calls_in_reasoning:
        # Under constraints a reply cannot end inside its thoughts, so such a call would never be finished.
        reasoning = replace(reasoning, call_start=use.format.openers[0])
    markup = Markup(
        reasoning,
        use.format if may_call else None,
        {tool.name: tool for tool in use.allowed},
        parallel=use.several,
        calls_in_thought=settings.tool_calls_in_reasoning and not constraints,  # no grammar holds them to the schema
        shown_thoughts=_shown_thoughts(model, template.all_source, opening),
        constrained=not bounds.free_text,
        resumed=bool(opening.begun),
        framing=framing,
    )
    request = replace(request, stop_strings=request.stop_strings + endings.strings, turn_stops=endings.strings)
    request = replace(request, constraints=constraints, reasoning=reasoning)
    if markup.shown_thoughts and bounds.free_text and _budget(body, settings) is not None:
        own_tags = thought_tags(template.all_source, model.tokenizer)
        request = replace(request, reasoning=_reasoning(body, model, written, own_tags, notices))
    if framing and not use.forced:
        request = replace(request, reasoning=_with_header(request.reasoning, framing, opening))
    if opening.begun.endswith(" ") and "token_healing" not in body.model_fields_set:
        # SillyTavern ends a continued message with a space. As a token of its own, it is followed mostly by digits.
        request = replace(request, token_healing=True)
    request = replace(request, markup=tuple(tag for each in (markup.format, framing) if each for tag in each.markup))
    if may_call and not use.forced:
        # A ban takes the call back from its first token, where the model then begins its answer.
        bans = (text for text in use.format.refusals if not any(f'"{tool.name}"' in text for tool in use.allowed))
        request = replace(request, banned_strings=(*request.banned_strings, *bans))
    if body.extensions.prefill_only:
        request = replace(request, max_tokens=0, min_tokens=0)
    check_copies(prompts, request, body.n)
    split = markup if reasoning or may_call or framing else None
    return Generation(model, prompts, request, body.n, "messages", split, bounds.fallback)


@contextmanager
def rendering(param: str) -> Iterator[None]:
    """Give a status to each way in which the messages in the field `param` may fail to become a prompt."""
    try:
        yield
    except RendererLost as error:
        raise ApiError(503, str(error), code="renderer_lost") from error
    except KodkodError as error:
        raise ApiError(400, str(error), param=param) from error


def _is_asked_to_think(body: ChatBody, settings: Settings, written: _Written) -> bool:
    """Whether more than the vocabulary speaks of thought: a budget, the settings, the template or the prompt."""
    if _budget(body, settings) is not None or settings.start_in_reasoning == "always":
        return True
    return bool(thought_tags(written.template.all_source + unmarked(written.text), None, *settings.configured_tags))


def _with_header(block: Reasoning | None, framing: Framing, opening: Opening) -> Reasoning | None:
    """Tell the engine of the answer's header, unless the prompt is past it."""
    if not framing.answer_header or (block is None and (opening.begun or opening.answering(framing))):
        return block
    return replace(block or Reasoning("", framing.tags.end, open=False), answer_header=framing.answer_header)


def _shown_thoughts(model: ServedModel, source: str, opening: Opening) -> Reasoning | None:
    """The block of thought that `reasoning: false` leaves in the content."""
    if model.settings.reasoning is not False or not (tags := thought_tags(source, model.tokenizer)):
        return None
    return Reasoning(tags.start, tags.end, opening.thinking(tags))


def _ending_at(tokens: Sequence[int], body: ChatBody, model: ServedModel) -> ChatBody:
    """The body, with `tokens` treated as the model's own end tokens are."""
    name = "banned_tokens" if body.ban_eos_token else "stop_token_ids"
    known = (token for token in tokens if token < model.vocab_size)
    return body.model_copy(update={name: [*getattr(body, name), *known]})


def _continues(body: ChatBody, last: dict[str, Any]) -> bool:
    if body.continue_final_message is not None:
        return body.continue_final_message
    return last["role"] == "assistant" and "tool_calls" not in last and not body.add_generation_prompt


def _variables(body: ChatBody, settings: Settings, template: ChatTemplate) -> dict[str, Any]:
    think = body.think
    sources = [
        settings.template_vars_default,
        _thinking(body.reasoning.enabled, body.reasoning.effort),
        _thinking(think != "none", think) if isinstance(think, str) else _thinking(think, None),
        _thinking(body.enable_thinking, body.reasoning_effort),
        {"verbosity": body.verbosity} if body.verbosity else {},
        _response_format(body) if "response_format" in template.source else {},
        body.template_vars,
        {"enable_thinking": True} if settings.force_enable_thinking else {},
        settings.template_vars_force,
    ]
    return {name: value for source in sources for name, value in source.items()}


def _response_format(body: ChatBody) -> dict[str, Any]:
    """The variable from which Muse's and Cohere's templates show the model the schema that it will be held to."""
    match body.response_format:
        case {"type": "json_object"} | {"type": "json_schema", "json_schema": {"schema": dict()}}:
            return {"response_format": body.response_format}
    return {}


def _thinking(enabled: bool | None, effort: str | None) -> dict[str, Any]:
    if enabled is None and effort == "none":  # OpenAI's way to say so, which most templates do not read
        enabled = False
    variables = {"enable_thinking": enabled, "reasoning_effort": effort or None}
    return {name: value for name, value in variables.items() if value is not None}


def _budget(body: ChatBody, settings: Settings) -> int | None:
    budgets = (body.reasoning_budget_tokens, body.reasoning.max_tokens, settings.reasoning_budget_tokens)
    return next((budget for budget in budgets if budget is not None and budget >= 0), None)


def _reasoning(
    body: ChatBody, model: ServedModel, written: _Written, tags: ThoughtTags | None, notices: Notices
) -> Reasoning | None:
    settings, budget, opening = model.settings, _budget(body, model.settings), written.opening
    if tags is None:
        if budget is not None and settings.reasoning is not False:
            notices.warn(f"A reasoning budget was ignored: {model.name} is not known to think. See `reasoning: true`.")
        return None
    if settings.start_in_reasoning == "always":
        thinking = tags.end not in opening.begun and not opening.head.rstrip().endswith(tags.end)
    else:
        thinking = settings.start_in_reasoning == "auto" and opening.thinking(tags)
    if not thinking and not opening.may_think(tags, written.use.framing):
        return None
    if written.unwanted_thought:
        return Reasoning(tags.start, tags.end, thinking, budget=0)
    message = body.reasoning_budget_message
    if message is None:
        message = settings.reasoning_budget_message or ""
    return Reasoning(tags.start, tags.end, thinking, budget, message)

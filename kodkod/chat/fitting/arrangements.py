"""Finds a form of a conversation that its template neither refuses nor leaves anything out of."""

import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kodkod.chat.fitting import turns
from kodkod.chat.messages import ROLES, SYSTEM_ROLES, Arguments, Message
from kodkod.chat.renderers import TemplateRefused, TooCostly
from kodkod.chat.template import ChatTemplate
from kodkod.chat.tools.format import ToolFormat
from kodkod.protocol import limits

_Rewrite = Callable[[Sequence[Message]], list[Message]]


@dataclass(frozen=True)
class Arrangement:
    """A conversation's rewrites, in the order in which they apply. They go by the turns' shape, never their words."""

    calls: tuple[_Rewrite, ...] = ()
    order: _Rewrite | None = None
    apart: bool = False  # text and calls get a turn each
    gaps: tuple[_Rewrite, ...] = ()
    content: _Rewrite = list  # the only one after which content may be other than a string

    def turns(self, messages: Sequence[Message]) -> list[Message]:
        for rewrite in (*self.calls, self.order or list, turns.text_apart if self.apart else list, *self.gaps):
            messages = rewrite(messages)
        return list(messages)


@dataclass(frozen=True)
class Rendering:
    """All that a template is given, but for the messages."""

    template: ChatTemplate
    tools: Sequence[Mapping[str, Any]]
    variables: Mapping[str, Any]
    add_generation_prompt: bool
    keeps_places: bool = False  # a later system turn that is moved to the top counts as left out

    def of(self, messages: Sequence[Message]) -> str:
        return self.template.fill(messages, self.tools, self.variables, self.add_generation_prompt)

    def left_out(self, messages: Sequence[Message], content: _Rewrite = list) -> list[Message]:
        """The turns whose text or calls the template drops. A search for their own words would be misled by short or
        repeated ones, and by a template that edits them, so numbers stand in for those."""
        stem, owners = marker(), list[Message]()

        def number(turn: Message) -> str:
            owners.append(turn)
            return f"{stem}{len(owners) - 1:09}"

        def call_of(turn: Message, call: Mapping[str, Any]) -> Message:
            name, arguments = number(turn), turns.function_of(call).get("arguments")
            keys = arguments if isinstance(arguments, Mapping) else ()
            return {**call, "function": {"name": name, "arguments": Arguments.fromkeys(keys, name)}}

        def outline(turn: Message) -> Message:
            calls = [call_of(turn, call) for call in turn.get("tool_calls", ())]
            text = number(turn) if turn["content"].strip() else turn["content"]
            return {**turn, "content": text, **({"tool_calls": calls} if calls else {})}

        try:
            text = replace(self, tools=self.tools[:1]).of(content(list(map(outline, messages))))
        except TemplateRefused:  # the messages themselves will show whether it is their shape that is refused
            return []
        written = [int(part[:9]) for part in text.split(stem)[1:] if re.match(r"\d{9}", part)]
        found = {place: at for at, place in enumerate(written)}
        first = next((place for place, turn in enumerate(owners) if turn["role"] not in SYSTEM_ROLES), len(owners))

        def is_hoisted(place: int) -> bool:
            is_later = place > first and owners[place]["role"] in SYSTEM_ROLES
            return self.keeps_places and is_later and found[place] < found.get(first, 0)

        return [turn for place, turn in enumerate(owners) if place not in found or is_hoisted(place)]


@dataclass(frozen=True)
class Fit:
    arrangement: Arrangement
    text: str


class TurnsLeftOut(TemplateRefused):
    """A template drops some of a conversation in every arrangement, as a classifier's means to."""

    def __init__(self, lost: Sequence[Message]) -> None:
        if custom := [turn["role"] for turn in lost if turn["role"] not in ROLES]:
            fault = f"turns of role {custom[0]!r:.40}. Send system, user, assistant or tool."
        else:
            fault = (
                f"a turn of role '{lost[0]['role']}', however the messages are arranged. Send only the turns that it "
                "writes, or start the server with another --prompt-template, such as chatml."
            )
        super().__init__(f"The chat template leaves out {fault}")


def fit(messages: Sequence[Message], rendering: Rendering, form: ToolFormat, *, own_calls: bool) -> Fit:
    """The first arrangement that works. If none does, the one that loses least says why, or else the first refusal."""
    if not messages:
        return Fit(Arrangement(), rendering.of(messages))
    deadline = time.monotonic() + limits.TEMPLATE_ATTEMPTS_SECONDS
    tried: list[list[Message]] = []
    refusal: TemplateRefused | None = None
    losses: list[list[Message]] = []
    for style in _styles(messages, rendering, form, own_calls):
        for arrangement in _orders(style, rendering.add_generation_prompt):
            arranged = arrangement.turns(messages)
            if (given := arrangement.content(arranged)) in tried:
                continue
            if time.monotonic() > deadline:
                raise TooCostly(f"ran for over {limits.TEMPLATE_ATTEMPTS_SECONDS:g} seconds on forms of these messages")
            tried.append(given)
            if lost := rendering.left_out(arranged, arrangement.content):
                losses.append(lost)
                if any("tool_calls" in turn for turn in lost):
                    break  # which no order of turns mends
                continue
            try:
                return Fit(arrangement, rendering.of(given))
            except TemplateRefused as error:
                refusal = refusal or error
    if refusal and not losses:
        raise refusal
    raise TurnsLeftOut(
        min(losses, key=lambda lost: sum(len(turn["content"]) + ("tool_calls" in turn) for turn in lost))
    )


def marker() -> str:
    """Text that no message holds, and that passes through a template's filters unchanged."""
    return str(secrets.randbits(128))


def _styles(
    messages: Sequence[Message], rendering: Rendering, form: ToolFormat, own_calls: bool
) -> Iterator[Arrangement]:
    """Ways to write calls and content. With `own_calls`, the template's own come first."""
    source = rendering.template.source_for(rendering.tools)
    as_text = partial(turns.calls_as_text, form=form, keep_results=False)
    if not any("tool_calls" in turn for turn in messages):
        yield Arrangement()
    elif not own_calls:
        pass
    elif "tool_calls" in source:
        own = (turns.one_call_a_turn,) if form.single else ()
        yield Arrangement(own)
        for calls in ((*own, turns.readable), (turns.readable, turns.one_call_a_turn)):
            for apart in (False, True):
                yield Arrangement(calls, apart=apart)
                yield Arrangement(calls, apart=apart, content=turns.null_beside_calls)
    elif {"metadata", "observation"} <= rendering.template.words:
        yield Arrangement((turns.calls_as_metadata,))
    elif "tool" in rendering.template.words:
        yield Arrangement((partial(as_text, keep_results=True),))
    yield Arrangement((as_text,))
    if _reads_only_parts(rendering):
        yield Arrangement((as_text,), content=turns.content_as_parts)


def _reads_only_parts(rendering: Rendering) -> bool:
    """Whether the template shows text only from a list of parts. Another might print such a list as Python does."""
    if "text" not in rendering.template.words:
        return False
    text = marker()
    try:
        return text not in rendering.of([{"role": "user", "content": text}])
    except TemplateRefused:
        return True


def _orders(style: Arrangement, add_generation_prompt: bool) -> Iterator[Arrangement]:
    """Ever stricter orders of turns."""
    yield style
    last = [(turns.bridged, turns.user_last)] if add_generation_prompt else []
    for keep_system in (True, False):
        for gaps in ((), (turns.bridged,), *last):
            yield replace(style, order=partial(turns.alternating, keep_system=keep_system), gaps=gaps)

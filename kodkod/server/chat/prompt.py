"""Writes a conversation as a prompt: for a new turn, or to continue the last one."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from kodkod.errors import KodkodError
from kodkod.server.chat import turns
from kodkod.server.chat.messages import Message
from kodkod.server.chat.reasoning import ThoughtTags
from kodkod.server.chat.renderers import TooCostly
from kodkod.server.chat.template import ChatTemplate

_Render = Callable[[Sequence[Message]], str]
_REARRANGED = (
    "The chat template could not take a conversation as it was sent, so neighbouring turns of one role were merged, "
    "later system turns were given to the user, and a user turn was put first."
)


@dataclass(frozen=True)
class Opening:
    """A prompt, cut where the turn that the model writes begins."""

    head: str
    begun: str = ""  # of that turn

    def thinking(self, tags: ThoughtTags) -> bool:
        """Only the last turn counts: earlier ones may merely mention a tag."""
        opened = self.head.rstrip().endswith(tags.start)
        return tags.left_open(tags.start + self.begun if opened else self.begun)

    def may_think(self, tags: ThoughtTags) -> bool:
        """Whether the reply can still begin a block of thought."""
        return not self.begun.strip() and not self.head.rstrip().endswith(tags.end)


@dataclass(frozen=True)
class Writer:
    template: ChatTemplate
    tools: Sequence[Mapping[str, Any]]
    variables: Mapping[str, Any]
    warn: Callable[[str], None]

    def write(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        """A template that refuses the order of the turns, or drops a system turn, is offered a stricter order."""
        render = partial(
            self.template.render,
            add_generation_prompt=add_generation_prompt,
            tools=self.tools,
            variables=self.variables,
        )
        try:
            text = render(messages)
        except KodkodError as error:
            if isinstance(error, TooCostly) or (rearranged := self._rearranged(messages, render)) is None:
                raise
            return rearranged
        return (_drops_system_turn(messages, text, render) and self._rearranged(messages, render)) or text

    def _rearranged(self, messages: Sequence[Message], render: _Render) -> str | None:
        for keep_system in (True, False):
            rearranged = turns.alternating(messages, keep_system=keep_system)
            try:
                text = render(rearranged)
            except TooCostly:
                raise
            except KodkodError:
                continue
            # In an otherwise regular conversation, two user turns in a row mean that the caller has lost a reply.
            if len(rearranged) < len(messages) and rearranged == turns.merged(messages, ("user",)):
                break
            self.warn(_REARRANGED)
            return text
        return None

    def resume(self, messages: Sequence[Message], tags: ThoughtTags | None) -> Opening:
        """A prompt that ends inside the last message."""
        *earlier, last = messages
        content, thoughts = last["content"], last.get("reasoning_content")
        if "tool_calls" in last:
            raise KodkodError("A message with tool calls cannot be continued. Send their results after it.")
        if last["role"] == "assistant":
            if tags and not content and thoughts and isinstance(thoughts, str):
                content = f"{tags.start}\n{thoughts}"
            # A template writes past thoughts as a closed block, if at all.
            if not content or (tags and tags.left_open(content)):
                return self._after(earlier, content, tags)
        # Behind a marker, the content keeps the trailing whitespace that many templates would trim.
        marker = _marker()
        text, found, _ = self.write([*earlier, {**last, "content": content + marker}], False).partition(marker)
        # Mistral's older templates write the system prompt only if the user speaks last.
        lost = earlier and earlier[0]["role"] == "system" and earlier[0]["content"].strip() not in text
        if last["role"] == "assistant" and (lost or not found):
            return self._after(earlier, content, tags)
        if not found:
            raise KodkodError(f"The chat template leaves out a last turn of role '{last['role']}', so it cannot go on.")
        answer = (content.rpartition(tags.end)[2] if tags else content).lstrip()
        return Opening(text.removesuffix(answer), answer) if text.endswith(answer) else Opening("", text)

    def _after(self, earlier: Sequence[Message], content: str, tags: ThoughtTags | None) -> Opening:
        head = self.write(earlier)
        if tags and content and head.rstrip().endswith(tags.start):
            if content.lstrip().startswith(tags.start):
                head = head.rstrip().removesuffix(tags.start)
            else:
                head += tags.end
        return Opening(head, content)


def _drops_system_turn(messages: Sequence[Message], text: str, render: _Render) -> bool:
    """Some templates keep only one system turn, and SillyTavern spreads a character over several."""
    system = [at for at, turn in enumerate(messages) if turn["role"] == "system"]
    found = 0
    for at in system if any(system) else ():
        content = messages[at]["content"].strip()
        if (found := text.find(content, found)) < 0 and (found := text.find(content)) < 0:
            break
    else:
        return False
    # The template may only have edited it.
    marker, probe = _marker(), list(messages)
    probe[at] = {**probe[at], "content": marker}
    return marker not in render(probe)


def _marker() -> str:
    """Text that no message holds, and that passes through a template's filters unchanged."""
    return str(secrets.randbits(128))

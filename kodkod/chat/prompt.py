"""Writes a conversation as a prompt: for a new turn, or to continue the last one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from kodkod.chat.controls import Controls, Marking
from kodkod.chat.fitting.arrangements import Rendering, TurnsLeftOut, fit, marker
from kodkod.chat.fitting.efforts import thinking_variables
from kodkod.chat.fitting.quirks import filled_out
from kodkod.chat.framing import ROLE, Framing, begins_with_header
from kodkod.chat.messages import Message, plain_messages
from kodkod.chat.reasoning import ThoughtTags
from kodkod.chat.renderers import TemplateRefused
from kodkod.chat.template import ChatTemplate
from kodkod.chat.tools.format import ToolFormat
from kodkod.chat.tools.formats import detect_format
from kodkod.chat.tools.formats.hermes import HERMES
from kodkod.errors import KodkodError

_REARRANGED = (
    "The chat template could not take a conversation as it was sent, so system turns were given to the user or added "
    "to a result, turns were merged, or a turn of '...' was put where the template demands one."
)


@dataclass(frozen=True)
class Opening:
    """A prompt, cut where the turn that the model writes begins."""

    head: str
    begun: str = ""  # of that turn

    def thinking(self, tags: ThoughtTags) -> bool:
        """Whether the reply starts inside a thought. Only the last turn counts: others may mention a tag."""
        opened = self.head.rstrip().endswith(tags.start)
        return tags.left_open(tags.start + self.begun if opened else self.begun)

    def may_think(self, tags: ThoughtTags, framing: Framing | None = None) -> bool:
        """Whether the reply can still begin a block of thought."""
        if self.begun.strip() or (framing and self.answering(framing)):
            return False
        return bool(framing and framing.addressed) or not self.head.rstrip().endswith(tags.end)

    def answering(self, framing: Framing) -> bool:
        """Whether the prompt holds the answer's header."""
        header = framing.answer_header
        return bool(header) and (self.head.endswith(header) or self.head.rstrip().endswith(header))

    def headed(self, framing: Framing, *, answer_now: bool) -> "Opening":
        """With the header that a begun answer needs, or that makes the model answer at once."""
        has_one = begins_with_header(self.begun) or self.begun.startswith(framing.tags.start)
        wanted = not has_one if self.begun else answer_now
        if wanted and framing.addressed and self.head.endswith(ROLE):
            return replace(self, head=self.head + framing.answer_header)
        return self


@dataclass(frozen=True)
class Writer:
    """Renders conversations. Encode its prompts with `controls.encode`, since a client's text in them may be marked."""

    template: ChatTemplate
    tools: Sequence[Mapping[str, Any]]
    variables: Mapping[str, Any]
    warn: Callable[[str], None]
    controls: Controls | None = None  # None if all of the text is our own
    configured: Mapping[str, Any] = field(default_factory=dict)  # variables from the settings, and so from no client
    format: ToolFormat | None = None  # of calls, if it is not the template's
    calls_as_text: bool = False  # the template would write past calls in another format than `format`
    keeps_places: bool = False  # the template may not move a later system turn to the top

    def write(self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = True) -> str:
        """The prompt for `messages`. A template that refuses or drops turns is offered them in other forms."""
        plain = plain_messages(messages, self.warn)
        rendering = Rendering(self.template, self.tools, self._variables, add_generation_prompt, self.keeps_places)
        form = self.format or detect_format(self.template.source_for(self.tools)) or HERMES
        try:
            found = fit(plain, rendering, form, own_calls=not self.calls_as_text)
        except TemplateRefused:
            if not self.tools:
                raise
            rendering = replace(rendering, tools=list(map(filled_out, self.tools)))
            found = fit(plain, rendering, form, own_calls=not self.calls_as_text)
        if found.arrangement.order:
            self.warn(_REARRANGED)
        if (controls := self.controls) is None:
            return found.text
        marking = Marking(controls)
        variables = {
            name: value if value == self.configured.get(name) else marking.data(value, names=False)
            for name, value in self._variables.items()
        }
        marked, tools = list(map(marking.turn, plain)), marking.data(rendering.tools)
        if (marked, tools, variables) == (plain, list(rendering.tools), self._variables):
            return found.text
        turns = found.arrangement.content(found.arrangement.turns(marked))
        return controls.choose(found.text, replace(rendering, tools=tools, variables=variables).of(turns))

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
        end = marker()
        try:
            text, found, _ = self.write([*earlier, {**last, "content": content + end}], False).partition(end)
        except TurnsLeftOut:
            if last["role"] != "assistant":
                raise
            text = found = ""
        if last["role"] == "assistant" and (not found or self._needs_the_user_last(earlier)):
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

    def _needs_the_user_last(self, earlier: Sequence[Message]) -> bool:
        """Whether the template writes the system text only if the user speaks last, as Mistral's older ones do."""
        if not earlier or earlier[0]["role"] != "system":
            return False
        sample = [{"role": role, "content": role} for role in ("system", "user", "assistant")]
        rendering = Rendering(self.template, self.tools, self._variables, False)
        return sample[0] in rendering.left_out(sample) and sample[0] not in rendering.left_out(sample[:2])

    @cached_property
    def _variables(self) -> Mapping[str, Any]:
        return thinking_variables(self.template, self.variables, self.warn)

"""From Responses' input items to a chat's messages, and the form in which a thought makes its round trip."""

import base64
from contextlib import suppress
from dataclasses import dataclass, field

from kodkod.server.api.responses.tools import CUSTOM_INPUT, Toolbox, joined
from kodkod.server.api.translation import malformed, objects, tool_call
from kodkod.server.generation.notices import Notices
from kodkod.server.http.body import Json

_SEAL = "kodkod:"
_NO_STORE = "This server stores nothing, and cannot read what another has. Send the items themselves"
_NEEDS = {
    "message": "content and the role user, assistant, system or developer",
    "function_call": "call_id, name, and arguments as a string",
    "custom_tool_call": "call_id, name, and input as a string",
    "function_call_output": "call_id and output",
    "custom_tool_call_output": "call_id and output",
}


def sealed(thought: str) -> str:
    """A thought as `encrypted_content`, which is all that some clients send back. It is encoded, and no secret."""
    return _SEAL + base64.b64encode(thought.encode()).decode()


@dataclass
class _Answer:
    """Neighbouring thoughts, messages and calls of the assistant's, which are one turn in any order."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def turns(self) -> list[Json]:
        if not (self.texts or self.thoughts or self.calls):
            return []
        content, thought = ("\n\n".join(filter(None, texts)) for texts in (self.texts, self.thoughts))
        return [
            {"role": "assistant", "content": content, "reasoning_content": thought or None, "tool_calls": self.calls}
        ]


def messages_of(items: list[Json], toolbox: Toolbox, notices: Notices) -> list[Json]:
    """The messages of a request's `input`. Tools that items bring are added to `toolbox`."""
    messages: list[Json] = []
    answer = _Answer()
    for place, sent in enumerate(items):
        where = f"input.{place}"
        item = {
            **sent,
            "type": sent.get("type") or ("message" if "role" in sent or "id" not in sent else "item_reference"),
        }
        if _is_answer(item, where, answer):
            continue
        if turn := _other_turn(item, where, toolbox, notices):
            messages += [*answer.turns(), turn]
            answer = _Answer()
    return messages + answer.turns()


def _is_answer(item: Json, where: str, answer: _Answer) -> bool:
    """Whether an item is the assistant's. If so, it is added to `answer`."""
    match item:
        case {"type": "message", "role": "assistant"}:
            answer.texts.append(_text(item.get("content"), f"{where}.content"))
        case {"type": "reasoning"}:
            if thought := _thought(item, where):
                answer.thoughts.append(thought)
        case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str() | dict() as sent}:
            answer.calls.append(tool_call(call_id, joined(item.get("namespace"), name), sent))
        case {"type": "custom_tool_call", "call_id": str(call_id), "name": str(name), "input": str(text)}:
            answer.calls.append(tool_call(call_id, joined(item.get("namespace"), name), {CUSTOM_INPUT: text}))
        case _:
            return False
    return True


def _other_turn(item: Json, where: str, toolbox: Toolbox, notices: Notices) -> Json | None:
    match item:
        case {"type": "message", "role": "user" | "system" | "developer" as role, "content": str() | list() as content}:
            return {"role": role, "content": objects(content, f"{where}.content")}
        case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": objects(output, f"{where}.output")}
        case {"type": "current_time_reminder", "current_time": str(now)}:
            return {"role": "developer", "content": f"The time is now {now}."}
        case {"type": "additional_tools" | "tool_search_output", "tools": tools}:
            toolbox.add(tools, f"{where}.tools")
        case {"type": "item_reference" | "compaction"}:
            raise malformed(where, f"{_NO_STORE}, as clients do with store: false")
        case {"type": "compaction_trigger" | "configuration_update" as kind}:
            raise malformed(where, f"An item of type {kind} is not supported. Leave it out")
        case {"type": str(kind)} if kind in _NEEDS:
            raise malformed(where, f"An item of type {kind} needs {_NEEDS[kind]}")
        case _:
            notices.warn(f"An input item of type {item['type']!r:.60} was skipped.")
    return None


def _text(content: object, param: str) -> str:
    texts = []
    for place, part in enumerate(objects(content, param)):
        match part:
            case {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case _:
                raise malformed(f"{param}.{place}", "Each part of an answer or a thought needs text")
    return "\n".join(filter(None, texts))


def _thought(item: Json, where: str) -> str:
    if thought := _text(item.get("content"), f"{where}.content"):
        return thought
    if isinstance(seal := item.get("encrypted_content"), str) and seal.startswith(_SEAL):
        with suppress(ValueError):
            return base64.b64decode(seal.removeprefix(_SEAL), validate=True).decode()
    return _text(item.get("summary"), f"{where}.summary")

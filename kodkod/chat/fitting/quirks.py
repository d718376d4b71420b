"""What some templates need in other fields than OpenAI's messages and tools have it in."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kodkod.chat import framing
from kodkod.chat.fitting.turns import function_of, text_apart
from kodkod.chat.messages import Message

_PREAMBLE = f"{framing.HARMONY.tags.end}<|channel|>commentary<|message|>"
_HEADER = re.compile(r"\A<\|channel\|>(final|commentary)<\|message\|>")
_GEMMA_CLOSED = re.compile(r"(?<=<turn\|>\n)(?=(<\|channel>thought\n(<channel\|>)?)?\Z)")


def in_own_fields(turns: list[Message], words: frozenset[str], frame: framing.Framing | None) -> list[Message]:
    """The turns for a template that spells out `words`. They are copies, and may be changed in place."""
    if frame is framing.HARMONY and "thinking" in words:
        return _for_harmony(turns)
    if frame is framing.GEMMA and "tool_responses" in words and "tool_call_id" not in words:
        return _with_responses(turns)
    for turn, following in zip(turns, [*turns[1:], {}], strict=False):
        if "reasoning_content" in turn and "reasoning_content" not in words and "tool_plan" in words:
            turn.setdefault("tool_plan", turn["reasoning_content"])
        if frame is framing.MUSE and turn.get("role") == following.get("role") == "assistant":
            turn.setdefault("end_turn", False)
    return turns


def reopened(prompt: str, frame: framing.Framing | None) -> str:
    """A prompt that ends in the model's turn. Gemma 4's templates close that if there is text beside its last calls."""
    return _GEMMA_CLOSED.sub("<|turn>model\n", prompt, 1) if frame is framing.GEMMA else prompt


def filled_out(offer: Mapping[str, Any]) -> Mapping[str, Any]:
    """A tool with what templates read without looking: its arguments, and text for their descriptions and defaults."""

    def argument(schema: object) -> object:
        if not isinstance(schema, Mapping):
            return {"description": ""}
        joined = not isinstance(schema.get("default", ""), str) and ("enum" in schema or "oneOf" in schema)
        default = {"default": json.dumps(schema["default"])} if joined else {}
        return {**schema, "description": schema.get("description") or "", **default}

    function = function_of(offer)
    parameters = function.get("parameters") or {}
    if not isinstance(listed := parameters.get("properties") or {}, Mapping):
        return offer
    properties = {key: argument(schema) for key, schema in listed.items()}
    return {"type": "function", "function": {**function, "parameters": {**parameters, "properties": properties}}}


def _for_harmony(turns: Sequence[Message]) -> list[Message]:
    """Thoughts as `thinking`. The template would write the text beside a call as a thought, and drop it once the model
    has answered. So it follows the thoughts as the preamble that it was, or else gets a turn of its own."""
    answers = (at for at, turn in enumerate(turns) if turn.get("role") == "assistant" and "tool_calls" not in turn)
    answered, fitted = max(answers, default=0), []
    for at, turn in enumerate(turns):
        if turn.get("role") == "assistant" and isinstance(turn["content"], str):
            turn.update(_thoughts_apart(turn["content"]))
        if isinstance(turn.get("reasoning_content"), str):
            turn["thinking"] = turn["reasoning_content"]
        if "tool_calls" not in turn or not isinstance(turn["content"], str) or not turn["content"]:
            fitted.append(turn)
        elif at < answered and turn["content"].strip():
            fitted += text_apart([turn])
        else:
            preamble = _PREAMBLE + turn["content"] if turn["content"].strip() else ""
            fitted.append({**turn, "content": "", "thinking": f"{turn.get('thinking', '')}{preamble}"})
    return fitted


def _thoughts_apart(content: str) -> Message:
    """The fields for content that begins with its thoughts, as with `reasoning: false`. The template refuses it."""
    tags = framing.HARMONY.tags
    if not content.startswith(tags.start):
        return {}
    parts = content.split(tags.end)
    thoughts = [part.removeprefix(tags.start) for part in parts if part.startswith(tags.start)]
    answers = [_HEADER.sub("", part) for part in parts if not part.startswith(tags.start)]
    return {"thinking": "\n\n".join(thoughts), "content": "\n\n".join(answers)}


def _with_responses(turns: Sequence[Message]) -> list[Message]:
    """Results, and then the answer, in the turn that called, which is where Gemma 4's first templates read them."""
    fitted: list[Message] = []
    for turn in turns:
        last = fitted[-1] if fitted else {}
        calls, responses = last.get("tool_calls", ()), last.get("tool_responses", ())
        if turn.get("role") == "tool" and len(responses) < len(calls):
            named = (call for call in calls if "id" in call and call["id"] == turn.get("tool_call_id"))
            name = function_of(next(named, calls[len(responses)])).get("name")
            last["tool_responses"] = [*responses, {"name": name, "response": turn["content"]}]
        elif responses and not last["content"] and turn.get("role") == "assistant" and "tool_calls" not in turn:
            last["content"] = turn["content"]
        else:
            fitted.append(turn)
    return fitted

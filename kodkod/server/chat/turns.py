"""Rewrites of a conversation, for templates that cannot take it as it is. All but empty turns keep their text."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from kodkod.server.chat.messages import Arguments, Message
from kodkod.server.chat.tools.format import Format

_SYSTEM = ("system", "developer")
_OPENING = "..."  # some templates refuse an empty turn


def alternating(messages: Sequence[Message], *, keep_system: bool) -> list[Message]:
    """One system turn at most, then the user and the assistant in turn. Other system turns become the user's."""
    turns = [_readable(turn) for turn in messages if turn["content"] or turn["role"] != "assistant" or _calls(turn)]
    lead = next((at for at, turn in enumerate(turns) if turn["role"] not in _SYSTEM), len(turns))
    if not keep_system:
        lead = 0
    elif lead > 1 and (lead == len(turns) or turns[lead]["role"] != "user"):
        lead -= 1  # such as SillyTavern's "[Start a new Chat]", before the character's greeting
    rest = [{**turn, "role": "user"} if turn["role"] in _SYSTEM else turn for turn in turns[lead:]]
    if not rest or rest[0]["role"] != "user":
        rest.insert(0, {"role": "user", "content": _OPENING})
    return merged([*({**turn, "role": "system"} for turn in turns[:lead]), *rest], ("system", "user", "assistant"))


def merged(messages: Sequence[Message], roles: Sequence[str]) -> list[Message]:
    """Neighbours that share one of `roles`, as one turn."""
    runs: list[list[Message]] = []
    for turn in messages:
        if runs and turn["role"] in roles and runs[-1][-1]["role"] == turn["role"] and not _calls(runs[-1][-1]):
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return [{**run[-1], "content": "\n\n".join(turn["content"] for turn in run if turn["content"])} for run in runs]


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Each call in a turn of its own, followed by its result."""
    turns: list[Message] = []
    waiting: deque[Message] = deque()
    for turn in messages:
        if turn["role"] == "tool":
            turns += [turn, waiting.popleft()] if waiting else [turn]
            continue
        calls = _calls(turn)
        turns += [*waiting, {**turn, "tool_calls": calls[:1]} if calls else turn]
        waiting = deque({"role": turn["role"], "content": "", "tool_calls": [call]} for call in calls[1:])
    return [*turns, *waiting]


def calls_as_text(messages: Sequence[Message], form: Format, *, keep_results: bool) -> list[Message]:
    """Calls written into their turn's content and, unless `keep_results`, their results as the user's turn."""
    turns: list[Message] = []
    called = False
    for are_results, run in groupby(map(_readable, messages), lambda turn: turn["role"] == "tool" and not _calls(turn)):
        if are_results and called and not keep_results:
            results = [f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in run]
            earlier = [turns.pop()["content"]] if turns[-1]["role"] == "user" else []
            turns.append({"role": "user", "content": "\n".join(earlier + results)})
            continue
        for turn in run:
            if calls := _calls(turn):
                functions = [_function(call) for call in calls]
                written = [form.write(str(function.get("name")), function["arguments"]) for function in functions]
                turn = {key: value for key, value in turn.items() if key != "tool_calls"}
                turn["content"] = "\n".join(filter(None, [turn["content"], *written]))
                called = True
            turns.append(turn)
    return turns


def with_preamble(messages: Sequence[Message], text: str) -> list[Message]:
    """`text` before the user's last words, where no template refuses it and a small model heeds it."""
    turns = list(messages)
    for at in reversed(range(len(turns))):
        if turns[at]["role"] == "user":
            turns[at] = {**turns[at], "content": f"{text}\n\n{turns[at]['content']}"}
            return turns
    return [{"role": "system", "content": text}, *turns]


def _calls(turn: Message) -> list[Mapping[str, Any]]:
    return list(turn.get("tool_calls", ()))


def _function(call: Mapping[str, Any]) -> Mapping[str, Any]:
    function = call.get("function")
    return function if isinstance(function, Mapping) else call


def _readable(turn: Message) -> Message:
    """Templates that loop over a call's arguments fail on those that were never finished, so these become empty."""

    def mended(call: Mapping[str, Any]) -> Mapping[str, Any]:
        function = _function(call)
        whole = isinstance(function.get("arguments"), Mapping)
        return call if whole else {**call, "function": {**function, "arguments": Arguments()}}

    return {**turn, "tool_calls": list(map(mended, _calls(turn)))} if _calls(turn) else turn

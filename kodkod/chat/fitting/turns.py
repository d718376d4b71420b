"""Rewrites of a conversation, for templates that cannot take it as it is. All but empty turns keep their text."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

from kodkod.chat.messages import SYSTEM_ROLES, Arguments, Message
from kodkod.chat.reasoning import holds_thought
from kodkod.chat.tools.format import ToolFormat
from kodkod.chat.tools.json_calls import for_prompt

_SAID = ("role", "content", "reasoning_content", "tool_calls")
_FILLER = "..."  # some templates refuse an empty turn


def neighbours_merged(messages: Sequence[Message]) -> list[Message]:
    """Neighbouring turns of one role as one, unless other fields, such as `name`, tell them apart."""

    def details(turn: Message) -> Message:
        return {key: value for key, value in turn.items() if key not in _SAID}

    def alike(earlier: Message, later: Message) -> bool:
        if later["role"] == "assistant" and holds_thought(later["content"]):
            return False  # a template drops all that precedes a thought's end, which would include the earlier answer
        continued = later is messages[-1] and not _calls(later)  # so its text must stay behind any calls
        return details(earlier) == details(later) and not (continued and _calls(earlier))

    lead = _opening(messages)
    return _merged(messages[:lead], alike) + _merged(messages[lead:], alike)


def alternating(messages: Sequence[Message], *, keep_system: bool) -> list[Message]:
    """One system turn at most, then the user and the assistant in turn.

    Other system turns stay in place, as the user's or as the end of a result. A new turn of the user's in a loop of
    calls would make many templates drop the loop's thoughts.
    """
    turns = [turn for turn in messages if turn["content"] or turn["role"] != "assistant" or _calls(turn)]
    lead = _opening(turns) if keep_system else 0
    rest: list[Message] = []
    for is_system, group in groupby(turns[lead:], lambda turn: turn["role"] in SYSTEM_ROLES):
        run = list(group)
        if is_system and rest and rest[-1]["role"] in ("tool", "observation"):
            rest[-1] = {**rest[-1], **_joined([rest[-1], *run], "content")}
        else:
            rest += [{**turn, "role": "user"} for turn in run] if is_system else run
    if not rest or rest[0]["role"] != "user":
        rest.insert(0, _filler("user", 0))
    return _merged([*({**turn, "role": "system"} for turn in turns[:lead]), *rest])


def bridged(messages: Sequence[Message]) -> list[Message]:
    """Add fillers until the user and the assistant alternate. Mistral's templates count no calls or results."""
    turns: list[Message] = []
    previous = "assistant"
    for turn in messages:
        if turn["role"] in ("user", "assistant") and not _calls(turn):
            if turn["role"] == previous:
                turns.append(_filler("assistant" if previous == "user" else "user", len(turns)))
            previous = turn["role"]
        turns.append(turn)
    return turns


def user_last(messages: Sequence[Message]) -> list[Message]:
    return [*messages, _filler("user", len(messages))] if messages[-1]["role"] == "assistant" else list(messages)


def text_apart(messages: Sequence[Message]) -> list[Message]:
    """Give the assistant's text before its calls a turn of its own. Many templates write only one or the other."""
    turns: list[Message] = []
    for turn in messages:
        if (calls := _calls(turn)) and turn["content"].strip():
            turns += [_without_calls(turn), {"role": turn["role"], "content": "", "tool_calls": calls}]
        else:
            turns.append(turn)
    return turns


def null_beside_calls(messages: Sequence[Message]) -> list[Message]:
    """Make the empty content beside calls null, by which DeepSeek's templates know such a turn."""
    return [{**turn, "content": None} if _calls(turn) and not turn["content"].strip() else turn for turn in messages]


def content_as_parts(messages: Sequence[Message]) -> list[Message]:
    """Make each content a list of parts. Templates of models that see images may read nothing else."""
    return [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in messages]


def readable(messages: Sequence[Message]) -> list[Message]:
    """Wrap a call's unparsed arguments in a mapping, since templates that loop over arguments fail on text."""

    def mended(call: Mapping[str, Any]) -> Mapping[str, Any]:
        function = function_of(call)
        if not isinstance(arguments := function.get("arguments"), Mapping):
            arguments = Arguments(arguments=arguments) if arguments else Arguments()
        return {"type": "function", **call, "function": {**function, "arguments": arguments}}

    return [{**turn, "tool_calls": list(map(mended, _calls(turn)))} if _calls(turn) else turn for turn in messages]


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


def calls_as_text(messages: Sequence[Message], form: ToolFormat, *, keep_results: bool) -> list[Message]:
    """Calls written into their turn's content and, unless `keep_results`, their results as the user's turn."""
    turns: list[Message] = []
    for are_results, run in groupby(readable(messages), lambda turn: turn["role"] == "tool" and not _calls(turn)):
        if are_results and not keep_results:
            results = [f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in run]
            earlier = [turns.pop()["content"]] if turns and turns[-1]["role"] == "user" else []
            turns.append({"role": "user", "content": "\n".join(earlier + results)})
            continue
        for turn in run:
            functions = map(function_of, _calls(turn))
            written = [form.write(str(function.get("name")), function["arguments"]) for function in functions]
            turns.append({**_without_calls(turn), "content": "\n".join(filter(None, [turn["content"], *written]))})
    return turns


def calls_as_metadata(messages: Sequence[Message]) -> list[Message]:
    """Calls as GLM-4-0414 has them: a turn with the tool's name as `metadata`. A result is an observation."""
    turns: list[Message] = []
    for turn in text_apart(one_call_a_turn(readable(messages))):
        if calls := _calls(turn):
            function = function_of(calls[0])
            name, arguments = str(function.get("name")), for_prompt(function["arguments"])
            turn = {"role": turn["role"], "metadata": name, "content": arguments}
        turns.append({**turn, "role": "observation"} if turn["role"] == "tool" else turn)
    return turns


def with_preamble(messages: Sequence[Message], text: str) -> list[Message]:
    """Put `text` before the user's last words, where no template refuses it and a small model heeds it."""
    turns = list(messages)
    for at in reversed(range(len(turns))):
        if turns[at]["role"] == "user":
            turns[at] = {**turns[at], "content": f"{text}\n\n{turns[at]['content']}"}
            return turns
    return [{"role": "system", "content": text}, *turns]


def with_system_text(messages: Sequence[Message], text: str) -> list[Message]:
    """Add `text` to the opening system turn, where it stays cached from turn to turn."""
    turn = {"role": "system", "content": text}
    if messages and messages[0]["role"] in SYSTEM_ROLES:
        return [{**messages[0], **_joined([messages[0], turn], "content")}, *messages[1:]]
    return [turn, *messages]


def _opening(messages: Sequence[Message]) -> int:
    """How many turns make up the system text. Of several, the last is the user's cue if the user does not speak next,
    as SillyTavern's "[Start a new Chat]" is before the character's greeting."""
    lead = next((at for at, turn in enumerate(messages) if turn["role"] not in SYSTEM_ROLES), len(messages))
    return lead - 1 if lead > 1 and (lead == len(messages) or messages[lead]["role"] != "user") else lead


def _calls(turn: Message) -> list[Mapping[str, Any]]:
    return list(turn.get("tool_calls", ()))


def function_of(call: Mapping[str, Any]) -> Mapping[str, Any]:
    function = call.get("function")
    return function if isinstance(function, Mapping) else call


def _without_calls(turn: Message) -> Message:
    return {key: value for key, value in turn.items() if key != "tool_calls"}


def _filler(role: str, place: int) -> Message:
    """A filler turn. No two are equal, since Mistral's templates find the user's last turn by comparing turns."""
    return {"role": role, "content": _FILLER, "place": place}


def _merged(
    messages: Sequence[Message], alike: Callable[[Message, Message], bool] = lambda earlier, later: not _calls(earlier)
) -> list[Message]:
    """Neighbouring turns of the system, of the user or of the assistant, as one turn."""
    runs: list[list[Message]] = []
    for turn in messages:
        last = runs[-1][-1] if runs else {}
        same = turn["role"] == last.get("role") and turn["role"] in (*SYSTEM_ROLES, "user", "assistant")
        if same and "metadata" not in last.keys() | turn.keys() and alike(last, turn):
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return list(map(_as_one, runs))


def _as_one(turns: Sequence[Message]) -> Message:
    calls = [call for turn in turns for call in _calls(turn)]
    said = {**_joined(turns, "content"), **_joined(turns, "reasoning_content")}
    return {**turns[-1], **said, **({"tool_calls": calls} if calls else {})}


def _joined(turns: Sequence[Message], key: str) -> Message:
    texts = [turn[key] for turn in turns if turn.get(key) and isinstance(turn[key], str)]
    return {key: "\n\n".join(texts)} if texts else {}

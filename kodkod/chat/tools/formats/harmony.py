"""gpt-oss. A call is a message to its tool, whose name comes after the channel or before it.

<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>
 to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>
"""

from collections.abc import Mapping, Sequence
from typing import Any

from kodkod.chat import framing
from kodkod.chat.reader import Reader, Steps
from kodkod.chat.tools.format import Calls, ToolFormat
from kodkod.chat.tools.json_calls import copy_arguments, for_prompt
from kodkod.chat.tools.lark import ANY_TEXT, json_call_rules, json_held_rules, literal
from kodkod.chat.tools.schema import Tool

_CHANNEL, _NAMESPACE = "<|channel|>", "functions."


def _read(reader: Reader, calls: Calls) -> Steps[None]:
    yield from reader.take("commentary", "analysis")
    yield from reader.take(" ")
    address = yield from framing.read_address(reader)
    calls.begin(address.recipient.removeprefix(_NAMESPACE))
    calls.end((yield from copy_arguments(reader, calls.write)))


def _write(name: str, arguments: Mapping[str, Any]) -> str:
    return f"{_CHANNEL}commentary to={_NAMESPACE}{name} <|constrain|>json<|message|>{for_prompt(arguments)}"


def _header(name: str) -> str:
    channel, recipient = f'"{_CHANNEL}" "commentary"', literal(f" to={_NAMESPACE}{name}")
    return f'({channel} {recipient} | {recipient} {channel}) (" json" | " "? "<|constrain|>json")? "<|message|>"'


def _rules(tools: Sequence[Tool], several: bool) -> list[str]:
    return ["calls: call", *json_call_rules(tools, _header)]


def _held(tools: Sequence[Tool]) -> list[str]:
    rest = r'/([ <][^\n{]*)?/ "<|message|>"'
    return json_held_rules(tools, lambda name: f'{ANY_TEXT} "to=" "{_NAMESPACE}"? {literal(name)} {rest}')


HARMONY = ToolFormat(
    "harmony",
    (_CHANNEL, _NAMESPACE, "<|call|>"),
    (_CHANNEL,),
    _read,
    _write,
    _rules,
    _held,
    bare=True,
    single=True,
    ends=("<|call|>",),
    framing=framing.HARMONY,
)

"""An answer that is nothing but calls, in another notation than its template's, or wrapped in tags or a code fence.

Qwen2.5-Coder, for one, is shown Hermes's format and writes the JSON alone, in a fence, or between tags of its own.
"""

import ast
import re
import string
from collections.abc import Callable

from kodkod.chat.reader import Mismatch, Reader, Steps
from kodkod.chat.tools.format import Calls
from kodkod.chat.tools.formats.glm import GLM
from kodkod.chat.tools.formats.qwen3_coder import QWEN3_CODER
from kodkod.chat.tools.json_calls import call_json, copy_arguments, read_call, read_list, read_name
from kodkod.chat.tools.values import LONGEST_PYTHON, PYTHON_FAULTS

_TAG = re.compile(r"[\w|:/-]*", re.ASCII)
_TICKS = re.compile(r"[`~]*")
_NO_TICKS = re.compile(r"[^`]*")
_ATTRIBUTES = re.compile(r"[^<>\n]*")
_BRACKET_TAGS = tuple(f"[{first}" for first in string.ascii_uppercase)  # such as [TOOL_CALLS]
_LEAD = "functools"  # Phi-4-mini may write it
_MOST_WRAPPERS = 4

_Notation = Callable[[Reader, Calls], Steps[None]]


def read_lone_calls(reader: Reader, calls: Calls) -> Steps[bool]:
    """Read the rest of the reply as calls, and return whether it is. If not, nothing is consumed or reported."""
    for notation in (_json, _named_json, _qwen, _glm, _python):
        reader.mark()
        calls.hold()
        try:
            yield from _read_all(reader, calls, notation)
        except Mismatch:
            calls.drop()
            reader.unread(reader.marked())
        else:
            reader.marked()
            calls.release()
            return True
    return False


def _read_all(reader: Reader, calls: Calls, notation: _Notation) -> Steps[None]:
    while True:
        yield from _skip_opening(reader, calls)
        yield from notation(reader, calls)
        yield from _skip_closing(reader)
        if not (yield from reader.peek()):
            break
    if calls.cut:  # prose may have been about to follow
        raise Mismatch


def _skip_opening(reader: Reader, calls: Calls) -> Steps[None]:
    for _ in range(_MOST_WRAPPERS):
        yield from reader.space()
        if (yield from reader.ahead("<function=", "</", "<|/", *(f"[{name}(" for name in calls.names))):
            return
        if (yield from reader.ahead("<", *_BRACKET_TAGS)):
            yield from _skip_tag(reader)
        elif len(ticks := (yield from reader.read(_TICKS))) >= len("```"):
            if (yield from reader.ahead("tool_code")):
                return
            yield from reader.read(_TAG)
        elif not ticks and not (yield from reader.take(_LEAD)):
            return
    yield from reader.space()


def _skip_closing(reader: Reader) -> Steps[None]:
    for _ in range(_MOST_WRAPPERS):
        yield from reader.space()
        if (yield from reader.ahead("</", "<|/", "[/", "[END")):
            yield from _skip_tag(reader)
        elif not (yield from reader.read(_TICKS)) and not (yield from reader.take(",", ";")):
            return
    yield from reader.space()


def _skip_tag(reader: Reader) -> Steps[None]:
    angled = reader.advance(1) == "<"
    if not (yield from reader.read(_TAG)):
        raise Mismatch
    if angled and (yield from reader.take(" ")):
        yield from reader.read(_ATTRIBUTES)
    if not (yield from reader.take(">" if angled else "]")):
        raise Mismatch


def _json(reader: Reader, calls: Calls) -> Steps[None]:
    read = read_list if (yield from reader.peek()) == "[" else read_call
    yield from read(reader, calls, needs_arguments=True)  # or any answer with a name in it might pass


def _named_json(reader: Reader, calls: Calls) -> Steps[None]:
    """Read a name and then JSON: GLM-4's notation, Mistral's, and the `<function=NAME>` of Llama 3.1's prompts."""
    tagged = yield from reader.take("<function=")
    yield from read_name(reader, calls)
    yield from reader.take(">" if tagged else "[ARGS]")
    yield from reader.space()
    if (yield from reader.take("```json", "```\n")):
        yield from reader.space()
    if (yield from reader.peek()) != "{":
        raise Mismatch
    calls.end((yield from copy_arguments(reader, calls.write)))


def _qwen(reader: Reader, calls: Calls) -> Steps[None]:
    if not (yield from reader.ahead("<function=")):
        raise Mismatch
    yield from QWEN3_CODER.read(reader, calls)


def _glm(reader: Reader, calls: Calls) -> Steps[None]:
    if not (yield from reader.ahead(*(name + after for name in calls.names for after in "<\n"))):
        raise Mismatch
    yield from GLM.read(reader, calls)


def _python(reader: Reader, calls: Calls) -> Steps[None]:
    """Read Llama 3.2's `[f(a=1)]`, or Gemma 3's `f(a=1)` in a `tool_code` fence. Other Python is code to be shown."""
    if not (opening := (yield from reader.take("[", "tool_code"))):
        raise Mismatch
    bracket = "[" if opening == "[" else ""
    yield from reader.space()
    if not (yield from reader.ahead(*(f"{name}(" for name in calls.names))):
        raise Mismatch
    if len(source := bracket + (yield from reader.read(_NO_TICKS))) > LONGEST_PYTHON:
        raise Mismatch
    try:
        tree = ast.parse(source, mode="eval").body
        for node in tree.elts if isinstance(tree, ast.List) else [tree]:
            if not isinstance(node, ast.Call) or node.args or not all(each.arg for each in node.keywords):
                raise Mismatch
            calls.begin(ast.unparse(node.func))
            calls.end(call_json({each.arg: ast.literal_eval(each.value) for each in node.keywords}))
    except PYTHON_FAULTS as error:
        raise Mismatch from error

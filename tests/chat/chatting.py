"""What the tests of chat share: tools, public templates, and a reply folded from its pieces."""

import json
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import pytest

pytest.importorskip("jinja2")

from kodkod.chat.splitter import Markup, Splitter, Text
from kodkod.chat.template import ChatTemplate
from kodkod.chat.tools.formats import TOOL_FORMATS
from kodkod.chat.tools.schema import Tool
from kodkod.protocol.types import Reasoning

TINY = Path(__file__).parents[1] / "data/vectors/exl2/tiny-llama"
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
THINK = Reasoning("<think>", "</think>", open=False)

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where"},
        "zip": {"type": "string"},
        "code": {"type": "string"},
        "days": {"type": "integer"},
        "exact": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "hours": {"type": "array", "items": {"type": "number"}},
        "place": {"$ref": "#/$defs/Place"},
    },
    "required": ["city"],
    "$defs": {"Place": {"type": "object", "properties": {"at": {"type": "string"}}}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The forecast", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now"}},
]


def formats(*left_out):
    """The names of the tool formats, as parameters. The default suite takes one half."""
    wide = ("apertus", "cohere", "command_r", "gemma4", "harmony", "muse_glimmer", "nemotron", "olmo3", "seed_oss")
    wide += ("hyperclovax",)
    names = (name for name in TOOL_FORMATS if name not in left_out)
    return [pytest.param(name, marks=[pytest.mark.wide] * (name in wide)) for name in names]


def public_template(name):
    """One of the publishers' templates that trl bundles. Importing trl itself would take seconds."""
    if (spec := find_spec("trl")) is None:
        pytest.skip("needs trl, for its chat templates")
    return ChatTemplate((Path(spec.origin).parent / f"chat_templates/{name}.jinja").read_text("utf-8"), SPECIAL)


def public_names():
    """All that trl bundles, but for its own edits of them for training."""
    paths = Path(spec.origin).parent.glob("chat_templates/*.jinja") if (spec := find_spec("trl")) else ()
    return sorted(path.stem for path in paths if not path.stem.endswith("_training"))


def markup(form=None, reasoning=None, tools=TOOLS, **options):
    return Markup(
        reasoning, form and TOOL_FORMATS[form], {tool.name: tool for tool in map(Tool.parse, tools)}, **options
    )


def calling(*calls, content=None):
    """An assistant's turn, from (name, arguments) pairs, and a result for each."""
    entries = [
        {"id": f"call_{n:024}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for n, (name, arguments) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"result{n}"} for n, call in enumerate(entries)]
    return [{"role": "assistant", "content": content, "tool_calls": entries}, *results]


@dataclass
class Reply:
    content: str = ""
    thought: str = ""
    calls: list = field(default_factory=list)  # (name, arguments) of those that were finished
    unfinished: list = field(default_factory=list)  # the arguments' text


def fold(chunks, rules, cut=False):
    splitter, reply, calls, whole = Splitter(rules), Reply(), {}, "".join(chunks)
    for piece in [piece for chunk in chunks for piece in splitter.feed(chunk)] + splitter.finish(cut):
        if not isinstance(piece, Text):
            assert (piece.name is None) == (piece.index in calls)
            calls.setdefault(piece.index, []).append(piece)
            continue
        assert piece.text and (whole.startswith(piece.text, piece.at) or (rules.framing and "\n\n" in piece.text))
        reply.thought += piece.text * piece.thought
        reply.content += piece.text * (not piece.thought)
    for pieces in calls.values():
        arguments = "".join(piece.text for piece in pieces)
        if pieces[-1].last:
            reply.calls.append((pieces[0].name, json.loads(arguments)))
        else:
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)
            reply.unfinished.append(arguments)
    return reply


def split(text, rules, cut=False):
    """The reply, which must be the same whole, a character at a time and in threes."""
    reply = fold([text], rules, cut)
    assert fold(text, rules, cut) == reply == fold([text[at : at + 3] for at in range(0, len(text), 3)], rules, cut)
    return reply

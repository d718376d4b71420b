"""Grammars that force a call: whatever they allow must parse as a call that fits its schema."""

import json
import random

import numpy as np
import pytest

from tests.server.chatting import TINY, TOOLS, fold, markup  # isort: split

from kodkod.engine.grammar import Grammars
from kodkod.engine.tokenizer import Tokenizer
from kodkod.errors import KodkodError
from kodkod.server.chat.tools.forcing import call_grammar
from kodkod.server.chat.tools.formats import FORMATS
from kodkod.server.chat.tools.schema import Tool

pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")
each_format = pytest.mark.parametrize("form", FORMATS)

SHORT = {"type": "string", "maxLength": 4}
ORDER = {
    "type": "object",
    "properties": {
        "zip": {"type": "string", "pattern": "^\\d{5}$"},
        "name": {**SHORT, "minLength": 2},
        "size": {"$ref": "#/$defs/Size"},
        "count": {"type": "integer", "minimum": 1, "maximum": 20},
        "gift": {"type": "boolean"},
        "note": {"anyOf": [SHORT, {"type": "null"}]},
        "limit": {"type": ["integer", "null"], "minimum": 0, "maximum": 9},
        "parts": {"type": "array", "items": {"$ref": "#/definitions/Part"}, "maxItems": 2},
    },
    "required": ["zip", "size", "parts"],
    "$defs": {"Size": {"enum": ["1", "large"]}},
    "definitions": {
        "Part": {"type": "object", "properties": {"size": {"$ref": "#/$defs/Size"}}, "additionalProperties": False}
    },
}
SCHEMAS = {"order": ORDER, "order_none": {"type": "object", "properties": {}, "additionalProperties": False}}
OFFERS = [{"name": "order", "parameters": ORDER}, {"name": "order_none"}]


@pytest.fixture(scope="module")
def grammars():
    return Grammars(Tokenizer(TINY))


def grammar(form, offers, several=False, answer=None):
    return call_grammar(FORMATS[form], [Tool.parse(offer) for offer in offers], several, answer)


def accepts(grammars, constraint, text):
    matcher = grammars.matcher([constraint])
    return matcher.take(grammars.vocabulary.spell(text.encode())) and matcher.accepting


def wander(grammars, constraint, chance):
    """What a model that knows nothing would write."""
    matcher = grammars.matcher([constraint])
    while True:
        allowed = np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")).tolist()
        if matcher.accepting and (not allowed or chance.random() < 0.6):
            return b"".join(map(grammars.vocabulary.tokenizer.token_bytes, matcher.tokens)).decode()
        assert matcher.take([chance.choice(allowed)])


@each_format
@pytest.mark.parametrize("several", [False, True])
def test_random_tokens_under_the_grammar_make_valid_calls(grammars, form, several):
    chance, constraint, counts, keys = random.Random(1), grammar(form, OFFERS, several), set(), set()
    for _ in range(12):
        text = wander(grammars, constraint, chance)
        reply = fold([text], markup(form, tools=OFFERS))
        assert reply.calls and not reply.content and not reply.unfinished, text
        counts.add(len(reply.calls))
        for name, arguments in reply.calls:
            jsonschema.validate(arguments, SCHEMAS[name])
            keys |= arguments.keys()
    assert set(ORDER["required"]) < keys <= ORDER["properties"].keys()
    assert (max(counts) > 1) == (several and form != "llama3_json")


@each_format
def test_names_required_keys_and_types_are_enforced(grammars, form):
    constraint, write = grammar(form, TOOLS), FORMATS[form].write
    assert accepts(grammars, constraint, write("weather", {"city": "a <b>\nc", "days": 3, "place": {"at": "sea"}}))
    for name, arguments in [
        ("other", {}),
        ("weather", {}),
        ("now", {"city": "Oslo"}),
        ("weather", {"city": "Oslo", "days": "three"}),
        ("weather", {"city": "Oslo", "place": {"at": 1}}),
    ]:
        assert not accepts(grammars, constraint, write(name, arguments))
    assert not accepts(grammars, constraint, "Sure. " + write("now", {}))


@each_format
def test_parameters_may_be_a_reference_and_refer_to_themselves(grammars, form):
    node = {"type": "object", "properties": {"next": {"$ref": "#"}, "n": {"type": "integer"}}, "required": ["n"]}
    constraint = grammar(form, [{"name": 'a."b', "parameters": {"$ref": "#/$defs/Node", "$defs": {"Node": node}}}])
    assert accepts(grammars, constraint, FORMATS[form].write('a."b', {"next": {"n": 1}, "n": 2}))
    assert not accepts(grammars, constraint, FORMATS[form].write('a."b', {"next": {}, "n": 2}))


@pytest.mark.parametrize("form", [name for name, form in FORMATS.items() if not form.bare])
def test_a_reply_may_be_a_call_or_an_answer_that_fits(grammars, form):
    constraint = grammar(form, TOOLS, answer=json.dumps({"type": "object", "required": ["n"]}))
    texts = [FORMATS[form].write("now", {}), '{"n": 1}', "{}", "Hello"]
    assert [accepts(grammars, constraint, text) for text in texts] == [True, True, False, False]


@each_format
@pytest.mark.parametrize("bad", [{"type": "strng"}, {"type": "string", "pattern": "(["}, {"$ref": "#/$defs/Gone"}])
def test_p19_a_bad_schema_is_refused(grammars, form, bad):
    with pytest.raises(KodkodError):
        grammars.check(grammar(form, [{"name": "f", "parameters": {"properties": {"a": bad}, "required": ["a"]}}]))

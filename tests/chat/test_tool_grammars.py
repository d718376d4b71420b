"""Grammars that force a call: whatever they allow must parse as a call that fits its schema."""

import itertools
import random

import numpy as np
import pytest

from tests.chat.chatting import TINY  # isort: split

from tests.chat.chatting import TOOLS  # isort: split

from tests.chat.chatting import fold  # isort: split

from tests.chat.chatting import formats  # isort: split

from tests.chat.chatting import markup  # isort: split

from kodkod.chat.tools.forcing import call_grammar, enforceable, strict_grammar
from kodkod.chat.tools.formats import TOOL_FORMATS
from kodkod.chat.tools.schema import Tool
from kodkod.errors import KodkodError
from kodkod.text.grammar import Grammars
from kodkod.text.tokenizer import Tokenizer

pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")
each_format = pytest.mark.parametrize("form", formats())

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


def grammar(form, offers, several=False):
    return call_grammar(TOOL_FORMATS[form], [enforceable(Tool.parse(offer), print) for offer in offers], several)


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
        reply = fold([text], markup(form, tools=OFFERS, framing=TOOL_FORMATS[form].framing))
        assert reply.calls and not reply.content and not reply.unfinished, text
        counts.add(len(reply.calls))
        for name, arguments in reply.calls:
            jsonschema.validate(arguments, SCHEMAS[name])
            keys |= arguments.keys()
    assert set(ORDER["required"]) < keys <= ORDER["properties"].keys()
    assert (max(counts) > 1) == (several and not TOOL_FORMATS[form].single)


@each_format
def test_names_required_keys_and_types_are_enforced(grammars, form):
    constraint, write = grammar(form, TOOLS), TOOL_FORMATS[form].write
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
    assert accepts(grammars, constraint, TOOL_FORMATS[form].write('a."b', {"next": {"n": 1}, "n": 2}))
    assert not accepts(grammars, constraint, TOOL_FORMATS[form].write('a."b', {"next": {}, "n": 2}))


@each_format
def test_arguments_come_in_any_order_and_once_each(grammars, form):
    constraint, write = grammar(form, TOOLS), TOOL_FORMATS[form].write
    for count in range(4):
        for pairs in itertools.permutations({"city": "Oslo", "days": 3, "hours": [1]}.items(), count):
            assert accepts(grammars, constraint, write("weather", dict(pairs))) == ("city" in dict(pairs))
    twice = write("weather", {"city": "a", "zip": "b"}).replace("zip", "city")
    assert not accepts(grammars, constraint, twice)


@each_format
@pytest.mark.parametrize("count", [64, 65])
def test_a_tool_may_have_many_arguments(grammars, form, count):
    properties = {f"a{n}": {"type": "integer"} for n in range(count)}
    constraint = grammar(form, [{"name": "f", "parameters": {"properties": properties}}])
    assert accepts(grammars, constraint, TOOL_FORMATS[form].write("f", dict.fromkeys(properties, 1)))


@each_format
def test_only_a_strict_tool_is_refused_for_what_no_grammar_enforces(grammars, form):
    properties = {
        "tags": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
        "mail": {"type": "string", "pattern": "^(?!x)", "maxLength": 3},
        "size": {"oneOf": [{"type": "integer"}, {"type": "number"}]},
        "blob": {"type": "string", "format": "base64", "pattern": "^$|^(?:[a-z]{4})*$"},
        "gone": {"not": {}},
    }
    offer = {"name": "f", "parameters": {"properties": properties}}
    constraint, write = grammar(form, [offer]), TOOL_FORMATS[form].write
    assert accepts(grammars, constraint, write("f", {"tags": [1], "mail": "a@b", "size": 1.5, "blob": "abcd"}))
    for wrong in ({"tags": ["a"]}, {"mail": "long"}, {"blob": "abc"}, {"gone": 1}):
        assert not accepts(grammars, constraint, write("f", wrong))
    with pytest.raises(KodkodError, match="'f' is strict, but no grammar can enforce its pattern or uniqueItems"):
        grammar(form, [{**offer, "strict": True}])


@each_format
def test_a_strict_tool_holds_its_own_calls_and_no_other_text(grammars, form):
    constraint, write = strict_grammar(TOOL_FORMATS[form], [Tool.parse(TOOLS[0])]), TOOL_FORMATS[form].write
    before = "" if TOOL_FORMATS[form].bare else "Let me see.\n"
    good, mention = (
        write("weather", {"days": 3, "city": "Oslo"}),
        f"Begin with `{TOOL_FORMATS[form].openers[0]}`, weather.",
    )
    for text in ("", mention, before + good, f"{good}\n{good}", write("weather2", {"days": "x"})):
        assert accepts(grammars, constraint, text), text
    for arguments in ({}, {"city": "Oslo", "days": "x"}, {"city": "Oslo", "other": 1}):
        bad = write("weather", arguments)
        assert not accepts(grammars, constraint, before + bad) and not accepts(grammars, constraint, f"{good}\n{bad}")
    assert not accepts(grammars, constraint, good.partition("Oslo")[0])


@pytest.mark.parametrize("form", ["hermes", "gemma4"])
def test_nested_values_are_held_to_their_schemas(grammars, form):
    properties = {
        "pair": {
            "type": "array",
            "prefixItems": [{"type": "string"}, {"enum": [1, 10]}],
            "items": False,
            "minItems": 1,
        },
        "few": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3},
        "map": {"type": "object", "properties": {"a": SHORT}, "additionalProperties": {"type": "integer"}},
        "any": {},
    }
    schema = {"properties": properties, "additionalProperties": False}
    constraint, write = grammar(form, [{"name": "f", "parameters": schema}]), TOOL_FORMATS[form].write
    values = {
        "pair": [[], ["a"], ["a", 1], ["a", 10], ["a", 2], [1], ["a", 1, 1]],
        "few": [[True] * count for count in range(5)] + [[1, 2]],
        "map": [{}, {"a": "x", "ab": 1, "c d": 2}, {"a": 1}, {"a": "longer"}, {"b": "x"}, []],
        "any": [None, "a|b", -1.5, [[], {"k": [{"l": "m"}]}]],
    }
    for arguments in ({key: value} for key, each in values.items() for value in each):
        valid = jsonschema.Draft202012Validator(schema).is_valid(arguments)
        assert accepts(grammars, constraint, write("f", arguments)) == valid, arguments


@each_format
@pytest.mark.parametrize("bad", [{"type": "strng"}, {"type": "string", "pattern": "(["}, {"$ref": "#/$defs/Gone"}])
def test_p19_a_bad_schema_is_refused(grammars, form, bad):
    with pytest.raises(KodkodError):
        grammars.matcher([grammar(form, [{"name": "f", "parameters": {"properties": {"a": bad}, "required": ["a"]}}])])


# Valid strings, and then invalid ones.
FORMATTED = {
    "date": (["2024-02-29", "2000-02-29", "2025-12-31"], ["1900-02-29", "2025-04-31", "tomorrow"]),
    "time": (["23:59:59.5Z", "08:00:00+01:00"], ["24:00:00Z", "08:00"]),
    "date-time": (["2025-01-31T08:00:00Z"], ["2025-01-31 08:00"]),
    "duration": (["P1Y2M3DT4H5M6S", "PT20M", "P2W"], ["P", "PT", "P1H"]),
    "email": (["a.b+c@mail.example"], ["a..b@example", "a"]),
    "hostname": (["a-1.example"], ["-a.example", "a b"]),
    "ipv4": (["192.0.2.255"], ["192.0.2.256", "1.2.3"]),
    "ipv6": (["::", "2001:db8::1", "1:2:3:4:5:6:7:8", "1:2:3:4:5:6:7::"], ["1::2::3", "1:2:3:4::5:6:7:8", "1:2"]),
    "uuid": (["123e4567-e89b-12d3-a456-426614174000"], ["123e4567"]),
    "uri": (["https://a.example/b%20c?d=e#f", "urn:a:b"], ["a.example", "https://a b"]),
}


@pytest.mark.wide
@pytest.mark.parametrize("form", ["gemma4", "muse_glimmer", "qwen3_coder"])
def test_a_string_is_held_to_its_format(grammars, form):
    for name, (valid, invalid) in FORMATTED.items():
        parameters = {"properties": {"a": {"type": "string", "format": name}}, "required": ["a"]}
        constraint = grammar(form, [{"name": "f", "strict": True, "parameters": parameters}])
        texts = {value: TOOL_FORMATS[form].write("f", {"a": value}) for value in valid + invalid}
        assert [value for value, text in texts.items() if accepts(grammars, constraint, text)] == valid

"""Which constraints compile, and which texts they then accept."""

import json
from typing import Annotated, Literal

import pytest

from kodkod.errors import KodkodError
from kodkod.protocol.types import Constraint
from kodkod.text.constraints.compiler import Compiler, Spellings, is_forced
from kodkod.text.grammar import Grammars
from kodkod.text.tokenizer import Tokenizer
from tests import tiny

pytest.importorskip("llguidance")

TOKENIZER = Tokenizer(tiny.TOKENIZER)
GRAMMARS = Grammars(TOKENIZER)
COMPILER = Compiler(Spellings(GRAMMARS.vocabulary.spellings, TOKENIZER.eos_ids), GRAMMARS.vocabulary.spell)


def constraint(kind, source):
    return Constraint(kind, source if isinstance(source, str) else json.dumps(source))


def accepts(kind, source, text):
    matcher = GRAMMARS.matcher([constraint(kind, source)])
    return matcher.take(TOKENIZER.encode(text)) and matcher.accepting


@pytest.mark.parametrize(
    ("kind", "source", "fault"),
    [
        ("json_schema", {"type": "strng"}, "strng"),
        ("json_schema", {"type": "string", "pattern": "(["}, "unclosed character class"),
        ("json_schema", {"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ("json_schema", {"type": "string", "pattern": "^(?!a)"}, "look-around"),
        ("json_schema", {"type": "object", "propertyNames": {"maxLength": 2}}, "propertyNames"),
        ("json_schema", {"not": {"type": "string"}}, "not"),
        ("json_schema", {"if": {"type": "string"}, "then": {"minLength": 1}}, "if"),
        ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json_schema", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, "Use anyOf"),
        ("json_schema", {"oneOf": [{"type": "object", "properties": {"k": {"const": 1}}}] * 2}, "Use anyOf"),
        ("json_schema", {"oneOf": [{"type": "object", "properties": 1}] * 2}, "properties"),
        (
            "json_schema",
            {"$defs": {"a": {"required": [""] * 1001}}, "oneOf": [{"$ref": "#/$defs/a"}] * 1000},
            "compare",
        ),
        ("json_schema", {"$ref": "#/$defs/gone"}, "gone"),
        ("json_schema", {"$ref": "#"}, "no text matches"),
        ("json_schema", [1], "must be an object"),
        ("json_schema", "{", "line 1 column 2"),
        pytest.param("json_schema", '{"items":' * 20_000, "nested too deeply", id="deep"),
        ("regex", "([", "unclosed character class"),
        ("regex", "(?=a)b", "look-around"),
        ("regex", r"[^\s\S]", "no text matches"),
        ("gbnf", "root ::= missing", "missing"),
        ("gbnf", 'root ::= "a', "end of input"),
        ("gbnf", 'other ::= "a"', "no rule named root"),
        ("gbnf", 'root ::= "a"\nb ::= "a"{3,2}', "backwards"),
        ("gbnf", 'root ::= "a"\nb ::= "\\d"', "line 2 needs an escape"),
        ("gbnf", "root ::= <[99999]>", "ids end at"),
        ("gbnf", "root ::= <no token>", "not one token"),
        pytest.param("gbnf", "root ::= " + "(" * 20_000, "nested too deeply", id="deep groups"),
        ("regex", "(a{300}){300}", "leaves no choice"),
        ("lark", "start: missing", "missing"),
        ("lark", "start: (", "Expected token"),
        ("lark", 'start: "<tool_call>" %json {"type": "strng"}', "strng"),
        ("lark", "start: <|im_start|>", "in quotes"),
    ],
)
def test_p19_a_bad_constraint_is_refused_in_one_line(kind, source, fault):
    with pytest.raises(KodkodError, match=fault) as caught:
        GRAMMARS.matcher([constraint(kind, source)])
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 400


@pytest.mark.parametrize(("kind", "source"), [("json_schema", "{}"), ("lark", "start: %json {} // %json {")])
def test_json_may_be_pretty_but_not_padded(kind, source):
    value = {"a": [1, {"b": None}], "é": "x"}
    for style in ({}, {"separators": (",", ":")}, {"indent": 4}, {"indent": "\t"}):
        assert accepts(kind, source, json.dumps(value, ensure_ascii=False, **style))
    for padded in ("{  }", "{\n\n}", "{\n" + " " * 33 + "}", " {}", "{} "):
        assert not accepts(kind, source, padded)


@pytest.mark.parametrize(
    ("kind", "source", "good", "bad"),
    [
        ("regex", r"^\d+/x$", "12/x", "12/xy"),
        ("gbnf", 'root ::= text "."  # a lexeme would swallow the stop\ntext ::= [a-z.]+', "a.b.", "a.b"),
        ("gbnf", r'root ::= . "\u00e9\x21\\u0041" [a\-z]', "\né!\\u0041-", "\né!\\u0041b"),
        ("gbnf", 'root ::= "(" root ")" | ""', "(())", "(()"),
        ("lark", 'start: "%json {}" | /%json {2}/', "%json {}", "{}"),
        ("json_schema", {"type": "string", "format": "date"}, '"2024-02-03"', '"2024-13-03"'),
    ],
)
def test_languages(kind, source, good, bad):
    assert accepts(kind, source, good) and not accepts(kind, source, bad)


def record(names, **more):
    return {"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}, **more}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (record({"type": "string"}), {"a": 1}, {"a": "b"}),
        (record({"type": "string", "format": "path", "title": "Key"}), {"a": 1}, []),
        (record({"type": "string", "enum": ["a", "b"]}, required=["a"]), {"a": 1, "b": 2}, {"a": 1, "c": 2}),
        (record({"$ref": "#/$defs/K"}, **{"$defs": {"K": {"enum": ["a"]}}}), {"a": 1}, {"a": "b"}),
        (record({"pattern": "^x"}), {"xy": 1}, {"yx": 1}),
        ({"type": "string", "format": "starts_with", "pattern": "^ab.*"}, "abc", "b"),
        ({"type": "string", "format": "base64", "contentEncoding": "base64", "pattern": "^$|^(?:[a-z]{4})*$"}, "", "a"),
        ({"type": "string", "contentSchema": {"type": "object"}, "deprecated": True}, "a", 1),
        ({"type": "array", "uniqueItems": False, "minContains": 2, "unevaluatedItems": {}}, [1, 1], 1),
        ({"type": "string", "uniqueItems": True}, "aa", []),
        ({"type": "object", "dependentRequired": {"a": []}, "unevaluatedProperties": True, "then": False}, {}, 1),
        ({"anyOf": [{"not": {}}, {"type": "integer"}]}, 1, "a"),
        ({"properties": {"format": {"const": {"format": "x"}}}}, {"format": {"format": "x"}}, {"format": {}}),
        ({"$ref": "#/parts/a", "parts": {"a": {"type": "string", "format": "uuid4"}}}, "a", 1),
    ],
)
def test_a_keyword_that_asserts_nothing_is_dropped_and_the_others_hold(schema, good, bad):
    validator = pytest.importorskip("jsonschema").Draft202012Validator(schema)
    assert validator.is_valid(good) and not validator.is_valid(bad)
    assert accepts("json_schema", schema, json.dumps(good)) and not accepts("json_schema", schema, json.dumps(bad))


def test_a_reply_fails_where_its_constraint_begins_to_force_endless_text():
    matcher = GRAMMARS.matcher([Constraint("regex", "b|c(a{300}){300}")])
    with pytest.raises(KodkodError, match="leaves no choice"):
        matcher.take(TOKENIZER.encode("c")) and matcher.mask()


@pytest.mark.parametrize(
    ("kind", "source", "text"),
    [
        ("lark", 'start: /[bc]/ A "a"\nA: /a+/', "ba"),
        ("lark", '%llguidance {"no_forcing": false}\nstart: /[bc]/ A "a"\nA: "a"+ // the end', "ba"),
        ("gbnf", 'root ::= [bc] "a"+ ([z-a] root)', "ba"),
        ("json_schema", {"const": [], "x-guidance": {"whitespace_pattern": "\\]+"}}, "["),
    ],
)
def test_a_lexeme_that_can_never_be_left_does_not_make_a_mask_endless(kind, source, text):
    assert not is_forced(COMPILER.compile(constraint(kind, source))[0])  # or what follows would take all memory
    matcher = GRAMMARS.matcher([constraint(kind, source)])
    assert matcher.take(TOKENIZER.encode(text)) and matcher.mask().any()


def test_a_reply_may_meet_another_constraint_instead():
    both = [Constraint("regex", "1[0-9]*"), Constraint("regex", ".{3}")]
    matcher = GRAMMARS.matcher([*both, Constraint("regex", "1x|2", instead=True)])
    for text, accepted in {"1x": True, "123": True, "12": False, "2": True, "1xx": False, "234": False}.items():
        assert (matcher.take(TOKENIZER.encode(text)) and matcher.accepting) == accepted
        matcher.rewind(0)


def test_a_recursive_pydantic_union_with_default_tags():
    pydantic = pytest.importorskip("pydantic")

    class Leaf(pydantic.BaseModel):
        kind: Literal["leaf"] = "leaf"
        value: int | None = 3

    class Tree(pydantic.BaseModel):
        kind: Literal["tree", "bush"] = "tree"
        child: Annotated["Leaf | Tree", pydantic.Field(discriminator="kind")]

    schema = Tree.model_json_schema()
    assert "oneOf" in json.dumps(schema)
    assert accepts("json_schema", schema, Tree(child=Tree(child=Leaf(value=None))).model_dump_json())
    assert not accepts("json_schema", schema, '{"kind":"tree","child":{"value":1}}')
    assert not accepts("json_schema", schema, '{"kind":"tree","child":{"kind":"bush"}}')


@pytest.mark.parametrize("source", ['start: /a+/ "bc"?', 'start: head "bc"?\nhead[max_tokens=9]: /a+/'])
def test_looking_back_leaves_the_matcher_where_it_was(source):
    matcher = GRAMMARS.matcher([Constraint("lark", source)])
    assert matcher.take(TOKENIZER.encode("aab"))
    assert [matcher.accepts_without(count) for count in range(5)] == [False, True, True, False, False]
    assert matcher.take(TOKENIZER.encode("c")) and matcher.accepting


def test_a_long_chain_of_rules_does_not_overflow_the_stack():
    source = "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(20_000)) + 'r20000: "b"'
    assert accepts("lark", source, "b")
    with pytest.raises(KodkodError, match="Shorten it"):
        GRAMMARS.matcher([Constraint("lark", source * 2)])

"""Which constraints compile, and which texts they then accept."""

import json
from typing import Annotated, Literal

import pytest

from kodkod.engine.grammar import Grammars
from kodkod.engine.tokenizer import Tokenizer
from kodkod.engine.types import Constraint
from kodkod.errors import KodkodError
from tests import tiny

pytest.importorskip("llguidance")

TOKENIZER = Tokenizer(tiny.TOKENIZER)
GRAMMARS = Grammars(TOKENIZER)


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
        ("json_schema", {"type": "string", "format": "colour"}, "colour"),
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
        ("lark", "start: missing", "missing"),
        ("lark", "start: (", "Expected token"),
        ("lark", 'start: "<tool_call>" %json {"type": "strng"}', "strng"),
        ("lark", "start: <|im_start|>", "in quotes"),
    ],
)
def test_p19_a_bad_constraint_is_refused_in_one_line(kind, source, fault):
    with pytest.raises(KodkodError, match=fault) as caught:
        GRAMMARS.check(constraint(kind, source))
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
        GRAMMARS.check(Constraint("lark", source * 2))

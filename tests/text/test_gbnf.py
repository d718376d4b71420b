"""A GBNF grammar allows the texts that llama.cpp reads it to, however it is cut into lexemes."""

import itertools
import random

import numpy as np
import pytest

from kodkod.protocol.types import Constraint
from kodkod.text.constraints import gbnf, lexemes
from tests.text.test_grammar import GRAMMARS, TOKENIZER, accepts

LETTERS, LONGEST = "aéü", 4  # two of them share their first byte
JSON = r"""
root ::= ws value
value ::= (string | [0-9]+ | "[" ws (value ("," ws value)*)? "]" | "{" ws (pair ("," ws pair)*)? "}") ws
pair ::= "\"id\"" ws ":" ws [0-9]+ ws | string ws ":" ws value
string ::= "\"" ([^"\\] | "\\" .)* "\""
ws ::= ([ \n] ws)?
"""


def joined(firsts, seconds):
    return {first + second for first in firsts for second in seconds if len(first + second) <= LONGEST}


def expression(chance, depth):
    """Its source, and a function from the short texts of each rule to its own."""
    kind = chance.choice(["text", "text", "class", "rule"] + ["series", "series", "choice", "repeat"] * 2 * bool(depth))
    if kind == "text":
        text = "".join(chance.choices(LETTERS, k=chance.randrange(3)))
        return f'"{text}"', lambda rules: {text}
    if kind == "class":
        letters = chance.sample(LETTERS, 2)
        return f"[{''.join(letters)}]", lambda rules: set(letters)
    if kind == "rule":
        name = chance.choice(["root", "other"])
        return name, lambda rules: rules[name]
    (one, first), (two, second) = expression(chance, depth - 1), expression(chance, depth - 1)
    if kind == "series":
        return f"({one} {two})", lambda rules: joined(first(rules), second(rules))
    if kind == "choice":
        return f"({one} | {two})", lambda rules: first(rules) | second(rules)
    sign, least, most = chance.choice([("*", 0, LONGEST), ("+", 1, LONGEST), ("?", 0, 1), ("{2,3}", 2, 3)])

    def repeated(rules):
        powers = itertools.accumulate([first(rules)] * most, joined, initial={""})
        return set().union(*list(powers)[least:])

    return one + sign, repeated


def allowed(matcher):
    return set(np.flatnonzero(np.unpackbits(matcher.mask(any_spelling=True).view(np.uint8), bitorder="little")))


def written(matcher, text=""):
    """The short texts that the masks lead to, a byte at a time."""
    found, length = {text} if matcher.accepting else set(), len(matcher.tokens)
    for letter in LETTERS if len(text) < LONGEST else ():
        tokens = [GRAMMARS.vocabulary.spelled(bytes([byte]))[0] for byte in letter.encode()]
        if all(token in allowed(matcher) and matcher.take([token]) for token in tokens):
            found |= written(matcher, text + letter)
        matcher.rewind(length)
    return found


@pytest.mark.parametrize("work", [lexemes._MOST_WORK, 0], ids=["analysed", "too large to analyse"])
def test_random_grammars_allow_exactly_their_texts(work, monkeypatch):
    monkeypatch.setattr(lexemes, "_MOST_WORK", work)
    chance = random.Random(work)
    for _ in range(100 if work else 30):
        bodies = {name: (expression(chance, 3), expression(chance, 0)) for name in ("root", "other")}
        source = "\n".join(f'{name} ::= {one[0]} | {two[0]} "a" | "ü"' for name, (one, two) in bodies.items())
        texts, before = {name: set() for name in bodies}, None
        while texts != before:
            before = texts
            texts = {name: one[1](texts) | joined(two[1](texts), "a") | {"ü"} for name, (one, two) in bodies.items()}
        assert written(GRAMMARS.matcher([Constraint("gbnf", source)])) == texts["root"], source


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ('root ::= word "s" | "[" root "]"\nword ::= [a-z]+', "[cats]", "[cat]"),
        ('root ::= [a-z]+ root "s" | "s"', "sass", "sa"),
        ('root ::= start START 1 a-b a_b\nstart::="a"\nSTART::="b"\n1::="c"\na-b::="d"\na_b::="e"', "abcde", "aacdd"),
        ("root ::= ( [x]* )* [y]+? [z]{ 1 , 2 }{2}", "xxzzz", "xz"),
        (r"root ::= [&&~]+ [--/] [a^-] [[:a\]] [^z-a] []", "&~.-:é", "a.-:é"),
        ('root ::= # why\r\n  "a" |\r\n ( "b" # so\n | ) "\\x7f\\t/\\U0001F98A"\r\n', "\x7f\t/🦊", "b"),
        ('root ::= "a"\nroot ::= "b" "c"{0} | [z-a]', "b", "a"),
        (JSON, '{"id" : 1, "a\\"": [2, "b"] }', '{"id": 1,}'),
        pytest.param('root ::= [a-z] root | "(" root ")" | "."', "(" + "a" * 3000 + ".)", "a", id="a long tail"),
    ],
)
def test_languages(source, good, bad):
    assert accepts("gbnf", source, good) and not accepts("gbnf", source, bad)


def test_a_string_of_json_stays_one_lexeme():
    """Otherwise each of its masks would take the parser through the whole vocabulary."""
    rules = gbnf.parse(JSON, int)
    assert rules["string"] not in lexemes.cuts(rules) and rules["value"] in lexemes.cuts(rules)


def test_a_long_chain_of_rules_needs_no_recursion():
    chain = "".join(f'r{n} ::= [ab] r{n + 1} | "."\n' for n in range(1500))
    assert accepts("gbnf", f'root ::= r0\n{chain}r1500 ::= "(" root ")"', "abba.")


def test_tokens_are_named_by_id_or_text_and_may_be_negated():
    source = 'root ::= <[10]> !<[11]>* <[11]> "x" <|im_start|> (<[12]> "a" | !<[13]> "b")'
    matcher, (x, a, b) = GRAMMARS.matcher([Constraint("gbnf", source)]), (TOKENIZER.encode(text)[0] for text in "xab")
    for _ in range(2):
        assert allowed(matcher) == {10} and matcher.take([10])
        assert allowed(matcher) >= set(range(3, TOKENIZER.size)) and matcher.take([300, 10, 12, 11])
        assert allowed(matcher) == {x} and matcher.take([x])
        assert allowed(matcher) == {1} and matcher.take([1])
        assert 13 not in allowed(matcher) and matcher.take([12])
        assert allowed(matcher) == {a, b} and matcher.take([b]) and matcher.accepting
        matcher.rewind(1)
        assert matcher.take([11]) and allowed(matcher) == {x}
        matcher.rewind(0)

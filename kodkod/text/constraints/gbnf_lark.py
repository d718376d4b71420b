"""Writes a GBNF grammar in llguidance's Lark, where a name in capitals is a lexeme or part of one."""

import json
from collections.abc import Iterable
from itertools import groupby, pairwise

from kodkod.text.constraints.gbnf import (
    Alternatives,
    Characters,
    Node,
    Reference,
    Repeat,
    Rules,
    Series,
    Token,
    descend,
)
from kodkod.text.constraints.lexemes import Place, cuts


def to_lark(rules: Rules) -> tuple[str, bool]:
    """The grammar, and whether all of it is one lexeme."""
    cut = cuts(rules)
    return _Writer(rules, cut).grammar(), not cut


class _Writer:
    def __init__(self, rules: Rules, cut: set[Place]) -> None:
        self._rules, self._cut = rules, cut
        self._names = {name: f"{'r' if rules[name] in self._cut else 'R'}{at}" for at, name in enumerate(rules)}
        self._lexemes: dict[str, str] = {}  # names, by what they match
        nodes = (node for body in rules.values() for node in descend(body)) if self._cut else ()
        self._tokens = sorted({node.id for node in nodes if isinstance(node, Token)})

    def grammar(self) -> str:
        lines = [f"start: {self._names['root']}"]
        lines += [f"{self._names[name]}: {self._expression(body)}" for name, body in self._rules.items()]
        return "\n".join([*lines, *(f"{name}: {text}" for text, name in self._lexemes.items())])

    def _expression(self, node: Node) -> str:
        part = self._part if node in self._cut else self._expression
        match node:
            case Characters(ranges):
                listed = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges)
                return f"/[{listed}]/" if listed else r"/[^\s\S]/"
            case Token(token, negated=False):
                return f"<[{token}]>"
            case Token(token):  # of two sets that share a token, llguidance follows only the first
                others = [f"<[{other}]>" for other in self._tokens if other != token]
                return _either([f"<[^{','.join(map(str, self._tokens))}]>", *others])
            case Reference(name):
                return self._names[name]
            case Alternatives(items):
                return _either(map(part, items))
            case Repeat(item, least, most):
                return f"({part(item)}){{{least},{'' if most is None else most}}}"
        if node not in self._cut:
            return self._text(node.items)
        ends = [0, *(at for at in range(1, len(node.items)) if (node, at) in self._cut), len(node.items)]
        runs = [node.items[start:end] for start, end in pairwise(ends)]
        return " ".join(self._part(run[0] if len(run) == 1 else Series(run)) for run in runs)

    def _part(self, node: Node) -> str:
        """A node in a rule: unless it is cut, a lexeme."""
        text = self._expression(node)
        if node in self._cut or isinstance(node, Reference) or text == '""':
            return text
        return self._lexemes.setdefault(text, f"L{len(self._lexemes)}")

    def _text(self, items: Iterable[Node]) -> str:
        parts = []
        for plain, group in groupby(items, lambda item: bool(_plain(item))):
            run = list(group)
            if plain:
                parts.append(json.dumps("".join(map(_plain, run)), ensure_ascii=False))
            else:
                parts += map(self._expression, run)
        return " ".join(parts) or '""'


def _plain(node: Node) -> str:
    """The character that `node` is, if it can stand in a string."""
    match node:
        case Characters([(low, high)]) if low == high and chr(low).isprintable():
            return chr(low)
    return ""


def _either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"

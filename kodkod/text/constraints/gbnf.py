"""Reads llama.cpp's GBNF into a tree for each rule."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NoReturn

_LAST_CHARACTER = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", **{character: character for character in '\\"[]-'}}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

_SPACE = re.compile(r"(?:[ \t]+|#[^\r\n]*)*")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*")
_NAME = re.compile(r"[\w-]+")
_CODE = re.compile(r"\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8})")
_TOKEN = re.compile(r"(!?)(<\[([0-9]{1,10})\]>|<[^>]*>)")
_COUNT = re.compile(r"\{\s*([0-9]{1,10})\s*(?:(,)\s*([0-9]{1,10})?\s*)?\}")


@dataclass(frozen=True, eq=False, slots=True)
class Characters:
    ranges: tuple[tuple[int, int], ...]  # of code points, inclusive and in order


@dataclass(frozen=True, eq=False, slots=True)
class Token:
    id: int
    negated: bool


@dataclass(frozen=True, eq=False, slots=True)
class Reference:
    name: str


@dataclass(frozen=True, eq=False, slots=True)
class Series:
    items: tuple["Node", ...]


@dataclass(frozen=True, eq=False, slots=True)
class Alternatives:
    items: tuple["Node", ...]


@dataclass(frozen=True, eq=False, slots=True)
class Repeat:
    item: "Node"
    least: int
    most: int | None


Node = Characters | Token | Reference | Series | Alternatives | Repeat
Rules = dict[str, Node]


def parse(source: str, token_id: Callable[[int | str], int]) -> Rules:
    """The rules that `root` uses. `token_id` checks a token's id, or finds it by its text. Raises `ValueError`."""
    rules = _Parser(source, token_id).rules()
    if "root" not in rules:
        raise ValueError("it has no rule named root")
    used, waiting = {}, ["root"]
    while waiting:
        if (name := waiting.pop()) not in rules:
            raise ValueError(f"the rule {name!r:.80} is used, but not defined")
        if name not in used:
            used[name] = _without_tail_call(name, rules[name])
            waiting += [node.name for node in descend(rules[name]) if isinstance(node, Reference)]
    return used


def children(node: Node) -> tuple[Node, ...]:
    if isinstance(node, Series | Alternatives):
        return node.items
    return (node.item,) if isinstance(node, Repeat) else ()


def descend(node: Node) -> Iterator[Node]:
    """`node` and all below it but its characters, without following references."""
    waiting = [node]
    while waiting:
        yield (node := waiting.pop())
        waiting += [child for child in children(node) if not isinstance(child, Characters)]


def _without_tail_call(name: str, body: Node) -> Node:
    """`x ::= a x | b` as `a* b`. A rule that ends with itself would add to llguidance's work with every turn."""
    loop, rest = _split_tail(name, body)
    return body if loop is None or rest is None else Series((Repeat(loop, 0, None), rest))


def _split_tail(name: str, node: Node) -> tuple[Node | None, Node | None]:
    """What precedes a last reference to the rule, and what `node` matches otherwise."""
    match node:
        case Reference() if node.name == name:
            return Series(()), None
        case Repeat(item, 0, 1):
            return _split_tail(name, Alternatives((item, Series(()))))
        case Alternatives(items):
            loops, rests = zip(*(_split_tail(name, item) for item in items), strict=True)
            if any(loops):
                others = tuple(filter(None, rests))
                return Alternatives(tuple(filter(None, loops))), Alternatives(others) if others else None
        case Series((*head, last)):
            loop, rest = _split_tail(name, last)
            if loop:
                return Series((*head, loop)), rest and Series((*head, rest))
    return None, node


def _characters(ranges: Iterable[tuple[int, int]], negated: bool) -> Characters:
    listed = [(low, high) for low, high in ranges if low <= high]
    return Characters(_others([*(listed if negated else _others(listed)), _SURROGATES]))


def _others(ranges: Iterable[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    gaps, start = [], 0
    for low, high in sorted([*ranges, (_LAST_CHARACTER + 1, _LAST_CHARACTER + 1)]):
        if start < low and start <= _LAST_CHARACTER:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)


@lru_cache(maxsize=1024)
def _character(code: int) -> Characters:
    return _characters([(code, code)], negated=False)


class _Parser:
    def __init__(self, source: str, token_id: Callable[[int | str], int]) -> None:
        self._source, self._token_id, self._at = source, token_id, 0

    def rules(self) -> Rules:
        rules = {}
        self._match(_SPACE_AND_LINES)
        while self._next:
            name = self._match(_NAME) or self._fail("a rule's name")
            self._match(_SPACE)
            self._expect("::=")
            rules[name[0]] = self._choice(_SPACE)
            if self._next not in "\r\n":
                self._fail("the end of the rule")
            self._match(_SPACE_AND_LINES)
        return rules

    @property
    def _next(self) -> str:
        return self._source[self._at : self._at + 1]

    def _choice(self, space: re.Pattern[str]) -> Node:
        options = [self._series(space)]
        while self._take("|"):
            options.append(self._series(space))
        return options[0] if len(options) == 1 else Alternatives(tuple(options))

    def _series(self, space: re.Pattern[str]) -> Node:
        items: list[Node] = []
        self._match(_SPACE_AND_LINES)
        while item := self._item():
            self._match(space)
            while bounds := self._bounds():
                item = Repeat(item, *bounds) if bounds[1] != 0 else Series(())
                self._match(space)
            items.append(item)
        return items[0] if len(items) == 1 else Series(tuple(items))

    def _item(self) -> Node | None:
        if self._take('"'):
            characters = []
            while not self._take('"'):
                characters.append(_character(self._code('"')))
            return characters[0] if len(characters) == 1 else Series(tuple(characters))
        if name := self._match(_NAME):
            return Reference(name[0])
        if self._take("["):
            return self._class()
        if self._take("("):
            group = self._choice(_SPACE_AND_LINES)
            self._expect(")")
            return group
        if token := self._match(_TOKEN):
            return Token(self._token_id(int(token[3]) if token[3] else token[2]), bool(token[1]))
        return _characters([], negated=True) if self._take(".") else None

    def _class(self) -> Node:
        negated, ranges = self._take("^"), []
        while not self._take("]"):
            low = self._code("]")
            is_range = not self._source.startswith("-]", self._at) and self._take("-")
            ranges.append((low, self._code("]") if is_range else low))
        return _characters(ranges, negated) if ranges else Series(())

    def _code(self, closer: str) -> int:
        """The next character of a string or a class."""
        if (character := self._next) == "\\":
            if code := self._match(_CODE):
                return min(int(code[0][2:], 16), _LAST_CHARACTER + 1)
            self._at += 1
            character = _ESCAPED.get(self._next) or self._fail(r"an escape such as \n, \x41, \" or \\")
        self._at += 1
        return ord(character or self._fail(closer))

    def _bounds(self) -> tuple[int, int | None] | None:
        if bounds := _REPEATS.get(self._next):
            self._at += 1
            return bounds
        if self._next != "{":
            return None
        least, comma, most = (self._match(_COUNT) or self._fail("a count such as {2}, {2,} or {2,5}")).groups()
        if most and int(most) < int(least):
            raise ValueError(f"the count {{{least},{most}}} is backwards")
        return int(least), int(most or least) if most or not comma else None

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._source, self._at):
            self._at = found.end()
        return found

    def _take(self, text: str) -> bool:
        found = self._source.startswith(text, self._at)
        self._at += len(text) if found else 0
        return found

    def _expect(self, text: str) -> None:
        if not self._take(text):
            self._fail(text)

    def _fail(self, wanted: str) -> NoReturn:
        line, ahead = self._source.count("\n", 0, self._at) + 1, self._source[self._at : self._at + 20]
        raise ValueError(f"line {line} needs {wanted} at {repr(ahead) if ahead else 'the end of input'}")

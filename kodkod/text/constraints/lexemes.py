"""Decides where a GBNF grammar is cut into lexemes.

GBNF has no lexer, but llguidance is quick only inside a lexeme, and its lexer is greedy: it ends one only when none can
go on. That loses no text if all readings of a text end their lexemes at the same places. So the grammar is cut around
recursion and tokens, and then wherever one reading may pass while another passes a cut. At worst, each character is a
lexeme. The readings are those of a finite automaton that allows more than the grammar, so a mistake only adds a cut.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter

from kodkod.text.constraints.gbnf import (
    Alternatives,
    Characters,
    Node,
    Reference,
    Repeat,
    Rules,
    Series,
    Token,
    children,
    descend,
)

Place = Node | tuple[Series, int] | None
"""A node, the gap before an item of a series, or None for the ends of a recursive rule. A repeat is its own gap."""

_MOST_WORK = 400_000  # about a second
_TOKEN_BIT = 1 << 256
_LEAD_BYTES = ((0, 0x7F), (0x80, 0x7FF), (0x800, 0xFFFF), (0x10000, 0x10FFFF))  # code points, by their length in UTF-8

_Ends = tuple[bool, list[int], list[int]]  # whether a node matches "", and the positions that it begins and ends with


class _TooMuchWork(Exception):
    pass


def cuts(rules: Rules) -> set[Place]:
    """The gaps at which a lexeme ends, and the nodes that hold such a gap or are no text."""
    recursive = _recursive(rules)
    follows_from: dict[Place, list[Place]] = defaultdict(list)
    found: list[Place] = []
    for node in (node for body in rules.values() for node in descend(body)):
        if isinstance(node, Token) or (isinstance(node, Reference) and node.name in recursive):
            found.append(node)
        for cause, effect in _consequences(node, rules):
            follows_from[cause].append(effect)
    if not found:
        return set()
    try:
        for first, *others in _Automaton(rules, recursive | {"root"}).ties():
            follows_from[first] += others
            for other in others:
                follows_from[other].append(first)
    except (_TooMuchWork, RecursionError):
        found += [place for place in follows_from if isinstance(place, tuple | Repeat)]
        found += [node for body in rules.values() for node in descend(body) if isinstance(node, Repeat)]
    found.append(None)
    cut = set(found)
    while found:
        new = set(follows_from.get(found.pop(), ())) - cut
        cut |= new
        found += new
    return cut


def _recursive(rules: Rules) -> set[str]:
    """The rules that lead to a cycle."""
    uses = {name: [node.name for node in descend(body) if isinstance(node, Reference)] for name, body in rules.items()}
    order, left = TopologicalSorter(uses), set(rules)
    with suppress(CycleError):  # the rules that are clear of it still come
        order.prepare()
    while ready := order.get_ready():
        left.difference_update(ready)
        order.done(*ready)
    return left


def _consequences(node: Node, rules: Rules) -> Iterator[tuple[Place, Place]]:
    """Pairs of places at `node`, of which the second is cut if the first is."""
    if isinstance(node, Reference):
        yield rules[node.name], node
    for at, child in enumerate(children(node)):
        if isinstance(node, Series) and at:
            yield (node, at), node
        if not isinstance(child, Characters):
            yield child, node
            if isinstance(node, Series):
                yield from ((child, (node, gap)) for gap in (at, at + 1) if 0 < gap < len(node.items))


@lru_cache(maxsize=1024)
def _first_bytes(ranges: tuple[tuple[int, int], ...]) -> int:
    """A bit for each first byte of these characters, on which the lexer decides whether a lexeme goes on."""
    bits = 0
    for low, high in ranges:
        for start, end in _LEAD_BYTES:
            if max(low, start) <= min(high, end):
                first, last = (chr(code).encode()[0] for code in (max(low, start), min(high, end)))
                bits |= (2 << last) - (1 << first)
    return bits


class _Automaton:
    """A Glushkov automaton: a position for each character class. A rule is copied to where it is used, unless it is
    `shared`; then it may return to any of those places. Counts are ignored."""

    def __init__(self, rules: Rules, shared: set[str]) -> None:
        self._rules, self._work = rules, _MOST_WORK
        self._bytes: list[int] = []  # that each position takes; -1 at a shared rule's doors, which are passed through
        self._follow: list[list[tuple[Place, list[int]]]] = []
        self._tied: set[frozenset[Place]] = set()
        self._doors = {name: (self._position(-1), self._position(-1)) for name in shared}
        for name, (entry, leaving) in self._doors.items():
            empty, first, last = self._add(rules[name])
            self._link([entry], first, None)
            self._link([entry] * empty + last, [leaving], None)

    def ties(self) -> set[frozenset[Place]]:
        """Sets of gaps that are cut together or not at all."""
        waiting = [frozenset(self._doors["root"][:1])]
        seen = set(waiting)
        while waiting:
            steps = self._steps(waiting.pop())
            for part in self._partition(steps):
                taken = [step for bits, each in steps.items() if bits & part for step in each]
                self._spend(len(taken) + len(steps))
                if len(gaps := frozenset(gap for gap, _ in taken)) > 1:
                    self._tied.add(gaps)
                if (state := frozenset(position for _, position in taken)) not in seen:
                    seen.add(state)
                    waiting.append(state)
        return self._tied

    def _steps(self, state: frozenset[int]) -> dict[int, list[tuple[Place, int]]]:
        """The gap and the position of each step from `state`, by the bytes that it takes."""
        steps: dict[int, list[tuple[Place, int]]] = defaultdict(list)
        waiting, passed = list(state), set(state)
        while waiting:
            for gap, targets in self._follow[waiting.pop()]:
                self._spend(len(targets))
                for target in targets:
                    if (bits := self._bytes[target]) >= 0:
                        steps[bits].append((gap, target))
                    elif target not in passed:
                        passed.add(target)
                        waiting.append(target)
        return steps

    def _partition(self, sets: Iterable[int]) -> list[int]:
        """The largest sets of bytes that none of `sets` divides."""
        parts, covered = list[int](), 0
        for bits in sets:
            self._spend(len(parts) // 4)
            halves = [half for part in parts for half in (part & bits, part & ~bits)]
            parts, covered = list(filter(None, [*halves, bits & ~covered])), covered | bits
        return parts

    def _add(self, node: Node) -> _Ends:
        self._spend(1)
        match node:
            case Characters() | Token():
                position = self._position(_first_bytes(node.ranges) if isinstance(node, Characters) else _TOKEN_BIT)
                return False, [position], [position]
            case Reference(name) if name in self._doors:
                return False, [self._doors[name][0]], [self._doors[name][1]]
            case Reference(name):
                return self._add(self._rules[name])
            case Alternatives(items):
                empties, firsts, lasts = zip(*map(self._add, items), strict=True)
                return any(empties), [at for each in firsts for at in each], [at for each in lasts for at in each]
            case Repeat(item, least, most):
                empty, first, last = self._add(item)
                if most != 1:
                    self._link(last, first, node)
                return empty or not least, first, last
        return self._add_series(node)

    def _add_series(self, series: Series) -> _Ends:
        all_empty, first, last = True, list[int](), list[int]()
        for at, item in enumerate(series.items):
            empty, item_first, item_last = self._add(item)
            self._link(last, item_first, (series, at))
            if empty and 0 < at < len(series.items) - 1:  # a step over the item passes both of its gaps
                self._tied.add(frozenset([(series, at), (series, at + 1)]))
            first += item_first if all_empty else ()
            all_empty, last = all_empty and empty, last + item_last if empty else item_last
        return all_empty, first, last

    def _position(self, bits: int) -> int:
        self._bytes.append(bits)
        self._follow.append([])
        return len(self._bytes) - 1

    def _link(self, sources: list[int], targets: list[int], gap: Place) -> None:
        self._spend(len(sources))
        for source in sources:
            self._follow[source].append((gap, targets))

    def _spend(self, work: int) -> None:
        self._work -= work
        if self._work < 0:
            raise _TooMuchWork

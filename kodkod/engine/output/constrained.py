"""Follows a reply through its reasoning block and then its constraints, and says which tokens may come next."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from enum import Enum, auto
from typing import NamedTuple

from kodkod.engine.output.detokenizer import LONGEST_PARTIAL_CHARACTER
from kodkod.protocol.types import ANSWER_GAP, LONGEST_DRAFT, Reasoning
from kodkod.text.grammar import Matcher
from kodkod.text.vocabulary import Mask, Vocabulary


class _Phase(Enum):
    OPENING = auto()  # the phase's text could still be one of the state's tags
    THINKING = auto()
    CLOSING = auto()  # the budget is spent
    GAP = auto()
    ANSWER = auto()


class GuideState(NamedTuple):
    """All that a guide needs to come back to a point."""

    phase: _Phase
    tail: bytes = b""  # the phase's text; of thought, only enough to find the end tag
    thought: int = 0  # tokens
    forced: tuple[int, ...] = ()  # what remains of the closing
    matched: int | None = 0  # tokens that the matcher has taken; None if the opening is outside the constraints
    tags: tuple[bytes, ...] = ()  # which may come next, of the start tag and the answer's header


class Guide:
    """Tracks a reply's phase and constraints by its bytes, so a tag may be one token, several, or part of one."""

    def __init__(self, vocabulary: Vocabulary, matcher: Matcher | None, reasoning: Reasoning | None) -> None:
        self.place = GuideState(_Phase.ANSWER)
        self._vocabulary = vocabulary
        self._matcher = matcher
        self._tried: list[int] = []  # the tokens taken since `trying` began, or since it ended
        self._masks: dict[tuple[int, ...], Mask] | None = None  # the matcher's, that were found after such tokens
        if reasoning is None or not reasoning.end.strip():
            return
        self._start = reasoning.start.rstrip().encode(errors="replace")
        self._end = reasoning.end.strip().encode(errors="replace")
        self._header = reasoning.answer_header.rstrip().encode(errors="replace")
        self._call = reasoning.call_start.encode(errors="replace")
        self._budget = reasoning.budget
        # What may follow a block. A model that heads its answer can head another thought instead.
        self._sequels = (self._start if matcher is None else self._header,) if self._header else ()
        if reasoning.budget is not None:
            self._closing = tuple(vocabulary.spell(reasoning.budget_message.encode(errors="replace") + self._end))
        if reasoning.open:
            self._think(b"", 0)
        elif tags := tuple(filter(None, (self._start, self._header))):
            self.place = GuideState(_Phase.OPENING, tags=tags)

    @property
    def forced(self) -> int | None:
        """The next token, if the budget dictates it."""
        return self.place.forced[0] if self.place.forced else None

    @property
    def may_end(self) -> bool:
        if self._matcher is None:
            return True
        inside = self.place.phase in (_Phase.THINKING, _Phase.CLOSING)
        return not inside and self.place.matched is not None and self._matcher.accepting

    def may_end_without(self, count: int) -> bool:
        """Whether the reply could have ended `count` bytes ago."""
        return self._matcher is None or (self.place.phase is _Phase.ANSWER and self._matcher.accepts_without(count))

    def mask(self, *, any_spelling: bool = False) -> Mask | None:
        """The tokens that may come next as text, unless one is `forced`. `None` is all of them."""
        phase, vocabulary = self.place.phase, self._vocabulary
        if self._matcher is None or phase is _Phase.THINKING:
            return None
        if self.place.matched is None:
            return vocabulary.mask(self._openers(self.place.tail))
        mask = self._matcher.mask(any_spelling=True) if any_spelling else self._usual_mask(self._matcher)
        if phase is _Phase.OPENING:
            return mask | vocabulary.mask(self._openers(self.place.tail))
        if phase is _Phase.GAP:
            gaps = (b"\n" * length for length in range(1, ANSWER_GAP - len(self.place.tail) + 1))
            newlines = [token for gap in gaps for token in vocabulary.spelled(gap)]
            return mask | vocabulary.mask(newlines + self._openers(b""))
        return mask

    def take(self, token: int, data: bytes) -> bool:
        """Move on by a token that adds `data`. It can be refused despite the mask, for what follows a tag in it."""
        place = self.place
        if self._masks is not None:
            self._tried.append(token)
            if len(self._tried) > LONGEST_DRAFT:
                self._masks = None
        match place.phase:
            case _Phase.OPENING:
                return self._open([token], place.tail + data)
            case _Phase.THINKING:
                return self._think(place.tail + data, place.thought + 1)
            case _Phase.CLOSING if len(place.forced) > 1:
                self.place = place._replace(forced=place.forced[1:])
                return True
            case _Phase.CLOSING:
                return self._close(b"", place.tags)
            case _Phase.GAP if data.startswith(b"\n") and len(place.tail) < ANSWER_GAP:
                return self._close(place.tail + data, place.tags)
            case _Phase.GAP if place.tags:
                return self._open([token], data)
        return self._answer([token])

    @property
    def can_try(self) -> bool:
        """Whether `trying` may begin. A tag would take the matcher back past this point."""
        return self._matcher is None or not self.place.tags

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Undo the tokens that are taken inside. Their masks are kept, in case the same tokens then come."""
        place, self._tried, self._masks = self.place, [], {}
        try:
            with nullcontext() if self._matcher is None else self._matcher.trying():
                yield
        finally:
            self.place, self._tried = place, []

    def restore(self, place: GuideState) -> None:
        self._masks = None
        if self._matcher is not None:
            if place.phase is _Phase.OPENING and place.matched:  # a tag may have reset the matcher since
                self._matcher.rewind(0)
                self._matcher.take(self._vocabulary.spell(place.tail))
                place = place._replace(matched=len(self._matcher.tokens))
            self._matcher.rewind(place.matched or 0)
        self.place = place

    def _usual_mask(self, matcher: Matcher) -> Mask:
        if self._masks is None:
            return matcher.mask()
        if (tried := tuple(self._tried)) not in self._masks:
            self._masks[tried] = matcher.mask()
        return self._masks[tried]

    def _openers(self, text: bytes) -> list[int]:
        """The tokens that go on from `text` with a tag. One that has a token of its own is not begun in pieces."""
        tokens, head = [], text.lstrip()
        for tag in self.place.tags:
            if (bare := tag.lstrip()).startswith(head):
                rest = bare[len(head) :] if text else tag
                whole = self._vocabulary.starting_with(rest)
                tokens += whole if whole and not head else whole + self._vocabulary.prefixes_of(rest)
        return tokens

    def _open(self, tokens: list[int], text: bytes) -> bool:
        place, head = self.place, text.lstrip()
        for tag in place.tags:
            if head.startswith(bare := tag.lstrip()):
                if self._matcher is not None:
                    self._matcher.rewind(0)
                if tag == self._header:
                    return self._close(head[len(bare) :], ())
                is_later = self._header and self._header not in place.tags
                if is_later and self._budget is not None and place.thought >= self._budget:
                    forced = tuple(self._vocabulary.spell(self._end + self._header))
                    self.place = GuideState(_Phase.CLOSING, forced=forced)
                    return True
                return self._think(head[len(bare) :], place.thought)
        answers = place.matched is not None and self._answer(tokens)
        if any(tag.lstrip().startswith(head) for tag in place.tags):
            self.place = place._replace(
                phase=_Phase.OPENING, tail=text, matched=self.place.matched if answers else None
            )
            return True
        return answers

    def _think(self, text: bytes, thought: int) -> bool:
        end = self._end
        if end in text:
            return self._close(text.partition(end)[2], self._sequels)
        if self._call and self._call in text:
            return self._close(text[text.index(self._call) :], ())
        kept = max(len(end), len(self._call), LONGEST_PARTIAL_CHARACTER)
        self.place = GuideState(_Phase.THINKING, text[-kept:], thought)
        if self._budget is None or thought < self._budget:
            return True
        if _ends_inside_character(text) and thought < self._budget + LONGEST_PARTIAL_CHARACTER:
            return True
        # A model that has begun the end tag only needs to finish it. One byte, such as "<", could be anything.
        begun = next((length for length in range(len(end) - 1, 1, -1) if text.endswith(end[:length])), 0)
        forced = tuple(self._vocabulary.spell(end[begun:])) if begun else self._closing
        self.place = GuideState(_Phase.CLOSING, thought=thought, forced=forced, tags=self._sequels)
        return True

    def _close(self, rest: bytes, tags: tuple[bytes, ...]) -> bool:
        """Move on to the gap before the answer. `rest` is its text so far, and one of `tags` may follow it."""
        if self._matcher is None and not tags:
            return self._answer([])
        before, self.place = self.place, GuideState(_Phase.GAP, rest, self.place.thought, tags=tags)
        if answer := rest[:ANSWER_GAP].lstrip(b"\n") + rest[ANSWER_GAP:]:
            tokens = self._vocabulary.spell(answer)
            if not (self._open(tokens, answer) if tags else self._answer(tokens)):
                self.place = before
                return False
        return True

    def _answer(self, tokens: list[int]) -> bool:
        if self._matcher is not None and not self._matcher.take(tokens):
            return False
        self.place = GuideState(_Phase.ANSWER, matched=0 if self._matcher is None else len(self._matcher.tokens))
        return True


def _ends_inside_character(text: bytes) -> bool:
    return codecs.utf_8_decode(text, "ignore", False)[1] < len(text)

"""The marks that some models write around each part of a reply, the answer included. None of them is content.

A part ends with closers, and the next begins with a header. Harmony and Muse name a channel or a recipient in it:

<|channel|>analysis<|message|>Thought<|end|><|start|>assistant<|channel|>final<|message|>Answer
 to=self<|message|>Thought<|eom|><|start|>assistant to=user<|message|>Answer
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kodkod.chat.reader import Mismatch, Reader, Steps
from kodkod.chat.reasoning import CLOVA_TAGS, COHERE_TAGS, GEMMA_TAGS, HARMONY_TAGS, MUSE_TAGS, THINK_TAGS, ThoughtTags

MESSAGE_START = "<|start|>assistant"
ROLE, _BODY, _RECIPIENT, _CHANNEL = "assistant", "<|message|>", "to=", "<|channel|>"
_FIELDS = (_RECIPIENT, _CHANNEL, "<|constrain|>")
_WORD = re.compile(r"[^\s<]*")
_MOST_FIELDS = 8


@dataclass(frozen=True)
class Framing:
    signs: tuple[str, ...]  # a template that holds all of these writes the framing
    tags: ThoughtTags
    closers: tuple[str, ...]  # they count only before a header, a call or the reply's end
    openers: tuple[str, ...]  # of headers that need no closer before them
    read_header: Callable[[Reader], Steps[bool]]  # returns whether thoughts follow; raises Mismatch if there is none
    answer_header: str = ""
    other_tokens: tuple[str, ...] = ()
    efforts: tuple[str, ...] = ()  # that the model was taught, if its template would write any word
    addressed: bool = False  # each part is a message of its own, which must have a header
    read_damaged: Callable[[Reader], Steps[bool]] | None = None  # like `read_header`, tried only where one is due
    recipients: tuple[str, ...] = ()  # besides the tools, if a header that names one needs no closer before it

    def unclosed_headers(self, tools: Iterable[str]) -> tuple[str, ...]:
        names = (name for tool in tools for name in (tool, doubled(tool))) if self.recipients else ()
        return tuple(f"{_RECIPIENT}{name}{_BODY}" for name in (*self.recipients, *names))

    @property
    def marks(self) -> tuple[str, ...]:
        """The texts at which a part may end."""
        return *self.closers, *self.openers

    @property
    def markup(self) -> tuple[str, ...]:
        """Texts that together hold all of its tags."""
        return *self.marks, self.tags.start, self.tags.end, self.answer_header, *self.other_tokens


class Address(NamedTuple):
    channel: str
    recipient: str


def doubled(name: str) -> str:
    """Muse's template lists each tool as the namespace `name.*`, so the model often calls `name.name`."""
    return f"{name}.{name}"


def begins_with_header(text: str) -> bool:
    return text.lstrip().startswith((*_FIELDS, _BODY))


def read_address(reader: Reader) -> Steps[Address]:
    """Read a message's header, or as much of one as the reply ends with. Its fields come in any order."""
    yield from reader.allow(ROLE)
    fields: dict[str, str] = {}
    for _ in range(_MOST_FIELDS):
        yield from reader.take(" ")
        if (yield from reader.take(_BODY)) or reader.exhausted:
            return Address(fields.get(_CHANNEL, ""), fields.get(_RECIPIENT, ""))
        if not (field := (yield from reader.take(*_FIELDS))) and not fields:
            yield from reader.allow(_RECIPIENT)
            if not reader.exhausted:
                break
            continue
        word = yield from reader.read(_WORD)
        if not field and (not word or field in fields):  # one bare word is the content's type
            break
        fields[field] = word
    raise Mismatch


def _is_addressed_to_self(reader: Reader) -> Steps[bool]:
    channel, recipient = yield from read_address(reader)
    return channel == "analysis" or recipient == "self"


def _read_damaged_harmony(reader: Reader) -> Steps[bool]:
    """gpt-oss-20b may run on from the channel's name, or leave that out, or write it in place of its role."""
    yield from reader.take(ROLE)
    marked = yield from reader.take(_CHANNEL)
    channel = yield from reader.take("final", "analysis", "commentary")
    ended = yield from reader.take(_BODY)
    if not (marked or (channel and ended)) or (yield from reader.ahead(" to=functions.")):
        raise Mismatch
    return channel != "final"


def _read_clova_header(reader: Reader) -> Steps[bool]:
    role = yield from reader.take(ROLE)
    if not (thought := (yield from reader.take(CLOVA_TAGS.start))) and not role:
        raise Mismatch
    return bool(thought)


def _read_gemma_header(reader: Reader) -> Steps[bool]:
    """Gemma 4 also writes empty channels, and ends of channels that it never opened."""
    if not (tag := (yield from reader.take("<|channel>", GEMMA_TAGS.end))):
        raise Mismatch
    return tag != GEMMA_TAGS.end and bool((yield from reader.take("thought")))


def _read_tag(thought: str, others: tuple[str, ...], reader: Reader) -> Steps[bool]:
    if not (tag := (yield from reader.take(thought, *others))):
        raise Mismatch
    return tag == thought


def _cohere(word: str) -> Framing:
    header = f"<|START_{word}|>"
    read = partial(_read_tag, COHERE_TAGS.start, (header,))
    return Framing(
        (header,), COHERE_TAGS, (COHERE_TAGS.end, f"<|END_{word}|>"), (COHERE_TAGS.start, header), read, header
    )


HARMONY = Framing(
    (MESSAGE_START, f"{_CHANNEL}final"),
    HARMONY_TAGS,
    ("<|end|>", "<|call|>", "<|return|>", "<|start|>"),
    (_CHANNEL,),
    _is_addressed_to_self,
    f"{_CHANNEL}final{_BODY}",
    _FIELDS,
    ("low", "medium", "high"),
    addressed=True,
    read_damaged=_read_damaged_harmony,
)
MUSE = Framing(
    (MESSAGE_START + MUSE_TAGS.start, "<|eom|>"),
    MUSE_TAGS,
    ("<|eom|>", "<|eot|>", "<|start|>"),
    (),
    _is_addressed_to_self,
    f" to=user{_BODY}",
    efforts=("low", "medium", "high", "xhigh"),
    addressed=True,
    recipients=("self", "user"),
)
CLOVA = Framing(
    (ROLE + CLOVA_TAGS.start,), CLOVA_TAGS, ("<|im_end|>", "<|im_start|>"), (), _read_clova_header, "\n", addressed=True
)
GEMMA = Framing(("<|turn>", GEMMA_TAGS.end), GEMMA_TAGS, (), ("<|channel>", GEMMA_TAGS.end), _read_gemma_header)
_ERNIE = Framing(
    ("<response>", "</response>", THINK_TAGS.start, "<|im_start|>"),
    THINK_TAGS,
    ("</response>",),
    (),
    partial(_read_tag, THINK_TAGS.start, ("<response>",)),
    "<response>",
)
_FRAMINGS = (HARMONY, MUSE, GEMMA, CLOVA, _cohere("RESPONSE"), _cohere("TEXT"), _ERNIE)


def detect_framing(source: str) -> Framing | None:
    return next((framing for framing in _FRAMINGS if all(sign in source for sign in framing.signs)), None)

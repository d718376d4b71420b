"""What a format of tool calls has to supply, and where its reader reports the calls that it finds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kodkod.chat.framing import Framing
from kodkod.chat.reader import Mismatch, Reader, Steps
from kodkod.chat.tools.schema import Tool


@dataclass(slots=True)
class CallPiece:
    """More of a call's arguments. They become valid JSON with the last piece, and never before."""

    index: int
    text: str
    name: str | None  # in the first piece only
    last: bool


class Calls:
    """Collects calls. Each is announced only with its first arguments, since what is streamed cannot be taken back."""

    def __init__(
        self, tools: Mapping[str, Tool], parallel: bool, reader: Reader, emit: Callable[[CallPiece], None]
    ) -> None:
        self.cut = False  # the reply ended at a limit, so a missing closing tag does not close a call
        self._tools, self._parallel, self._reader, self._emit = tools, parallel, reader, emit
        self._index = -1
        self._unannounced: str | None = None
        self._held: list[CallPiece] | None = None
        self._index_before = -1

    @property
    def names(self) -> Iterable[str]:
        return self._tools.keys()

    @property
    def announced(self) -> bool:
        return self._index >= 0

    def hold(self) -> None:
        """Report nothing until `release`, since what follows the next calls may show that they are only quoted."""
        self._held, self._index_before = [], self._index

    def release(self) -> None:
        pieces, self._held = self._held or [], None
        for piece in pieces:
            self._emit(piece)

    def drop(self) -> None:
        self._held, self._index = None, self._index_before

    def begin(self, name: str) -> Tool:
        if name not in self._tools:
            raise Mismatch
        self._unannounced = name
        return self._tools[name]

    def write(self, text: str, last: bool = False) -> None:
        name, self._unannounced = self._unannounced, None
        if name is not None:
            self._index += 1
        if self._parallel or self._index == 0:
            (self._emit if self._held is None else self._held.append)(CallPiece(self._index, text, name, last))

    def end(self, text: str) -> None:
        self.write(text, last=True)
        self._reader.record()  # a later mismatch returns only the text after this call


@dataclass(frozen=True)
class ToolFormat:
    name: str
    signs: tuple[str, ...]  # a template that holds all of these writes the format
    openers: tuple[str, ...]
    read: Callable[[Reader, Calls], Steps[None]]  # what follows an opener; raises Mismatch if that is no call
    write: Callable[[str, Mapping[str, Any]], str]  # one call, from its name and arguments
    rules: Callable[[Sequence[Tool], bool], list[str]]  # Lark for `calls`, given whether there may be several
    held: Callable[[Sequence[Tool]], list[str]]  # Lark for `held`: any text, up to the end of a call's arguments
    bare: bool = False  # a call may open the answer with no opener
    single: bool = False  # a turn holds one call
    interrupts: bool = False  # the model may begin a call without closing its thoughts
    optional: tuple[str, ...] = ()  # tags that `read` knows and `write` may lack
    ends: tuple[str, ...] = ()  # tokens with which the model asks for its results, and so ends the reply
    refusals: tuple[str, ...] = ()  # beginnings of a call that only says that the model would rather answer
    framing: Framing | None = None  # that its calls cannot do without

    @property
    def markup(self) -> tuple[str, ...]:
        """Texts that together hold all of the format's tags."""
        return *self.openers, *self.optional, self.write("name", {"key": 0})

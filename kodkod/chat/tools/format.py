"""What a format of tool calls has to supply."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kodkod.chat.reader import Reader, Steps
from kodkod.chat.tools.calls import Calls
from kodkod.chat.tools.schema import Tool


@dataclass(frozen=True)
class Format:
    name: str
    signs: tuple[str, ...]  # a template that holds all of these writes the format
    openers: tuple[str, ...]
    read: Callable[[Reader, Calls], Steps[None]]  # what follows an opener; raises Mismatch if that is no call
    write: Callable[[str, Mapping[str, Any]], str]  # one call, from its name and arguments
    rules: Callable[[Sequence[Tool], bool], list[str]]  # Lark for `calls`, given whether there may be several
    held: Callable[[Sequence[Tool]], list[str]]  # Lark for `held`: any text, up to the end of a call's arguments
    bare: bool = False  # a call may open the answer with no opener
    single: bool = False  # a turn holds one call
    optional: tuple[str, ...] = ()  # tags that `read` knows and `write` may lack

    @property
    def markup(self) -> tuple[str, ...]:
        """Texts that hold all of its tags."""
        return *self.openers, *self.optional, self.write("name", {"key": 0})

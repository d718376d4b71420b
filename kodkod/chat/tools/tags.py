"""The tags around arguments in the XML formats, and what is left of them when a model slips."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from kodkod.chat.reader import Mismatch
from kodkod.chat.tools.json_calls import for_prompt

TAIL = 48
"""Characters at a value's end in which a damaged closing tag is looked for. It begins at a `<` or a line break."""

_ALIKE = 0.72  # the share of characters that a misspelling has in common with its tag
_MOST_ADDED = 2


@dataclass(frozen=True)
class Tags:
    key_open: str
    key_close: str
    value_open: str
    value_close: str
    ends: tuple[str, ...]  # of the arguments, innermost first
    openers: tuple[str, ...]  # of a call
    padding: str = ""  # inside the value's tags, on both sides

    def write(self, arguments: Mapping[str, Any]) -> str:
        texts = {key: value if isinstance(value, str) else for_prompt(value) for key, value in arguments.items()}
        opening, closing = self.value_open + self.padding, self.padding + self.value_close
        return "".join(f"{self.key_open}{key}{self.key_close}{opening}{text}{closing}\n" for key, text in texts.items())

    def damaged_closer(self, text: str, key: str) -> int | None:
        """Where the damaged closing tag that ends `text` begins. Raises `Mismatch` if it has no clear beginning."""
        end = len(text.rstrip())
        starts = [at for at in range(max(len(text) - TAIL, 0), end) if text[at] in "<" + self.padding]
        likeness, at = max(((self._likeness(text[at:end].lstrip(), key), -at) for at in starts), default=(0, 0))
        if likeness < _ALIKE or (text[-at] == "<" and text[:-at].endswith("/")):
            if text[:end].endswith(self.value_close[2:]):
                raise Mismatch
            return None
        name = text[-at:end].strip().strip("</>")
        element = name and re.search(rf"<{re.escape(name)}[ >]", text[:-at])
        return None if element else -at

    def _likeness(self, text: str, key: str) -> float:
        if text in (f"</{key}>", self.key_open + key + self.key_close) or self.value_close.startswith(text):
            return 1
        if not any(sign in text for sign in "</>"):
            return 0
        if len(text) <= len(self.value_close) + _MOST_ADDED:
            return SequenceMatcher(None, text.lower(), self.value_close).ratio()
        named = re.fullmatch(rf"{re.escape(self.value_close[:-1])}[^<>\n]*>", text)  # such as </parameter=path>
        return _ALIKE if named else 0

    def has_stray_closer(self, text: str) -> bool:
        return text.count(self.value_close) > text.count(self.value_open or self.key_open[:-1])

    def leaves_call_open(self, text: str, names: Iterable[str]) -> bool:
        """Whether a value has a line that begins another call, whose end was then taken for its own call's."""
        _, opened, rest = text.rpartition(f"\n{self.openers[-1]}")
        return bool(opened) and self.ends[0] not in rest and re.split('[<>\n"]', rest, maxsplit=1)[0] in names

    def ran_on(self, text: str, padded: bool) -> bool:
        """Whether a value has taken in its own closing tag and more, because the tag after that was damaged."""
        closer = re.escape(self.value_close)
        if self.value_open:
            pairs = ((self.value_open, self.value_close), (self.openers[0], self.ends[-1]))
            strays = [at for opener, end in pairs if (at := text.find(end)) >= 0 and opener not in text[:at]]
            next_value = re.compile(rf"{re.escape(self.key_close)}\s*{re.escape(self.value_open)}")
            return any(next_value.search(text, at) for at in strays)
        # The value may be XML that has such elements itself.
        opener, depth = re.escape(self.key_open[:-1]), 0
        stray = rf"^{closer}$" if padded else rf"{closer}(?=$|<)"
        for found in re.finditer(rf"(^[ \t]*{opener}\b)|({stray})|{closer}", text, re.MULTILINE):
            if found[2] and not depth:
                return True
            depth = depth + 1 if found[1] else max(depth - 1, 0)
        return False

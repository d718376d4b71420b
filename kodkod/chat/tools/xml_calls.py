"""Arguments written between tags, where strings have no quotes.

Models drop and misspell closing tags, so a value also ends where the call plainly goes on: at a line that opens another
of the tool's parameters, or that closes the call. In a call that is written without line breaks, that is anywhere.
"""

import re

from kodkod.chat.reader import Mismatch, Reader, Steps
from kodkod.chat.tools.format import Calls
from kodkod.chat.tools.json_calls import call_json
from kodkod.chat.tools.schema import Tool
from kodkod.chat.tools.tags import TAIL, Tags
from kodkod.chat.tools.values import typed

NAME = re.compile(r"[^<>\n]*")
_TAG_START = re.compile(r"[<\n]")
_LINE_START = re.compile(r"\n[ \t]*\Z")
_BEFORE_CLOSER = re.compile(r"\n<?\Z")


def read_arguments(reader: Reader, calls: Calls, name: str, tags: Tags) -> Steps[None]:
    """Read all of a call after its name, up to the tag that ends its arguments, or past it."""
    tool = calls.begin(name.strip())
    lined = "\n" in (yield from reader.space())
    yield from _Arguments(reader, calls, tool, tags, lined).read()


class _Value:
    """One argument's value. If it can only be a string it streams, but for an end that may yet turn out to be a tag."""

    def __init__(self, calls: Calls, lead: str, kinds: set[str], padded: bool) -> None:
        self.padded, self.kinds = padded, kinds
        self.tail = "\n" if padded else ""  # the latest characters
        self._calls, self._lead = calls, lead
        self._parts: list[str] = []
        self._unsent = ""
        self._sent = 0

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def add(self, text: str) -> None:
        self._parts.append(text)
        self.tail = (self.tail + text)[-TAIL:]
        if "string" not in self.kinds or not self.kinds <= {"string", "null"}:
            return
        self._unsent += text
        doubtful = _TAG_START.search(self._unsent, max(len(self._unsent) - TAIL, 0))
        count = doubtful.start() if doubtful else len(self._unsent)
        if count and ("null" not in self.kinds or self._sent + count > len("null")):
            self._send(self._unsent[:count], "")
            self._unsent = self._unsent[count:]

    def close(self, text: str) -> None:
        """End the value. `text` is all that was added, less any of its end that was a tag."""
        if self._sent:
            self._send(text[self._sent :], '"')
        else:
            self._calls.write(self._lead + typed(text, self.kinds))

    def _send(self, text: str, end: str) -> None:
        self._calls.write(("" if self._sent else self._lead + '"') + call_json(text)[1:-1] + end)
        self._sent += len(text)


class _Arguments:
    def __init__(self, reader: Reader, calls: Calls, tool: Tool, tags: Tags, lined: bool) -> None:
        self._reader, self._calls, self._tool, self._tags, self._lined = reader, calls, tool, tags, lined
        self._written: set[str] = set()
        self._guessed: set[str] = set()  # the keys that ended a value without its closing tag
        self._next: str | None = None  # such a key, whose value comes next
        self._closed = False  # a tag that ends the call was consumed

    def read(self) -> Steps[None]:
        reader, tags = self._reader, self._tags
        while not self._closed:
            key, self._next = self._next, None
            if key is None:
                if not (yield from reader.take(tags.key_open)):
                    break
                key, _ = yield from self._read_key()
                if key is None or key in self._guessed:  # the earlier one was part of a value after all
                    raise Mismatch
            lead = f"{', ' if self._written else '{'}{call_json(key)}: "
            self._written.add(key)
            padded = bool((yield from reader.take(tags.padding)))
            yield from self._copy_value(key, _Value(self._calls, lead, self._tool.kinds_of(key), padded))
        # Models do end a call without the closing tags. A bare name is too little to go on.
        ended = self._closed or (yield from reader.ahead(*tags.ends))
        if not ended and not (self._written and (yield from self._call_is_over())):
            raise Mismatch
        self._calls.end("}" if self._written else "{}")

    def _read_key(self) -> Steps[tuple[str | None, str]]:
        """Read from a key's opening tag to its value. Returns the key unless it is malformed, and the text read."""
        reader, tags = self._reader, self._tags
        text = yield from reader.read(NAME)
        key = text.strip().removesuffix('"' if tags.key_close == '">' else "")
        if not self._tool.declares(key) and self._tool.declares(unquoted := key.strip("\"'=/")):
            key = unquoted
        if not tags.value_open:
            text += (closer := (yield from reader.take(">")))
            if closer and tags.padding and (yield from reader.ahead(f"{closer}\n")) and self._lined:
                text += reader.advance(len(closer))
            whole = closer or (self._tool.declares(key) and (yield from reader.peek()) == "\n")
            return key if whole else None, text
        for tag in (tags.key_close, tags.value_open):
            text += yield from reader.space()
            if not (yield from reader.take(tag)):
                return None, text
            text += tag
        return key, text

    def _copy_value(self, key: str, value: _Value) -> Steps[None]:
        reader, tags = self._reader, self._tags
        while marker := (yield from reader.copy_until((tags.value_close, tags.key_open, *tags.ends), value.add)):
            text = reader.advance(len(marker))
            if marker == tags.value_close:
                text += yield from reader.space()
                if (yield from reader.ahead(tags.key_open, *tags.ends, tags.openers[0])) or reader.exhausted:
                    return self._close(value, _BEFORE_CLOSER.sub("", value.text) if tags.padding else value.text)
            elif self._lined and not _LINE_START.search(value.tail):
                pass
            elif marker == tags.key_open:
                found, more = yield from self._read_key()
                if found and found not in self._written and self._goes_on(key, value, found):
                    self._next = found
                    self._guessed.add(found)
                    return self._close(value, self._unclosed(key, value))
                text += more
            else:
                text += yield from reader.space()
                outer = tags.ends[tags.ends.index(marker) + 1 :]
                if (yield from reader.ahead(*outer)) or (yield from self._call_is_over()):
                    self._closed = True
                    return self._close(value, self._unclosed(key, value))
            value.add(text)
        raise Mismatch

    def _goes_on(self, key: str, value: _Value, found: str) -> bool:
        """Whether the key that was found in a value is the next argument's."""
        return self._tool.may_take(found) or self._tags.damaged_closer(value.tail, key) is not None

    def _call_is_over(self) -> Steps[bool]:
        """Whether another call comes next, or the model has ended its turn."""
        if (yield from self._reader.ahead(*self._tags.openers)):
            return True
        return self._reader.exhausted and not self._calls.cut

    def _unclosed(self, key: str, value: _Value) -> str:
        """The text of a value that ended without its closing tag, less the layout and any damaged tag."""
        text, padding = value.text, self._tags.padding
        at = self._tags.damaged_closer(text, key)
        if self._tags.has_stray_closer(text[:at]):
            raise Mismatch
        if at is not None:
            return text[:at] if text[at] == "\n" else text[:at].removesuffix(padding)
        if self._lined or value.padded:
            text = text[:-TAIL] + _LINE_START.sub("", text[-TAIL:])
        if not (padding and text.endswith("\n")):
            return text
        # The empty line is either the value's last, or where the tag should have been.
        if "\n" in text[:-1] and (not value.kinds or "string" in value.kinds):
            raise Mismatch
        return text[:-1]

    def _close(self, value: _Value, text: str) -> None:
        if self._tags.ran_on(text, value.padded) or self._tags.leaves_call_open(text, self._calls.names):
            raise Mismatch
        value.close(text)

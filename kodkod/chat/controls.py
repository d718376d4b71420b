"""Keeps a client's text from becoming control tokens, such as those that end a turn and open the system's.

A template joins, trims and edits strings, so no search of them finds every token that they will help to spell. Instead
the template is run a second time, on strings with a mark beside each character that could open or close a token. A
token with a mark inside it is the client's, and is encoded as the text that it is.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from numbers import Real
from typing import Any

from kodkod.chat.messages import ROLES, Arguments, Message
from kodkod.chat.template import ChatTemplate
from kodkod.errors import KodkodError
from kodkod.protocol import limits
from kodkod.text.tokenizer import Tokenizer

_MARK = "\udb80"  # half of a surrogate pair, which no text holds and no filter changes
_ESCAPED_MARK = "\\udb80"  # as `repr` and ASCII JSON write it
_LONGEST = 64  # characters of a token that are searched for

_TAG = re.compile(r"[<\[◁]/?(.*[^\W\d].*)[>\]▷]")
_BARRED = re.compile(r"<(\|.+\|)>")  # such as Gemma 4's quote, which has no letter
_MARKUP_NAME = re.compile(r"(?i)^[|\uff5c]|[|\uff5c]$|think|thought|tool|function|^arg_|_of_turn$|^inst$")
_OWN_WORDS = ("content", "reasoning_content", "reasoning", "thinking")  # fields of the assistant's turn
# What the rewrites of a conversation look for, as a template looks for its `words`.
_FIELDS = ("role", "tool_calls", "tool_call_id", "id", "type", "function", "name", "arguments", *_OWN_WORDS)


class Controls:
    """A model's control tokens: the special ones, and added ones that are markup, such as Qwen's `<tool_response>`."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self.tokenizer = tokenizer
        source, special = template.all_source, tokenizer.special_ids | tokenizer.eos_ids
        _check_written_tokens(tokenizer, template, source)
        texts = {
            token: text.strip()
            for token, text in tokenizer.added_texts.items()
            if len(text.strip()) > 1 and (token in special or _is_markup(text.strip(), source))
        }
        self.ids = frozenset(texts)
        self._folds = tokenizer.folds_added_tokens
        self._tokens = re.compile(_any_of(self._folded(text) for text in texts.values()))
        edges = {char for text in texts.values() for char in (text[0], text[-1], *re.findall("[|\uff5c]", text))}
        edges = {char for char in edges if re.match(r"\W", char)}
        self._edges = sorted(edges | _look_alikes(edges) if self._folds else edges)
        self._edgeless = [text for text in texts.values() if edges.isdisjoint(text)]
        self._names = {name for text in texts.values() for name in (_name(text), *re.findall(r"[^\W_]+", _name(text)))}
        self._read_words = template.words.union(ROLES, _FIELDS)

    def count_marks(self, text: str) -> int:
        """How many characters of a client's text would be marked."""
        return sum(map(text.count, self._edges)) + sum(len(word) * text.count(word) for word in self._edgeless)

    def marked(self, text: str, may_be_name: bool) -> str:
        """Mark a client's text. If it `may_be_name`, the template could put it between brackets, as it does a role."""
        is_name = may_be_name and len(text) <= _LONGEST and _name(text) in self._names and text not in self._read_words
        text = _without_false_marks(text)
        for word in self._edgeless:
            text = text.replace(word, _MARK.join(word))
        for char in self._edges:
            text = text.replace(char, f"{_MARK}{char}{_MARK}")
        return f"{_MARK}{text}{_MARK}" if is_name else text

    def choose(self, plain: str, marked: str) -> str:
        """Of a conversation's two renderings, the one to encode: the plain one, unless a client's text adds a token."""
        if self._tokens.findall(self._folded(plain)) == self._tokens.findall(self._folded(marked)):
            return plain.replace(_MARK, "\ufffd")
        return marked.replace(_ESCAPED_MARK, _MARK)

    def encode(self, prompt: str, add_bos: bool | None = False) -> list[int]:
        """The ids of a prompt that `choose` gave."""
        return self.tokenizer.encode_pieces(prompt.split(_MARK), self.ids, add_bos)

    def _folded(self, text: str) -> str:
        return unicodedata.normalize("NFKD", text).casefold() if self._folds else text


class Marking:
    """Makes marked copies of one request's data."""

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self._count = 0

    def turn(self, turn: Message) -> Message:
        """Mark a turn. The assistant's own text may hold control tokens, but its calls may not."""
        own = _OWN_WORDS if turn.get("role") == "assistant" else ()
        return {
            self.data(key): _without_false_marks(value)
            if key in own and isinstance(value, str)
            else self.data(value, names=key != "content")
            for key, value in turn.items()
        }

    def data(self, value: Any, *, names: bool = True) -> Any:
        try:
            return self._copy(value, names)
        except RecursionError as error:
            raise KodkodError("The messages are nested too deeply. Flatten them.") from error

    def _copy(self, value: Any, names: bool) -> Any:
        if isinstance(value, Mapping):
            items = {self._copy(key, names): self._copy(item, names) for key, item in value.items()}
            return Arguments(items) if isinstance(value, Arguments) else items
        if isinstance(value, list | tuple):
            return [self._copy(item, names) for item in value]
        if value is None or (not isinstance(value, str) and isinstance(value, Real)):
            return value
        text = str.__str__(value) if isinstance(value, str) else str(value)  # an enum's own would give its name
        self._count += self._controls.count_marks(text)
        if self._count > limits.CHAT_BRACKETS:
            raise KodkodError(
                f"The prompt is too long: it has over {limits.CHAT_BRACKETS} brackets and bars. Shorten the messages."
            )
        return self._controls.marked(text, names)


def unmarked(prompt: str) -> str:
    return prompt.replace(_MARK, "")


def _check_written_tokens(tokenizer: Tokenizer, template: ChatTemplate, source: str) -> None:
    """Refuse a template that writes a token which the tokenizer would spell out in letters."""
    named = [text for name, text in template.special_tokens.items() if name in source]
    for text in tokenizer.misfits:
        if text in named or (_TAG.fullmatch(text) and text in source):
            raise KodkodError(
                f"The chat template writes {text!r:.60}, but the id that the model's files declare for it does not fit "
                "its tokenizer.json. Take all the tokenizer's files from the model's original repository."
            )


def _without_false_marks(text: str) -> str:
    """The text with no mark of its own. A real mark goes inside any escape of one that it spells."""
    return text.replace(_MARK, "\ufffd").replace(_ESCAPED_MARK, _MARK.join(_ESCAPED_MARK))


def _is_markup(text: str, source: str) -> bool:
    """Whether an added token is markup. Gemma has ordinary ones for HTML's tags, and many models for spaces."""
    tag = _TAG.fullmatch(text) or _BARRED.fullmatch(text)
    return bool(tag and (text in source or text.replace("/", "", 1) in source or _MARKUP_NAME.search(tag[1])))


def _name(text: str) -> str:
    """A tag's bare name: `think` for `</THINK>`."""
    found = re.search(r"(?s)\w(.*\w)?", text)
    return found[0].casefold() if found else text


def _look_alikes(chars: set[str]) -> set[str]:
    """The characters that Unicode's compatibility forms turn into one of `chars`."""
    wanted = {unicodedata.normalize("NFKD", char) for char in chars}
    return {char for char in map(chr, range(0x10000)) if not wanted.isdisjoint(unicodedata.normalize("NFKD", char))}


def _any_of(texts: Iterable[str]) -> str:
    """A pattern in the shape of a trie, since a vocabulary may have thousands of tokens that begin alike."""

    def branches(rests: Sequence[str]) -> str:
        groups = [(char, [rest[1:] for rest in group]) for char, group in groupby(rests, lambda rest: rest[:1])]
        choices = [re.escape(char) + branches(group) if char else "" for char, group in reversed(groups)]
        return choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices)})"

    ordered = sorted({text[:_LONGEST] for text in texts})
    return branches(ordered) if ordered else "(?!)"

"""The tags that a model thinks between."""

from dataclasses import astuple, dataclass

from kodkod.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ThoughtTags:
    start: str
    end: str

    def left_open(self, text: str) -> bool:
        """Whether a reply that begins with `text` is still thinking."""
        return text.lstrip().startswith(self.start) and self.end not in text


_KNOWN = (ThoughtTags("<think>", "</think>"), ThoughtTags("[THINK]", "[/THINK]"))


def thought_tags(
    source: str,
    tokenizer: Tokenizer | None,
    enabled: bool | None = None,
    start: str | None = None,
    end: str | None = None,
) -> ThoughtTags | None:
    """The configured tags, or else those that the template's source or the vocabulary holds.

    A vocabulary may have them only as spare tokens, so pass no `tokenizer` to ask whether a model is known to think.
    """
    if enabled is False:
        return None
    if (start, end) == (_KNOWN[0].start, _KNOWN[0].end) and (own := thought_tags(source, tokenizer)):
        return own  # TabbyAPI's sample file spells these two out, whatever the model
    named = (tags for tags in _KNOWN if tags.start == start or tags.end == end)
    written = (tags for tags in _KNOWN if tags.start in source or tags.end in source)
    whole = (tags for tags in _KNOWN if tokenizer and all(_is_token(tag, tokenizer) for tag in astuple(tags)))
    found = next(named, None) or next(written, None) or next(whole, None)
    if found is None and not (enabled or start or end):
        return None
    found = found or _KNOWN[0]
    return ThoughtTags(start or found.start, end or found.end)


def holds_thought(text: str) -> bool:
    """Whether a text closes a block of thought, with one of the usual tags."""
    return any(tags.end in text for tags in _KNOWN)


def _is_token(text: str, tokenizer: Tokenizer) -> bool:
    return any(tokenizer.token_bytes(token) == text.encode() for token in tokenizer.encode(text, add_bos=False))

"""The tags that a model thinks between."""

from dataclasses import astuple, dataclass

from kodkod.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ThoughtTags:
    start: str
    end: str

    def left_open(self, text: str) -> bool:
        """Whether a reply that begins with `text` is still thinking."""
        return text.lstrip().startswith(self.start.lstrip()) and self.end not in text


THINK_TAGS = ThoughtTags("<think>", "</think>")
GEMMA_TAGS = ThoughtTags("<|channel>thought", "<channel|>")
COHERE_TAGS = ThoughtTags("<|START_THINKING|>", "<|END_THINKING|>")
# These three end where the next message's header begins, which is also where a reply does.
HARMONY_TAGS = ThoughtTags("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
MUSE_TAGS = ThoughtTags(" to=self<|message|>", "<|eom|><|start|>assistant")
CLOVA_TAGS = ThoughtTags("/think", "<|im_end|>\n<|im_start|>assistant")
_KNOWN = (
    THINK_TAGS,
    ThoughtTags("[THINK]", "[/THINK]"),
    *(GEMMA_TAGS, COHERE_TAGS, HARMONY_TAGS, MUSE_TAGS, CLOVA_TAGS),
    ThoughtTags("<seed:think>", "</seed:think>"),
    ThoughtTags("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
)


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
    if (start, end) == astuple(THINK_TAGS) and (own := thought_tags(source, tokenizer)):
        return own  # TabbyAPI's sample file spells these two out, whatever the model
    named = (tags for tags in _KNOWN if tags.start == start or tags.end == end)
    written = (tags for tags in _KNOWN if any(tag in source for tag in _signs(tags)))
    whole = (tags for tags in _KNOWN if tokenizer and all(_is_token(tag, tokenizer) for tag in astuple(tags)))
    found = next(named, None) or next(written, None) or next(whole, None)
    if found is None and not (enabled or start or end):
        return None
    found = found or THINK_TAGS
    return ThoughtTags(start or found.start, end or found.end)


def holds_thought(text: str) -> bool:
    """Whether a text closes a block of thought, with one of the usual tags."""
    return any(tags.end in text for tags in _KNOWN)


def _signs(tags: ThoughtTags) -> tuple[str, ...]:
    """The tags that show that a template thinks so. An end that also closes other messages does not."""
    if tags is CLOVA_TAGS:
        return (f"assistant{tags.start}",)
    return (tags.start,) if tags in (HARMONY_TAGS, MUSE_TAGS) else (tags.start, tags.end)


def _is_token(text: str, tokenizer: Tokenizer) -> bool:
    return any(tokenizer.token_bytes(token) == text.encode() for token in tokenizer.encode(text, add_bos=False))

"""A request's tokens, and how many of them the cache holds."""

from array import array

import numpy as np
from numpy.typing import NDArray

from kodkod.engine.schedule.pages import page_key, root_key
from kodkod.protocol.types import PAGE_SIZE, Request


class Sequence:
    """The scheduler's record of one request.

    `computed` counts the positions that launched steps put in the cache. While the step that samples the next token
    is in flight, it equals `len(tokens)`, and one more step may be launched on the token that the host has not seen.
    """

    def __init__(self, request: Request, max_seq_len: int) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        wanted = max_seq_len if request.max_tokens is None else len(self.tokens) + request.max_tokens
        self.limit = min(wanted, max_seq_len)  # of prompt and completion together
        self.pages = array("i")
        self.computed = 0
        self.published = 0  # leading pages that are, or duplicate, pages of the prefix index, and so are read-only
        self.scored = 0  # positions whose prompt logprobs have reached the host
        self.cached_tokens: int | None = None  # what the prefix index supplied at the first admission
        self.restored_tokens = 0  # those of them that it would have lacked without the second tier
        self.admitted: float | None = None  # `time.monotonic` then
        self.arrival = 0  # the steps that had been planned when it was added
        self.awaits = 0  # the last copy of the second tier that must be over before its next span
        self.batch_slot: int | None = None  # while running: an index that no other running sequence has
        self.epoch = 0  # changes when the steps in flight stop counting
        self.sample_row = 0  # among the tokens sampled by the last step that sampled for this sequence
        self.mask: NDArray[np.int32] | None = None  # the ids that may come next: bit id % 32 of word id // 32
        self.states: dict[int, list[float]] = {}  # what the sampler remembers when `tokens` has that length
        self.draft: list[int] = []  # guesses at the tokens that follow, for the next plan to verify
        self.firm: int | None = None  # in a draft model: the tokens after so many are guesses, and cheap to take back
        self.window_pages = array("i")  # see `WindowPages`
        self.window_start = 0  # the first of them that is held
        self.slots: dict[int, int] = {}  # of recurrent state, by position. See `StateSlots`
        self.branch = 0  # the pages that it had in common with an earlier prompt
        self.passed: bytes | None = None  # the key of the last snapshot that it left in passing
        self.negative: Negative | None = None  # under guidance
        self.short_length = 0  # see `ModelInfo`
        self.short = False  # whether its pages are computed with LongRoPE's short factors
        self._keys: list[bytes] = []

    @property
    def lead(self) -> "Sequence":
        """The sequence whose reply this one serves."""
        return self

    @property
    def crossed(self) -> bool:
        """Whether the sequence's length calls for the other LongRoPE factors."""
        return self.short != ((self.firm or len(self.tokens)) <= self.short_length)

    def cross(self) -> None:
        """Switch to the other LongRoPE factors, whose pages have other keys. The sequence must hold no pages."""
        assert not self.pages
        self.short, self._keys, self.passed = not self.short, [], None

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def generating(self) -> bool:
        """Whether the sequence's next span is the decode of a token that it generated."""
        return self.backlog == 1 and self.computed >= len(self.request.prompt)

    @property
    def unscored(self) -> range:
        """The positions whose logits must still score the prompt token that follows."""
        return range(self.scored, len(self.request.prompt) - 1 if self.request.score_prompt else 0)

    @property
    def reusable_pages(self) -> int:
        """The most pages that a prefix hit may supply. A position that needs logits must go through the model."""
        return (self.scored if self.unscored else len(self.tokens) - 1) // PAGE_SIZE

    @property
    def backlog(self) -> int:
        """Positions that could be launched now."""
        if self.computed < len(self.tokens):
            return len(self.tokens) - self.computed
        return 1 if len(self.tokens) + 1 < self.limit and len(self.tokens) != self.short_length else 0

    @property
    def reach(self) -> int:
        """The positions that the sequence may have computed after its next span, without a draft."""
        end, negative = self.computed + self.backlog, self.negative
        if negative is None or negative.computed - len(negative.request.prompt) == end - len(self.request.prompt):
            return end
        return end - 1  # the last position's logits are of no use before the negative's

    def truncate(self, length: int) -> None:
        """Take back generated tokens. The scheduler must then rewind the sequence."""
        assert length >= len(self.request.prompt)
        del self.tokens[length:]
        del self._keys[length // PAGE_SIZE :]

    def key(self, index: int) -> bytes:
        """The key of a page that `tokens` fill."""
        while len(self._keys) <= index:
            start = len(self._keys) * PAGE_SIZE
            parent = self._keys[-1] if self._keys else root_key(self.request.cache_salt, self.short)
            self._keys.append(page_key(parent, self.tokens[start : start + PAGE_SIZE]))
        return self._keys[index]


class Negative(Sequence):
    """For classifier-free guidance: the negative prompt, followed by the reply of its `lead`.

    Its logits for a token come in the same step as the lead's, or in an earlier one.
    """

    def __init__(self, lead: Sequence) -> None:
        request = lead.request
        own = Request(request.id, request.negative, cache_salt=request.cache_salt)
        super().__init__(own, len(own.prompt) + lead.limit - len(request.prompt))
        self._lead = lead

    @property
    def lead(self) -> Sequence:
        return self._lead

    @property
    def backlog(self) -> int:
        """A negative sequence runs ahead only on a token that the lead is sampling."""
        sampling = self._lead.computed == len(self._lead.tokens)
        return super().backlog if sampling or self.computed < len(self.tokens) else 0

    def follow(self) -> None:
        """Catch up with the lead, which has one token more, or has had some taken back."""
        if self._lead.generated > self.generated:
            self.tokens.append(self._lead.tokens[-1])
        else:
            self.truncate(len(self.request.prompt) + self._lead.generated)

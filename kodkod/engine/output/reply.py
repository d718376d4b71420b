"""One request's reply: what each sampled token does to it, which tokens may follow, and when it ends."""

from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import NamedTuple

from kodkod.engine.output.bans import BanFinder
from kodkod.engine.output.constrained import Guide, GuideState
from kodkod.engine.output.detokenizer import TextStream
from kodkod.engine.output.loops import LoopDetector
from kodkod.engine.schedule.sequence import Sequence
from kodkod.protocol.types import EndCause, Finished, FinishReason, Output, Request, TokenLogprob
from kodkod.text.grammar import DeadEnd, Matcher
from kodkod.text.vocabulary import Mask, Vocabulary

_TRIES = 4
"""Tokens forbidden one by one at a position, before all that contain a banned string are forbidden together."""


class _Held(NamedTuple):
    """A token that may yet be taken back."""

    token: int
    logprob: TokenLogprob | None
    data: bytes
    place: GuideState | None  # the guide's, before it


class Reply:
    """Turns tokens into text, once they pass the guide and the banned strings, which may take them back.

    The reply keeps `sequence.mask` ready for the next token.
    """

    def __init__(self, request: Request, max_seq_len: int, vocabulary: Vocabulary, matcher: Matcher | None) -> None:
        self.finished: Finished | None = None
        self.prompt_logprobs: list[TokenLogprob] | None = [] if request.score_prompt else None  # until they are sent
        self.drafts = 0, 0  # guessed tokens that were accepted, and rejected
        self.times: tuple[float, float] | None = None  # when its first token was sampled, and its latest
        self._vocabulary = vocabulary
        self._tokenizer = tokenizer = vocabulary.tokenizer
        self._max_seq_len = max_seq_len
        self._text = TextStream(tokenizer, request)
        self._guide = None
        if matcher is not None or (request.reasoning is not None and request.reasoning.budget is not None):
            self._guide = Guide(vocabulary, matcher, request.reasoning)
        self._healed = self._healable(request)  # the bytes of the prompt that the first token must repeat
        if self._healed:
            request = replace(request, prompt=request.prompt[:-1])
        self.sequence = Sequence(request, max_seq_len)
        self._request = request
        self._end_tokens = frozenset(request.stop_tokens).union(() if request.ignore_eos else tokenizer.eos_ids)
        self._bans = BanFinder(request.banned_strings) if any(request.banned_strings) else None
        # A constraint may call for any number of repeats.
        watched = request.loop_window > 0 and matcher is None
        self._loops = LoopDetector(request.loop_window, len(request.prompt)) if watched else None
        self._held: list[_Held] = []
        self._count = 0  # completion tokens that are final
        self._begun = False  # whether any output has been sent
        self._forbidden: dict[int, set[int]] = {}  # by position in the sequence
        self._waived: int | None = None  # the position at which the constraints left only banned text
        self._may_end = True  # whether an end token would end the reply, and not be text
        self._complete = False  # nothing more is allowed
        self._steered = bool(self._guide or self._healed or self._bans or request.min_tokens > 0)
        if self._steered:
            self._ends = vocabulary.mask(self._end_tokens)
            self._not_control_ends = ~vocabulary.mask(self._end_tokens & vocabulary.controls)
            self._steer()
            if self._complete:
                self.sequence.limit = len(request.prompt)

    def take(self, token: int, logprob: TokenLogprob | None) -> list[Output]:
        """Deal with the token just appended to the sequence, which may be truncated. Returns what can be sent."""
        sequence = self.sequence
        if token in self._end_tokens and self._may_end:
            outputs = self._release()
            if self.finished is None and self._request.keep_stop_token and token not in self._vocabulary.controls:
                outputs += self._send(token, logprob, self._tokenizer.token_bytes(token))
            elif self.finished is None:
                self._count += 1
            return outputs + self._finish("stop", "stop_token", self._tokenizer.decode([token]))
        if self._steered:
            outputs = self._screen(token, logprob)
        else:
            outputs = self._send(token, logprob, self._tokenizer.token_bytes(token))
        if self.finished is not None:
            return outputs
        if self._steered:
            self._steer()
        length = len(sequence.tokens)
        if self._complete or length == sequence.limit:
            return outputs + self.close()
        if (loops := self._loops) and length >= loops.due and not self._too_short and loops.found(sequence.tokens):
            outputs += self._finish("length", "loop_detected")
        return outputs

    def masks_ahead(self, guesses: list[int]) -> list[Mask | None]:
        """What `sequence.mask` will be after each of these tokens, if none is taken back. The list stops where a guess
        cannot be drawn, or ends the reply. The reply stays as it is."""
        if not self._steered:
            return [None] * len(guesses)
        guide, mask, masks = self._guide, self.sequence.mask, list[Mask | None]()
        if self._healing or (guide and not guide.can_try):
            return masks
        with guide.trying() if guide else nullcontext(), suppress(DeadEnd):
            may_end = self._may_end
            for count, token in enumerate(guesses, self._count + len(self._held) + 1):
                if not _allows(mask, token) or (may_end and token in self._end_tokens):
                    break
                if guide and not guide.take(token, self._tokenizer.token_bytes(token)):
                    break
                may_end = (guide is None or guide.may_end) and count >= self._request.min_tokens
                mask, complete = self._choices(set(), may_end)
                if complete:
                    break
                masks.append(mask)
        return masks

    def count_draft(self, drafted: int, accepted: int) -> None:
        self.drafts = self.drafts[0] + accepted, self.drafts[1] + drafted - accepted

    def close(self) -> list[Output]:
        """End a reply that has reached its limit, or the end of its constraints."""
        return self._finish("stop", "stop_token", "") if self._complete else self._finish("length", "max_new_tokens")

    @property
    def _too_short(self) -> bool:
        return self._count + len(self._held) < self._request.min_tokens

    def _healable(self, request: Request) -> bytes:
        """The bytes for token healing: none where it would change what is scored, or compete with another rule."""
        last = request.prompt[-1]
        if not request.token_healing or len(request.prompt) == 1 or request.max_tokens == 0:
            return b""
        forced = self._guide is not None and self._guide.forced is not None
        if request.score_prompt or request.constraints or request.guided or forced:
            return b""
        whole = last in self._vocabulary.controls or last >= self._vocabulary.size
        return b"" if whole else self._tokenizer.token_bytes(last)

    @property
    def _healing(self) -> bool:
        """Whether the next token stands for the prompt's last."""
        return bool(self._healed) and not self.sequence.generated

    def _screen(self, token: int, logprob: TokenLogprob | None) -> list[Output]:
        sequence, guide, data = self.sequence, self._guide, self._tokenizer.token_bytes(token)
        if self._healed and sequence.generated == 1 and not (data := data[len(self._healed) :]):
            sequence.limit = min(sequence.limit + 1, self._max_seq_len)  # the prompt is as it was sent
            return []
        unavoidable = (guide and guide.forced is not None) or self._waived == len(sequence.tokens) - 1
        bans = None if unavoidable else self._bans
        self._held.append(_Held(token, logprob, data, guide.place if guide else None))
        if guide and not guide.take(token, data):
            self._rewind(len(self._held) - 1)
        elif bans and (found := bans.push(data)):
            self._rewind(found.token, found.text)
        elif not bans or bans.clear:
            self._forbidden.clear()
            return self._release()
        return []

    def _rewind(self, index: int, banned: str | None = None) -> None:
        """Take back the held tokens from `index` on, and forbid the first of them where it stood.

        A position's forbidden tokens only grow until an earlier position's do, so rewinding cannot go on for ever.
        """
        first = self._held[index]
        position = len(self.sequence.tokens) - len(self._held) + index
        del self._held[index:]
        self.sequence.truncate(position)
        if self._guide and first.place:
            self._guide.restore(first.place)
        if self._loops:
            self._loops.rewind()
        self._forbidden = {at: tokens for at, tokens in self._forbidden.items() if at <= position}
        forbidden = self._forbidden.setdefault(position, set())
        forbidden.add(first.token)
        within = banned and banned in first.data.decode(errors="replace").casefold()
        if banned and within and len(forbidden) > _TRIES and not self._healing:
            forbidden.update(self._vocabulary.containing(banned))

    def _release(self) -> list[Output]:
        if self._bans:
            self._bans.settle()
        outputs = []
        while self._held and self.finished is None:
            token, logprob, data, _ = self._held.pop(0)
            outputs += self._send(token, logprob, data)
        return outputs

    def _send(self, token: int, logprob: TokenLogprob | None, data: bytes) -> list[Output]:
        self._count += 1
        outputs = self._text.push(token, logprob, data, self._may_stop if self._steered else None)
        if outputs and not self._begun:
            self._begun, outputs[0] = True, replace(outputs[0], cached_tokens=self.sequence.cached_tokens or 0)
        if self._text.stopped is not None:
            self._record("stop", "stop_string", self._text.stopped)
        return outputs

    def _may_stop(self, trailing: int) -> bool:
        """Whether a stop string counts, if it begins `trailing` bytes before the end of the token being sent."""
        if self._count <= self._request.min_tokens:
            return False
        return self._guide is None or self._guide.may_end_without(trailing + sum(len(held.data) for held in self._held))

    def _finish(self, reason: FinishReason, cause: EndCause, text: str | None = None) -> list[Output]:
        outputs = self._release() + self._text.flush()
        if self.finished is None:  # unless what was held back had a stop string
            self._record(reason, cause, text)
        return outputs

    def _record(self, reason: FinishReason, cause: EndCause, text: str | None) -> None:
        cached = self.sequence.cached_tokens or 0
        finished = Finished(self._request.id, reason, self._count, cached, cause, text, times=self.times)
        self.finished = replace(
            finished, restored_tokens=self.sequence.restored_tokens, admitted=self.sequence.admitted
        )

    def _steer(self) -> None:
        sequence, guide, vocabulary = self.sequence, self._guide, self._vocabulary
        forbidden = self._forbidden.get(len(sequence.tokens), set())
        self._may_end = (guide is None or guide.may_end) and not self._too_short and not self._healing
        if self._healing:
            sequence.mask = vocabulary.mask(
                set(vocabulary.starting_with(self._healed)) - vocabulary.controls - forbidden
            )
        else:
            sequence.mask, self._complete = self._choices(forbidden, self._may_end)

    def _choices(self, forbidden: set[int], may_end: bool) -> tuple[Mask | None, bool]:
        """The mask at the guide's place, and whether the reply is complete there."""
        guide = self._guide
        if guide and guide.forced is not None:
            return self._vocabulary.mask([guide.forced]), False
        if (mask := guide.mask() if guide else None) is None and may_end and not forbidden:
            return None, False
        if guide and not guide.may_end:
            return self._unfinished(mask, forbidden), False
        mask = self._without(mask, forbidden) & ~self._ends
        return mask | self._ends if may_end else mask, not mask.any()

    def _unfinished(self, mask: Mask | None, forbidden: set[int]) -> Mask:
        """What may follow where the reply cannot end. An ordinary token is text here, even if it is a stop token."""
        assert self._guide is not None
        if (mask := self._without(mask, forbidden) & self._not_control_ends).any():
            return mask
        if (mask := self._without(self._guide.mask(any_spelling=True), forbidden) & self._not_control_ends).any():
            return mask
        if forbidden and self._bans and self._waived != (position := len(self.sequence.tokens)):
            self._waived = position
            del self._forbidden[position]
            return self._unfinished(self._guide.mask(), set())
        raise DeadEnd("The reply reached a point where no token meets all of its constraints. Relax or drop one.")

    def _without(self, mask: Mask | None, tokens: set[int]) -> Mask:
        mask = self._vocabulary.everything if mask is None else mask
        return mask & ~self._vocabulary.mask(tokens) if tokens else mask


def _allows(mask: Mask | None, token: int) -> bool:
    return mask is None or (token >> 5 < len(mask) and bool(int(mask[token >> 5]) >> (token & 31) & 1))

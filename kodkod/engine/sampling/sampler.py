"""Chooses a token for each row of a step's logits, without a host sync."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kodkod.engine.devices.copies import upload
from kodkod.engine.sampling import filters, transforms
from kodkod.engine.sampling.adaptive import Feedback
from kodkod.engine.sampling.masks import Bans, Masks
from kodkod.engine.sampling.noise import Noise, chance
from kodkod.engine.sampling.params import Ahead, ByBatchSlot, SamplingParams, is_rare, is_steered
from kodkod.engine.sampling.penalties.counts import TokenCounts
from kodkod.engine.sampling.penalties.dry import Dry
from kodkod.engine.sampling.penalties.window import PenaltyWindow, weigh
from kodkod.engine.sampling.stage import stage
from kodkod.engine.schedule.sequence import Sequence
from kodkod.protocol.types import Sampling
from kodkod.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from kodkod.engine.sampling.fused import FusedDraws

_KEPT_BATCHES = 16
"""Steps with drafts go back and forth between a few batches."""


class Drawn(NamedTuple):
    """A sampler's results for each row, which are valid until it samples again."""

    tokens: Tensor  # int32 [rows]
    states: Tensor | None = None  # float32 [rows, 2], for `Sequence.states` to keep, if any row has one
    sums: Tensor | None = None  # float32 [rows], of the logits, if they came at no cost


class Sampler:
    """Applies each row's `Sampling`, in the order that docs/reference/sampling.md gives, and then draws.

    It sees only the first `known` of the model's `vocab_size` columns: the ids that the tokenizer can spell.
    """

    def __init__(
        self, batch_slots: int, vocab_size: int, known: int, device: torch.device, tokenizer: Tokenizer
    ) -> None:
        self._vocab_size = vocab_size
        self.known, self.device = known, device
        self._tokenizer = tokenizer
        self.counts = TokenCounts(batch_slots, vocab_size, device)
        self._noise = Noise(known, device)
        self._masks = Masks(known, device)
        self._bans = ByBatchSlot(lambda sequence: Bans(sequence.request.sampling, known))
        self._windows = ByBatchSlot(PenaltyWindow)
        self._dry = ByBatchSlot(lambda sequence: Dry(sequence.request.sampling, sequence.limit, vocab_size, tokenizer))
        self._cached: dict[tuple[int | None, ...], tuple[list[Sequence | None], SamplingParams]] = {}
        self.fused: FusedDraws | None = None  # takes the batches that have no rare sampler

    def sample(
        self,
        logits: Tensor,
        sequences: list[Sequence | None],
        ahead: list[Ahead] | None = None,
        *,
        singly: bool = False,
    ) -> Drawn:
        """The next token of each running sequence from its `logits`, float32 [rows, known].

        A row whose sequence is None, or whose logits are not finite, gets some valid id.

        With `ahead`, a sequence may have several rows, each with one guess more than the row before it. Mirostat and
        adaptive-P need the draw before theirs, so their rows take turns. With `singly`, so do those of every rare
        sampler, and then round as they would without a draft.
        """
        if ahead is None:
            return self._sample(logits, sequences, [Ahead((), each.mask if each else None) for each in sequences])
        turns = _turns(sequences, is_rare if singly else is_steered)
        if len(turns) < 2:
            return self._sample(logits, sequences, ahead)
        tokens = torch.zeros(len(sequences), dtype=torch.int32, device=self.device)
        states = None
        for rows in turns:
            index = upload(rows, torch.int64, self.device)
            before = None if states is None else states.index_select(0, index - 1)
            own = [sequences[row] for row in rows], [ahead[row] for row in rows]
            drawn = self._sample(logits.index_select(0, index), *own, before)
            tokens.index_copy_(0, index, drawn.tokens)
            if drawn.states is not None:
                states = drawn.states.new_zeros(len(sequences), 2) if states is None else states
                states.index_copy_(0, index, drawn.states)
        return Drawn(tokens, states)

    def _sample(
        self, logits: Tensor, sequences: list[Sequence | None], ahead: list[Ahead], before: Tensor | None = None
    ) -> Drawn:
        """Sample rows at once. `before` is `Feedback`'s."""
        rows = list(zip(sequences, ahead, strict=True))
        positions = [0 if each is None else len(each.tokens) + len(own.guesses) for each, own in rows]
        ahead = [own if each is None else self._with_bans(each, own) for each, own in rows]
        if self.fused is not None and (batch := self.fused.batch(sequences)) is not None:
            if batch.adjusts:
                tokens, sums = self.fused.draw(logits, batch, positions, ahead)
                return Drawn(tokens, sums=sums)
            scores = self._adjust(logits, self._params(sequences), ahead)
            return Drawn(self.fused.draw(scores, batch, positions, ahead)[0])
        params, masks = self._params(sequences), [own.mask for own in ahead]
        # Bias and penalties are finite and act on each token alone, so it is as if the masks came before them.
        scores = self._adjust(logits, params, ahead)
        if any(mask is not None for mask in masks):
            scores = self._masks.apply(scores, masks)
        if params.noise is None:
            return Drawn(scores.argmax(dim=1).int())
        scores = filters.subtract_max(scores)
        for transform in params.stages:
            scores = transform(scores)
        if params.xtc:
            scores = self._exclude_top_choices(scores, positions, params)
        if not params.steered:
            return Drawn(self._draw(scores, positions, params).int())
        feedback = Feedback(params.steered, len(sequences), before, self.device)
        scores, logprobs = feedback.steer(scores)
        tokens = self._draw(scores, positions, params)
        return Drawn(tokens.int(), feedback.states(logprobs, tokens))

    def _adjust(self, logits: Tensor, params: SamplingParams, ahead: list[Ahead]) -> Tensor:
        """Apply bias, the penalties and DRY. The logits stay as they are, for the logprobs."""
        scores = logits
        if params.bias is not None:
            scores = scores.flatten().index_add(0, *params.bias).view(scores.shape)
        if params.counted:
            self.counts.update(params.counted)
            counts = self.counts.rows(params.batch_slots, [own.guesses for own in ahead])[:, : self.known]
            for penalize in params.penalties:
                scores = penalize(scores, counts)
            del counts
        if params.window is not None:
            windows = [(self._windows[each], each, ahead[row].guesses) for row, each in params.windowed.items()]
            scores = scores.clone() if scores is logits else scores
            scores = params.window(scores, *weigh(windows, self._vocab_size, self.device))
        return self._penalize_repeats(scores, params, ahead) if params.dry else scores

    def _penalize_repeats(self, scores: Tensor, params: SamplingParams, ahead: list[Ahead]) -> Tensor:
        cells, amounts = [], []
        for row, sequence in params.dry.items():
            tokens, penalties = self._dry[sequence].penalties(sequence.tokens, ahead[row].guesses)
            if len(tokens):
                known = tokens < self.known
                cells.append(tokens[known] + row * self.known)
                amounts.append(-penalties[known])
        if not cells:
            return scores
        index = upload(np.concatenate(cells), torch.int64, self.device)
        values = upload(np.concatenate(amounts), torch.float32, self.device)
        return scores.flatten().index_add(0, index, values).view(scores.shape)

    def _with_bans(self, sequence: Sequence, row: Ahead) -> Ahead:
        sampling = sequence.request.sampling
        if sampling.banned_tokens or sampling.allowed_tokens:
            return Ahead(row.guesses, self._bans[sequence].narrow(row.mask))
        return row

    def _exclude_top_choices(self, scores: Tensor, positions: list[int], params: SamplingParams) -> Tensor:
        thresholds = {
            row: (sequence.request.sampling.xtc_threshold,)
            for row, sequence in params.xtc.items()
            if chance(params.seeds[row], positions[row]) < sequence.request.sampling.xtc_probability
        }
        exclude = stage(transforms.exclude_top_choices, thresholds, len(scores), self.device)
        return scores if exclude is None else exclude(scores, self._spared)

    @cached_property
    def _spared(self) -> Tensor:
        """bool [known]: the tokens without which XTC would keep a paragraph or a reply from ending."""
        tokenizer = self._tokenizer
        special = tokenizer.special_ids | tokenizer.eos_ids
        flags = [token in special or b"\n" in tokenizer.token_bytes(token) for token in range(self.known)]
        return upload(flags, torch.bool, self.device)

    def _draw(self, scores: Tensor, positions: list[int], params: SamplingParams) -> Tensor:
        assert params.noise is not None
        if params.skew is not None:
            scores = params.skew(scores)
        noise = self._noise.draw(list(zip(params.seeds, positions, strict=True)))
        return scores.addcmul_(noise, params.noise).argmax(dim=1)

    def _params(self, sequences: list[Sequence | None]) -> SamplingParams:
        if (epochs := _epochs(sequences)) not in self._cached:
            # A batch cannot come again once one of its sequences has ended or gone back.
            current = [(key, entry) for key, entry in self._cached.items() if _epochs(entry[0]) == key]
            self._cached = dict(current[1 - _KEPT_BATCHES :])
            self._cached[epochs] = list(sequences), SamplingParams(sequences, self.known, self.device)
        return self._cached[epochs][1]


def _turns(sequences: list[Sequence | None], waits: Callable[[Sampling], bool]) -> list[list[int]]:
    """The rows of each turn. One that `waits` comes a turn after the row before it, if that is its sequence's."""
    turns: list[list[int]] = [[]]
    turn = 0
    for row, each in enumerate(sequences):
        follows = each is not None and row > 0 and each is sequences[row - 1] and waits(each.request.sampling)
        turn = turn + 1 if follows else 0
        if turn == len(turns):
            turns.append([])
        turns[turn].append(row)
    return turns


def _epochs(sequences: list[Sequence | None]) -> tuple[int | None, ...]:
    """A key for the batch, since no two sequences have the same epoch."""
    return tuple(None if sequence is None else sequence.epoch for sequence in sequences)

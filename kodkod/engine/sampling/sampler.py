"""Chooses a token for each row of a step's logits, without a host sync."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from kodkod.engine.devices.copies import upload
from kodkod.engine.sampling import filters, transforms
from kodkod.engine.sampling.adaptive import Feedback
from kodkod.engine.sampling.masks import Bans, Masks
from kodkod.engine.sampling.noise import Noise, chance
from kodkod.engine.sampling.params import SamplingParams
from kodkod.engine.sampling.penalties.counts import TokenCounts
from kodkod.engine.sampling.penalties.dry import Dry
from kodkod.engine.sampling.penalties.window import PenaltyWindow, weigh
from kodkod.engine.sampling.stage import stage
from kodkod.engine.schedule.sequence import Sequence
from kodkod.text.tokenizer import Tokenizer
from kodkod.text.vocabulary import Mask

_Kept = TypeVar("_Kept")

_KEPT_BATCHES = 16
"""Steps with drafts go back and forth between a few batches."""


class _ByBatchSlot(Generic[_Kept]):
    """Something for each seat, built anew when its sequence changes or has tokens taken back."""

    def __init__(self, build: Callable[[Sequence], _Kept]) -> None:
        self._build = build
        self._kept: dict[int | None, tuple[int, _Kept]] = {}

    def __getitem__(self, sequence: Sequence) -> _Kept:
        kept = self._kept.get(sequence.batch_slot)
        if kept is None or kept[0] != sequence.epoch:
            kept = self._kept[sequence.batch_slot] = sequence.epoch, self._build(sequence)
        return kept[1]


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
        self._counts = TokenCounts(batch_slots, vocab_size, device)
        self._noise = Noise(known, device)
        self._masks = Masks(known, device)
        self._bans = _ByBatchSlot(lambda sequence: Bans(sequence.request.sampling, known))
        self._windows = _ByBatchSlot(PenaltyWindow)
        self._dry = _ByBatchSlot(lambda sequence: Dry(sequence.request.sampling, sequence.limit, vocab_size, tokenizer))
        self._cached: dict[tuple[int | None, ...], tuple[list[Sequence | None], SamplingParams]] = {}

    def sample(
        self, logits: Tensor, sequences: list[Sequence | None], ahead: list[int] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The next token, int32 [rows], of each seated sequence from its `logits`, float32 [rows, known].

        With them come the states, float32 [rows, 2], that `Sequence.states` must keep, if any row has one.
        A row whose sequence is None, or whose logits are not finite, gets some valid id.

        A row that is `ahead` draws with the noise of a position that much later, and without the sequence's mask. It
        knows nothing of the tokens between, so it is exact unless the sampling `has_memory`.
        """
        ahead = ahead or [0] * len(sequences)
        positions = [0 if each is None else len(each.tokens) + by for each, by in zip(sequences, ahead, strict=True)]
        masks = [None if each is None or by else each.mask for each, by in zip(sequences, ahead, strict=True)]
        settings = self._settings(sequences)
        # Bias and penalties are finite and act on each token alone, so it is as if the masks came before them.
        scores = self._mask(self._adjust(logits, settings), masks, settings)
        if settings.noise is None:
            return scores.argmax(dim=1).int(), None
        scores = filters.key_mean(scores)
        for early in settings.before_top_k:
            scores = early(scores)
        if settings.temperature is not None:
            scores.div_(settings.temperature)
        scores = _truncate(scores, settings)
        for late in settings.after_min_p:
            scores = late(scores)
        if settings.last_temperature is not None:
            scores.div_(settings.last_temperature)
        if settings.xtc:
            scores = self._exclude_top_choices(scores, positions, settings)
        if not settings.steered:
            return self._draw(scores, positions, settings).int(), None
        feedback = Feedback(settings.steered, len(sequences), self.device)
        scores, logprobs = feedback.steer(scores)
        tokens = self._draw(scores, positions, settings)
        return tokens.int(), feedback.states(logprobs, tokens)

    def _adjust(self, logits: Tensor, settings: SamplingParams) -> Tensor:
        """Apply bias, the penalties and DRY. The logits stay as they are, for the logprobs."""
        scores = logits
        if settings.bias is not None:
            scores = scores.flatten().index_add(0, *settings.bias).view(scores.shape)
        if settings.counted:
            self._counts.update(settings.counted)
            counts = self._counts.rows(settings.batch_slots)[:, : self.known]
            if settings.repetition is not None:
                scores = filters.penalize_repetition(scores, counts, settings.repetition)
            if settings.frequency is not None:
                scores = filters.penalize_frequency(scores, counts, settings.frequency)
            if settings.presence is not None:
                scores = filters.penalize_presence(scores, counts, settings.presence)
            del counts
        if settings.window is not None:
            windows = [(self._windows[sequence], sequence) for sequence in settings.windowed.values()]
            scores = scores.clone() if scores is logits else scores
            scores = settings.window(scores, *weigh(windows, self._vocab_size, self.device))
        return self._penalize_repeats(scores, settings) if settings.dry else scores

    def _penalize_repeats(self, scores: Tensor, settings: SamplingParams) -> Tensor:
        cells, amounts = [], []
        for row, sequence in settings.dry.items():
            tokens, penalties = self._dry[sequence].penalties(sequence.tokens)
            if len(tokens):
                known = tokens < self.known
                cells.append(tokens[known] + row * self.known)
                amounts.append(-penalties[known])
        if not cells:
            return scores
        index = upload(np.concatenate(cells), torch.int64, self.device)
        values = upload(np.concatenate(amounts), torch.float32, self.device)
        return scores.flatten().index_add(0, index, values).view(scores.shape)

    def _mask(self, scores: Tensor, masks: list[Mask | None], settings: SamplingParams) -> Tensor:
        for row, sequence in settings.banning.items():
            masks[row] = self._bans[sequence].narrow(masks[row])
        return scores if all(mask is None for mask in masks) else self._masks.apply(scores, masks)

    def _exclude_top_choices(self, scores: Tensor, positions: list[int], settings: SamplingParams) -> Tensor:
        thresholds = {
            row: (sequence.request.sampling.xtc_threshold,)
            for row, sequence in settings.xtc.items()
            if chance(settings.seeds[row], positions[row]) < sequence.request.sampling.xtc_probability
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

    def _draw(self, scores: Tensor, positions: list[int], settings: SamplingParams) -> Tensor:
        assert settings.noise is not None
        if settings.skew is not None:
            scores = settings.skew(scores)
        noise = self._noise.draw(list(zip(settings.seeds, positions, strict=True)))
        return scores.addcmul_(noise, settings.noise).argmax(dim=1)

    def _settings(self, sequences: list[Sequence | None]) -> SamplingParams:
        if (epochs := _epochs(sequences)) not in self._cached:
            # A batch cannot come again once one of its sequences has ended or gone back.
            current = [(key, entry) for key, entry in self._cached.items() if _epochs(entry[0]) == key]
            self._cached = dict(current[1 - _KEPT_BATCHES :])
            self._cached[epochs] = list(sequences), SamplingParams(sequences, self.known, self.device)
        return self._cached[epochs][1]


def _epochs(sequences: list[Sequence | None]) -> tuple[int | None, ...]:
    """No two sequences have the same."""
    return tuple(None if sequence is None else sequence.epoch for sequence in sequences)


def _truncate(scores: Tensor, settings: SamplingParams) -> Tensor:
    """Apply top-k, top-p, top-a and min-p, in place, to scores whose best is 0."""
    floor = None
    if settings.depth:
        ordered = filters.best(scores, settings.depth)
        if settings.top_k is not None:
            ranks, exempt = settings.top_k
            filters.drop_below(scores, ordered.gather(1, ranks).masked_fill_(exempt, -math.inf))
        if settings.top_p is not None:
            top_p, exempt = settings.top_p
            floor = filters.top_p_floor(scores, ordered, top_p).masked_fill_(exempt, -math.inf)
    if settings.top_a is not None:  # it depends on what top-p leaves, where min-p does not
        scores, floor = settings.top_a(scores if floor is None else filters.drop_below(scores, floor)), None
    if settings.log_min_p is not None:
        floor = settings.log_min_p if floor is None else torch.maximum(floor, settings.log_min_p)
    return scores if floor is None else filters.drop_below(scores, floor)

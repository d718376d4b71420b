"""Chooses a token for each row of a step's logits, without a host sync."""

import math

import torch
from torch import Tensor

from kodkod.engine.sampling import filters
from kodkod.engine.sampling.counts import TokenCounts
from kodkod.engine.sampling.noise import Noise
from kodkod.engine.schedule.sequence import Sequence
from kodkod.engine.transfer import upload
from kodkod.engine.types import Sampling

_COLDEST = 1e-5
"""A temperature below this means greedy."""

_LARGEST = 1e9
"""Settings are clamped to this magnitude, which keeps float32 scores finite."""

_NEUTRAL = Sampling()
_UNUSED_ROW = Sampling(temperature=0.0, seed=0)


def _is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _COLDEST or sampling.top_k == 1 or sampling.top_p == 0


def _is_penalized(sampling: Sampling) -> bool:
    return (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty) != (1, 0, 0)


def _clamp(value: float, low: float = -_LARGEST) -> float:
    return min(max(value, low), _LARGEST)


def _columns(device: torch.device, *stages: tuple[list[float], float]) -> list[Tensor | None]:
    """For each stage's values and its neutral one: float32 [rows, 1], or None if no row needs the stage."""
    table = upload([values for values, _ in stages], torch.float32, device).unsqueeze(2)
    return [None if set(values) == {neutral} else table[index] for index, (values, neutral) in enumerate(stages)]


class _Settings:
    """A batch's parameters on the device, and which stages any row needs. Kept while the batch stays the same."""

    def __init__(self, sequences: list[Sequence | None], known: int, device: torch.device) -> None:
        rows = [_UNUSED_ROW if sequence is None else sequence.request.sampling for sequence in sequences]
        drawn = [_NEUTRAL if _is_greedy(row) else row for row in rows]
        self.seeds = [row.seed or 0 for row in rows]
        self.penalized = [index for index, row in enumerate(rows) if _is_penalized(row)]
        self.seats = upload([(sequence and sequence.seat) or 0 for sequence in sequences], torch.int64, device)
        self.repetition, self.frequency, self.presence, self.temperature, top_p, min_p, self.noise = _columns(
            device,
            ([_clamp(row.repetition_penalty, 1 / _LARGEST) for row in rows], 1),
            ([_clamp(row.frequency_penalty) for row in rows], 0),
            ([_clamp(row.presence_penalty) for row in rows], 0),
            ([_clamp(row.temperature) for row in drawn], 1),
            ([row.top_p for row in drawn], 1),
            ([row.min_p for row in drawn], 0),
            ([float(not _is_greedy(row)) for row in rows], 0),
        )
        self.log_min_p = None if min_p is None else min_p.log()
        self.top_p = None if top_p is None else (top_p, top_p >= 1)  # with the rows that are exempt
        # How many of its best tokens a row can need.
        self.depth = max((min(row.top_k or known, known) for row in drawn if row.top_k or row.top_p < 1), default=0)
        self.top_k: tuple[Tensor, Tensor] | None = None  # the last rank kept, and the rows that are exempt
        if any(row.top_k for row in drawn):
            top_k = upload([[min(row.top_k, known)] for row in drawn], torch.int64, device)
            self.top_k = (top_k - 1).clamp_(min=0), top_k == 0

        self.bias: tuple[Tensor, Tensor] | None = None  # cells of the flattened scores, and what to add to them
        cells = {
            index * known + token: _clamp(bias)
            for index, row in enumerate(rows)
            for token, bias in row.logit_bias
            if token < known
        }
        if cells:
            self.bias = upload(list(cells), torch.int64, device), upload(list(cells.values()), torch.float32, device)


def _truncate(scores: Tensor, settings: _Settings) -> Tensor:
    """Apply top-k, top-p and min-p to tempered scores, in place."""
    floor = settings.log_min_p  # the best score is 0
    if settings.depth:
        ordered = filters.best(scores, settings.depth)
        if settings.top_k is not None:
            ranks, exempt = settings.top_k
            filters.drop_below(scores, ordered.gather(1, ranks).masked_fill_(exempt, -math.inf))
        if settings.top_p is not None:
            top_p, exempt = settings.top_p
            last = filters.top_p_floor(scores, ordered, top_p).masked_fill_(exempt, -math.inf)
            floor = last if floor is None else torch.maximum(floor, last)
    return scores if floor is None else filters.drop_below(scores, floor)


class Sampler:
    """Applies logit bias, the penalties, temperature, top-k, top-p and min-p, in that order, and then draws.

    It sees only the first `known` of the model's `vocab_size` columns: the ids that the tokenizer can spell.
    """

    def __init__(self, seats: int, vocab_size: int, known: int, device: torch.device) -> None:
        self._known = known
        self._device = device
        self._counts = TokenCounts(seats, vocab_size, device)
        self._noise = Noise(known, device)
        self._cached: tuple[list[int | None], _Settings] | None = None

    def sample(self, logits: Tensor, sequences: list[Sequence | None]) -> Tensor:
        """The next token, int32 [rows], of each seated sequence from its `logits`, float32 [rows, known].

        A row whose sequence is None, or whose logits are not finite, gets some valid id.
        """
        settings = self._settings(sequences)
        scores = self._adjust(logits, sequences, settings)
        if settings.noise is not None:
            scores = _truncate(filters.temper(scores, settings.temperature), settings)
            positions = [0 if sequence is None else len(sequence.tokens) for sequence in sequences]
            scores.addcmul_(self._noise.draw(list(zip(settings.seeds, positions, strict=True))), settings.noise)
        return scores.argmax(dim=1).int()

    def _adjust(self, scores: Tensor, sequences: list[Sequence | None], settings: _Settings) -> Tensor:
        if settings.bias is not None:
            scores = scores.flatten().index_add(0, *settings.bias).view(scores.shape)
        if settings.penalized:
            self._counts.update([sequence for row in settings.penalized if (sequence := sequences[row]) is not None])
            counts = self._counts.rows(settings.seats)[:, : self._known]
            if settings.repetition is not None:
                scores = filters.penalize_repetition(scores, counts, settings.repetition)
            if settings.frequency is not None:
                scores = filters.penalize_frequency(scores, counts, settings.frequency)
            if settings.presence is not None:
                scores = filters.penalize_presence(scores, counts, settings.presence)
        return scores

    def _settings(self, sequences: list[Sequence | None]) -> _Settings:
        epochs = [None if sequence is None else sequence.epoch for sequence in sequences]  # no two are alike
        if self._cached is None or self._cached[0] != epochs:
            self._cached = epochs, _Settings(sequences, self._known, self._device)
        return self._cached[1]

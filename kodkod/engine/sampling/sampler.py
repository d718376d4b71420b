"""Chooses a token for each row of a step's logits, without a host sync."""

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

_UNUSED_ROW = Sampling(temperature=0.0, seed=0)


def _is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _COLDEST or sampling.top_k == 1 or sampling.top_p == 0


def _is_penalized(sampling: Sampling) -> bool:
    return (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty) != (1, 0, 0)


def _clamp(value: float, low: float = -_LARGEST) -> float:
    return min(max(value, low), _LARGEST)


class _Settings:
    """A batch's parameters on the device, and which stages any row needs. Kept while the batch stays the same."""

    def __init__(self, sequences: list[Sequence | None], known: int, device: torch.device) -> None:
        rows = [_UNUSED_ROW if sequence is None else sequence.request.sampling for sequence in sequences]
        drawn = [row for row in rows if not _is_greedy(row)]
        self.seeds = [row.seed or 0 for row in rows]
        self.penalized = [index for index, row in enumerate(rows) if _is_penalized(row)]
        self.draws = bool(drawn)
        self.uses_min_p = any(row.min_p for row in drawn)
        self.depth = max((min(row.top_k or known, known) for row in drawn if row.top_k or row.top_p < 1), default=0)

        floats = [
            (
                _clamp(row.repetition_penalty, 1 / _LARGEST),
                _clamp(row.presence_penalty),
                _clamp(row.frequency_penalty),
                *((1.0, 1.0, 0.0, 0.0) if _is_greedy(row) else (_clamp(row.temperature), row.top_p, row.min_p, 1.0)),
            )
            for row in rows
        ]
        columns = upload(floats, torch.float32, device).unsqueeze(2).unbind(1)
        self.repetition, self.presence, self.frequency, self.temperature, self.top_p, self.min_p, self.noise = columns
        self.top_k = upload([[0 if _is_greedy(row) else min(row.top_k, known)] for row in rows], torch.int64, device)
        self.seats = upload([(sequence and sequence.seat) or 0 for sequence in sequences], torch.int64, device)

        self.bias: tuple[Tensor, Tensor] | None = None  # cells of the flattened scores, and what to add to them
        cells = {
            index * known + token: _clamp(bias)
            for index, row in enumerate(rows)
            for token, bias in row.logit_bias
            if token < known
        }
        if cells:
            self.bias = upload(list(cells), torch.int64, device), upload(list(cells.values()), torch.float32, device)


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
        if settings.draws:
            positions = [0 if sequence is None else len(sequence.tokens) for sequence in sequences]
            noise = self._noise.draw(list(zip(settings.seeds, positions, strict=True)))
            scores = torch.addcmul(scores, noise, settings.noise)
        return scores.argmax(dim=1).int()

    def _adjust(self, scores: Tensor, sequences: list[Sequence | None], settings: _Settings) -> Tensor:
        if settings.bias is not None:
            scores = scores.flatten().index_add(0, *settings.bias).view(scores.shape)
        if settings.penalized:
            self._counts.update([sequence for row in settings.penalized if (sequence := sequences[row]) is not None])
            counts = self._counts.rows(settings.seats)[:, : self._known]
            scores = filters.penalize(scores, counts, settings.repetition, settings.presence, settings.frequency)
        if settings.draws:
            scores = filters.temper(scores, settings.temperature)
        if settings.depth:
            scores = filters.keep_top(scores, settings.top_k, settings.top_p, settings.depth)
        if settings.uses_min_p:
            scores = filters.keep_min_p(scores, settings.min_p)
        return scores

    def _settings(self, sequences: list[Sequence | None]) -> _Settings:
        epochs = [None if sequence is None else sequence.epoch for sequence in sequences]  # no two are alike
        if self._cached is None or self._cached[0] != epochs:
            self._cached = epochs, _Settings(sequences, self._known, self._device)
        return self._cached[1]

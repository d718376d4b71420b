"""The repetition, presence and frequency penalties of requests that limit their range."""

import numpy as np
import torch
from torch import Tensor

from kodkod.engine.devices.copies import upload
from kodkod.engine.sampling.penalties.history import History
from kodkod.engine.schedule.sequence import Sequence


class PenaltyWindow:
    """The tokens in one sequence's range and decay, and the weight of each."""

    def __init__(self, sequence: Sequence) -> None:
        sampling = sequence.request.sampling
        fade = min(sampling.penalty_decay, 2**53) or 1
        ages = np.arange(1, min(sampling.penalty_range + fade, sequence.limit + 1))  # the newest token's is 1
        self.weights = np.minimum(1 - (ages - sampling.penalty_range) / fade, 1).astype(np.float32)
        self.history = History(sequence.limit)


def weigh(
    rows: list[tuple[PenaltyWindow, Sequence, tuple[int, ...]]], vocab_size: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Each token's weight at its latest use, and the sum of its weights in the reply, after each row's guesses.
    float32 [rows, vocab_size]."""
    cells, weights, replied = [], [], []
    for row, (window, sequence, guesses) in enumerate(rows):
        latest = window.history.newest_first(sequence.tokens, guesses)[: len(window.weights)]
        fading = window.weights[: len(latest)]
        cells.append(latest + row * vocab_size)
        weights.append(fading)
        replied.append(fading.copy())
        replied[-1][sequence.generated + len(guesses) :] = 0
    index = upload(np.concatenate(cells), torch.int64, device)
    values = upload(np.concatenate(weights + replied), torch.float32, device).view(2, -1)
    strongest = torch.zeros(len(rows), vocab_size, dtype=torch.float32, device=device)
    strongest.view(-1).scatter_reduce_(0, index, values[0], "amax")
    summed = torch.zeros_like(strongest, dtype=torch.float64)  # in which the order of a GPU's additions does not show
    summed.view(-1).index_add_(0, index, values[1].double())
    return strongest, summed.float()


def penalize(
    scores: Tensor, repetition: Tensor, frequency: Tensor, presence: Tensor, strongest: Tensor, summed: Tensor
) -> Tensor:
    """Apply the three penalties to finite `scores`. The last two arguments come from `weigh`."""
    strongest, summed = strongest[:, : scores.shape[1]], summed[:, : scores.shape[1]]
    scores = scores.lerp(torch.where(scores < 0, scores * repetition, scores / repetition), strongest)
    scores.addcmul_(summed, frequency, value=-1)
    # If the reply has a token at all, it has the token's latest use.
    return scores.addcmul_(strongest * (summed > 0), presence, value=-1)

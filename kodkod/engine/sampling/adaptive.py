"""Mirostat and adaptive-P, which steer each draw by the draws before it.

Neither is stateful here. A row's state is (Mirostat's limit on surprise, adaptive-P's mean probability): it goes to the
host with the token, and comes back from `Sequence.states`, so it follows a sequence through preemption and rewinds.
Between the rows of a draft it stays on the device. So all arithmetic on it is done there, and has the same bits.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kodkod.engine.devices.copies import upload
from kodkod.engine.sampling import transforms
from kodkod.engine.sampling.stage import Stage, clamp
from kodkod.engine.schedule.sequence import Sequence

_SLOWEST_DECAY = 0.99


class Feedback:
    """Mirostat and adaptive-P for one step of a batch of `batch` rows, of which `steered` use either."""

    def __init__(self, steered: dict[int, Sequence], batch: int, before: Tensor | None, device: torch.device) -> None:
        """`before`, float32 [batch, 2], replaces the states that the sequences hold."""
        # The next state is linear in the last one, and in the drawn token's logprob and probability.
        table = np.zeros((5, batch, 2), dtype=np.float32)
        held, kept, offsets, slopes, aims = table
        for row, sequence in steered.items():
            sampling = sequence.request.sampling
            tau, target = clamp(sampling.mirostat_tau), sampling.adaptive_target
            held[row] = sequence.states.get(len(sequence.tokens)) or (2 * tau, target or 0.0)
            if sampling.mirostat:
                eta = clamp(sampling.mirostat_eta)
                kept[row, 0], offsets[row, 0], slopes[row, 0] = 1, eta * tau, eta / math.log(2)
            if target is not None:
                decay = min(sampling.adaptive_decay, _SLOWEST_DECAY)
                kept[row, 1], slopes[row, 1], aims[row, 1] = decay, 1 - decay, 2 * target
        own, self._kept, self._offsets, self._slopes, self._aims = upload(table, torch.float32, device)
        self._before = own if before is None else before
        samplings = {row: sequence.request.sampling for row, sequence in steered.items()}
        self._mirostat = [row for row, sampling in samplings.items() if sampling.mirostat]
        self._adaptive = [row for row, sampling in samplings.items() if sampling.adaptive_target is not None]

    def steer(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The scores to draw from, and the logprobs for `states`. The best score must be 0."""
        if self._mirostat:
            scores = _on_rows(transforms.limit_surprise, self._mirostat, scores, self._before[:, :1])
        logprobs = scores.log_softmax(dim=1)
        if self._adaptive:
            targets = (self._aims - self._before)[:, 1:].clamp_(0, 1)
            scores = _on_rows(transforms.favour_probability, self._adaptive, scores, targets)
        return scores, logprobs

    def states(self, logprobs: Tensor, tokens: Tensor) -> Tensor:
        """float32 [rows, 2], after the int64 `tokens` [rows] were drawn."""
        drawn = logprobs.gather(1, tokens.unsqueeze(1))
        steps = torch.cat([drawn, drawn.exp()], dim=1).mul_(self._slopes)
        return torch.mul(self._before, self._kept).add_(self._offsets).add_(steps)


def _on_rows(function: Callable[..., Tensor], rows: list[int], scores: Tensor, column: Tensor) -> Tensor:
    if len(rows) == len(scores):
        return function(scores, column)
    index = upload(rows, torch.int64, scores.device)
    return Stage(function, index, (column.index_select(0, index),))(scores)

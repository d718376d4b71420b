"""Mirostat and adaptive-P, which steer each draw by the draws before it.

Neither is stateful here. A row's state is (Mirostat's limit on surprise, adaptive-P's mean probability): it goes to the
host with the token, and comes back from `Sequence.states`, so it follows a sequence through preemption and rewinds.
"""

import math

import torch
from torch import Tensor

from kodkod.engine.devices.copies import upload
from kodkod.engine.sampling import transforms
from kodkod.engine.sampling.stage import clamp, stage
from kodkod.engine.schedule.sequence import Sequence

_SLOWEST_DECAY = 0.99


class Feedback:
    """Mirostat and adaptive-P for one step of a batch of `batch` rows, of which `steered` use either."""

    def __init__(self, steered: dict[int, Sequence], batch: int, device: torch.device) -> None:
        limits: dict[int, tuple[float]] = {}
        targets: dict[int, tuple[float]] = {}
        # The next state is linear in the drawn token's logprob and probability: these are the offsets and slopes.
        lines = [[0.0] * 4 for _ in range(batch)]
        for row, sequence in steered.items():
            sampling = sequence.request.sampling
            tau, target = clamp(sampling.mirostat_tau), sampling.adaptive_target
            limit, mean = sequence.states.get(len(sequence.tokens)) or (2 * tau, target or 0.0)
            if sampling.mirostat:
                eta = clamp(sampling.mirostat_eta)
                limits[row] = (limit,)
                lines[row][0::2] = limit + eta * tau, eta / math.log(2)
            if target is not None:
                decay = min(sampling.adaptive_decay, _SLOWEST_DECAY)
                targets[row] = (clamp(2 * target - mean, 0, 1),)
                lines[row][1::2] = decay * mean, 1 - decay
        self._mirostat = stage(transforms.limit_surprise, limits, batch, device)
        self._adaptive = stage(transforms.favour_probability, targets, batch, device)
        self._lines = upload(lines, torch.float32, device)

    def steer(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The scores to draw from, and the logprobs for `states`. The best score must be 0."""
        if self._mirostat is not None:
            scores = self._mirostat(scores)
        logprobs = scores.log_softmax(dim=1)
        return scores if self._adaptive is None else self._adaptive(scores), logprobs

    def states(self, logprobs: Tensor, tokens: Tensor) -> Tensor:
        """float32 [rows, 2], after the int64 `tokens` [rows] were drawn."""
        drawn = logprobs.gather(1, tokens.unsqueeze(1))
        return torch.addcmul(self._lines[:, :2], self._lines[:, 2:], torch.cat([drawn, drawn.exp()], dim=1))

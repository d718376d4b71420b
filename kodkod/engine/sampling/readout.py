"""What the host needs from a step's logits: the tokens, their logprobs, and whether the logits were finite."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kodkod.engine.devices.copies import HostCopy
from kodkod.protocol.types import TokenLogprob

LOGPROB_FLOOR = -9999.0
"""Logprobs are never lower, since JSON has no minus infinity."""

_ALIGNED = 4  # float32 values in one of a GPU's widest loads
_BLOCK_ROWS = 64  # whose logprobs are held at once, so that scoring a prompt needs no second copy of its logits


@dataclass(frozen=True)
class SampledRows:
    """A step's results on the host, with an entry for each row of its logits."""

    tokens: list[int]
    finite: list[bool]
    details: list[NDArray[Any]]  # if asked for: the tokens' logprobs, then the likeliest logprobs and their ids
    states: list[list[float]] = field(default_factory=list)  # of the sampled rows, if the sampler keeps any
    ready: float = 0.0  # `time.monotonic` when the device had them, which may be a whole step before the host looks
    guesses: list[list[int]] = field(default_factory=list)  # a draft head's, for each span that samples

    def logprob(self, row: int, alternatives: int) -> TokenLogprob:
        own, values, ids = self.details
        top = zip(ids[row, :alternatives].tolist(), values[row, :alternatives].tolist(), strict=True)
        return TokenLogprob(self.tokens[row], float(own[row, 0]), tuple(top))


class Readout:
    """Results on their way to the host. Waiting for them is a step's only host sync."""

    def __init__(
        self,
        logits: Tensor,
        tokens: Tensor,
        alternatives: int | None,
        states: Tensor | None = None,
        sums: Tensor | None = None,
        guesses: Tensor | None = None,
    ) -> None:
        """`logits` is float32 [R, known], `tokens` int32 [R], and `sums` that of each row, if it is at hand. With
        `alternatives=None`, no logprobs are computed."""
        tensors = [tokens, logits.sum(dim=1) if sums is None else sums]  # one NaN or infinity spoils the sum
        if alternatives is not None:
            blocks = zip(torch.split(logits, _BLOCK_ROWS), torch.split(tokens, _BLOCK_ROWS), strict=True)
            details = zip(*(_details(*block, alternatives) for block in blocks), strict=True)
            tensors += (parts[0] if len(parts) == 1 else torch.cat(parts) for parts in details)
        self._stateful, self._guessed = states is not None, guesses is not None
        self._download = HostCopy([*tensors, *(each for each in (states, guesses) if each is not None)])
        self._launched = time.monotonic()

    def wait(self) -> SampledRows:
        asked = time.monotonic()
        tokens, sums, *details = self._download.wait()
        ready = self._launched + time.monotonic() - asked
        guesses = details.pop().tolist() if self._guessed else []
        states = details.pop().tolist() if self._stateful else []
        return SampledRows(tokens.tolist(), np.isfinite(sums).tolist(), details, states, ready, guesses)


def _details(logits: Tensor, tokens: Tensor, alternatives: int) -> tuple[Tensor, ...]:
    """See `SampledRows.details`."""
    logprobs = _log_softmax(logits).clamp_(min=LOGPROB_FLOOR)
    ids, known = tokens.long().unsqueeze(1), logits.shape[1]
    # A prompt given as ids may hold one that the model has and the tokenizer lacks.
    own = logprobs.gather(1, ids.clamp(max=known - 1)).masked_fill_(ids >= known, LOGPROB_FLOOR)
    return own, *logprobs.topk(min(alternatives, known), dim=1)


def _log_softmax(logits: Tensor) -> Tensor:
    """A GPU adds a row up in an order that depends on its address. So all rows are made to start alike."""
    if logits.is_cpu or not (missing := -logits.shape[1] % _ALIGNED):
        return logits.log_softmax(dim=1)
    return torch.nn.functional.pad(logits, (0, missing), value=-math.inf).log_softmax(dim=1)[:, :-missing]

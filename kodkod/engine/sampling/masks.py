"""Which tokens may come next. Sets of ids are packed: bit id % 32 of word id // 32."""

import math

import numpy as np
import torch
from torch import Tensor

from kodkod.engine.devices.copies import upload
from kodkod.errors import KodkodError
from kodkod.protocol.types import Sampling
from kodkod.system.units import ceil_div, round_up
from kodkod.text.vocabulary import Mask


class Bans:
    """A request's banned and allowed tokens."""

    def __init__(self, sampling: Sampling, known: int) -> None:
        self._unbanned = _pack(sampling.banned_tokens, known, listed=False)
        self._allowed = _pack(sampling.allowed_tokens, known, listed=bool(sampling.allowed_tokens))
        self._both = self._unbanned & self._allowed
        if not self._both.any():
            raise KodkodError(
                f"allowed_tokens and banned_tokens leave none of the tokenizer's ids, 0 to {known - 1}. Allow one."
            )

    def narrow(self, mask: Mask | None) -> Mask:
        """What remains of a sequence's mask. A list that would leave nothing of it is set aside for this token."""
        if mask is None:
            return self._both
        for words in (self._both, self._unbanned, self._allowed):
            if (remaining := mask[: len(words)] & words).any():
                return remaining
        return mask


def _pack(tokens: tuple[int, ...], known: int, listed: bool) -> Mask:
    """The known ids that are in `tokens`, or with `listed=False` those that are not."""
    flags = np.zeros(round_up(known, 32), dtype=np.bool_)
    flags[:known] = not listed
    flags[[token for token in tokens if token < known]] = listed
    return np.packbits(flags, bitorder="little").view(np.int32)


class Masks:
    def __init__(self, known: int, device: torch.device) -> None:
        self._known = known
        self._words = ceil_div(known, 32)
        self._bits = upload((np.uint32(1) << np.arange(32, dtype=np.uint32)).view(np.int32), torch.int32, device)

    def apply(self, scores: Tensor, masks: list[Mask | None]) -> Tensor:
        """A copy of `scores`, float32 [rows, known], with minus infinity for the ids that a row's mask lacks."""
        table = np.full((len(masks), self._words), -1, dtype=np.int32)
        for row, mask in enumerate(masks):
            if mask is not None:
                table[row] = mask[: self._words]
        absent = (upload(table, torch.int32, scores.device).unsqueeze(2) & self._bits) == 0
        return scores.masked_fill(absent.flatten(1)[:, : self._known], -math.inf)

"""Verifies drafts: a guess is kept if it is the token that the sampler draws anyway.

All rows of a step are sampled at once, each as if the guesses before it were right. So penalties, Mirostat and grammars
see just what they would without a draft, and the host waits once.
"""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kodkod.engine.devices.copies import upload
from kodkod.engine.draft.dice import dice_for
from kodkod.engine.draft.head import SampledStep
from kodkod.engine.sampling.params import Ahead
from kodkod.engine.schedule.plan import StepPlan
from kodkod.engine.schedule.sequence import Sequence
from kodkod.text.vocabulary import Mask

MasksAhead = Callable[[Sequence, list[int]], list[Mask | None]]
"""See `Reply.masks_ahead`."""


class StepRows:
    """The rows of a step's logits that are sampled. One that cannot count keeps its place, and has no sequence."""

    def __init__(self, plan: StepPlan, owners: list[Sequence | None], masks_ahead: MasksAhead) -> None:
        self.plan, self.owners = plan, owners
        self._sampling = [(span, owner) for span, owner in zip(plan.spans, owners, strict=True) if span.samples]
        self.sequences = [owner for _, owner in self._sampling]
        self.ahead: list[Ahead] | None = None  # for each row, if the step has drafts
        if plan.decode_rows == plan.decodes:
            return
        self.sequences, self.ahead = [], []
        for span, owner in self._sampling:
            guesses = span.tokens[1:] if span.drafted else []
            masks = [] if owner is None else [owner.mask, *(masks_ahead(owner, guesses) if guesses else ())]
            unreachable = span.sampled_rows - len(masks)
            self.sequences += [owner] * len(masks) + [None] * unreachable
            self.ahead += [Ahead(tuple(guesses[:at]), mask) for at, mask in enumerate(masks)] + [Ahead()] * unreachable

    def foresaw(self, row: int, sequence: Sequence) -> bool:
        """Whether a row was drawn under the mask that its sequence has, now that it has come so far."""
        assert self.ahead is not None
        supposed, mask = self.ahead[row].mask, sequence.mask
        if self.sequences[row] is None or supposed is None or mask is None:
            return self.sequences[row] is not None and supposed is mask
        return np.array_equal(supposed, mask)

    def for_head(self, tokens: Tensor, depth: int) -> SampledStep:
        """What a draft head needs to go on from the drawn `tokens`, int32 [rows], before the host has seen them."""
        last_rows = self._last_rows(tokens)
        dice, row = np.zeros((len(tokens), depth, 4), dtype=np.int32), 0
        for span, owner in self._sampling:
            if owner is not None:
                own = dice_for(owner.request.sampling, range(span.end - span.drafted + 1, span.end + 1 + depth))
                dice[row : row + span.sampled_rows] = own[np.add.outer(range(span.sampled_rows), range(depth))]
            row += span.sampled_rows
        chosen = upload(dice, torch.int32, tokens.device).index_select(0, last_rows)
        return SampledStep(self.plan, self.owners, tokens, last_rows, chosen)

    def _last_rows(self, tokens: Tensor) -> Tensor:
        """int32 [spans that sample]: each one's first row that did not draw the guess of the row after it."""
        if self.ahead is None:
            return torch.arange(len(tokens), dtype=torch.int32, device=tokens.device)
        widths = [span.sampled_rows for span, _ in self._sampling]
        guessed = np.array([*(row.guesses[-1] if row.guesses else -1 for row in self.ahead[1:]), -1])
        ends = np.array(list(itertools.accumulate(widths)))
        rows = np.minimum(np.add.outer(ends - widths, range(max(widths))), ends[:, None] - 1)
        index, wanted = upload(np.stack([rows, guessed[rows]]), torch.int32, tokens.device)
        right = tokens.index_select(0, index.flatten()).view_as(index) == wanted
        return torch.amin(index.masked_fill(right, len(tokens)), dim=1)

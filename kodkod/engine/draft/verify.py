"""Samples a step's drafted spans, keeping each guess that the sampler would have drawn anyway.

A position is sampled only once the token before it has gone through the reply. So penalties, Mirostat, grammars and
banned strings see just what they would without a draft. A round takes the next position of every span that is still
right, and ends in a host sync.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kodkod.engine.devices.copies import upload
from kodkod.engine.sampling.params import has_memory
from kodkod.engine.sampling.readout import Readout, SampledRows
from kodkod.engine.sampling.sampler import Sampler
from kodkod.engine.schedule.plan import Span
from kodkod.engine.schedule.sequence import Sequence


@dataclass
class DraftedSpan:
    """A drafted span that has run."""

    span: Span
    sequence: Sequence
    first_row: int  # in the step's logits
    accepted: int = 0

    @property
    def guess(self) -> int | None:
        """The drafted token for the position that is sampled next. The last has none."""
        return self.span.tokens[1 + self.accepted] if self.accepted < self.span.drafted else None


Take = Callable[[DraftedSpan, SampledRows, int], bool]
"""Gives a row's token to the reply, and says whether the draft goes on to its next position."""


def verify(drafts: list[DraftedSpan], logits: Tensor, sampler: Sampler, take: Take, *, ahead: bool) -> None:
    """Sample each draft up to its first wrong guess. With `ahead`, one whose sampling does not depend on its latest
    tokens takes one round. That saves a GPU the syncs, where a CPU would only sample rows in vain."""
    while drafts:
        widths = [1 + (_left(draft) if ahead else 0) for draft in drafts]
        cells = [(draft, step) for draft, width in zip(drafts, widths, strict=True) for step in range(width)]
        chosen = select(logits, [draft.first_row + draft.accepted + step for draft, step in cells])
        drawn = sampler.sample(chosen, [draft.sequence for draft, _ in cells], [step for _, step in cells])
        wanted = [count for draft in drafts if (count := draft.sequence.request.logprobs) is not None]
        rows = Readout(chosen, drawn.tokens, max(wanted, default=None), drawn.states, drawn.sums).wait()
        going, start = [], 0
        for draft, width in zip(drafts, widths, strict=True):
            for row in range(start, start + width):
                if not take(draft, rows, row):
                    break
                if row == start + width - 1 or draft.sequence.mask is not None:  # later rows were drawn without it
                    going.append(draft)
                    break
            start += width
        drafts = going


def _left(draft: DraftedSpan) -> int:
    """The positions after the next that can be sampled with it."""
    if draft.sequence.mask is not None or has_memory(draft.sequence.request.sampling):
        return 0
    return draft.span.drafted - draft.accepted


def select(logits: Tensor, rows: list[int]) -> Tensor:
    """These rows of `logits`, which must be in rising order. Consecutive ones are not copied."""
    if rows[-1] - rows[0] == len(rows) - 1:
        return logits[rows[0] : rows[-1] + 1]
    return logits.index_select(0, upload(rows, torch.int64, logits.device))

"""Tells an MTP head, for each step, where the state before each token lies and where the step's own states go."""

import numpy as np
import torch
from numpy.typing import NDArray

from kodkod.engine.batch import StepShape
from kodkod.engine.devices.copies import copy_into
from kodkod.engine.layers.mtp.layer import Mtp, Trail
from kodkod.engine.schedule.plan import StepPlan
from kodkod.protocol.types import PAGE_SIZE

_ZEROS = 1  # the row of `Trail.recent` that is never written. Row 0 takes what nobody will read
_FIRST_RING = 2


class TrailWriter:
    """Each batch slot has a ring of its latest states. A sequence that is new to its slot starts a page, and so never
    reads what another has left there."""

    def __init__(self, mtp: Mtp, batch_slots: int, tokens: int, sequences: int) -> None:
        """A step has at most so many `tokens` and `sequences`, among which each drafted token counts."""
        self.batch_slots, self.ring, like = batch_slots, mtp.rewind + sequences - batch_slots, mtp.page_states
        recent = like.new_zeros(_FIRST_RING + batch_slots * self.ring, like.shape[1])
        self.trail = Trail(recent, like.new_zeros(2 * sequences + 3 * tokens, dtype=torch.int64))

    def row_of(self, batch_slot: int, position: int) -> int:
        """The row of `Trail.recent` with a position's state. Made-up steps may name slots that no sequence has."""
        return _FIRST_RING + batch_slot % self.batch_slots * self.ring + position % self.ring

    def upload(self, plan: StepPlan, shape: StepShape) -> None:
        tokens, sequences, routes = shape.tokens, shape.sequences, self.trail.routes
        staged = torch.zeros(2 * sequences + 3 * tokens, dtype=torch.int64, pin_memory=routes.is_cuda)
        self._write(staged.numpy(), plan, shape)
        copy_into(routes[: len(staged)], staged)

    def _write(self, memory: NDArray[np.int64], plan: StepPlan, shape: StepShape) -> None:
        tokens, sequences, row = shape.tokens, shape.sequences, 0
        recent_sources, page_sources = memory[: 2 * sequences].reshape(2, -1)
        previous, recent_targets, page_targets = memory[2 * sequences :].reshape(3, -1)
        recent_sources[:], previous[:] = _ZEROS, 0  # all padding shares a place in the cache, so it must be alike
        for index, span in enumerate(plan.spans):
            row = shape.decodes if index == plan.decodes else row
            start, end, shift = span.start, span.end, row - span.start
            if start % PAGE_SIZE:
                recent_sources[index], previous[row] = self.row_of(span.batch_slot, start - 1), tokens + index
            elif start:
                page_sources[index], previous[row] = span.pages[start // PAGE_SIZE - 1], tokens + sequences + index
            else:
                previous[row] = tokens + index
            if end - start > 1:
                previous[row + 1 : end + shift] = range(row, end + shift - 1)
            for position in range(max(start, end - self.ring), end):
                recent_targets[position + shift] = self.row_of(span.batch_slot, position)
            for page in range(start // PAGE_SIZE, end // PAGE_SIZE):
                page_targets[(page + 1) * PAGE_SIZE - 1 + shift] = span.pages[page]
            row = end + shift

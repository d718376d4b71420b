"""How often each running sequence has used each token, kept on the device for the penalties."""

import numpy as np
import torch
from torch import Tensor

from kodkod.engine.devices.copies import upload
from kodkod.engine.schedule.sequence import Sequence


class TokenCounts:
    """A row of counts for each batch slot, in the encoding that the penalties in `filters` read.

    A row is a function of its sequence's tokens. It is rebuilt when the epoch changes, and otherwise only the new
    tokens are added, so a step costs the same at any length.
    """

    def __init__(self, batch_slots: int, vocab_size: int, device: torch.device) -> None:
        self.table = torch.zeros(batch_slots, vocab_size, dtype=torch.int32, device=device)
        self._two = torch.full((), 2, dtype=torch.int32, device=device)
        self._marks: dict[int, tuple[int, int]] = {}  # batch slot: (epoch, tokens counted)

    def update(self, sequences: list[Sequence], defer_below: int = 0) -> dict[int, int]:
        """Count the new tokens. A sequence's newest is left for the caller to count if it is below `defer_below`, and
        no sequence is named twice. Returns those, by batch slot."""
        if len(set(sequences)) < len(sequences):
            defer_below = 0
        deferred: dict[int, int] = {}
        width = self.table.shape[1]
        cells: list[int] = []
        for sequence in sequences:
            batch_slot = sequence.batch_slot
            assert batch_slot is not None
            epoch, counted = self._marks.get(batch_slot, (None, 0))
            if epoch != sequence.epoch:
                counted = len(sequence.request.prompt)
                row = np.zeros(width, dtype=np.int32)
                row[list(sequence.request.prompt)] = 1
                self.table[batch_slot] = upload(row, torch.int32, self.table.device)
            new = sequence.tokens[counted:]
            if new and new[-1] < defer_below:
                deferred[batch_slot] = new.pop()
            cells += [batch_slot * width + token for token in new]
            self._marks[batch_slot] = (sequence.epoch, len(sequence.tokens))
        self._add(self.table, cells)
        return deferred

    def rows(self, batch_slots: Tensor, guesses: list[tuple[int, ...]]) -> Tensor:
        """The counts, int32 [rows, vocab_size], of `batch_slots`, int64 [rows], with each row's `guesses` added."""
        counts, width = self.table.index_select(0, batch_slots), self.table.shape[1]
        self._add(counts, [row * width + token for row, tokens in enumerate(guesses) for token in tokens])
        return counts

    def _add(self, counts: Tensor, cells: list[int]) -> None:
        if cells:
            counts.view(-1).index_add_(0, upload(cells, torch.int64, counts.device), self._two.expand(len(cells)))

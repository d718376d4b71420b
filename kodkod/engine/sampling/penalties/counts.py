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
        self._table = torch.zeros(batch_slots, vocab_size, dtype=torch.int32, device=device)
        self._two = torch.full((), 2, dtype=torch.int32, device=device)
        self._marks: dict[int, tuple[int, int]] = {}  # batch slot: (epoch, tokens counted)

    def update(self, sequences: list[Sequence]) -> None:
        width = self._table.shape[1]
        cells: list[int] = []
        for sequence in sequences:
            batch_slot = sequence.batch_slot
            assert batch_slot is not None
            epoch, counted = self._marks.get(batch_slot, (None, 0))
            if epoch != sequence.epoch:
                counted = len(sequence.request.prompt)
                row = np.zeros(width, dtype=np.int32)
                row[list(sequence.request.prompt)] = 1
                self._table[batch_slot] = upload(row, torch.int32, self._table.device)
            cells += [batch_slot * width + token for token in sequence.tokens[counted:]]
            self._marks[batch_slot] = (sequence.epoch, len(sequence.tokens))
        if cells:
            index = upload(cells, torch.int64, self._table.device)
            self._table.view(-1).index_add_(0, index, self._two.expand(len(cells)))

    def rows(self, batch_slots: Tensor) -> Tensor:
        """The counts, int32 [rows, vocab_size], of `batch_slots`, int64 [rows]."""
        return self._table.index_select(0, batch_slots)

"""Where the n-gram layer finds what it keeps of each sequence's latest tokens.

A *pool* has a row for each such token: `reach` rows for each slot of recurrent state, oldest first, and one for each
record of a drafted token. `ops.recurrent` has the rules for both. A step *gathers* a row for each of its own tokens,
which it then overwrites, and `reach` earlier ones for each sequence.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kodkod.kernels.ops.attention import PagedStep
from kodkod.kernels.ops.recurrent import DecodeRows, in_pieces

Rows = NDArray[np.int64]

_EMPTY, _DROPPED, _FIRST_SLOT = range(3)  # the pool's rows. The first is never written, and the second never read


class Routes(NamedTuple):
    gathered: Rows  # rows of the pool
    windows: Rows  # [T, reach + 1]: among the gathered rows, each token's predecessors, and last its own
    sources: Rows  # the gathered rows that the pool is to keep
    targets: Rows  # and where


@dataclass(frozen=True)
class History:
    reach: int
    slots: int
    records: int

    @property
    def rows(self) -> int:
        return self._first_record + self.records

    def by_slot(self, pool: Tensor) -> Tensor:
        return pool[_FIRST_SLOT : self._first_record].view(self.slots, -1)

    def sizes(self, tokens: int, step: PagedStep) -> tuple[int, int]:
        """Of `Routes.gathered`, and of its sources or targets."""
        ends = step.decodes + len(in_pieces(step).prefills)
        return tokens + (step.decodes + len(step.prefills)) * self.reach, ends * self.reach + step.decodes

    def facts(self, tokens: Tensor, step: PagedStep) -> Tensor:
        """The tokens, and then all that `routes` needs from the device, so that one copy fetches it."""
        rows, ends = DecodeRows.of(step), step.decodes + len(in_pieces(step).prefills)
        drafts = (each[: step.decodes] for each in (rows.depths, rows.firsts, rows.counts))
        return torch.cat([tokens, rows.sources[:ends], rows.targets[:ends], *drafts])

    def routes(self, tokens: int, facts: Rows, step: PagedStep) -> Routes:
        reach, decodes, within = self.reach, step.decodes, np.arange(self.reach)
        ends = np.cumsum([1] * decodes + [piece.count for piece in in_pieces(step).prefills]) - 1
        sources, targets = facts[tokens : tokens + 2 * len(ends)].reshape(2, -1)
        depths, firsts, counts = facts[tokens + 2 * len(ends) :].reshape(3, decodes)
        # A run or a prefill, with its first row and the place of its source.
        starts, row, place = [(at, at) for at in range(decodes) if not depths[at]], decodes, decodes
        for span in step.prefills:
            starts.append((row, place))
            row, place = row + span.count, place + 1 + len(span.stops)
        gathered, windows = np.full(self.sizes(tokens, step)[0], _EMPTY), np.empty((tokens, reach + 1), np.int64)
        for index, ((first, place), (end, _)) in enumerate(zip(starts, [*starts[1:], (tokens, 0)], strict=True)):
            earlier = self._rows_of(sources[place : place + 1], _EMPTY)
            if place < decodes:
                earlier = np.append(earlier, self._first_record + firsts[place] + np.arange(counts[place]))
            before = tokens + index * reach + within
            gathered[before] = earlier[-reach:]
            line = np.append(before, np.arange(first, end))
            windows[first:end] = line[np.arange(end - first)[:, None] + np.arange(reach + 1)]
        records = np.where(depths > 0, self._first_record + firsts + counts, _DROPPED)
        kept = np.append(windows[ends, 1:], np.arange(decodes)), np.append(self._rows_of(targets, _DROPPED), records)
        return Routes(gathered, windows, *kept)

    @property
    def _first_record(self) -> int:
        return _FIRST_SLOT + self.slots * self.reach

    def _rows_of(self, slots: Rows, otherwise: int) -> Rows:
        rows = _FIRST_SLOT + (slots[:, None] - 1) * self.reach + np.arange(self.reach)
        return np.where(slots[:, None] > 0, rows, otherwise).flatten()

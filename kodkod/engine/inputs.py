"""From a `Plan` to a `Batch`, through one flat int32 buffer that takes one copy a step and never moves.

The buffer starts with the tokens that the previous step sampled, which reach it without visiting the host. The host
writes the rest:

    carried | ids [T] | sources [T] | positions [T] | slots [T] | lengths [S] | logit rows [R] | tables [S, width]

`sources` says where in the buffer each token's id is: among `carried` or among `ids`.
"""

import itertools
from array import array
from dataclasses import dataclass

import torch
from torch import Tensor

from kodkod.engine.batch import Batch
from kodkod.engine.schedule.pages import DUMMY_PAGE, pages_for
from kodkod.engine.schedule.plan import Plan
from kodkod.engine.types import MAX_SCORED_ROWS, PAGE_SIZE
from kodkod.kernels.paged import PagedStep, Prefill


@dataclass(frozen=True)
class Shape:
    """All that the host knows of a step while it runs. Steps of one shape can share a graph."""

    decodes: int
    prefills: tuple[Prefill, ...]
    logit_rows: int

    @classmethod
    def of(cls, plan: Plan) -> "Shape":
        prefills = tuple(Prefill(span.end - span.start, span.end) for span in plan.spans[plan.decodes :])
        return cls(plan.decodes, prefills, sum(span.samples + len(span.scored) for span in plan.spans))

    @classmethod
    def bucket(cls, size: int) -> "Shape":
        return cls(size, (), size)


def _aligned(count: int) -> int:
    """Triton compiles a kernel again when a pointer or a stride stops being a multiple of 16."""
    return -(-count // 16) * 16


class Layout:
    """Where each field lies in the buffer."""

    def __init__(self, seats: int, chunk_size: int, max_seq_len: int) -> None:
        self.carried = _aligned(seats)
        self._width = _aligned(pages_for(max_seq_len))
        self.size = self._fields(chunk_size, seats, seats + MAX_SCORED_ROWS)[-1].stop

    def stage(self, plan: Plan, shape: Shape, *, pinned: bool) -> Tensor:
        """The buffer's contents after `carried`, on the host. Decodes in `shape` beyond the plan's are padding."""
        fields = self._fields_of(shape)
        ids, sources, positions, slots, lengths, sampled, scored = (list[int]() for _ in range(7))
        staged = torch.zeros(fields[-1].stop, dtype=torch.int32, pin_memory=pinned)
        memory = staged.numpy().data
        table = fields[-1].start
        for span in plan.spans:
            row, pages = len(ids), span.pages
            if span.carried_row is None:
                ids += span.tokens
                sources += range(fields[0].start + row, fields[0].start + len(ids))
            else:
                ids.append(0)
                sources.append(span.carried_row)
            for at in range(span.start, span.end):
                positions.append(at)
                slots.append(pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE)
            lengths.append(span.end)
            if span.samples:
                sampled.append(len(ids) - 1)
            if span.scored:
                scored += range(row + span.scored.start - span.start, row + span.scored.stop - span.start)
            memory[table : table + len(pages)] = pages
            table += self._width
        # A padding row is token 0 at position 0 of the dummy page, so most of it is the zeros already there.
        assert DUMMY_PAGE == 0
        padding = shape.decodes - plan.decodes
        sources += range(fields[0].start + len(ids), fields[0].start + len(ids) + padding)
        lengths += [1] * padding
        for field, values in zip(fields, (ids, sources, positions, slots, lengths, sampled + scored), strict=False):
            memory[field.start : field.start + len(values)] = array("i", values)
        return staged[self.carried :]

    def batch(self, buffer: Tensor, shape: Shape) -> Batch:
        """The step in `buffer`, int32 [size]."""
        _, sources, positions, slots, lengths, logit_rows, tables = (buffer[field] for field in self._fields_of(shape))
        paged = PagedStep(positions, slots, tables.view(-1, self._width), lengths, shape.decodes, shape.prefills)
        return Batch(buffer.index_select(0, sources), paged, logit_rows)

    def _fields_of(self, shape: Shape) -> list[slice]:
        tokens = shape.decodes + sum(prefill.count for prefill in shape.prefills)
        return self._fields(tokens, shape.decodes + len(shape.prefills), shape.logit_rows)

    def _fields(self, tokens: int, sequences: int, logit_rows: int) -> list[slice]:
        sizes = (tokens, tokens, tokens, tokens, sequences, logit_rows, sequences * self._width)
        starts = itertools.accumulate(map(_aligned, sizes), initial=self.carried)
        return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]

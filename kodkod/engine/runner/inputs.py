"""From a `StepPlan` to a `Batch`, through one flat int32 buffer that takes one copy a step and never moves.

The buffer starts with the tokens that the previous step sampled, which reach it without visiting the host. The host
writes the rest:

    carried | ids [T] | sources [T] | positions [T] | lengths [S] | depths | logit rows [R] | slots [T] | tables

`sources` says where in the buffer each token's id is: among `carried` or among `ids`. Each position of a draft counts
among the S sequences. Recurrent layers add slots and records for each of those, and window layers their own slots and
tables. A graph with prefills adds their bounds.
"""

import itertools
from array import array
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kodkod.engine.batch import Batch, StepShape
from kodkod.engine.devices.copies import copy_into
from kodkod.engine.schedule.pages import DUMMY_PAGE
from kodkod.engine.schedule.plan import SNAPSHOT_SPACING, Span, StepPlan
from kodkod.kernels.ops.attention import PagedStep
from kodkod.protocol.types import MAX_SCORED_ROWS, PAGE_SIZE, Pools, pages_for
from kodkod.system.units import round_up

_aligned = partial(round_up, unit=16)
"""Triton compiles a kernel again when a pointer or a stride stops being a multiple of 16."""


class _Fields(NamedTuple):
    ids: slice
    sources: slice
    positions: slice
    lengths: slice
    depths: slice
    logit_rows: slice
    state_sources: slice
    state_targets: slice
    record_firsts: slice
    record_counts: slice
    bounds: slice
    slots: slice
    window_slots: slice
    tables: slice
    window_tables: slice


class InputLayout:
    """Where each field lies in the buffer. `batch_slots` counts the rows of drafts too."""

    def __init__(self, batch_slots: int, chunk_size: int, max_seq_len: int, pools: Pools | None = None) -> None:
        self.carried, self._pools = _aligned(batch_slots), pools or Pools()
        self._width = _aligned(pages_for(max_seq_len))
        stops = 2 * (chunk_size // SNAPSHOT_SPACING + 1)  # no short span has any
        self.size = self._fields(chunk_size + batch_slots, batch_slots, batch_slots + MAX_SCORED_ROWS, stops)[-1].stop

    def stage(self, plan: StepPlan, shape: StepShape, *, pinned: bool) -> Tensor:
        """The buffer's contents after `carried`, on the host. Whatever `shape` has beyond the plan is padding."""
        fields = self._fields_of(shape)
        ids, sources, positions, lengths, depths, sampled, scored = (list[int]() for _ in range(7))
        reads, writes, firsts, counts = (list[int]() for _ in range(4))
        staged = torch.zeros(fields[-1].stop, dtype=torch.int32, pin_memory=pinned)
        memory = staged.numpy().data

        def pad(tokens: int, sequences: int) -> None:
            """A padding row is token 0 at position 0 of the dummy page, whose slot and table are the zeros there."""
            assert DUMMY_PAGE == 0
            sources.extend(range(fields.ids.start + len(ids), fields.ids.start + tokens))
            for values in (ids, positions):
                values.extend([0] * (tokens - len(values)))
            for values in (reads, writes) if self._pools.states else ():
                values.extend([0] * (sequences - len(values)))
            lengths.extend([1] * (sequences - len(lengths)))

        for index, span in enumerate(plan.spans):
            if index == plan.decodes:
                pad(shape.decodes, shape.decodes)
            row = len(ids)
            if span.carried_row is None:
                ids += span.tokens
                sources += range(fields.ids.start + row, fields.ids.start + len(ids))
            else:
                ids.append(0)
                sources.append(span.carried_row)
            self._write_pages(memory, span, span.pages, fields.slots.start + row, fields.tables, len(lengths))
            if span.window_pages is not None:
                first = fields.window_slots.start + row
                self._write_pages(memory, span, span.window_pages, first, fields.window_tables, len(lengths))
            positions += range(span.start, span.end)
            lengths += range(span.end - span.drafted, span.end + 1)
            depths += range(span.drafted + 1) if index < plan.decodes else ()
            sampled += range(len(ids) - span.sampled_rows, len(ids))
            if span.scored:
                scored += range(row + span.scored.start - span.start, row + span.scored.stop - span.start)
            writes += span.states[1:]
            if index >= plan.decodes:
                assert not span.state_extras.applied and not (shape.prompts and span.state_extras.stops)
                reads += span.states[:-1]
            elif span.states:
                applied, recorded, _ = span.state_extras
                reads += span.states[:1] + span.states[1:2] * span.drafted
                firsts += (applied.start, *[recorded.start] * span.drafted)
                counts += (len(applied), *range(span.drafted))
        pad(shape.tokens, shape.sequences)
        states = reads, writes, firsts, counts
        written = ids, sources, positions, lengths, depths, sampled + scored, *states, _bounds(plan, shape)
        for place, values in zip(fields, written, strict=False):
            memory[place.start : place.start + len(values)] = array("i", values)
        return staged[self.carried :]

    def batch(self, buffer: Tensor, shape: StepShape) -> Batch:
        """The `Batch` of the step in `buffer`, int32 [size]."""
        fields = self._fields_of(shape)
        states = (buffer[fields.state_sources], buffer[fields.state_targets]) if self._pools.states else None
        records = (buffer[fields.record_firsts], buffer[fields.record_counts]) if self._pools.states else None
        positions, lengths = buffer[fields.positions], buffer[fields.lengths]
        bounds, depths = buffer[fields.bounds] if shape.prompts else None, buffer[fields.depths][: shape.decodes]

        def paged(slots: slice, tables: slice) -> PagedStep:
            rows = buffer[tables].view(-1, self._width)
            own = positions, buffer[slots], rows, lengths
            return PagedStep(*own, shape.decodes, shape.prefills, states, bounds, depths, records)

        windowed = paged(fields.window_slots, fields.window_tables) if self._pools.window else None
        tokens = buffer.index_select(0, buffer[fields.sources])
        return Batch(tokens, paged(fields.slots, fields.tables), buffer[fields.logit_rows], windowed)

    def _write_pages(
        self, memory: memoryview, span: Span, pages: "array[int]", first: int, tables: slice, sequence: int
    ) -> None:
        """Write the span's slots from `first` on, and its table in the row `sequence` and in those of its draft."""
        slots = [pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in range(span.start, span.end)]
        memory[first : first + len(slots)] = array("i", slots)
        for row in range(sequence, sequence + span.drafted + 1):
            start = tables.start + row * self._width
            memory[start : start + len(pages)] = pages

    def _fields_of(self, shape: StepShape) -> _Fields:
        bounds = shape.prompts and shape.prompts + 1
        return self._fields(shape.tokens, shape.sequences, shape.logit_rows, shape.stops, bounds)

    def _fields(self, tokens: int, sequences: int, logit_rows: int, stops: int, bounds: int = 0) -> _Fields:
        states, tables = sequences + stops if self._pools.states else 0, sequences * self._width
        sizes = tokens, tokens, tokens, sequences, sequences, logit_rows, states, states, states, states, bounds
        paging = (tokens, tokens, tables, tables) if self._pools.window else (tokens, 0, tables, 0)
        starts = itertools.accumulate(map(_aligned, sizes + paging), initial=self.carried)
        return _Fields(*(slice(start, start + size) for start, size in zip(starts, sizes + paging, strict=False)))


def _bounds(plan: StepPlan, shape: StepShape) -> list[int]:
    if not shape.prompts:
        return []
    counts = [span.end - span.start for span in plan.spans[plan.decodes :]]
    return list(itertools.accumulate(counts + [0] * (shape.prompts - len(counts)), initial=shape.decodes))


class StepInputs:
    """The buffer of each device that a model is on."""

    def __init__(self, layout: InputLayout, devices: Iterable[torch.device]) -> None:
        self._layout = layout
        self.buffers = {device: torch.zeros(layout.size, dtype=torch.int32, device=device) for device in devices}
        self.on_gpu = any(device.type == "cuda" for device in self.buffers)

    def stage(self, plan: StepPlan, shape: StepShape) -> Tensor:
        return self._layout.stage(plan, shape, pinned=self.on_gpu)

    def upload(self, staged: Tensor) -> None:
        start = self._layout.carried
        for buffer in self.buffers.values():
            copy_into(buffer[start : start + len(staged)], staged)

    def batch(self, device: torch.device, shape: StepShape) -> Batch:
        return self._layout.batch(self.buffers[device], shape)

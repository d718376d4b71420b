"""Runs a `StepPlan` through a model's segments: by graph replay where a bucket fits, and eagerly otherwise."""

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kodkod.engine.batch import Batch, StepShape
from kodkod.engine.devices.copies import copy_into, moved
from kodkod.engine.devices.oom import is_out_of_memory
from kodkod.engine.layers.model import Segment, Transformer
from kodkod.engine.runner.graphs import Recorder, recorder_for
from kodkod.engine.runner.inputs import InputLayout
from kodkod.engine.runner.rehearsal import largest_step
from kodkod.engine.schedule.plan import StepPlan, bucket_sizes
from kodkod.engine.sharding.ranks import RankGroup
from kodkod.kernels.choice.chooser import Chooser
from kodkod.kernels.ops.capture import CaptureError
from kodkod.kernels.ops.graph_break import Work

if TYPE_CHECKING:
    from kodkod.engine.runner.cpu_graphs import CpuGraphs

logger = logging.getLogger(__name__)


def _close(got: Tensor, expected: Tensor) -> bool:
    return bool((got - expected).norm() <= 0.02 * expected.norm())  # NaN fails too


def triton_chooser(segment: Segment) -> Chooser | None:
    """The chooser of a segment's card, or None unless it runs Triton's kernels on a GPU."""
    if segment.device.type != "cuda":
        return None
    norms = [block.mlp_norm for block in segment.blocks[:1]] + ([] if segment.head is None else [segment.head.norm])
    return norms[0].kernels.chooser if norms and norms[0].kernels.costs.fused else None


class _Graphs:
    """A segment's graphs. All buckets share one input and one output tensor."""

    def __init__(
        self, segment: Segment, recorder: Recorder, rank_group: RankGroup, hidden: Tensor | None, result: Tensor
    ) -> None:
        """`hidden` and `result` are the segment's input and output for the largest bucket."""
        self._segment = segment
        self._recorder, self._rank_group = recorder, rank_group
        self._hidden = None if hidden is None else torch.zeros_like(hidden, device=segment.device)
        self.result = torch.zeros_like(result)
        self._replays: dict[int, Work] = {}

    def capture(self, size: int, hidden: Tensor | None, batch: Callable[[], Batch], expected: Tensor) -> None:
        """Capture one bucket, and check that replaying it on `hidden` gives what the eager run did."""

        def work() -> None:
            given = None if self._hidden is None else self._hidden[:size]
            self.result[:size].copy_(self._segment(given, batch()))

        fault = None
        try:
            self._replays[size] = self._recorder.capture(work)
        except CaptureError as error:
            fault = str(error)
        self._agree(fault)
        self.result.zero_()
        with self._rank_group.in_step(timed=True):
            close = _close(self.replay(size, hidden), expected)
        self._agree(None if close else f"replaying a batch of {size} does not give the eager result")

    def _agree(self, fault: str | None) -> None:
        """Raise on every rank if any has a fault, so that none goes on to collectives that another has given up."""
        if (objection := self._rank_group.vote(fault)) is not None:
            raise CaptureError(objection)

    def replay(self, size: int, hidden: Tensor | None) -> Tensor:
        if self._hidden is not None and hidden is not None:
            copy_into(self._hidden[:size], hidden)
        self._replays[size]()
        return self.result[:size]


class Runner:
    """Launches steps without waiting for them. `graphs=None` captures on GPUs, and binds the CPU kernels' steps."""

    def __init__(self, model: Transformer, batch_slots: int, chunk_size: int, graphs: bool | None) -> None:
        self._segments, self._rank_group = model.segments, model.rank_group
        self._largest_step = partial(largest_step, model.info, batch_slots, chunk_size)
        self._tables = [each.tables for each in self._segments if each.tables] if model.info.short_length else []
        self._layout = InputLayout(batch_slots, chunk_size, model.info.max_seq_len, model.info.pools)
        self._buffers = {
            segment.device: torch.zeros(self._layout.size, dtype=torch.int32, device=segment.device)
            for segment in self._segments
        }
        self._pinned = any(device.type == "cuda" for device in self._buffers)
        self._graphs: dict[int, _Graphs] = {}  # by segment
        self._buckets: list[int] = []
        self._cpu_graphs: dict[int, CpuGraphs] = {}
        for index, segment in enumerate(self._segments):
            if segment.on_cpu_backend and graphs is not False:
                from kodkod.engine.runner import cpu_graphs  # only now, as it imports numba

                self._cpu_graphs[index] = cpu_graphs.CpuGraphs(segment, batch_slots)
        wanted = [
            index
            for index, segment in enumerate(self._segments)
            if segment.capturable and (segment.device.type == "cuda" if graphs is None else graphs)
        ]
        with self._rank_group.in_step():
            self._rank_group.prepare(batch_slots, chunk_size, graphs)
            if self._rank_group.vote(None if wanted else "") is None:
                self._try_capture(wanted, bucket_sizes(batch_slots))

    @property
    def replayed_logits(self) -> Tensor | None:
        """Where every replay leaves its logits, float32 [batch_slots, vocab_size], if the head is in a graph."""
        graphs = self._graphs.get(len(self._segments) - 1)
        return None if graphs is None else graphs.result

    def forward(self, plan: StepPlan) -> Tensor:
        """Launch a step. Its logits, float32 [R, vocab_size], are valid until the next call."""
        shape = StepShape.of(plan)
        rows = shape.logit_rows
        size = None
        if not shape.prefills:
            size = next((size for size in self._buckets if size >= shape.decodes), None)
        if size is not None:
            shape = StepShape.bucket(size, shape.short)
        staged = self._layout.stage(plan, shape, pinned=self._pinned)
        self._rank_group.step(shape, size is not None, staged)
        return self.run(shape, size is not None, staged)[:rows]

    def run(self, shape: StepShape, replayed: bool, staged: Tensor) -> Tensor:
        """Launch a step that `InputLayout.stage` has written, here or on rank 0. A `replayed` one fills a bucket."""
        self._upload(staged)
        for tables in self._tables:
            tables.select(short=shape.short)
        hidden = None
        for index, segment in enumerate(self._segments):
            if replayed and index in self._graphs:
                hidden = self._graphs[index].replay(shape.decodes, hidden)
            elif index in self._cpu_graphs and shape == StepShape.bucket(shape.decodes):
                batch = partial(self._layout.batch, self._buffers[segment.device], shape)
                hidden = self._cpu_graphs[index].run(shape.decodes, hidden, batch)
            else:
                hidden = self._run_eagerly(segment, hidden, shape)
        assert hidden is not None
        return hidden

    def rehearse(self) -> None:
        """Run the largest step, if any segment is on a GPU. Its memory stays in torch's cache, for the real ones."""
        if not self._pinned:
            return
        with self._rank_group.in_step():
            self._rank_group.rehearse()
            hidden = None
            for segment in self._segments:
                # A CPU would take minutes over a long context. It takes part for the GPU memory that it borrows.
                plan = self._largest_step(short=segment.device.type == "cpu")
                self._upload(self._layout.stage(plan, shape := StepShape.of(plan), pinned=True))
                hidden = self._run_eagerly(segment.abridged(), hidden, shape)
            self.synchronize()

    def carry(self, tokens: Tensor) -> None:
        """Keep a step's sampled tokens, int32 [n], where the next step's `carried_row`s look for them."""
        copy_into(self._buffers[self._segments[0].device][: len(tokens)], tokens)

    def synchronize(self) -> None:
        """Wait for every GPU. Raises if an earlier fault has left one unusable."""
        for device in self._buffers:
            if device.type == "cuda":
                torch.cuda.synchronize(device)

    def _upload(self, staged: Tensor) -> None:
        start = self._layout.carried
        for buffer in self._buffers.values():
            copy_into(buffer[start : start + len(staged)], staged)

    def _run_eagerly(self, segment: Segment, hidden: Tensor | None, shape: StepShape) -> Tensor:
        if hidden is not None:
            hidden = moved(hidden, segment.device)
        return segment(hidden, self._layout.batch(self._buffers[segment.device], shape))

    def _try_capture(self, wanted: list[int], buckets: list[int]) -> None:
        try:
            self._graphs, self._buckets = self._capture(wanted, buckets), buckets
        except Exception as error:
            if self._rank_group.shared and not isinstance(error, CaptureError):  # the other ranks know nothing of it
                raise
            if is_out_of_memory(error):  # so would a step be
                raise
            logger.warning("Decoding will be slower, since its graphs could not be captured: %s", error)
            self.synchronize()

    def _capture(self, wanted: list[int], buckets: list[int]) -> dict[int, _Graphs]:
        """Capture the `wanted` segments on steps that are all padding, so that only the dummy page is written."""
        recorders = {device: recorder_for(device) for device in self._buffers}
        graphs: dict[int, _Graphs] = {}
        for size in reversed(buckets):  # largest first: the smaller ones then fit in the memory that it took
            shape = StepShape.bucket(size)
            self._upload(self._layout.stage(StepPlan([], 0), shape, pinned=self._pinned))
            hidden = None
            for index, segment in enumerate(self._segments[: wanted[-1] + 1]):
                result = self._run_eagerly(segment, hidden, shape)
                if index in wanted:
                    if index not in graphs:
                        graphs[index] = _Graphs(segment, recorders[segment.device], self._rank_group, hidden, result)
                    batch = partial(self._layout.batch, self._buffers[segment.device], shape)
                    graphs[index].capture(size, hidden, batch, result)
                hidden = result
        return graphs

"""Runs a `StepPlan` through a model's segments: by graph replay where a bucket fits, and eagerly otherwise."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kodkod.engine.batch import Batch, StepShape
from kodkod.engine.devices.copies import copy_into, moved
from kodkod.engine.devices.oom import is_out_of_memory, release_memory
from kodkod.engine.layers.model import Segment, Transformer
from kodkod.engine.runner.graphs import Recorder, matches_eager, recorder_for
from kodkod.engine.runner.inputs import InputLayout, StepInputs
from kodkod.engine.runner.prefill_buckets import PrefillBucket, prefill_buckets, shape_for, trial_step
from kodkod.engine.runner.prefill_contest import PrefillContest
from kodkod.engine.runner.rehearsal import largest_step
from kodkod.engine.runner.trail import TrailWriter
from kodkod.engine.schedule.plan import StepPlan, bucket_sizes
from kodkod.engine.sharding.ranks import RankGroup
from kodkod.kernels.ops.recording.capture import CaptureError
from kodkod.kernels.ops.recording.graph_break import Work
from kodkod.system.units import MB

if TYPE_CHECKING:
    from kodkod.engine.runner.cpu_graphs import CpuGraphs

logger = logging.getLogger(__name__)

_KEPT_FREE = 256 * MB
"""Of a card, after prefill graphs and the largest step: for the sampler, and for scoring. A small card keeps 1/32."""


class _Graphs:
    """A segment's graphs. All buckets share one input and one output tensor."""

    def __init__(
        self, segment: Segment, recorder: Recorder, rank_group: RankGroup, hidden: Tensor | None, result: Tensor
    ) -> None:
        """`hidden` is like the segment's input for the largest bucket, and `result` takes the output of each."""
        self._segment = segment
        self._recorder, self._rank_group = recorder, rank_group
        self._hidden = None if hidden is None else torch.zeros_like(hidden, device=segment.device)
        self.result = result
        self._replays: dict[StepShape, tuple[Work, Tensor]] = {}

    def capture(self, shape: StepShape, hidden: Tensor | None, batch: Callable[[], Batch], expected: Tensor) -> None:
        """Capture one bucket, and check that replaying it on `hidden` gives what the eager run did."""
        given, result = None if self._hidden is None else self._hidden[: shape.tokens], self.result[: len(expected)]

        def work() -> None:
            result.copy_(self._segment(given, batch()))

        fault = None
        self._load(hidden)
        try:
            self._replays[shape] = self._recorder.capture(work), result
        except CaptureError as error:
            fault = str(error)
        self._agree(fault)
        self.result.zero_()
        with self._rank_group.in_step(timed=True):
            close = matches_eager(self.replay(shape, hidden), expected)
        self._agree(None if close else f"replaying a batch of {shape.tokens} does not give the eager result")

    def _agree(self, fault: str | None) -> None:
        """Raise on every rank if any has a fault, so that none goes on to collectives that another has given up."""
        if (objection := self._rank_group.vote(fault)) is not None:
            raise CaptureError(objection)

    def replay(self, shape: StepShape, hidden: Tensor | None) -> Tensor:
        self._load(hidden)
        replay, result = self._replays[shape]
        replay()
        return result

    def _load(self, hidden: Tensor | None) -> None:
        if self._hidden is not None and hidden is not None:
            copy_into(self._hidden[: len(hidden)], hidden)


class Runner:
    """Launches steps without waiting for them. `graphs=None` captures on GPUs, and binds the CPU kernels' steps."""

    def __init__(
        self,
        model: Transformer,
        batch_slots: int,
        chunk_size: int,
        graphs: bool | None,
        spare_bytes: Callable[[str], int] | None = None,
        mtp_slots: int = 0,
    ) -> None:
        """With `spare_bytes`, which tells what a card has left, `rehearse` may add graphs for steps with prefills.
        With `mtp_slots`, the scheduler's batch slots, each step also keeps the cache of any MTP head."""
        self._segments, self._rank_group, self._info = model.segments, model.rank_group, model.info
        self.trail_writer: TrailWriter | None = None
        if (mtp := model.segments[-1].mtp) is not None:
            self.trail_writer = (
                TrailWriter(mtp, mtp_slots, chunk_size + batch_slots, batch_slots) if mtp_slots else None
            )
            mtp = None if self.trail_writer is None else replace(mtp, trail=self.trail_writer.trail)
            self._segments = (*model.segments[:-1], replace(model.segments[-1], mtp=mtp))
        first, *later = self._segments
        self._token_readers = {first.device, *(segment.device for segment in later if segment.reads_tokens)}
        self._spare_bytes, self._offered = spare_bytes, prefill_buckets(model.info, batch_slots, chunk_size)
        self._largest_step = partial(largest_step, model.info, batch_slots, chunk_size)
        self._tables = [each.tables for each in self._segments if each.tables] if model.info.short_length else []
        layout = InputLayout(batch_slots, chunk_size, model.info.max_seq_len, model.info.pools)
        self._inputs = StepInputs(layout, dict.fromkeys(segment.device for segment in self._segments))
        self._graphs: dict[int, _Graphs] = {}  # by segment
        self._buckets: list[int] = []
        self._prefill_graphs: dict[int, _Graphs] = {}  # of every segment, or of none
        self._prefill_buckets: list[PrefillBucket] = []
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
            if self._all_agree(bool(wanted)):
                sizes = bucket_sizes(batch_slots)
                with self._doing_without("Decoding"):
                    self._graphs, self._buckets = self._capture_decodes(wanted, sizes), sizes

    @property
    def replayed_logits(self) -> Tensor | None:
        """Where every replay leaves its logits, float32 [batch_slots, vocab_size], if the head is in a graph."""
        graphs = self._graphs.get(len(self._segments) - 1)
        return None if graphs is None else graphs.result

    def forward(self, plan: StepPlan) -> Tensor:
        """Launch a step. Its logits, float32 [R, vocab_size], are valid until the next call."""
        own = StepShape.of(plan)
        if own.prefills:
            bucket = shape_for(own, self._prefill_buckets)
        else:
            bucket = next((StepShape.bucket(size, own.short) for size in self._buckets if size >= own.decodes), None)
        shape = bucket or own
        staged = self._stage(plan, shape)
        self._rank_group.step(shape, bucket is not None, staged)
        return self.run(shape, bucket is not None, staged)[: own.logit_rows]

    def run(self, shape: StepShape, replayed: bool, staged: Tensor) -> Tensor:
        """Launch a step that `InputLayout.stage` has written, here or on rank 0. A `replayed` one fills a bucket."""
        self._inputs.upload(staged)
        for tables in self._tables:
            tables.select(short=shape.short)
        hidden, graphs = None, self._prefill_graphs if shape.prompts else self._graphs
        for index, segment in enumerate(self._segments):
            if replayed and index in graphs:
                hidden = graphs[index].replay(shape, hidden)
            elif index in self._cpu_graphs and shape == StepShape.bucket(shape.decodes):
                batch = partial(self._inputs.batch, segment.device, shape)
                hidden = self._cpu_graphs[index].run(shape.decodes, hidden, batch)
            else:
                hidden = self._run_eagerly(segment, hidden, shape)
        assert hidden is not None
        return hidden

    def rehearse(self) -> None:
        """Run the largest step, if any segment is on a GPU. Its memory stays in torch's cache, for the real ones.

        Graphs for prefills are not planned for. They are captured here, if they fit in what that step leaves.
        """
        if not self._inputs.on_gpu:
            return
        with self._rank_group.in_step():
            self._rank_group.rehearse()
            self._run_largest()
            if self._add_prefill_graphs():
                self._run_largest()

    def carry(self, tokens: Tensor) -> None:
        """Keep a step's sampled tokens, int32 [n], where the next step's `carried_row`s look for them."""
        for device in self._token_readers:
            copy_into(self._inputs.buffers[device][: len(tokens)], tokens)

    def synchronize(self) -> None:
        """Wait for every GPU. Raises if an earlier fault has left one unusable."""
        for device in self._inputs.buffers:
            if device.type == "cuda":
                torch.cuda.synchronize(device)

    def _stage(self, plan: StepPlan, shape: StepShape) -> Tensor:
        if self.trail_writer is not None:
            self.trail_writer.upload(plan, shape)
        return self._inputs.stage(plan, shape)

    def _run_eagerly(self, segment: Segment, hidden: Tensor | None, shape: StepShape) -> Tensor:
        if hidden is not None:
            hidden = moved(hidden, segment.device)
        return segment(hidden, self._inputs.batch(segment.device, shape))

    def _run_largest(self) -> None:
        hidden = None
        for segment in self._segments:
            # A CPU would take minutes over a long context. It takes part for the GPU memory that it borrows.
            plan = self._largest_step(short=segment.device.type == "cpu")
            self._inputs.upload(self._stage(plan, shape := StepShape.of(plan)))
            hidden = self._run_eagerly(segment.abridged(), hidden, shape)
        self.synchronize()

    def _all_agree(self, own: bool) -> bool:
        return self._rank_group.vote(None if own else "") is None

    def _add_prefill_graphs(self) -> bool:
        """Capture the buckets that win on every card. Returns whether any rank has emptied torch's memory cache."""
        offered, self._offered = self._offered, []
        contests = [PrefillContest(each, self._info, self._inputs) for each in self._segments]
        whole = bool(offered) and len(self._graphs) == len(self._segments)
        rooms = self._rooms() if whole and all(contest.is_possible for contest in contests) else {}
        if not self._all_agree(min(rooms.values(), default=0) > 0):
            return False
        narrowed = offered
        for contest in contests:
            narrowed = list(filter(None, map(contest.narrowed, narrowed)))
        own = {bucket.shape: bucket for bucket in narrowed}
        if buckets := [own[each.shape] for each in offered if self._all_agree(each.shape in own)]:
            with self._doing_without("Short prompts", optional=True):
                self._prefill_graphs, self._prefill_buckets = self._capture_prefills(buckets, rooms), buckets
            release_memory()
        return not self._all_agree(not buckets and not any(contest.has_captured for contest in contests))

    def _rooms(self) -> dict[torch.device, int]:
        """The bytes that graphs for prefills may take on each card."""
        if (spare := self._spare_bytes) is None:
            return {}
        cards = self._inputs.buffers
        return {each: spare(str(each)) - min(_KEPT_FREE, torch.cuda.mem_get_info(each)[1] // 32) for each in cards}

    @contextlib.contextmanager
    def _doing_without(self, subject: str, *, optional: bool = False) -> Iterator[None]:
        """Warn if the captures in the body fail. Unless they are `optional`, the plan has memory for them."""
        try:
            yield
        except Exception as error:
            if self._rank_group.shared and not isinstance(error, CaptureError):  # the other ranks know nothing of it
                raise
            if is_out_of_memory(error) and not optional:  # so would a step be
                raise
            logger.warning("%s will be slower, since the graphs could not be captured: %s", subject, error)
            self.synchronize()

    def _capture_decodes(self, wanted: list[int], sizes: list[int]) -> dict[int, _Graphs]:
        """Capture the `wanted` segments on steps that are all padding, so that only the dummy page is written."""
        recorders = {device: recorder_for(device) for device in self._inputs.buffers}
        graphs: dict[int, _Graphs] = {}
        for size in reversed(sizes):  # largest first: the smaller ones then fit in the memory that it took
            self._capture(graphs, recorders, wanted, StepPlan([], 0), StepShape.bucket(size))
        return graphs

    def _capture_prefills(self, buckets: list[PrefillBucket], rooms: dict[torch.device, int]) -> dict[int, _Graphs]:
        release_memory()
        floors = {card: torch.cuda.mem_get_info(card)[0] - room for card, room in rooms.items()}
        recorders = {card: recorder_for(card) for card in rooms}
        graphs: dict[int, _Graphs] = {}
        for bucket in sorted(buckets, key=lambda bucket: (bucket.shape.tokens, bucket.shape.decodes), reverse=True):
            self._capture(graphs, recorders, range(len(self._segments)), trial_step(self._info, bucket), bucket.shape)
            torch.cuda.empty_cache()
            full = [str(card) for card, floor in floors.items() if torch.cuda.mem_get_info(card)[0] < floor]
            fault = f"{full[0]} has no room for them. A smaller cache_size would make some" if full else None
            if (objection := self._rank_group.vote(fault)) is not None:
                raise CaptureError(objection)
        return graphs

    def _capture(
        self,
        graphs: dict[int, _Graphs],
        recorders: dict[torch.device, Recorder],
        wanted: Sequence[int],
        plan: StepPlan,
        shape: StepShape,
    ) -> None:
        """Add a bucket to the `graphs` of the `wanted` segments. The first must have the most tokens."""
        self._inputs.upload(self._stage(plan, shape))
        hidden = None
        for index, segment in enumerate(self._segments[: wanted[-1] + 1]):
            result = self._run_eagerly(segment, hidden, shape)
            if index in wanted:
                if index not in graphs:
                    logits = self.replayed_logits if index == len(self._segments) - 1 else None
                    out = torch.zeros_like(result) if logits is None else logits
                    graphs[index] = _Graphs(segment, recorders[segment.device], self._rank_group, hidden, out)
                graphs[index].capture(shape, hidden, partial(self._inputs.batch, segment.device, shape), result)
            hidden = result

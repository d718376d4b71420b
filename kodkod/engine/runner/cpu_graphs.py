"""Decode steps on the CPU kernels, bound once and then run again with no Python of the model."""

from collections.abc import Callable

import torch
from torch import Tensor

from kodkod.engine.batch import Batch
from kodkod.engine.layers.model import Segment
from kodkod.engine.runner.graphs import Tape
from kodkod.kernels.cpu.jit.recording import Recording
from kodkod.kernels.ops.costs import STREAMED_ROWS
from kodkod.kernels.ops.recording.graph_break import Work, diverted

_KEPT_BYTES = 4 << 20


class CpuGraphs:
    """Records a segment's decode step for each batch size, and replays it. None is padded: on a CPU every row costs.

    The kernels' stages become one program, but for any torch operations between them, such as an adapter's. Those keep
    their tensors alive. A step with much of that is large enough to hide Python's share, and stays eager.
    """

    def __init__(self, segment: Segment, batch_slots: int) -> None:
        self._segment, self._batch_slots, self._recording = segment, batch_slots, Recording()
        self._hidden: Tensor | None = None
        self._result: Tensor | None = None
        self._steps: dict[int, Work | None] = {}

    def run(self, size: int, hidden: Tensor | None, batch: Callable[[], Batch]) -> Tensor:
        """Run a step of `size` decodes. The result is valid until the next call."""
        if hidden is not None:
            self._hidden = self._buffer(self._hidden, hidden)
            hidden = self._hidden[:size].copy_(hidden)
        if size not in self._steps and size < STREAMED_ROWS:
            self._steps[size] = self._record(size, hidden, batch)
        elif (step := self._steps.get(size)) is None:
            return self._segment(hidden, batch())
        else:
            step()
        assert self._result is not None
        return self._result[:size]

    def _record(self, size: int, hidden: Tensor | None, batch: Callable[[], Batch]) -> Work | None:
        tape = Tape(self._recording.cut, _KEPT_BYTES)
        with self._recording.active(), tape, diverted(tape.add):
            result = self._segment(hidden, batch())
        self._result = self._buffer(self._result, result)
        target = self._result[:size].copy_(result)
        if tape.overflowed:
            return None
        replay, source = _replay_of(tape, self._recording), self._recording.borrowed(result)

        def step() -> None:
            replay()
            target.copy_(source)

        return step

    def _buffer(self, kept: Tensor | None, like: Tensor) -> Tensor:
        return torch.empty(self._batch_slots, like.shape[1]) if kept is None else kept


class CpuBinder:
    """Records other work in the same way. It takes nothing and returns nothing, and its tensors outlive it."""

    def __init__(self) -> None:
        self._recording = Recording()

    def __call__(self, work: Work) -> Work:
        """Runs `work` once, and returns a function that runs it again."""
        tape = Tape(self._recording.cut, _KEPT_BYTES)
        with self._recording.active(), tape:
            work()
        return work if tape.overflowed else _replay_of(tape, self._recording)


def _replay_of(tape: Tape, recording: Recording) -> Work:
    """Repeats the tape, and then the kernels that were recorded after its last operation."""
    programs = recording.cut()

    def replay() -> None:
        tape.replay()
        for program in programs:
            program()

    return replay

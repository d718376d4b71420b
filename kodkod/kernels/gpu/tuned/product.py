"""What the tuned products of every format share on the host: their spans, and their overlap with the launch before."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from kodkod.kernels.choice.chooser import STANDARD
from kodkod.kernels.choice.overlap import DEPENDENT_LAUNCH, PREFETCH
from kodkod.kernels.gpu.fusion.epilogue import Epilogue, run_epilogue
from kodkod.kernels.gpu.fusion.first_reads import PROGRAM_LINES, FirstReads
from kodkod.kernels.gpu.fusion.input_transform import Form, InputTransform, input_table, plain_input_buffer
from kodkod.kernels.gpu.fusion.operands import Accumulator, InputBuffer, Sums
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.kernels.gpu.tuned import split_k
from kodkod.kernels.gpu.tuned.fragments import STRIP, TRIP
from kodkod.kernels.gpu.tuned.split_k import Spans, equal_spans, whole_rounds
from kodkod.kernels.ops.alike import ALIKE_ROWS
from kodkod.kernels.ops.recording.dry_run import is_dry
from kodkod.kernels.ops.recording.graph_break import Work
from kodkod.kernels.ops.weights import MAX_SPLITS, Weights

EQUAL_SPANS = "equal-spans"

_Divide = Callable[[Target, int, int, int], Spans]
_TIMED_ROWS = 1, 16  # one choice serves all batches, and more splits cost a large one more
_REORDERED = 1e-3  # the error that another order of float32 additions may bring, as a fraction of the largest sum


class TunedProduct(ABC):
    fuses_epilogues = True
    alike_rows = ALIKE_ROWS

    def __init__(self, weights: Sequence[Weights], words: Sequence[Tensor], target: Target, name: str) -> None:
        """Ends with a contest, so a subclass calls it last. `words` are each matrix's, by strip. `name` is the same for
        formats that run the same loops."""
        self.columns = [len(each) * STRIP for each in words]
        self._target, self._depth, self._words = target, weights[0].depth, words
        self._tickets = split_k.new_tickets(target, self.columns[0], words[0].device)
        self._divide(whole_rounds)
        shape, size = f"{name}, {self._depth} x {sum(self.columns)}", self._depth * sum(self.columns)
        target.overlap.offer(DEPENDENT_LAUNCH if target.dependent_launches else PREFETCH, size, shape)
        equal = copy.copy(self)
        equal._divide(equal_spans)
        if any(equal._ends(step) != self._ends(step) for step in self._spans):
            ways = {
                STANDARD: partial(self._prepare, weights, self),
                EQUAL_SPANS: partial(self._prepare, weights, equal),
            }
            if target.chooser.choose("spans of a product", shape, ways) == EQUAL_SPANS:
                self._divide(equal_spans)

    @abstractmethod
    def form(self, rows: int) -> Form: ...

    @abstractmethod
    def multiply(self, input_buffers: Sequence[InputBuffer], sums: Tensor, epilogue: Epilogue | None) -> None: ...

    @abstractmethod
    def _words_before(self, index: int, row: int) -> int:
        """The words of a matrix's strip that come before one of its rows, or before its depth."""

    def spans(self, rows: int) -> Spans:
        return self._spans[self._step(rows)]

    def splits(self, rows: int) -> int:
        return self.spans(rows).count

    def overlapped(self, input_buffers: tuple[InputBuffer, ...], rows: int) -> tuple[InputBuffer, ...]:
        """Adds to the product's input buffers what their writer needs to overlap with it."""
        first, way = input_buffers[0], self._target.overlap.way
        if way == DEPENDENT_LAUNCH:
            first = first._replace(dependent=(True,))
        elif not self._target.dependent_launches:  # in either way, so that both run the same compiled kernels
            first_reads = self._first_reads[self._step(rows)]
            first = first._replace(first_reads=(first_reads if way == PREFETCH else first_reads._replace(lines=0),))
        return first, *input_buffers[1:]

    def _dependence(self, rows: int) -> dict[str, object]:
        """The arguments that make a launch dependent, or not."""
        if self._target.overlap.way == DEPENDENT_LAUNCH:
            return {"first_reads": (self._first_reads[self._step(rows)],), "launch_pdl": True}
        return {"first_reads": ()}

    def _step(self, rows: int) -> int:
        return 2 * TRIP if self.form(rows).is_integer else TRIP

    def _divide(self, divide: _Divide) -> None:
        steps = {self._step(rows) for rows in _TIMED_ROWS}
        self._spans = {step: divide(self._target, self._depth, sum(self.columns), step) for step in steps}
        self._first_reads = {step: self._find_first_reads(step) for step in steps}

    def _ends(self, step: int) -> list[int]:
        return [min(self._spans[step].end(split), self._depth) for split in range(MAX_SPLITS)]

    def _find_first_reads(self, step: int) -> FirstReads:
        starts, columns = itertools.accumulate(self.columns, initial=0), sum(self.columns)
        matrices: list[tuple[int | Tensor, ...]] = [
            (start, words, *(self._words_before(index, row) for row in self._ends(step)))
            for index, (start, words) in enumerate(zip(starts, self._words, strict=False))
        ]
        resident = self._target.warps // self._target.tuning.matmul_warps
        programs = min(columns // STRIP * self._spans[step].count, resident)
        return FirstReads(split_k.padded(matrices), columns, programs * PROGRAM_LINES)

    def _prepare(self, weights: Sequence[Weights], candidate: "TunedProduct") -> Work:
        """Holds a copy with other spans to this product. Its work includes adding up the splits."""
        width, generator = weights[0].in_features, torch.Generator().manual_seed(0)
        transform, inputs = InputTransform([input_table(matrix) for matrix in weights], width), {}
        for rows in _TIMED_ROWS:
            x = torch.randn(rows, width, generator=generator).half().to(self._tickets.device)
            buffers = transform.input_buffers(rows, self.form(rows))
            run_epilogue(Epilogue(Sums((Accumulator(x, width, width),)), (), buffers, width), 1, rows)
            inputs[rows] = transform.for_each_matrix(buffers)
            if candidate is not self and not is_dry():
                got, expected = (each._sums(inputs[rows], rows).sum(0) for each in (candidate, self))
                if not (error := float((got - expected).abs().max())) <= _REORDERED * float(expected.abs().max()):
                    raise ArithmeticError(f"its sums are off by {error:.3g}")

        def work() -> None:
            for rows, buffers in inputs.items():
                sums, columns = candidate._sums(buffers, rows), sum(self.columns)
                out = plain_input_buffer(rows, columns, sums.device)
                run_epilogue(
                    Epilogue(Sums((Accumulator(sums, columns, columns),)), (), (out,), columns), len(sums), rows
                )

        return work

    def _sums(self, input_buffers: Sequence[InputBuffer], rows: int) -> Tensor:
        sums = self._tickets.new_empty((self.splits(rows), rows, sum(self.columns)), dtype=torch.float32)
        self.multiply(input_buffers, sums, None)
        return sums

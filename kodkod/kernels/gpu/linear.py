"""A projection whose matrices stay packed: decoded in registers for a few rows, in tiles for a prefill."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from kodkod.kernels.choice.chooser import STANDARD, Chooser
from kodkod.kernels.choice.lossless import is_lossless
from kodkod.kernels.choice.results import INT8
from kodkod.kernels.gpu.fusion.epilogue import Epilogue, run_epilogue
from kodkod.kernels.gpu.fusion.input_transform import Form, InputTransform, input_table, plain_input_buffer
from kodkod.kernels.gpu.fusion.operands import Accumulator, InputBuffer, PartialSquares, Sums
from kodkod.kernels.gpu.prefill.contest import Candidate, RowRange, check_candidate, trial_rows
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.kernels.ops.projection import Product
from kodkod.kernels.ops.recording.graph_break import Work
from kodkod.kernels.ops.weights import TILE_WEIGHTS, TrellisWeights, Weights, column_blocks


class PackedMatrices(Protocol):
    """A backend's form of matrices that have one depth and one kind of codes."""

    columns: list[int]  # of each, padded
    fuses_epilogues: bool
    alike_rows: int

    def form(self, rows: int) -> Form: ...

    def splits(self, rows: int) -> int: ...

    def overlapped(self, input_buffers: tuple[InputBuffer, ...], rows: int) -> tuple[InputBuffer, ...]:
        """Adds to the product's input buffers what their writer needs to overlap with it."""

    def multiply(self, input_buffers: Sequence[InputBuffer], sums: Tensor, epilogue: Epilogue | None) -> None:
        """Takes an input buffer for each matrix. sums: float32 [splits, rows, the matrices' columns side by side]."""

    def expand(self, index: int, first_column: int, out: Tensor) -> None:
        """Decodes one of a matrix's `column_blocks` into out, float16 [its columns, depth]."""


@dataclass(frozen=True)
class PendingProduct:
    """A projection's inputs for one step. They are allocated here, and filled by the kernel before."""

    projection: "PackedProjection"
    rows: int
    input_buffers: tuple[InputBuffer, ...]
    divisor: tuple[PartialSquares, ...] = ()

    def values(self) -> tuple[Tensor, ...]:
        sums, splits = self.projection.multiply(self)
        outputs = []
        for index, accumulator in enumerate(sums.accumulators):
            buffer = plain_input_buffer(self.rows, accumulator.width, accumulator.sums.device)
            epilogue = Epilogue(sums.only(index), (), (buffer,), accumulator.width)
            run_epilogue(epilogue, splits, self.rows)
            outputs.append(buffer.out)
        return tuple(outputs)


class PackedProjection:
    def __init__(
        self, weights: Sequence[Weights], matrices: PackedMatrices, target: Target, tile_weights: int = TILE_WEIGHTS
    ) -> None:
        self.input_transform = InputTransform([input_table(matrix) for matrix in weights], weights[0].in_features)
        self._matrices, self._direct_rows, self._tile_weights = matrices, target.tuning.direct_rows, tile_weights
        self._fuses = matrices.fuses_epilogues and target.tuning.fuse_tails
        self.alike_rows = min(matrices.alike_rows, self._direct_rows)
        self.widths = [matrix.out_features for matrix in weights]
        self._ends = [
            (
                matrix.out_features,
                (matrix.output_scales,) if isinstance(matrix, TrellisWeights) else (),
                () if matrix.bias is None else (matrix.bias,),
            )
            for matrix in weights
        ]
        self._in_features, self._device = weights[0].in_features, input_table(weights[0]).device
        self._candidates: dict[RowRange, Candidate] = {}
        self._lossy: set[RowRange] = set()

    def choose(self, chooser: Chooser, shape: str, rows: RowRange, offers: Mapping[str, Candidate]) -> None:
        """Lets the card choose between the standard product and `offers`, for steps of these `rows`."""
        candidates = {name: partial(self._prepare, rows, name, offers.get(name)) for name in (STANDARD, *offers)}
        if (name := chooser.choose(f"product of {rows}", shape, candidates)) != STANDARD:
            self._candidates[rows] = offers[name]
        if name == INT8:
            self._lossy.add(rows)

    def is_direct(self, rows: int) -> bool:
        return rows <= self._direct_rows

    def fuses_epilogue(self, rows: int) -> bool:
        return self._fuses and self.is_direct(rows) and self._candidate(rows) is None

    def pending(self, rows: int) -> PendingProduct:
        buffers = self.input_transform.input_buffers(rows, self._form(rows))
        if self.is_direct(rows) and self._candidate(rows) is None:
            buffers = self._matrices.overlapped(buffers, rows)
        return PendingProduct(self, rows, buffers)

    def start(self, x: Tensor) -> Product:
        rows, width = x.shape
        x = x.contiguous()
        if self.input_transform.is_plain(self._form(rows)):
            return PendingProduct(self, rows, (InputBuffer(x, width),))
        pending = self.pending(rows)
        run_epilogue(Epilogue(Sums((Accumulator(x, width, width),)), (), pending.input_buffers, width), 1, rows)
        return pending

    def multiply(self, pending: PendingProduct, epilogue: Epilogue | None = None) -> tuple[Sums, int]:
        """Launches the product, and returns its sums and their splits. An `epilogue` is fused into it."""
        direct, candidate = self.is_direct(pending.rows), self._candidate(pending.rows)
        splits, columns = (candidate or self._matrices).splits(pending.rows) if direct else 1, self._matrices.columns
        dtype = torch.float32 if direct else torch.float16
        buffer = pending.input_buffers[0].out.new_empty((splits, pending.rows, sum(columns)), dtype=dtype)
        parts = buffer.split_with_sizes(columns, dim=2)
        accumulators = tuple(Accumulator(part, sum(columns), *end) for part, end in zip(parts, self._ends, strict=True))
        sums = Sums(accumulators, pending.divisor)
        if candidate:
            assert epilogue is None
            self._multiply_by(candidate, pending, buffer)
        elif direct:
            input_buffers = self.input_transform.for_each_matrix(pending.input_buffers)
            self._matrices.multiply(input_buffers, buffer, epilogue and epilogue._replace(sums=sums))
        else:
            for index, x in enumerate(self.input_transform.in_order(pending.input_buffers)):
                self._multiply_in_tiles(index, x, parts[index][0])
        return sums, splits

    def _candidate(self, rows: int) -> Candidate | None:
        for own, candidate in self._candidates.items():
            if rows in own and not (own in self._lossy and is_lossless()):
                return candidate
        return None

    def _multiply_by(self, candidate: Candidate, pending: PendingProduct, sums: Tensor) -> None:
        if self.is_direct(pending.rows):
            inputs = [buffer.out for buffer in self.input_transform.for_each_matrix(pending.input_buffers)]
        else:
            inputs = self.input_transform.in_order(pending.input_buffers)
        candidate.multiply(inputs, sums, disposable=inputs[0] is not pending.input_buffers[0].out)

    def _with(self, candidates: dict[RowRange, Candidate]) -> "PackedProjection":
        other = copy.copy(self)
        other._candidates, other._lossy = candidates, set()
        return other

    def _prepare(self, rows: RowRange, name: str, candidate: Candidate | None) -> Work:
        standard, trial = self._with({}), self._with({rows: candidate} if candidate else {})
        x = trial_rows(rows.timed(sum(self.widths)), self._in_features, self._device)
        if candidate:
            check_candidate(name, *(each.start(x[: rows.first]).values() for each in (trial, standard)))
        pending = trial.start(x)
        assert isinstance(pending, PendingProduct)
        # A candidate pays for the epilogues that the standard product would have fused.
        pays = candidate is not None and standard.fuses_epilogue(len(x))

        def work() -> None:
            if pays:
                pending.values()
            else:
                trial.multiply(pending)

        return work

    def _form(self, rows: int) -> Form:
        return self._matrices.form(rows) if self.is_direct(rows) else Form.PREFILL

    def _multiply_in_tiles(self, index: int, x: Tensor, out: Tensor) -> None:
        tiles = list(column_blocks(x.shape[1], out.shape[1], self._tile_weights))
        scratch = x.new_empty(tiles[0].stop, x.shape[1])
        for columns in tiles:
            tile = scratch[: columns.stop - columns.start]
            self._matrices.expand(index, columns.start, tile)
            torch.mm(x, tile.T, out=out[:, columns])

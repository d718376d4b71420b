"""A projection whose matrices stay packed: decoded in registers for a few rows, in tiles for a prefill."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from kodkod.kernels.gpu.fusion.epilogue import Epilogue, run_epilogue
from kodkod.kernels.gpu.fusion.input_transform import Form, InputTransform, input_table, plain_input_buffer
from kodkod.kernels.gpu.fusion.operands import Accumulator, InputBuffer, PartialSquares, Sums
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.kernels.ops.projection import Product
from kodkod.kernels.ops.weights import TILE_WEIGHTS, TrellisWeights, Weights, column_blocks


class PackedMatrices(Protocol):
    """A backend's form of matrices that have one depth and one kind of codes."""

    columns: list[int]  # of each, padded
    fuses_epilogues: bool

    def form(self, rows: int) -> Form: ...

    def splits(self, rows: int) -> int: ...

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
        for accumulator in sums.accumulators:
            buffer = plain_input_buffer(self.rows, accumulator.width, accumulator.sums.device)
            epilogue = Epilogue(Sums((accumulator,), self.divisor), (), (buffer,), accumulator.width)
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
        self.widths = [matrix.out_features for matrix in weights]
        self._ends = [
            (
                matrix.out_features,
                (matrix.output_scales,) if isinstance(matrix, TrellisWeights) else (),
                () if matrix.bias is None else (matrix.bias,),
            )
            for matrix in weights
        ]

    def is_direct(self, rows: int) -> bool:
        return rows <= self._direct_rows

    def fuses_epilogue(self, rows: int) -> bool:
        return self._fuses and self.is_direct(rows)

    def pending(self, rows: int) -> PendingProduct:
        return PendingProduct(self, rows, self.input_transform.input_buffers(rows, self._form(rows)))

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
        direct = self.is_direct(pending.rows)
        splits, columns = self._matrices.splits(pending.rows) if direct else 1, self._matrices.columns
        dtype = torch.float32 if direct else torch.float16
        buffer = pending.input_buffers[0].out.new_empty((splits, pending.rows, sum(columns)), dtype=dtype)
        parts = buffer.split_with_sizes(columns, dim=2)
        accumulators = tuple(Accumulator(part, sum(columns), *end) for part, end in zip(parts, self._ends, strict=True))
        sums = Sums(accumulators, pending.divisor)
        if direct:
            input_buffers = self.input_transform.for_each_matrix(pending.input_buffers)
            self._matrices.multiply(input_buffers, buffer, epilogue and epilogue._replace(sums=sums))
        else:
            for index, x in enumerate(self.input_transform.in_order(pending.input_buffers)):
                self._multiply_in_tiles(index, x, parts[index][0])
        return sums, splits

    def _form(self, rows: int) -> Form:
        return self._matrices.form(rows) if self.is_direct(rows) else Form.PREFILL

    def _multiply_in_tiles(self, index: int, x: Tensor, out: Tensor) -> None:
        tiles = list(column_blocks(x.shape[1], out.shape[1], self._tile_weights))
        scratch = x.new_empty(tiles[0].stop, x.shape[1])
        for columns in tiles:
            tile = scratch[: columns.stop - columns.start]
            self._matrices.expand(index, columns.start, tile)
            torch.mm(x, tile.T, out=out[:, columns])

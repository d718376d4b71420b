"""A projection whose matrices stay packed: decoded in registers for a few rows, in tiles for a prefill."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from kodkod.kernels.gpu.fusion.epilogue import Relay, run_relay
from kodkod.kernels.gpu.fusion.input_transform import Form, Intake, input_table, plain_inlet
from kodkod.kernels.gpu.fusion.operands import Inlet, Outlet, Shares, Sums
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.kernels.ops.projection import Product
from kodkod.kernels.ops.weights import TILE_WEIGHTS, TrellisWeights, Weights, column_blocks


class PackedMatrices(Protocol):
    """A tier's form of matrices that have one depth and one kind of codes."""

    columns: list[int]  # of each, padded
    runs_tails: bool

    def form(self, rows: int) -> Form: ...

    def splits(self, rows: int) -> int: ...

    def multiply(self, inlets: Sequence[Inlet], sums: Tensor, tail: Relay | None) -> None:
        """Takes an inlet for each matrix. sums: float32 [splits, rows, the matrices' columns side by side]."""

    def expand(self, index: int, first_column: int, out: Tensor) -> None:
        """Decodes one of a matrix's `column_blocks` into out, float16 [its columns, depth]."""


@dataclass(frozen=True)
class Feed:
    """A projection's inputs for one step. They are allocated here, and filled by the kernel before."""

    projection: "PackedProjection"
    rows: int
    inlets: tuple[Inlet, ...]
    divisor: tuple[Shares, ...] = ()

    def values(self) -> tuple[Tensor, ...]:
        sums, splits = self.projection.multiply(self)
        outputs = []
        for outlet in sums.outlets:
            inlet = plain_inlet(self.rows, outlet.width, outlet.sums.device)
            run_relay(Relay(Sums((outlet,), self.divisor), (), (inlet,), outlet.width), splits, self.rows)
            outputs.append(inlet.out)
        return tuple(outputs)


class PackedProjection:
    def __init__(
        self, weights: Sequence[Weights], matrices: PackedMatrices, target: Target, tile_weights: int = TILE_WEIGHTS
    ) -> None:
        self.intake = Intake([input_table(matrix) for matrix in weights], weights[0].in_features)
        self._matrices, self._direct_rows, self._tile_weights = matrices, target.tuning.direct_rows, tile_weights
        self._tails = matrices.runs_tails and target.tuning.fuse_tails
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

    def runs_tail(self, rows: int) -> bool:
        return self._tails and self.is_direct(rows)

    def feed(self, rows: int) -> Feed:
        return Feed(self, rows, self.intake.inlets(rows, self._form(rows)))

    def start(self, x: Tensor) -> Product:
        rows, width = x.shape
        x = x.contiguous()
        if self.intake.is_plain(self._form(rows)):
            return Feed(self, rows, (Inlet(x, width),))
        feed = self.feed(rows)
        run_relay(Relay(Sums((Outlet(x, width, width),)), (), feed.inlets, width), 1, rows)
        return feed

    def multiply(self, feed: Feed, tail: Relay | None = None) -> tuple[Sums, int]:
        """Launches the product, and returns its sums and their splits. A tail is given those sums."""
        direct = self.is_direct(feed.rows)
        splits, columns = self._matrices.splits(feed.rows) if direct else 1, self._matrices.columns
        buffer = feed.inlets[0].out.new_empty(
            (splits, feed.rows, sum(columns)), dtype=torch.float32 if direct else torch.float16
        )
        parts = buffer.split_with_sizes(columns, dim=2)
        outlets = tuple(Outlet(part, sum(columns), *end) for part, end in zip(parts, self._ends, strict=True))
        sums = Sums(outlets, feed.divisor)
        if direct:
            inlets = self.intake.for_each_matrix(feed.inlets)
            self._matrices.multiply(inlets, buffer, tail and tail._replace(sums=sums))
        else:
            for index, x in enumerate(self.intake.in_order(feed.inlets)):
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

"""A linear layer over a matrix that stays packed: decoded in registers for a few rows, in tiles for a prefill."""

from typing import Protocol

import torch
from torch import Tensor

from kodkod.kernels.weights import column_blocks

DIRECT_ROWS = 64
"""Above this, decoding the matrix once for the library's product should beat decoding it for every 16 rows."""

TILE_WEIGHTS = 1 << 24
"""Weights that a prefill holds in FP16 at once."""


class Stages(Protocol):
    def prepare(self, x: Tensor) -> Tensor:
        """float16 [rows, in_features] -> [rows, depth]."""

    def finish(self, sums: Tensor) -> Tensor:
        """[splits, rows, columns] -> float16 [rows, out_features]."""


class PackedMatrix(Protocol):
    depth: int
    columns: int

    @property
    def stages(self) -> Stages: ...

    def multiply(self, x: Tensor) -> Tensor:
        """float16 [rows, in_features] -> float32 [splits, rows, columns], to be finished."""

    def expand(self, first_column: int, out: Tensor) -> None:
        """Decodes one of `column_blocks` into out, float16 [its columns, depth]."""


class PackedLinear:
    def __init__(self, matrix: PackedMatrix, tile_weights: int = TILE_WEIGHTS) -> None:
        self._matrix = matrix
        self._tiles = list(column_blocks(matrix.depth, matrix.columns, tile_weights))

    def __call__(self, x: Tensor) -> Tensor:
        matrix, x = self._matrix, x.contiguous()
        return matrix.stages.finish(matrix.multiply(x) if len(x) <= DIRECT_ROWS else self._multiply_in_tiles(x))

    def _multiply_in_tiles(self, x: Tensor) -> Tensor:
        matrix = self._matrix
        x = matrix.stages.prepare(x)
        sums = x.new_empty(1, len(x), matrix.columns)
        scratch = x.new_empty(self._tiles[0].stop, matrix.depth)
        for columns in self._tiles:
            tile = scratch[: columns.stop - columns.start]
            matrix.expand(columns.start, tile)
            torch.mm(x, tile.T, out=sums[0, :, columns])
        return sums

"""A projection on the CPU, and the interface that it and the experts need of a matrix in any format."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from kodkod.kernels.cpu.jit.arena import Allocate, singly
from kodkod.kernels.cpu.jit.isa import Isa
from kodkod.kernels.cpu.jit.program import Call, KernelStage
from kodkod.kernels.cpu.jit.recording import dense_rows, invoke, pitch, temporary
from kodkod.kernels.cpu.jit.tiling import Blocks
from kodkod.kernels.cpu.matmul.blocks import BlockMatrix
from kodkod.kernels.cpu.matmul.dense import DenseMatrix
from kodkod.kernels.cpu.matmul.grouped import GroupedMatrix
from kodkod.kernels.cpu.matmul.layouts import Layout
from kodkod.kernels.cpu.matmul.streamed import Plain, Streamed
from kodkod.kernels.cpu.matmul.trellis import TrellisMatrix
from kodkod.kernels.ops.blocks.weights import BlockWeights
from kodkod.kernels.ops.projection import Product, Projection, Ready
from kodkod.kernels.ops.weights import GroupedWeights, Weights


class CpuMatrix(Protocol):
    """A matrix as the kernel calls of its product. `prepare` and `finish` have a task for each row."""

    features: tuple[int, int]  # in and out
    input_bytes: int  # of a prepared row
    columns: int  # with padding
    panels: int
    nbytes: int
    streams: int  # panels that a task reads side by side

    def prepare(self, x: int, x_pitch: int, inputs: int) -> list[Call]: ...
    def multiply(self, blocks: Blocks, inputs: int, inputs_pitch: int, out: int) -> list[Call]: ...
    def finish(self, out: int) -> list[Call]: ...
    def layout(self) -> Layout: ...
    def on(self, device: torch.device) -> Weights | Plain: ...


def cpu_matrix(weights: Weights | Tensor, isa: Isa, allocate: Allocate = singly) -> CpuMatrix:
    if isinstance(weights, Tensor):
        return DenseMatrix(weights, None, isa)
    if isinstance(weights, GroupedWeights):
        return GroupedMatrix(weights, isa, allocate)
    if isinstance(weights, BlockWeights):
        return BlockMatrix(weights, isa, allocate)
    return TrellisMatrix(weights, isa, allocate)


def same_inputs(first: CpuMatrix, second: CpuMatrix) -> bool:
    """Whether both read the same prepared rows. A converter gives query, key and value one permutation, so they do."""
    if isinstance(first, GroupedMatrix) and isinstance(second, GroupedMatrix):
        return torch.equal(first.order, second.order)
    if isinstance(first, BlockMatrix) and isinstance(second, BlockMatrix):
        return first.prepares_like(second)
    return first is second or (isinstance(first, DenseMatrix) and isinstance(second, DenseMatrix))


class CpuProjection:
    def __init__(self, matrices: Sequence[CpuMatrix]) -> None:
        # Each matrix, and the one that prepares its inputs.
        self._sources = {matrix: next(each for each in matrices if same_inputs(each, matrix)) for matrix in matrices}
        self._preparing = [each for each in dict.fromkeys(self._sources.values()) if not isinstance(each, DenseMatrix)]
        for matrix, source in self._sources.items():
            if isinstance(matrix, GroupedMatrix) and isinstance(source, GroupedMatrix):
                matrix.order = source.order  # frees an equal copy

    def start(self, x: Tensor) -> Product:
        x, (rows, width) = dense_rows(x), x.shape
        prepared = {source: temporary(rows, source.input_bytes // 4) for source in self._preparing}
        before = [c for source, to in prepared.items() for c in source.prepare(x.data_ptr(), pitch(x), to.data_ptr())]
        products, after, outputs = list[KernelStage](), list[Call](), list[Tensor]()
        for matrix, source in self._sources.items():
            assert matrix.features[0] == width
            inputs, step = (prepared[source], source.input_bytes) if source in prepared else (x, pitch(x))
            blocks, out = Blocks.of(rows, matrix.panels, matrix.nbytes, matrix.streams), temporary(rows, matrix.columns)
            calls = matrix.multiply(blocks, inputs.data_ptr(), step, out.data_ptr())
            products.append(KernelStage(blocks.tasks, tuple(calls), waits=not products))
            after += matrix.finish(out.data_ptr())
            outputs.append(out if matrix.columns == matrix.features[1] else out[:, : matrix.features[1]])
        stages = KernelStage.rows(rows, *before), *products, KernelStage.rows(rows, *after)
        invoke(*(stage for stage in stages if stage.calls))
        return Ready(tuple(outputs))

    @property
    def matrices(self) -> list[CpuMatrix]:
        return list(self._sources)

    def layouts(self) -> list[Layout]:
        return [matrix.layout() for matrix in self._sources]

    def on(self, device: torch.device) -> Iterator[Weights | Plain]:
        return (matrix.on(device) for matrix in self._sources)


def rows_of(projection: Projection) -> Callable[[Tensor], Tensor] | None:
    """A lookup in a head's packed matrix, if that is block-quantized and on the CPU, for an embedding that is tied."""
    own = projection.own if isinstance(projection, Streamed) else projection
    if isinstance(own, CpuProjection) and isinstance(matrix := own.matrices[0], BlockMatrix):
        return matrix.row_reader()
    return None

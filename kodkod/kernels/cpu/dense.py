"""FP16 and BF16 matrices on the CPU, read where they lie. So a tied head shares the embedding's memory."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kodkod.kernels.cpu.arithmetic import fma, fold, from_half
from kodkod.kernels.cpu.blocks import Blocks, block_of
from kodkod.kernels.cpu.code import F32, I16, I32, Code, Value
from kodkod.kernels.cpu.compiler import address_of
from kodkod.kernels.cpu.isa import Isa
from kodkod.kernels.cpu.program import Stage, call
from kodkod.kernels.cpu.recording import dense_rows, launch, pitch, temporary
from kodkod.kernels.projection import Product, Ready
from kodkod.kernels.streamed import Plain

_PANEL = 4


def multiply_dense(
    c: Code,
    task: Value,
    rows: Value,
    panels: Value,
    parts: Value,
    x: Value,
    x_pitch: Value,
    weight: Value,
    depth: Value,
    columns: Value,
    bias: Value,
    out: Value,
    *,
    brain: bool,
) -> None:
    """out [rows, columns] = x @ weight.T + bias, where a `bias` of 0 is none. The last panel may repeat a column."""
    own_rows, own_panels = block_of(task, rows, panels, parts)
    for panel in c.range(*own_panels):
        own = [(panel * _PANEL + index).min(columns - 1) for index in range(_PANEL)]
        for first, count in c.strips(*own_rows, 4 if c.isa.registers > 16 else 2):
            cells = [(row, index) for row in range(count) for index in range(_PANEL)]
            sums = {n: {cell: c.variable(c.constant(0.0, F32, n)) for cell in cells} for n in (c.isa.lanes, 1)}
            for k, lanes in c.strips(0, depth, c.isa.lanes):
                c.prefetch(weight + ((panel + 1) * depth + k) * (2 * _PANEL), 2 * _PANEL * lanes)
                stored = [c.load(weight + (column * depth + k) * 2, I16, lanes) for column in own]
                values = [(bits.widen(I32) << 16).view(F32) if brain else from_half(c, bits) for bits in stored]
                inputs = [c.load(x + (first + row) * x_pitch + k * 4, F32, lanes) for row in range(count)]
                for (row, index), total in sums[lanes].items():
                    total.value = fma(c, values[index], inputs[row], total.value)
            added = [c.variable(c.constant(0.0, F32)) for _ in own]
            with c.when(bias > 0):
                for term, column in zip(added, own, strict=True):
                    term.value = c.load(bias + column * 4, F32)
            for row, index in cells:
                whole, rest = (fold(each[row, index].value) for each in sums.values())
                c.store(out + ((first + row) * columns + own[index]) * 4, whole + rest + added[index].value)


class DenseProjection:
    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor | None], isa: Isa) -> None:
        """Each weight is [out_features, in_features]."""
        assert all(weight.element_size() == 2 for weight in weights)
        self._weights = [weight.contiguous() for weight in weights]
        self._biases = [None if bias is None else bias.float().contiguous() for bias in biases]
        self._kernels = [address_of(multiply_dense, isa, brain=weight.dtype == torch.bfloat16) for weight in weights]

    def start(self, x: Tensor) -> Product:
        x, (rows, depth) = dense_rows(x), x.shape
        stages, outputs = list[Stage](), []
        for kernel, weight, bias in zip(self._kernels, self._weights, self._biases, strict=True):
            assert weight.shape[1] == depth
            blocks, out = Blocks.of(rows, -(-len(weight) // _PANEL), weight.nbytes), temporary(rows, len(weight))
            product = call(kernel, *blocks, x, pitch(x), weight, depth, len(weight), bias, out)
            stages.append(Stage(blocks.tasks, (product,), waits=not stages))
            outputs.append(out)
        launch(*stages)
        return Ready(tuple(outputs))

    def on(self, device: torch.device) -> Iterator[Plain]:
        for weight, bias in zip(self._weights, self._biases, strict=True):
            yield weight.to(device), None if bias is None else bias.to(device)

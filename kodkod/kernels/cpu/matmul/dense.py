"""Unquantized matrices on the CPU, read where they lie. So a tied head shares the embedding's memory."""

import torch
from torch import Tensor

from kodkod.kernels.cpu.jit.arithmetic import fma, fold, from_half
from kodkod.kernels.cpu.jit.code import F32, I16, I32, Code, Value
from kodkod.kernels.cpu.jit.compiler import address_of
from kodkod.kernels.cpu.jit.isa import Isa
from kodkod.kernels.cpu.jit.program import Call, call
from kodkod.kernels.cpu.jit.tiling import Blocks, block_of
from kodkod.kernels.cpu.matmul.layouts import DenseLayout
from kodkod.kernels.cpu.matmul.streamed import Plain
from kodkod.system.units import ceil_div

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
    dtype: torch.dtype,
) -> None:
    """out [rows, columns] = x @ weight.T + bias, where a `bias` of 0 is none. The last panel may repeat a column."""
    (own_rows, own_panels), item = block_of(task, rows, panels, parts), dtype.itemsize
    for panel in c.range(*own_panels):
        own = [(panel * _PANEL + index).min(columns - 1) for index in range(_PANEL)]
        for first, count in c.strips(*own_rows, 4 if c.isa.registers > 16 else 2):
            cells = [(row, index) for row in range(count) for index in range(_PANEL)]
            sums = {n: {cell: c.variable(c.constant(0.0, F32, n)) for cell in cells} for n in (c.isa.lanes, 1)}
            for k, lanes in c.strips(0, depth, c.isa.lanes):
                c.prefetch(weight + ((panel + 1) * depth + k) * (item * _PANEL), item * _PANEL * lanes)
                values = [_widened(c, weight + (column * depth + k) * item, dtype, lanes) for column in own]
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


def _widened(c: Code, at: Value, dtype: torch.dtype, lanes: int) -> Value:
    if dtype == torch.float32:
        return c.load(at, F32, lanes)
    bits = c.load(at, I16, lanes)
    return (bits.widen(I32) << 16).view(F32) if dtype == torch.bfloat16 else from_half(c, bits)


def copy_rows(c: Code, row: Value, x: Value, x_pitch: Value, width: Value, out: Value) -> None:
    for at, lanes in c.strips(0, width, c.isa.lanes):
        c.store(out + (row * width + at) * 4, c.load(x + row * x_pitch + at * 4, F32, lanes))


class DenseMatrix:
    streams = 1

    def __init__(self, weight: Tensor, bias: Tensor | None, isa: Isa) -> None:
        """weight: [out_features, in_features]."""
        self.weight, self.bias = weight.contiguous(), None if bias is None else bias.float().contiguous()
        self.columns, depth = weight.shape
        self.features, self.input_bytes = (depth, self.columns), 4 * depth
        self.panels, self.nbytes = ceil_div(self.columns, _PANEL), weight.nbytes
        self._isa, self._kernel = isa, address_of(multiply_dense, isa, dtype=weight.dtype)

    def prepare(self, x: int, x_pitch: int, inputs: int) -> list[Call]:
        """Copies rows, which is needed only to bring an expert's together."""
        return [call(address_of(copy_rows, self._isa), x, x_pitch, self.features[0], inputs)]

    def multiply(self, blocks: Blocks, inputs: int, inputs_pitch: int, out: int) -> list[Call]:
        return [call(self._kernel, *blocks, inputs, inputs_pitch, self.weight, *self.features, self.bias, out)]

    def finish(self, out: int) -> list[Call]:
        return []

    def layout(self) -> DenseLayout:
        return DenseLayout(self.features, self.bias, self.weight)

    def on(self, device: torch.device) -> Plain:
        return self.weight.to(device), None if self.bias is None else self.bias.to(device)

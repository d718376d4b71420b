"""The inputs of a packed projection: a permutation for EXL2 and GPTQ, or scales and a Hadamard transform for EXL3."""

import enum
from collections.abc import Sequence
from functools import partial

import torch
import triton
from torch import Tensor

from kodkod.kernels.gpu.fusion.operands import InputBuffer, gather_inputs
from kodkod.kernels.gpu.runtime.launch import launch
from kodkod.kernels.ops.projection import root_mean_square
from kodkod.kernels.ops.weights import HADAMARD_BLOCK, TrellisWeights, Weights
from kodkod.kernels.reference.padded import with_spare_rows

_BLOCK = 1024


class Form(enum.IntEnum):
    """The form in which a product reads its inputs. `InputBuffer` has the layouts."""

    PAIRS = 0  # FP16
    HALVES = 1  # each FP16 twice
    BYTES = 2  # integers
    PREFILL = 3  # FP16, not yet permuted
    SINGLE_BYTES = 4  # as BYTES, for a product that repeats each byte itself

    @property
    def is_integer(self) -> bool:
        return self in (Form.BYTES, Form.SINGLE_BYTES)


def plain_input_buffer(rows: int, width: int, device: torch.device) -> InputBuffer:
    return InputBuffer(with_spare_rows(rows, width, device), width)


def input_table(weights: Weights) -> Tensor:
    """[depth]: float16 scales, or an int32 order."""
    return weights.input_scales if isinstance(weights, TrellisWeights) else weights.order


class InputTransform:
    """Makes a projection's input buffers. Matrices with one permutation, such as query, key and value, share one."""

    def __init__(self, tables: Sequence[Tensor], width: int) -> None:
        """Takes each matrix's `input_table`. Those of experts are stacked, and so are their buffers' tables."""
        self._width, self._depth = width, tables[0].shape[-1]
        firsts = [next(i for i, other in enumerate(tables) if other is t or torch.equal(other, t)) for t in tables]
        self._buffer_of = [sorted(set(firsts)).index(first) for first in firsts]
        distinct = [tables[first] for first in sorted(set(firsts))]
        self._device = tables[0].device
        self._scales: list[Tensor] = []
        self._orders: list[Tensor] = []
        self._places: list[Tensor] = []
        if tables[0].is_floating_point():
            self._scales = distinct
        elif self._depth != width or any(
            (order != torch.arange(width, device=self._device)).any() for order in distinct
        ):
            dtype = torch.int16 if self._depth <= 1 << 15 else torch.int32
            self._orders = [order.to(dtype) for order in distinct]
            self._places = [order.argsort()[..., -width:].to(dtype) for order in distinct]  # padding sorts first
        self.gain = max(map(root_mean_square, self._scales), default=1.0)
        """How much larger a buffer's values are than the inputs."""

    def is_plain(self, form: Form) -> bool:
        return not self._scales and (form == Form.PREFILL or not self._places)

    def input_buffers(self, rows: int, form: Form) -> tuple[InputBuffer, ...]:
        if self.is_plain(form):
            return (plain_input_buffer(rows, self._width, self._device),)
        if self._scales:
            return tuple(self._rotating(scales, rows, form) for scales in self._scales)
        allocate = torch.empty if self._depth == self._width else torch.zeros  # nothing is emitted to padding
        out = partial(allocate, rows, self._depth, dtype=torch.float16, device=self._device)
        return tuple(InputBuffer(out(), self._depth, places=(places,)) for places in self._places)

    def for_each_matrix(self, input_buffers: Sequence[InputBuffer]) -> list[InputBuffer]:
        return [input_buffers[index] for index in self._buffer_of]

    def in_order(self, input_buffers: Sequence[InputBuffer]) -> list[Tensor]:
        """Turns a prefill's input buffers into each matrix's inputs, float16 [rows, depth]."""
        inputs = [self._gather(input_buffers[0].out, order) for order in self._orders] or [
            buffer.out for buffer in input_buffers
        ]
        return [inputs[index] for index in self._buffer_of]

    def _rotating(self, scales: Tensor, rows: int, form: Form) -> InputBuffer:
        if form.is_integer:
            pitch = self._depth if form == Form.BYTES else self._depth // 4
            out = scales.new_empty((2 * rows, pitch), dtype=torch.int32)
            units = scales.new_empty((rows, self._depth // HADAMARD_BLOCK, 2), dtype=torch.float32)
            return InputBuffer(out, self._depth, scales=(scales,), units=(units,), pitch=(pitch,))
        out = scales.new_empty((rows, self._depth), dtype=torch.int32 if form == Form.HALVES else torch.float16)
        return InputBuffer(out, self._depth, scales=(scales,))

    def _gather(self, x: Tensor, order: Tensor) -> Tensor:
        out = x.new_empty(len(x), self._depth)
        grid = len(x), triton.cdiv(self._depth, _BLOCK)
        launch(gather_inputs, grid, x, order, out, self._width, self._depth, _BLOCK)
        return out

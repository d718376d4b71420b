"""EXL3 matrices on the CPU."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.cpu.jit.arena import Allocate
from kodkod.kernels.cpu.jit.arithmetic import TILE
from kodkod.kernels.cpu.jit.compiler import address_of
from kodkod.kernels.cpu.jit.isa import Isa
from kodkod.kernels.cpu.jit.program import Call, call
from kodkod.kernels.cpu.jit.tiling import Blocks
from kodkod.kernels.cpu.matmul.layouts import TrellisLayout
from kodkod.kernels.cpu.matmul.trellis_avx2 import multiply_mul1, round_blocks
from kodkod.kernels.cpu.matmul.trellis_kernels import ARCS, gain, multiply_trellis, rotate_inputs, rotate_outputs
from kodkod.kernels.ops.weights import TrellisWeights, Weights, moved


def _layout(pair_bits: int) -> Tensor:
    """For each 16 bits of a panel's step, where the file's two tiles have them. In memory a word's low half is first,
    and in the ring its high half."""
    ring = (torch.arange(ARCS * pair_bits) ^ 1).view(ARCS, pair_bits)
    words = ring[:, : pair_bits // 2 * 2].view(ARCS, -1, 2).flip(2).transpose(0, 1)
    return torch.cat([words.flatten(), ring[:, pair_bits // 2 * 2 :].flatten()])


class TrellisMatrix:
    streams = 1

    def __init__(self, weights: TrellisWeights, isa: Isa, allocate: Allocate) -> None:
        self.depth, self.columns, self._pair_bits = weights.depth, weights.columns, weights.pair_bits
        halves = weights.tiles.contiguous().view(torch.int16).view(self.depth // 16, self.columns // TILE, -1)
        self._arcs = allocate((halves.shape[1], halves.shape[0], halves.shape[2]), halves.dtype)
        torch.gather(halves.transpose(0, 1), 2, _layout(self._pair_bits).expand_as(self._arcs), out=self._arcs)
        self.features, self.input_bytes = (weights.in_features, weights.out_features), 4 * self.depth
        self.panels, self.nbytes = len(self._arcs), 2 * self._arcs.nbytes  # decoding takes as long as reading them
        inputs, outputs = weights.input_scales.contiguous(), weights.output_scales.contiguous()
        self._rest = replace(weights, tiles=torch.empty(0), input_scales=inputs, output_scales=outputs)
        self._bias = weights.bias
        if self._bias is not None:
            self._bias = F.pad(self._bias.float(), (0, self.columns - weights.out_features))
        self._before = address_of(rotate_inputs, isa)
        if isa.dot == "pairs" and weights.codebook == "mul1":
            self._rounding = [address_of(round_blocks, isa)]
            self._multiply = address_of(multiply_mul1, isa, pair_bits=self._pair_bits)
        else:
            self._rounding = []
            self._multiply = address_of(multiply_trellis, isa, codebook=weights.codebook, pair_bits=self._pair_bits)
        self._after = address_of(rotate_outputs, isa, gain=gain(weights.codebook))

    def prepare(self, x: int, x_pitch: int, inputs: int) -> list[Call]:
        rotating = call(self._before, x, x_pitch, self.features[0], self._rest.input_scales, inputs)
        return [rotating, *(call(kernel, inputs, self.depth) for kernel in self._rounding)]

    def multiply(self, blocks: Blocks, inputs: int, inputs_pitch: int, out: int) -> list[Call]:
        assert inputs_pitch == self.input_bytes
        return [call(self._multiply, *blocks, inputs, self.depth, self._arcs, out)]

    def finish(self, out: int) -> list[Call]:
        return [call(self._after, out, self.columns, self._rest.output_scales, self._bias)]

    def layout(self) -> TrellisLayout:
        scales = self._rest.input_scales, self._rest.output_scales
        return TrellisLayout(self.features, self._bias, self._arcs, self._rest.codebook, *scales)

    def on(self, device: torch.device) -> Weights:
        halves = self._arcs.to(device).transpose(0, 1).index_select(2, _layout(self._pair_bits).argsort().to(device))
        tiles = halves.contiguous().view(torch.int32).view(self.depth // 16, self.columns // 16, -1)
        return moved(replace(self._rest, tiles=tiles), device)

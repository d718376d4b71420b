"""Block-quantized matrices on the CPU: GGUF's types, integers of other widths, FP8 and FP4."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.cpu.jit.arena import Allocate
from kodkod.kernels.cpu.jit.compiler import address_of
from kodkod.kernels.cpu.jit.isa import Isa
from kodkod.kernels.cpu.jit.program import Call, KernelStage, call
from kodkod.kernels.cpu.jit.recording import invoke, pitch, temporary
from kodkod.kernels.cpu.jit.tiling import STREAMS, Blocks
from kodkod.kernels.cpu.matmul.block_kernels import gather_inputs, levels_of, multiply_blocks, read_column
from kodkod.kernels.cpu.matmul.block_panels import field_views, input_stride, rearranged, restored
from kodkod.kernels.cpu.matmul.grouped_kernels import rearrange
from kodkod.kernels.cpu.matmul.layouts import BlockLayout
from kodkod.kernels.cpu.matmul.packing import RUN
from kodkod.kernels.cpu.matmul.runs import prepared_bytes, round_inputs
from kodkod.kernels.ops.blocks.weights import BlockWeights, padded_columns
from kodkod.system.units import ceil_div


class BlockMatrix:
    streams = STREAMS

    def __init__(self, weights: BlockWeights, isa: Isa, allocate: Allocate) -> None:
        scheme, depth, factored = weights.scheme, weights.depth, weights.factors is not None
        self.features, self.panels = (
            (weights.in_features, weights.out_features),
            ceil_div(weights.out_features, isa.panel),
        )
        self.columns, self._runs = self.panels * isa.panel, depth // RUN
        panels = allocate((self.panels, (scheme.column_bytes(depth) + 4 * factored) * isa.panel), torch.uint8)
        bias = None if weights.bias is None else F.pad(weights.bias.float(), (0, self.columns - weights.out_features))
        ordered = torch.equal(weights.order.long(), torch.arange(depth))
        order = None if ordered else weights.order.to(torch.int32).contiguous()
        self._layout, self.nbytes = (
            BlockLayout(self.features, bias, scheme, panels, depth, factored, order),
            panels.nbytes,
        )
        self._isa = isa
        self._fill(weights, isa)

        if scheme.values == "e4m3":
            self._prepare, self.input_bytes = address_of(gather_inputs, isa, ordered=ordered), 4 * depth
        else:
            self._prepare = address_of(round_inputs, isa, ordered=ordered, stride=input_stride(scheme))
            self.input_bytes = prepared_bytes(self._runs)
        levels, self._grid = levels_of(scheme)
        self._kernel = address_of(multiply_blocks, isa, scheme=scheme, levels=levels, factored=factored)

    def _fill(self, weights: BlockWeights, isa: Isa) -> None:
        scheme, panels = weights.scheme, self._layout.panels
        for name, view in field_views(self._layout).items():
            source = padded_columns(torch.atleast_2d(weights.by_column[name])[:, : self.columns], isa.panel)
            assert source.shape == (view.shape[1], self.columns) and source.dtype == view.dtype
            if name == "words" and rearranged(scheme):
                source, kernel = source.contiguous(), address_of(rearrange, isa, bits=scheme.bits)
                arrange = call(kernel, source, pitch(source), self._runs, panels, pitch(panels))
                invoke(KernelStage(self.panels, (arrange,)))
            elif name == "words" and scheme.values == "e4m3":
                codes = source.contiguous().view(torch.uint8).view(-1, self.panels, isa.panel, 4)
                view.view(torch.uint8).view(self.panels, -1, 4, isa.panel).copy_(codes.permute(1, 0, 3, 2))
            else:
                view.copy_(torch.unflatten(source, 1, (self.panels, isa.panel)).transpose(0, 1))

    def prepares_like(self, other: "BlockMatrix") -> bool:
        mine, theirs = self._layout.order, other._layout.order
        same_order = mine is theirs if mine is None or theirs is None else torch.equal(mine, theirs)
        return same_order and self._prepare == other._prepare

    def prepare(self, x: int, x_pitch: int, inputs: int) -> list[Call]:
        return [call(self._prepare, x, x_pitch, self._layout.order, self._runs, inputs)]

    def multiply(self, blocks: Blocks, inputs: int, inputs_pitch: int, out: int) -> list[Call]:
        bias, panels = self._layout.bias, self._layout.panels
        return [
            call(self._kernel, *blocks, inputs, inputs_pitch, bias, out, panels, pitch(panels), self._runs, self._grid)
        ]

    def finish(self, out: int) -> list[Call]:
        return []

    def row_reader(self) -> Callable[[Tensor], Tensor]:
        """From the numbers of some outputs, int32 [T], to their weights, float32 [T, in_features]."""
        own, (inputs, outputs) = self._layout, self.features
        levels, _ = levels_of(own.scheme)
        kernel = address_of(read_column, self._isa, scheme=own.scheme, levels=levels, factored=own.factored)

        def read(ids: Tensor) -> Tensor:
            assert ids.dtype == torch.int32 and ids.is_cpu and ids.is_contiguous()
            out, matrix = temporary(len(ids), inputs), (own.panels, pitch(own.panels), self._runs, self._grid)
            invoke(KernelStage.rows(len(ids), call(kernel, ids, outputs, own.order, out, pitch(out), *matrix)))
            return out

        return read

    def layout(self) -> BlockLayout:
        return self._layout

    def on(self, device: torch.device) -> BlockWeights:
        """Sends the packed bytes, and restores them there."""
        own = self._layout
        sent = replace(own, panels=own.panels.to(device), order=None if own.order is None else own.order.to(device))
        bias = None if own.bias is None else own.bias[: self.features[1]].to(device, torch.float16)
        return replace(restored(sent), bias=bias)

"""EXL2 and GPTQ matrices on the CPU."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.cpu.jit.arena import Allocate
from kodkod.kernels.cpu.jit.compiler import address_of
from kodkod.kernels.cpu.jit.isa import Isa
from kodkod.kernels.cpu.jit.program import Call, KernelStage, call
from kodkod.kernels.cpu.jit.recording import invoke, pitch
from kodkod.kernels.cpu.jit.tiling import STREAMS, Blocks
from kodkod.kernels.cpu.matmul.grouped_kernels import multiply_section, rearrange
from kodkod.kernels.cpu.matmul.layouts import GroupedLayout, SectionLayout
from kodkod.kernels.cpu.matmul.packing import DOT4_GROUPS, RUN, dot4
from kodkod.kernels.cpu.matmul.runs import RECORD_BYTES, prepared_bytes, round_inputs
from kodkod.kernels.ops.bits import pack, unpack
from kodkod.kernels.ops.weights import GroupedWeights, Section
from kodkod.system.units import ceil_div


def _in_panels(table: Tensor, width: int) -> Tensor:
    """[groups, columns] -> [panels, groups, width]."""
    return torch.unflatten(F.pad(table, (0, -table.shape[1] % width)), 1, (-1, width)).transpose(0, 1).contiguous()


def _in_columns(table: Tensor) -> Tensor:
    return table.transpose(0, 1).flatten(1)


class _Section:
    """The rows of one bit width, in the tensors that `multiply_section` describes."""

    def __init__(
        self, weights: GroupedWeights, section: Section, words: slice, groups: slice, isa: Isa, allocate: Allocate
    ) -> None:
        self.section, self._affine = section, weights.zero_offset is not None
        runs, panels = section.rows // RUN, ceil_div(weights.columns, isa.panel)
        stored = weights.words[words].contiguous()
        if padding := -weights.columns % isa.panel:
            stored = F.pad(stored, (0, padding))
        self.codes = allocate((panels, runs, section.bits, isa.panel), torch.int32)
        arrange = address_of(rearrange, isa, bits=section.bits)
        invoke(KernelStage(panels, (call(arrange, stored, pitch(stored), runs, self.codes, pitch(self.codes)),)))

        nibbles = unpack(weights.nibbles[groups], 4, dim=1)
        if weights.zero_offset is None:
            self._scales = _in_panels(nibbles.add_(1).square_().sub_(1).to(torch.uint8), isa.panel)
            self._extras = weights.scales[groups].float()
        else:
            self._scales = _in_panels(weights.scales[groups], isa.panel)
            self._extras = _in_panels(nibbles.add_(weights.zero_offset).to(torch.uint8), isa.panel)
        halves = section.group_size < RUN
        self.kernel = address_of(multiply_section, isa, bits=section.bits, affine=self._affine, halves=halves)
        shift = max(section.group_size // RUN, 1).bit_length() - 1
        self.arguments = self.codes, runs, self._scales, self._extras, section.groups, shift

    def layout(self) -> SectionLayout:
        return SectionLayout(self.section, self.codes, self._scales, self._extras)

    def widen(self, out: Tensor, zero_offset: int | None) -> tuple[Tensor, Tensor]:
        """Writes the words of the same section with 8-bit codes. Returns its nibbles and scales, on their device."""
        device, (panels, runs, bits, width) = out.device, self.codes.shape
        words, out = self.codes.to(device).unbind(2), out.view(runs, DOT4_GROUPS, panels, width)
        for index in range(DOT4_GROUPS):
            out[:, index] = dot4(words, bits, index).transpose(0, 1)
        scales, extras = _in_columns(self._scales.to(device)), self._extras.to(device)
        if zero_offset is None:
            out.view(torch.uint8).add_(128 - (1 << bits - 1))
            nibbles, scales = (scales.float() + 1).sqrt_().round_().int() - 1, extras.half()
        else:
            nibbles = _in_columns(extras).int() - zero_offset
        return pack(nibbles, 4), scales


class GroupedMatrix:
    streams = STREAMS

    def __init__(self, weights: GroupedWeights, isa: Isa, allocate: Allocate) -> None:
        self.order, self._zero_offset = weights.order.to(torch.int32).contiguous(), weights.zero_offset
        self.features = weights.in_features, weights.out_features
        self._round, self._runs = address_of(round_inputs, isa, ordered=False, stride=1), weights.depth // RUN
        self.input_bytes = prepared_bytes(self._runs)
        self._sections = [
            _Section(weights, each, words, groups, isa, allocate) for each, _, words, groups in weights.spans()
        ]
        self.panels = len(self._sections[0].codes)
        self.columns = self.panels * isa.panel
        self.nbytes = sum(section.codes.nbytes for section in self._sections)
        self._bias = weights.bias
        if self._bias is not None:
            self._bias = F.pad(self._bias.float(), (0, self.columns - weights.out_features))

    def prepare(self, x: int, x_pitch: int, inputs: int) -> list[Call]:
        return [call(self._round, x, x_pitch, self.order, self._runs, inputs)]

    def multiply(self, blocks: Blocks, inputs: int, inputs_pitch: int, out: int) -> list[Call]:
        calls = []
        start: tuple[Tensor | int | None, int] = self._bias, 0
        for section in self._sections:
            calls.append(call(section.kernel, *blocks, inputs, inputs_pitch, *start, out, *section.arguments))
            inputs, start = inputs + section.section.rows // RUN * RECORD_BYTES, (out, 4 * self.columns)
        return calls

    def finish(self, out: int) -> list[Call]:
        return []

    def layout(self) -> GroupedLayout:
        sections = tuple(each.layout() for each in self._sections)
        return GroupedLayout(self.features, self._bias, sections, self.order, self._zero_offset is not None)

    def on(self, device: torch.device) -> GroupedWeights:
        """Sends the packed bytes, and widens them there to 8 bits. A dot4 group is then a word of the files' layout."""
        sections = tuple(replace(each.section, bits=8) for each in self._sections)
        words = torch.empty(len(self.order) // 4, self.columns, dtype=torch.int32, device=device)
        parts = zip(self._sections, words.split_with_sizes([section.words for section in sections]), strict=True)
        nibbles, scales = map(torch.cat, zip(*(each.widen(out, self._zero_offset) for each, out in parts), strict=True))
        bias = None if self._bias is None else self._bias[: self.features[1]].to(device, torch.float16)
        order = self.order.to(device)
        return GroupedWeights(words, sections, order, nibbles, scales, self._zero_offset, bias, *self.features)

"""Integer codes with a scale, and perhaps a zero point, for each group: what GPTQ, AWQ and compressed-tensors hold."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kodkod.engine.formats.blocks import RUN, assemble, block_bytes, of_words, read_blocks
from kodkod.engine.formats.cut import Features, listed
from kodkod.engine.formats.groups import regular_sections, sort_rows
from kodkod.engine.formats.scales import SMALLEST_GROUP, in_regular_groups, regular_group
from kodkod.engine.formats.stored import LayerTensors
from kodkod.kernels.ops.bits import unpack_bytes
from kodkod.kernels.ops.blocks.schemes import integers
from kodkod.kernels.ops.blocks.weights import BlockFields, BlockWeights


@dataclass(frozen=True)
class Integers:
    """weight = (code - zero) * scale. The functions read some outputs, onto the device."""

    bits: int
    groups: int | Tensor  # the inputs in each, or int64 [inputs] with the group of each
    words: Callable[[Features], Tensor]  # int32 [words, outputs]: a bit string down each column, in whole runs
    scales: Callable[[Features], Tensor]  # floats [outputs, groups]
    zeros: Callable[[Features], Tensor] | None  # uint8 [outputs, groups]. Without them, zero is 2^(bits - 1)

    def read(self, layer: LayerTensors, device: torch.device) -> BlockWeights:
        group, inputs = self.groups, layer.in_features
        if isinstance(group, Tensor):
            return self._read_sorted(layer, device, group)
        scheme = integers(self.bits, regular_group(group, inputs), zeros=self.zeros is not None)

        def read(outputs: Features) -> BlockWeights:
            tables = {name: in_regular_groups(table, group, inputs) for name, table in self._tables(outputs).items()}
            return of_words(scheme, self.words(outputs), **tables)

        return read_blocks(layer, device, read)

    def _read_sorted(self, layer: LayerTensors, device: torch.device, group_of: Tensor) -> BlockWeights:
        inputs = listed(layer.part.inputs)
        order, groups, sizes = sort_rows(group_of[inputs])
        (section,), sources = regular_sections([self.bits] * len(sizes), sizes)
        scheme = integers(self.bits, section.group_size, zeros=self.zeros is not None)
        stored_inputs, stored_groups = inputs[order].to(device), groups[sources].to(device)

        def read(outputs: Features) -> BlockWeights:
            strings = self.words(outputs).t().flatten().view(torch.uint8).view(len(outputs), -1)
            tables = {name: table[:, stored_groups] for name, table in self._tables(outputs).items()}
            return BlockFields(scheme, unpack_bytes(strings, self.bits)[:, stored_inputs], **tables).pack()

        return assemble(layer, device, read, order)

    def _tables(self, outputs: Features) -> dict[str, Tensor]:
        return {"scales": self.scales(outputs)} | ({} if self.zeros is None else {"steps": self.zeros(outputs)})


def integer_bytes(layer: LayerTensors, bits: int, group: int, scales: str, *, zeros: bool) -> int:
    """What `Integers.read` gives. `scales` is a suffix."""
    scheme = integers(bits, checked_group(layer, group), zeros=zeros)
    return block_bytes(layer, scheme, factors=layer.dtype(scales) != torch.float16)


def checked_group(layer: LayerTensors, group: int) -> int:
    """The `regular_group`, if the kernels take it."""
    if (size := regular_group(group, layer.in_features)) < SMALLEST_GROUP:
        raise layer.refused(f"has groups of {group} inputs, where a multiple of {SMALLEST_GROUP} is needed")
    return size


def stored_groups(layer: LayerTensors, suffix: str, groups: int) -> Tensor | None:
    """The group of each input, unless the file has no such tensor, or one that its packer never filled in."""
    if not layer.has(suffix) or not (index := layer.read(suffix).long()).any() or (index == -1).all():
        return None
    if index.min() < 0 or index.max() >= groups:
        raise layer.damaged(f"its {suffix} names groups that it does not have")
    return index


def is_act_order(layer: LayerTensors, suffix: str) -> bool:
    """Whether a group's inputs lie apart."""
    if not layer.checkpoint.readable:
        return layer.checkpoint.quantization.act_order
    return layer.has(suffix) and bool((layer.read(suffix).diff() < 0).any())


def whole_runs(words: Tensor, bits: int) -> Tensor:
    """Pads int32 [words, outputs] to whole runs of inputs."""
    spare = -len(words) % (RUN * bits // 32)
    return torch.nn.functional.pad(words, (0, 0, 0, spare)) if spare else words

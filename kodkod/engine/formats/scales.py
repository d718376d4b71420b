"""Tables with a number for each tile of a matrix: for a group of inputs, a block, an output, or all of it."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from kodkod.engine.formats.blocks import RUN
from kodkod.engine.formats.cut import Features, index_of, listed
from kodkod.engine.formats.groups import LARGEST_GROUP
from kodkod.engine.formats.stored import LayerTensors
from kodkod.system.units import ceil_div, round_up

SMALLEST_GROUP = 16


def group_inputs(layer: LayerTensors, groups: int) -> int:
    """The inputs in each of so many groups, of which the last may be short."""
    settings = layer.checkpoint.quantization
    own = settings.group_by_layer.get(layer.name)
    return _tile(layer, layer.in_features, groups, settings.group_sizes if own is None else [own])


def block_outputs(layer: LayerTensors, blocks: int) -> int:
    """The outputs in each of so many blocks, of which the last may be short."""
    return _tile(layer, layer.out_features, blocks, layer.checkpoint.quantization.block_heights)


def _tile(layer: LayerTensors, extent: int, count: int, stated: Collection[int]) -> int:
    """A size that the settings state wins. Without one, it is a power of two, or else divides the extent."""
    if count in (1, extent):
        return extent // count
    least = ceil_div(extent, max(count, 1))
    for sizes in (stated, [1 << (least - 1).bit_length()], [least] if least * count == extent else []):
        if len(fitting := [size for size in sizes if ceil_div(extent, size) == count]) == 1:
            return fitting[0]
        if fitting:
            raise layer.damaged(f"its quantization_config leaves open whether its groups have {sorted(fitting)} inputs")
    raise layer.damaged(f"it has {count} scales along {extent} features, which fits no size of group")


def regular_group(group: int, inputs: int) -> int:
    """The largest power of two that no group's boundary cuts. Kernels take it from `SMALLEST_GROUP` up."""
    return LARGEST_GROUP if group >= inputs else math.gcd(group, LARGEST_GROUP)


def in_regular_groups(table: Tensor, group: int, inputs: int) -> Tensor:
    """Repeats the columns of a table [outputs, groups], for groups of `regular_group` over whole runs of inputs."""
    depth, size = round_up(inputs, RUN), regular_group(group, inputs)
    if size >= group and ceil_div(depth, size) == table.shape[1]:
        return table
    return table[:, (torch.arange(0, depth, size, device=table.device) // group).clamp(max=table.shape[1] - 1)]


@dataclass(frozen=True)
class Tiled:
    """A table in the files, with its rows along the outputs. Axes of one entry may be added or left out."""

    layer: LayerTensors
    suffix: str
    height: int  # of a tile, in outputs
    group: int  # and in inputs

    @classmethod
    def of(cls, layer: LayerTensors, suffix: str, dtypes: tuple[torch.dtype, ...]) -> "Tiled":
        shape = layer.shape(suffix)
        layer.require(suffix, dtypes, *shape)
        return cls(layer, suffix, block_outputs(layer, (*shape, 1)[0]), group_inputs(layer, math.prod(shape[1:])))

    def read(self, outputs: Features, device: torch.device) -> Tensor:
        """[outputs, groups]."""
        layer = self.layer
        if self.height == 1 and layer.shape(self.suffix):
            return layer.read_part(self.suffix, index_of(outputs), device=device).reshape(len(outputs), -1)
        table = layer.read(self.suffix).reshape(ceil_div(layer.out_features, self.height), -1)
        return table[listed(outputs) // self.height].to(device)

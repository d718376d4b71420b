"""A block-quantized matrix, packed as the kernels receive it, and unpacked into its fields."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.ops.bits import pack_bytes, unpack_bytes
from kodkod.kernels.ops.blocks.schemes import Scheme
from kodkod.system.units import ceil_div

BY_COLUMN = {
    "words": torch.int32,
    "highs": torch.uint8,
    "signs": torch.int32,
    "steps": torch.uint8,
    "offset_steps": torch.uint8,
    "scales": torch.float16,
    "offsets": torch.float16,
    "factors": torch.float32,
}
"""The tensors of `BlockWeights` whose last axis is the columns."""


@dataclass(frozen=True)
class BlockWeights:
    """Down each column, a field is a little-endian bit string. What the scheme lacks is None."""

    scheme: Scheme
    order: Tensor  # int32 [depth]: the input feature that each stored row holds, or -1. A multiple of 32 rows
    in_features: int
    out_features: int
    words: Tensor  # int32 [depth * bits / 32, columns]. There may be any number of columns, from out_features up
    highs: Tensor | None = None  # uint8 [depth / width * high_bits / 8, columns]
    signs: Tensor | None = None  # int32 [depth / 32, columns]
    steps: Tensor | None = None  # uint8 [groups * step_bits / 8, rounded up, columns]
    offset_steps: Tensor | None = None  # the same
    scales: Tensor | None = None  # float16 [blocks, columns]
    offsets: Tensor | None = None  # the same
    factors: Tensor | None = None  # float32 [columns], with any scheme. Products apply them to their float32 sums
    bias: Tensor | None = None  # float16 [out_features]

    @property
    def depth(self) -> int:
        return len(self.order)

    @property
    def columns(self) -> int:
        return self.words.shape[1]

    @property
    def family(self) -> Hashable:
        """A key that is equal for matrices that one launch can multiply."""
        return "blocks", self.depth

    @property
    def kind(self) -> str:
        return self.scheme.name

    @property
    def signature(self) -> Hashable:
        """A key that is equal for matrices that run the very same kernels."""
        in_order = bool((self.order.diff() == 1).all())
        return self.scheme, in_order, self.factors is None, self.bias is None, self.in_features, self.out_features

    @property
    def by_column(self) -> dict[str, Tensor]:
        return {name: tensor for name in BY_COLUMN if (tensor := getattr(self, name)) is not None}

    def fields(self, columns: slice = slice(None)) -> "BlockFields":
        scheme, own = self.scheme, {name: x[..., columns].t() for name, x in self.by_column.items()}

        def unpacked(name: str, bits: int) -> Tensor:
            return unpack_bytes(own.pop(name).clone(memory_format=torch.contiguous_format).view(torch.uint8), bits)

        codes = unpacked("words", scheme.bits * scheme.width)
        if scheme.high_bits:
            codes = codes | unpacked("highs", scheme.high_bits).short() << 8
        if scheme.signs:
            own["signs"] = unpacked("signs", 1)
        for name in own.keys() & {"steps", "offset_steps"}:
            own[name] = unpacked(name, scheme.step_bits)[:, : ceil_div(self.depth, scheme.group)]
        return BlockFields(scheme, codes, **own)


@dataclass(frozen=True)
class BlockFields:
    """The numbers of a matrix, an element each, and a row for each output. What the scheme lacks is None."""

    scheme: Scheme
    codes: Tensor  # uint8 [outputs, depth / width], or any integers if there are high bits. Depth is a multiple of 32
    signs: Tensor | None = None  # uint8 [outputs, depth]: 1 negates
    steps: Tensor | None = None  # uint8 [outputs, groups]
    offset_steps: Tensor | None = None  # the same
    scales: Tensor | None = None  # [outputs, blocks]: float16, or any floats if there are no offsets
    offsets: Tensor | None = None  # float16 [outputs, blocks]
    factors: Tensor | None = None  # float32 [outputs]

    @property
    def depth(self) -> int:
        return self.codes.shape[1] * self.scheme.width

    def take_inputs(self, runs: Tensor) -> "BlockFields":
        """Keeps these runs of 32 inputs, in this order. Groups and blocks that this cuts become smaller ones."""
        scheme, runs = self.scheme, runs.cpu().long()
        starts = (32 * runs[:, None] + torch.tensor([0, 16])).flatten()

        def whole(size: int) -> int:
            breaks = (starts // size).diff().nonzero().flatten() + 1
            return math.gcd(size, *(16 * breaks).tolist())

        def taken(tensor: Tensor | None, old: int, new: int) -> Tensor | None:
            return None if tensor is None else tensor[:, (starts[:: new // 16] // old).to(tensor.device)]

        def in_runs(tensor: Tensor) -> Tensor:
            return torch.unflatten(tensor, 1, (self.depth // 32, -1))[:, runs.to(tensor.device)].flatten(1)

        block = whole(scheme.block)
        group = min(whole(scheme.group), block)
        return replace(
            self,
            scheme=replace(scheme, group=group, block=block),
            codes=in_runs(self.codes),
            signs=None if self.signs is None else in_runs(self.signs),
            steps=taken(self.steps, scheme.group, group),
            offset_steps=taken(self.offset_steps, scheme.group, group),
            scales=taken(self.scales, scheme.block, block),
            offsets=taken(self.offsets, scheme.block, block),
        )

    def pack(self) -> BlockWeights:
        """A matrix with its inputs in order and no bias. It has factors if these do, or as `in_half_range` says."""
        scheme, (outputs, depth) = self.scheme, (len(self.codes), self.depth)
        assert depth % 32 == 0 and bool(scheme.grid) == (scheme.values == "grid")
        own = {"words": pack_bytes(self.codes.to(torch.uint8), scheme.bits * scheme.width).view(torch.int32)}
        if scheme.high_bits:
            own["highs"] = pack_bytes((self.codes >> 8).to(torch.uint8), scheme.high_bits)
        if self.signs is not None:
            own["signs"] = pack_bytes(self.signs, 1).view(torch.int32)
        for name, steps in (("steps", self.steps), ("offset_steps", self.offset_steps)):
            if steps is not None:
                assert steps.shape == (outputs, ceil_div(depth, scheme.group))
                own[name] = pack_bytes(steps, scheme.step_bits)
        factors = self.factors
        if self.scales is not None:
            assert self.scales.shape == (outputs, ceil_div(depth, scheme.block))
            own["scales"] = self.scales
            if self.scales.dtype != torch.float16 or scheme.values == "e4m3":
                assert not scheme.offsets
                own["scales"], moved = in_half_range(self.scales)
                factors = moved if factors is None else moved * factors
        for name, tensor in (("offsets", self.offsets), ("factors", factors)):
            if tensor is not None:
                own[name] = tensor
        order = torch.arange(depth, dtype=torch.int32, device=self.codes.device)
        return BlockWeights(scheme, order, depth, outputs, **{name: x.t().contiguous() for name, x in own.items()})


def in_half_range(scales: Tensor) -> tuple[Tensor, Tensor]:
    """Splits scales [outputs, blocks] into float16 ones below 2, and a float32 factor for each output. That is exact
    for a lone block, and for BF16 down to 2^-17 of an output's largest. FP32 is rounded to 11 bits."""
    scales = scales.float()
    if scales.shape[1] == 1:
        return torch.ones_like(scales, dtype=torch.float16), scales[:, 0]
    factors = (scales.abs().amax(1).view(torch.int32) & 0x7F800000).clamp(min=1 << 23).view(torch.float32)
    return (scales / factors[:, None]).half(), factors


def side_by_side(parts: Sequence[BlockWeights]) -> BlockWeights:
    """Joins the outputs of matrices that have one scheme and order, and neither padding columns nor biases."""
    if len(parts) == 1:
        return parts[0]
    joined = {name: torch.cat([part.by_column[name] for part in parts], -1) for name in parts[0].by_column}
    return replace(parts[0], out_features=sum(part.out_features for part in parts), **joined)  # type: ignore[arg-type]


def padded_columns(tensor: Tensor, multiple: int) -> Tensor:
    spare = -tensor.shape[-1] % multiple
    return F.pad(tensor, (0, spare)) if spare else tensor

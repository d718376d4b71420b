"""Quantized matrices as every kernel backend receives them: still packed, close to their layout on disk."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from kodkod.kernels.ops.blocks.weights import BlockWeights
from kodkod.system.units import ceil_div

Linear = Callable[[Tensor], Tensor]
"""[rows, in_features] -> [rows, out_features], in the activation dtype."""

Codebook = Literal["3inst", "mcg", "mul1"]
MULTIPLIERS: dict[Codebook, int] = {"3inst": 89226354, "mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}
INCREMENTS: dict[Codebook, int] = {"3inst": 64248484, "mcg": 0, "mul1": 0}
HALVES_MASK, HALVES_FLIP = 0x8FFF8FFF, 0x3B603B60  # 3inst and mcg: turns a hash into two FP16 numbers to add
MUL1_STEP, MUL1_BIAS = 887 / 131072, -10.3828125  # mul1: (1024 + the hash's byte sum) * step + bias
HADAMARD_BLOCK = 128

BLOCK_WEIGHTS = 1 << 22
"""Weights that are unpacked at once when a matrix is decoded or rearranged, which bounds the temporaries."""

MAX_SPLITS = 8
"""The most splits of a product's depth. Reading them is unrolled, so that all the loads wait together."""

TILE_WEIGHTS = 1 << 26
"""Weights that a prefill holds in FP16 at once. A narrower product would leave much of a large card idle."""


@dataclass(frozen=True)
class Section:
    """Consecutive stored rows of one bit width."""

    bits: int
    rows: int  # a multiple of 32
    group_size: int  # rows that share a scale: a power of two from 16 to 32768; the last group may be short

    @property
    def words(self) -> int:
        return self.rows * self.bits // 32

    @property
    def groups(self) -> int:
        return ceil_div(self.rows, self.group_size)


@dataclass(frozen=True)
class GroupedWeights:
    """EXL2 and GPTQ: weight = f16((code - zero) * scale), with a scale for each group of stored rows and column.

    A 4-bit number per group and column says the rest. In EXL2 it is a scale code: the scale is
    f16((nibble + 1)^2 * scales[group]) and zero is 2^(bits - 1). In GPTQ zero is nibble + zero_offset.
    """

    words: Tensor  # int32 [words, columns]: down each column, the codes as a little-endian bit string
    sections: tuple[Section, ...]
    order: Tensor  # int32 [stored rows]: the input feature that each holds, or -1 for padding
    nibbles: Tensor  # int32 [groups, columns / 8], lowest nibble first
    scales: Tensor  # float16: [groups] for EXL2, [groups, columns] for GPTQ
    zero_offset: int | None  # None for EXL2
    bias: Tensor | None  # float16 [out_features]
    in_features: int
    out_features: int

    @property
    def depth(self) -> int:
        return len(self.order)

    @property
    def columns(self) -> int:
        return self.words.shape[1]

    @property
    def family(self) -> Hashable:
        """A key that is equal for matrices that one launch can multiply."""
        return self.zero_offset, self.depth

    @property
    def kind(self) -> str:
        if self.zero_offset is not None:
            return "GPTQ"
        return f"EXL2 {'/'.join(str(section.bits) for section in self.sections)}-bit"

    @property
    def signature(self) -> Hashable:
        """A key that is equal for matrices that run the very same kernels."""
        in_order = bool((self.order.diff() == 1).all())
        return self.sections, self.zero_offset, in_order, self.bias is None, self.in_features, self.out_features

    def spans(self) -> Iterator[tuple[Section, slice, slice, slice]]:
        """Each section with its stored rows, its rows of `words`, and its groups."""
        row = word = group = 0
        for s in self.sections:
            yield s, slice(row, row + s.rows), slice(word, word + s.words), slice(group, group + s.groups)
            row, word, group = row + s.rows, word + s.words, group + s.groups


@dataclass(frozen=True)
class TrellisWeights:
    """EXL3: weight = diag(input_scales) H Q H diag(output_scales), with Q coded in 16x16 tiles of trellis bits."""

    tiles: Tensor  # int32 [depth / 16, columns / 16, 8 * rate]; both sides are padded to whole Hadamard blocks
    codebook: Codebook
    input_scales: Tensor  # float16 [depth]
    output_scales: Tensor  # float16 [columns]
    bias: Tensor | None  # float16 [out_features]
    in_features: int
    out_features: int

    @property
    def depth(self) -> int:
        return self.tiles.shape[0] * 16

    @property
    def columns(self) -> int:
        return self.tiles.shape[1] * 16

    @property
    def family(self) -> Hashable:
        """A key that is equal for matrices that one launch can multiply."""
        return self.codebook, self.depth

    @property
    def pair_bits(self) -> int:
        """Bits that two weights take: twice the rate, so that half rates are whole numbers too."""
        return self.tiles.shape[2] // 4

    @property
    def kind(self) -> str:
        return f"EXL3 {self.codebook} {self.pair_bits / 2:g}-bit"

    @property
    def signature(self) -> Hashable:
        """A key that is equal for matrices that run the very same kernels."""
        return self.codebook, self.pair_bits, self.bias is None, self.in_features, self.out_features


Weights = GroupedWeights | TrellisWeights | BlockWeights


def column_blocks(depth: int, columns: int, budget: int = BLOCK_WEIGHTS) -> Iterator[slice]:
    """Cuts a matrix into runs of columns with about `budget` weights, on Hadamard block boundaries."""
    width = max(1, budget // depth // HADAMARD_BLOCK) * HADAMARD_BLOCK
    for first in range(0, columns, width):
        yield slice(first, min(first + width, columns))


def moved(weights: Weights, device: torch.device) -> Weights:
    tensors = {name: value.to(device) for name, value in vars(weights).items() if isinstance(value, Tensor)}
    return dataclasses.replace(weights, **tensors)  # type: ignore[arg-type]

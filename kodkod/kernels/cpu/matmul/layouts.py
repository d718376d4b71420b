"""The tensors of a CPU's matrix, as they lie in memory. Columns come in *panels*, so a run of them has no gaps."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from kodkod.kernels.ops.blocks.schemes import Scheme
from kodkod.kernels.ops.weights import Codebook, Section


class SectionLayout(NamedTuple):
    section: Section
    codes: Tensor  # int32 [panels, runs, bits, panel]: see `packing`
    scales: Tensor  # [panels, groups, panel]: uint8 (nibble + 1)^2 - 1 in EXL2, and float16 in GPTQ
    extras: Tensor  # float32 [groups], the groups' scales in EXL2; uint8 [panels, groups, panel], the zeros in GPTQ


@dataclass(frozen=True)
class _Layout:
    features: tuple[int, int]  # in and out
    bias: Tensor | None  # float32 [out_features], or padded


@dataclass(frozen=True)
class GroupedLayout(_Layout):
    sections: tuple[SectionLayout, ...]
    order: Tensor  # int32 [stored rows]: the input feature that each holds, or -1
    affine: bool  # GPTQ

    @property
    def format(self) -> str:
        return "GPTQ" if self.affine else "EXL2"

    @property
    def tensors(self) -> list[Tensor]:
        return [self.order, *(tensor for each in self.sections for tensor in (each.codes, each.scales, each.extras))]


@dataclass(frozen=True)
class TrellisLayout(_Layout):
    arcs: Tensor  # int16 [columns / 32, depth / 16, 16 * pair bits]
    codebook: Codebook
    input_scales: Tensor  # float16 [depth]
    output_scales: Tensor  # float16 [columns]

    @property
    def format(self) -> str:
        return f"EXL3 {self.codebook}"

    @property
    def tensors(self) -> list[Tensor]:
        return [self.arcs, self.input_scales, self.output_scales]


@dataclass(frozen=True)
class DenseLayout(_Layout):
    weight: Tensor  # [out_features, in_features], in its file's dtype

    @property
    def format(self) -> str:
        return "unquantized"

    @property
    def tensors(self) -> list[Tensor]:
        return [self.weight]


@dataclass(frozen=True)
class BlockLayout(_Layout):
    scheme: Scheme
    panels: Tensor  # uint8 [panels, bytes]: see `block_panels`
    depth: int
    factored: bool  # whether the columns have factors
    order: Tensor | None  # int32 [depth], unless the inputs are in order and have no padding

    @property
    def format(self) -> str:
        return self.scheme.name

    @property
    def panel(self) -> int:
        return self.panels.shape[1] // (self.scheme.column_bytes(self.depth) + 4 * self.factored)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.panels] if self.order is None else [self.panels, self.order]


Layout = GroupedLayout | BlockLayout | TrellisLayout | DenseLayout

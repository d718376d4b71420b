"""One projection of all a layer's experts, in a few tensors that a kernel indexes by expert."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.gpu.fusion.expert_epilogue import GateEpilogue, MixEpilogue
from kodkod.kernels.gpu.fusion.input_transform import Form, input_table
from kodkod.kernels.gpu.fusion.operands import InputBuffer
from kodkod.kernels.gpu.fusion.routing import Picks
from kodkod.kernels.ops.blocks.schemes import Scheme
from kodkod.kernels.ops.blocks.weights import BlockWeights
from kodkod.kernels.ops.expert_costs import ExpertLoad
from kodkod.kernels.ops.weights import Codebook, Section, TrellisWeights, Weights

BLOCKS = "block-quantized"

_ALIGNMENT = 16  # elements, for each part of each expert


@dataclass(frozen=True)
class Packing:
    """A matrix without its tensors."""

    format: str
    in_features: int
    out_features: int
    depth: int
    columns: int
    zero_offset: int | None = None
    codebook: Codebook | None = None
    sections: tuple[Section, ...] = ()
    pair_bits: int = 0
    scheme: Scheme | None = None
    factors: bool = False

    @classmethod
    def of(cls, matrix: Weights | Tensor) -> "Packing":
        if isinstance(matrix, Tensor):
            columns, depth = matrix.shape
            return cls("unquantized", depth, columns, depth, columns)
        sizes = matrix.in_features, matrix.out_features, matrix.depth, matrix.columns
        if isinstance(matrix, TrellisWeights):
            return cls(f"EXL3 {matrix.codebook}", *sizes, codebook=matrix.codebook, pair_bits=matrix.pair_bits)
        if isinstance(matrix, BlockWeights):
            return cls(BLOCKS, *sizes, scheme=matrix.scheme, factors=matrix.factors is not None)
        name = "EXL2" if matrix.zero_offset is None else f"GPTQ v{2 - matrix.zero_offset}"
        return cls(name, *sizes, zero_offset=matrix.zero_offset, sections=matrix.sections)

    @property
    def packed(self) -> bool:
        return bool(self.sections or self.codebook or self.scheme)

    @property
    def name(self) -> str:
        """Equal for matrices that run the same loops."""
        return self.scheme.name if self.scheme else self.format.split()[0]

    @property
    def family(self) -> "Packing":
        """A key that is equal for matrices that one launch can multiply."""
        return replace(self, sections=(), pair_bits=0, scheme=None, factors=False)

    def __str__(self) -> str:
        return f"{self.format}, {self.in_features} x {self.out_features} stored as {self.depth} x {self.columns}"


class ExpertStack(NamedTuple):
    """One matrix of every expert. If all are packed alike, a kernel finds one without a load, and so starts sooner."""

    parts: tuple[Tensor, ...]  # flat, one expert after another. What several share, such as a grid, is there once
    sizes: tuple[int, ...]  # of each expert's parts, or 0 for one that all share
    codes: tuple[int, ...]  # that say how it is packed
    table: tuple[Tensor, ...]  # if they differ, int32 [experts, parts + codes]: where each part starts, over 16


@dataclass(frozen=True)
class ExpertJob:
    """A step's product with gate and up, or with down."""

    picks: Picks
    rows: int
    load: ExpertLoad
    stacks: Sequence[ExpertStack]
    input_buffers: Sequence[InputBuffer]  # for each stack
    sharing: int  # consecutive picks that share a row of the input buffers
    sums: Tensor  # [splits, picks, the stacks' columns side by side]: float16 for MANY, otherwise float32


class ExpertProduct(Protocol):
    """A backend's way to multiply by one or two stacks."""

    columns: int  # of each matrix, padded

    def codes(self, packing: Packing) -> Sequence[int]:
        """The numbers that tell a kernel the packing. None may be 1, which Triton would turn into a constant."""

    def form(self, load: ExpertLoad) -> Form: ...

    def block(self, load: ExpertLoad) -> int:
        """The most picks in a block."""

    def splits(self, load: ExpertLoad, blocks: int, most: int) -> int: ...

    def multiply(self, job: ExpertJob, ending: GateEpilogue | MixEpilogue | None) -> bool:
        """Launches the product. Returns whether the epilogue `ending` was fused into it."""


class Stacker:
    """Takes the experts' matrices one at a time, and keeps only the backend's form of them."""

    def __init__(self, repack: Callable[[Weights], tuple[Tensor, ...]]) -> None:
        self._repack = repack
        self._parts: list[list[Tensor]] = []
        self.packings: list[Packing] = []
        self.inputs: list[Tensor] = []  # each one's `input_table`
        self.outputs: list[Tensor] = []  # EXL3's output scales

    def add(self, matrix: Weights | Tensor) -> None:
        self.packings.append(Packing.of(matrix))
        if isinstance(matrix, Tensor):
            parts: tuple[Tensor, ...] = (matrix.half(),)
            self.inputs.append(torch.arange(matrix.shape[1], dtype=torch.int32, device=matrix.device))
        else:
            parts = self._repack(matrix)
            self.inputs.append(input_table(matrix))
        if isinstance(matrix, TrellisWeights):
            self.outputs.append(matrix.output_scales[: matrix.out_features])
        self._parts.append([_aligned(part) for part in parts])

    def take(self, codes: Callable[[Packing], Sequence[int]], *, tabled: bool) -> ExpertStack:
        """Joins the single matrices and frees them, so that only one projection is ever in memory twice."""
        by_part, self._parts = list(zip(*self._parts, strict=True)), []
        parts, starts = zip(*(_joined(pieces, tabled) for pieces in by_part), strict=True)
        sizes = tuple(_ALIGNMENT * own[1] if len(own) > 1 else 0 for own in starts)
        stack = ExpertStack(parts, sizes, tuple(codes(self.packings[0])), ())
        if not tabled:
            return stack
        entries = [[*own, *codes(packing)] for packing, *own in zip(self.packings, *starts, strict=True)]
        return stack._replace(table=(torch.tensor(entries, dtype=torch.int32, device=parts[0].device),))


def _joined(pieces: Sequence[Tensor], tabled: bool) -> tuple[Tensor, list[int]]:
    """The pieces as one tensor, and where each starts, over 16. Without a table, all share one piece or none do."""
    shares = tabled or all(piece is pieces[0] for piece in pieces)
    keys = [id(piece) if shares else index for index, piece in enumerate(pieces)]
    distinct = dict(zip(keys, pieces, strict=True))
    ends = itertools.accumulate((len(piece) // _ALIGNMENT for piece in distinct.values()), initial=0)
    starts = dict(zip(distinct, ends, strict=False))
    return torch.cat(list(distinct.values())), [starts[key] for key in keys]


def _aligned(part: Tensor) -> Tensor:
    """Flat and padded. A tensor that is so already stays the same object."""
    part = part if part.dim() == 1 else part.flatten()
    return F.pad(part, (0, -len(part) % _ALIGNMENT)) if len(part) % _ALIGNMENT else part

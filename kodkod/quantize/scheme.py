"""What a conversion asks of a format."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor

from kodkod.models.specs import BlockSpec, MatrixSpec, NormSpec
from kodkod.quantize.hessian import Moments
from kodkod.quantize.source import SourceModel

Tensors = dict[str, Tensor]


class Scheme(Protocol):
    """A format's quantizer. Its constructor refuses a model or a bitrate that the format cannot hold.

    A *layout* says how wide each part of a matrix is stored. It is a tensor, so that a stopped conversion can keep it.
    """

    name: str
    alignment: int  # outputs are padded to a multiple of this
    source: SourceModel
    bits: float
    head_bits: int

    def harm(self, weight: Tensor, moments: Moments, sensitivity: Tensor) -> Tensor:
        """The loss that rounding a matrix [out, in] would cause, in the form that `allocate` takes."""

    def allocate(self, harms: Mapping[MatrixSpec, Tensor]) -> dict[MatrixSpec, Tensor]:
        """The layouts of these matrices, and the head's. Each has the mean harm of the copies that it leads."""

    def effort(self, matrix: MatrixSpec) -> int:
        """The total that `quantize` reports to `advance` for this matrix."""

    def quantize(
        self, weight: Tensor, moments: Moments, sensitivity: Tensor, layout: Tensor, advance: Callable[[int], None]
    ) -> Tensors:
        """The tensors of a quantized matrix, by suffix."""

    def round(self, weight: Tensor, bits: int, advance: Callable[[int], None]) -> Tensors:
        """The same for a matrix whose inputs are unknown, at one width."""

    def plain(self, module: str) -> Tensors:
        """The embedding or a norm, as the format stores it."""

    def norms(self, block: BlockSpec) -> Tensors: ...

    def write(self, folder: Path, parts: Sequence[Path], calibration: str, shape: tuple[int, int]) -> None:
        """Fills a model's folder. `calibration` names the text, which had `shape` rows and tokens in each."""


def first_tensors(scheme: Scheme) -> Tensors:
    """The embedding, and what else comes before the first block."""
    return {name: x for module in scheme.source.first_modules for name, x in scheme.plain(module).items()}


def unquantized_tensors(scheme: Scheme, block: BlockSpec) -> Tensors:
    """A block's norms and other small tensors. Matrices become FP16, and a delta-net's constants keep their type."""
    tensors = {name: scheme.source.checkpoint.read(name) for name in block.plain}
    return scheme.norms(block) | {name: x.half() if x.ndim == 2 else x for name, x in tensors.items()}


def norm_tensors(scheme: Scheme, norm: NormSpec) -> Tensors:
    """A norm outside the blocks, with any further tensors of what stands in its place."""
    return scheme.plain(norm.name) | {name: scheme.source.checkpoint.read(name).half() for name in norm.plain}


def linear_tensors(scheme: Scheme, matrix: MatrixSpec, packed: Tensors) -> Tensors:
    """A quantized matrix and its bias, under their full names."""
    if matrix in scheme.source.divisors and "svh" in packed:
        packed = packed | {"svh": packed["svh"] / scheme.source.divisors[matrix]}
    if (bias := scheme.source.bias(matrix)) is not None:
        packed = packed | {"bias": F.pad(bias.half(), (0, -len(bias) % scheme.alignment))}
    return {f"{matrix.name}.{suffix}": tensor.cpu() for suffix, tensor in packed.items()}

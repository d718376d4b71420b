"""A layer's experts in a checkpoint. One kernel multiplies them all, so they must have one format."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import overload

from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.formats.registry import find_linears
from kodkod.engine.formats.stored import StoredLinear
from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.experts import Expert
from kodkod.kernels.ops.weights import Weights
from kodkod.models.specs import MlpSpec

StoredExpert = tuple[StoredLinear, ...]
"""Gate, up and down."""


def find_experts(checkpoint: Checkpoint, specs: Sequence[MlpSpec]) -> list[StoredExpert]:
    """Checks their headers."""
    assert all(spec.activation == "silu" for spec in specs)
    experts = [tuple(find_linears(checkpoint, spec.matrices)) for spec in specs]
    first = experts[0][0]
    wanted = _family(first)
    for linear in itertools.chain.from_iterable(experts):
        if _family(linear) != wanted:
            raise KodkodError(
                f"In {checkpoint.folder}, {first.layer.name} is {wanted}, but {linear.layer.name} is "
                f"{_family(linear)}. The experts of a layer may differ in bits, but not in format or codebook. "
                "Use a version of the model as its converter wrote it, or make one with kodkod convert."
            )
    return experts


def _family(linear: StoredLinear) -> str:
    format = linear.format
    return f"{format.name} {format.codebook(linear.layer)}".strip() if format.quantized else "unquantized"


@dataclass(frozen=True)
class ExpertReader(Sequence[Expert]):
    """Reads an expert whenever it is asked for, so that the files' layout of a layer is never held whole."""

    stored: Sequence[StoredExpert]
    kernels: Kernels

    def __len__(self) -> int:
        return len(self.stored)

    def __iter__(self) -> Iterator[Expert]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Expert: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Expert]: ...
    def __getitem__(self, index: int | slice) -> Expert | Sequence[Expert]:
        if isinstance(index, slice):
            return ExpertReader(self.stored[index], self.kernels)
        return Expert(*map(self._read, self.stored[index]))

    def _read(self, linear: StoredLinear) -> Weights | Tensor:
        layer = linear.layer
        if layer.has("bias") and layer.read("bias").any():  # GPTQ's older quantizers give every matrix one of zeros
            raise layer.damaged("it has a bias, which no expert of this family has")
        if not linear.format.quantized:
            return linear.read_dense(self.kernels)[0]
        return replace(linear.read(self.kernels.device), bias=None)

"""A layer's experts in a checkpoint. Kernels hold them as one stack, so they must all be stored alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import overload

from torch import Tensor

from kodkod.engine.checkpoint import Checkpoint
from kodkod.engine.formats import StoredLinear, find_linear
from kodkod.engine.formats.dense import StoredDense
from kodkod.engine.layers.specs import MlpSpec
from kodkod.errors import KodkodError
from kodkod.kernels.experts import Expert
from kodkod.kernels.tiers import Kernels
from kodkod.kernels.weights import Weights

StoredExpert = tuple[StoredLinear, ...]
"""Gate, up and down."""


def find_experts(checkpoint: Checkpoint, specs: Sequence[MlpSpec]) -> list[StoredExpert]:
    """Checks their headers."""
    assert all(spec.activation == "silu" for spec in specs)
    experts = [
        tuple(find_linear(checkpoint, m.name, m.in_features, m.out_features) for m in spec.matrices) for spec in specs
    ]
    first = experts[0]
    for linear in first[1:]:
        if _family(linear) != _family(first[0]):
            raise _unlike(first[0], linear)
    for role, model in enumerate(first):
        wanted = _storage(model)
        for expert in experts[1:]:
            if _storage(expert[role]) != wanted:
                raise _unlike(model, expert[role])
    return experts


def _family(linear: StoredLinear) -> str:
    if linear.format == "EXL3":
        return f"EXL3 {next(filter(linear.layer.has, ('mcg', 'mul1')), '3inst')}"
    return "unquantized" if isinstance(linear, StoredDense) else linear.format


def _storage(linear: StoredLinear) -> str:
    layer = linear.layer
    if isinstance(linear, StoredDense):
        return linear.format
    if linear.format == "EXL3":
        return f"{_family(linear)} at {layer.shape('trellis')[2] / 16:g} bits"
    if linear.format == "GPTQ":
        return f"GPTQ in {layer.shape('scales')[0]} groups"
    return f"EXL2 at {32 * layer.shape('q_weight')[0] / layer.in_features:g} bits in {layer.shape('q_scale')[0]} groups"


def _unlike(one: StoredLinear, other: StoredLinear) -> KodkodError:
    return KodkodError(
        f"In {one.layer.checkpoint.folder}, {one.layer.name} is {_storage(one)}, but {other.layer.name} is "
        f"{_storage(other)}. The experts of a layer must have one format, and the same bit widths as each other. "
        "Use a version of the model as its converter wrote it, or make one with kodkod convert."
    )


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
        if isinstance(linear, StoredDense):
            return linear.read(self.kernels)[0]
        return replace(linear.read(self.kernels.device), bias=None)

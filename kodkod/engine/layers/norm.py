"""RMSNorm weights, and the norm that also adds a layer's output to the residual."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.projection import Product, Projection, Residual, RmsNorm
from kodkod.models.specs import IDENTITY_EPS, NormSpec


@dataclass(frozen=True)
class Norm:
    kernels: Kernels
    weights: RmsNorm

    def __call__(self, residual: Residual, delta: Product | None, then: Projection) -> tuple[Residual, Product]:
        """The sum of residual and delta, and the projection of that sum normalised."""
        if self.weights.eps != IDENTITY_EPS:
            return self.kernels.add_norm(residual, delta, self.weights, then)
        # A deferred norm takes its scale from the squares of the norm before it, and those include the epsilon.
        residual, product = self.kernels.add_norm(Residual(residual.total), delta, self.weights, then)
        return Residual(residual.total), product

    def with_kernels(self, kernels: Kernels) -> Self:
        return replace(self, kernels=kernels)


class StoredNorm:
    """A norm's weight in a checkpoint. With `heads` it has a row for each head, of which those in `kept` are loaded.
    EXL2 stores every row, and other formats store one for all heads."""

    def __init__(
        self, checkpoint: Checkpoint, spec: NormSpec, heads: int | None = None, kept: range | None = None
    ) -> None:
        self._checkpoint = checkpoint
        self._kept = slice(None) if kept is None else slice(kept.start, kept.stop)
        self._name = f"{spec.name}.weight"
        self._shape = (spec.width,) if heads is None else (heads, spec.width)
        self.eps, self._offset, self._factor = spec.eps, spec.offset, spec.factor
        self.nbytes = 4 * spec.width * (1 if kept is None else len(kept))
        self._weighted = spec.weighted
        if not spec.weighted:
            return
        info = checkpoint.info(self._name)
        if info.shape not in (self._shape, (spec.width,)) or not info.dtype.is_floating_point:
            raise KodkodError(
                f"'{self._name}' in {checkpoint.folder} is {info.dtype} {list(info.shape)}, but config.json implies "
                f"floats of shape [{spec.width}]. Check that config.json belongs to these weights."
            )

    def read(self, device: torch.device) -> Tensor:
        stored = self._checkpoint.read(self._name, device) if self._weighted else torch.ones(1, device=device)
        weight = stored.float().add(self._offset).mul_(self._factor)
        return weight.expand(self._shape)[self._kept].clone(memory_format=torch.contiguous_format)

    def weights(self, device: torch.device) -> RmsNorm:
        return RmsNorm.of(self.read(device), self.eps)

    def load(self, kernels: Kernels) -> Norm:
        return Norm(kernels, self.weights(kernels.device))

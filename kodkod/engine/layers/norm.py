"""Norms and other small tensors of a checkpoint, and the norm that also adds a layer's output to the residual."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.sharding.exchange import Collectives
from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.projection import Identity, MeanResponse, Product, Projection, Residual, RmsNorm, widen
from kodkod.kernels.reference.linear import saturate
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

    def lagging(self) -> Self:
        """A copy that normalises the residual as it was before the addition."""
        return replace(self, weights=replace(self.weights, lags=True))

    def before(self, then: Projection) -> Self:
        """A copy that Triton can defer into this projection, though it is centred."""
        response = MeanResponse.of(then, self.weights.weight, self.kernels.dtype)
        return replace(self, weights=replace(self.weights, response=response))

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
        self._weighted, self._centred = spec.weighted, spec.centred
        if not spec.weighted:
            return
        info = checkpoint.info(self._name)
        if info.shape not in (self._shape, (spec.width,)) or not info.dtype.is_floating_point:
            raise _mismatch(checkpoint, self._name, (spec.width,))

    def read(self, device: torch.device) -> Tensor:
        stored = self._checkpoint.read(self._name, device) if self._weighted else torch.ones(1, device=device)
        weight = stored.float().add(self._offset).mul_(self._factor)
        return weight.expand(self._shape)[self._kept].clone(memory_format=torch.contiguous_format)

    def weights(self, device: torch.device) -> RmsNorm:
        return replace(RmsNorm.of(self.read(device), self.eps), centred=self._centred)

    def load(self, kernels: Kernels) -> Norm:
        return Norm(kernels, self.weights(kernels.device))


@dataclass(frozen=True)
class WideNorm:
    """An RMSNorm over all the heads of the queries or the keys, of which this rank may hold only some."""

    weights: RmsNorm  # of this rank's features
    collectives: Collectives | None
    share: float  # of each square here in the mean over all ranks
    _unprojected: Projection = field(default_factory=Identity)

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        if self.collectives is None:
            return kernels.add_norm(Residual(x.float()), None, self.weights, self._unprojected)[1].values()[0]
        wide = widen(x)
        squares = (wide.square().sum(1, keepdim=True) * self.share).float()
        self.collectives.add_up(squares)
        return saturate(wide * (squares + self.weights.eps).rsqrt() * self.weights.weight, x.dtype)


class StoredWideNorm:
    def __init__(self, checkpoint: Checkpoint, spec: NormSpec, kept: range, holders: int) -> None:
        """`holders` ranks have the `kept` features."""
        self._whole, self._kept, self._share = StoredNorm(checkpoint, spec), kept, 1 / (holders * spec.width)
        self.nbytes = 4 * len(kept)

    def load(self, device: torch.device, collectives: Collectives | None) -> WideNorm:
        weight = self._whole.read(device)[self._kept.start : self._kept.stop].clone()
        return WideNorm(RmsNorm.of(weight, self._whole.eps), collectives, self._share)


class StoredPlain:
    """A small tensor of floats, of which the rows in `kept` are loaded, as float32."""

    def __init__(self, checkpoint: Checkpoint, name: str, shape: tuple[int, ...], kept: range | None = None) -> None:
        self._checkpoint, self._name, self._kept = checkpoint, name, range(shape[0]) if kept is None else kept
        self.nbytes = 4 * len(self._kept) * math.prod(shape[1:])
        info = checkpoint.info(name)
        if info.shape != shape or not info.dtype.is_floating_point:
            raise _mismatch(checkpoint, name, shape)

    def read(self, device: torch.device) -> Tensor:
        return self._checkpoint.read(self._name, device)[self._kept.start : self._kept.stop].float().clone()


def _mismatch(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> KodkodError:
    info = checkpoint.info(name)
    return KodkodError(
        f"'{name}' in {checkpoint.folder} is {info.dtype} {list(info.shape)}, but config.json implies "
        f"floats of shape {list(shape)}. Check that config.json belongs to these weights."
    )

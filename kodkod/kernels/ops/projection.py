"""What a layer is made of, in every backend: projections, and the values that pass between them.

Each small operation of a layer stands between two projections, and is given both. A backend can then run the end of one
product, the operation and the start of the next product as one piece.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.ops.weights import Linear


class Product(Protocol):
    """A projection's result, which may not have been computed yet."""

    @property
    def rows(self) -> int: ...

    def values(self) -> tuple[Tensor, ...]:
        """[rows, out_features] for each matrix, in the activation dtype."""


class Projection(Protocol):
    """One to three matrices that read the same input, such as query, key and value."""

    def start(self, x: Tensor) -> Product:
        """x: [rows, in_features], in the activation dtype."""

    def __hash__(self) -> int: ...


MakeDense = Callable[[Sequence[Tensor], Sequence[Tensor | None]], Projection]
"""Makes a projection from unquantized weights, each [out_features, in_features], and their biases."""


@dataclass(frozen=True)
class Ready:
    outputs: tuple[Tensor, ...]

    @property
    def rows(self) -> int:
        return len(self.outputs[0])

    def values(self) -> tuple[Tensor, ...]:
        return self.outputs


@dataclass(frozen=True, eq=False)
class Separate:
    """A projection whose matrices are multiplied one by one."""

    linears: Sequence[Linear]

    def start(self, x: Tensor) -> Product:
        return Ready(tuple(linear(x) for linear in self.linears))


@dataclass(frozen=True, eq=False)
class Stacked:
    """A projection whose matrices are stored as one."""

    linear: Linear
    widths: list[int]

    def start(self, x: Tensor) -> Product:
        return Ready(self.linear(x).split_with_sizes(self.widths, dim=1))


@dataclass(frozen=True, eq=False)
class Trimmed:
    """A projection without its first inputs, which are given zeros, and without each matrix's first outputs."""

    whole: Projection
    inputs: int
    outputs: tuple[int, ...]

    def start(self, x: Tensor) -> Product:
        values = self.whole.start(F.pad(x, (self.inputs, 0)) if self.inputs else x).values()
        return Ready(tuple(y[:, first:] for y, first in zip(values, self.outputs, strict=True)))


@dataclass(frozen=True)
class Both:
    """Two products of one input, as one."""

    main: Product
    other: Product

    @property
    def rows(self) -> int:
        return self.main.rows

    def values(self) -> tuple[Tensor, ...]:
        return *self.main.values(), *self.other.values()


class Identity:
    def start(self, x: Tensor) -> Product:
        return Ready((x,))


@dataclass(frozen=True)
class OnlyMatrix:
    """A projection of one matrix, as a `Linear`."""

    projection: Projection

    def __call__(self, x: Tensor) -> Tensor:
        (y,) = self.projection.start(x).values()
        return y


@dataclass(frozen=True)
class Residual:
    total: Tensor  # float32 [rows, hidden]
    squares: Tensor | None = None  # the tensor of its `PartialSquares`, if a Triton norm has just computed them


@dataclass(frozen=True)
class MeanResponse:
    """What a projection makes of a norm's weight, less its biases. With that, a LayerNorm's mean can be subtracted
    from the projection's outputs instead of its inputs."""

    projection: Projection
    outputs: tuple[Tensor, ...]  # float32 [out_features] for each matrix

    @classmethod
    def of(cls, projection: Projection, weight: Tensor, dtype: torch.dtype) -> "MeanResponse":
        whole, biases = (projection.start(x[None].to(dtype)).values() for x in (weight, torch.zeros_like(weight)))
        return cls(projection, tuple(y[0].float() - bias[0] for y, bias in zip(whole, biases, strict=True)))


@dataclass(frozen=True)
class RmsNorm:
    weight: Tensor  # float32 [hidden]
    eps: float
    gain: float  # the weight's root mean square
    keeps: float = 1.0  # as the norm of a `Normed`, it multiplies the residual that the result is added to
    centred: bool = False  # the row's mean is subtracted first, which makes this a LayerNorm. Not for a `Normed`
    # It is of the residual before the addition. The norm that last read that residual must have the same epsilon.
    lags: bool = False
    response: MeanResponse | None = None  # of the projection after a centred norm, which Triton needs to defer it

    @classmethod
    def of(cls, weight: Tensor, eps: float) -> "RmsNorm":
        return cls(weight, eps, root_mean_square(weight))


@dataclass(frozen=True)
class Normed:
    """A product under an RMSNorm, on its way into the residual. Its values are float32, as Gemma's overflow FP16."""

    product: Product
    norm: RmsNorm

    @property
    def rows(self) -> int:
        return self.product.rows

    def values(self) -> tuple[Tensor, ...]:
        return (rms_norm(widen(self.product.values()[0]), self.norm.weight, self.norm.eps).float(),)


def unwrapped(delta: Product | None) -> tuple[Product | None, RmsNorm | None]:
    """Splits a `Normed` into its product and its norm, for a fused operation that applies the norm itself."""
    return (delta.product, delta.norm) if isinstance(delta, Normed) else (delta, None)


def kept(residual: Tensor, delta: Product | None) -> Tensor:
    """The residual as the values of `delta` are added to it."""
    return residual * delta.norm.keeps if isinstance(delta, Normed) and delta.norm.keeps != 1 else residual


def root_mean_square(scales: Tensor) -> float:
    """The root mean square, kept above 0 so that it can be a divisor."""
    return max(float(scales.float().square().mean().sqrt()), 1e-9)


def widen(x: Tensor) -> Tensor:
    """Moves to a type so much finer that the order of operations no longer shows once the result is narrowed again."""
    return x.double() if x.dtype == torch.float32 and x.device.type == "cpu" else x.float()


def rms_norm(x: Tensor, weight: Tensor, eps: float, centred: bool = False) -> Tensor:
    x = x - x.mean(-1, keepdim=True) if centred else x
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight

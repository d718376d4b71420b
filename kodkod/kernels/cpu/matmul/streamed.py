"""Matrices that live on the CPU, and visit a GPU for the products of a long prefill."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from kodkod.kernels.cpu.matmul.layouts import Layout
from kodkod.kernels.ops.activations import Activation
from kodkod.kernels.ops.backend import Gating
from kodkod.kernels.ops.costs import STREAMED_ROWS
from kodkod.kernels.ops.projection import Product, Projection, Ready
from kodkod.kernels.ops.weights import Weights
from kodkod.kernels.reference.pointwise import activated

Plain = tuple[Tensor, Tensor | None]
"""A weight [out_features, in_features], and its bias."""

Visit = Callable[[Tensor], tuple[Tensor, ...]]
"""A projection's products on the GPU, from float16 inputs there."""

_LARGEST = torch.finfo(torch.float16).max


class Movable(Projection, Protocol):
    def on(self, device: torch.device) -> Iterator[Weights | Plain]:
        """Copies of the matrices on `device`, each made when it is asked for."""

    def layouts(self) -> Sequence[Layout]: ...


@runtime_checkable
class MovableExperts(Protocol):
    def layouts(self, expert: int) -> Sequence[Layout]:
        """Those of an expert's gate, up and down."""


def rebuilding(own: Movable, device: torch.device, build: Callable[[Weights | Plain], Projection]) -> Visit:
    """The standard visit: each matrix in turn is copied whole while the host waits, and built anew on the GPU."""

    def multiply(x: Tensor, matrix: Weights | Plain) -> Tensor:
        return build(matrix).start(x).values()[0]

    return lambda x: tuple(map(partial(multiply, x), own.on(device)))


class _Remote(Ready):
    """Results on the GPU, which are fetched only if the CPU needs them."""

    def values(self) -> tuple[Tensor, ...]:
        return self._fetched

    @cached_property
    def _fetched(self) -> tuple[Tensor, ...]:
        return tuple(y.cpu().float() for y in self.outputs)


@dataclass(frozen=True, eq=False)
class Streamed:
    own: Movable
    device: torch.device
    visit: Visit

    def start(self, x: Tensor) -> Product:
        if len(x) < STREAMED_ROWS:
            return self.own.start(x)
        return self.start_there(x.half().to(self.device))

    def start_there(self, x: Tensor) -> Product:
        """Multiplies x, FP16 on the GPU and perhaps overflowed."""
        return _Remote(self.visit(x.clamp_(-_LARGEST, _LARGEST)))


def swiglu(gate_up: Product, then: Projection, activation: Activation = "silu", *, otherwise: Gating) -> Product:
    """SwiGLU that keeps a streamed layer's widest activations on the GPU."""
    if isinstance(gate_up, _Remote) and isinstance(then, Streamed):
        return then.start_there(activated(gate_up.outputs, activation))
    return otherwise(gate_up, then, activation)

"""The Triton tiers' way from one projection to the next. Either of them may belong to another tier."""

from dataclasses import dataclass, replace

import torch

from kodkod.kernels.gpu.fusion.epilogue import AddNorm, InnerNorm, Relay, StandIn, run_relay
from kodkod.kernels.gpu.fusion.input_transform import plain_inlet
from kodkod.kernels.gpu.fusion.operands import SHARES, Inlet, Outlet, Shares, Sums
from kodkod.kernels.gpu.linear import Feed, PackedProjection
from kodkod.kernels.gpu.side_projection import Tapped
from kodkod.kernels.ops.activations import GELU_CUBIC, GELU_LINEAR, Activation
from kodkod.kernels.ops.projection import Product, Projection, Residual, RmsNorm, unwrapped

_HEADROOM = 2.0**-10
"""The size of a typical input under a stand-in norm. The residual may grow 2^26 times in one addition before FP16
overflows, and shrink 16 times before its rounding gets coarser."""


@dataclass(frozen=True)
class Source:
    """A product as a kernel reads it. Making one launches the product."""

    sums: Sums
    splits: int
    rows: int

    @classmethod
    def of(cls, product: Product) -> "Source":
        if isinstance(product, Feed):
            return cls(*product.projection.multiply(product), product.rows)
        values = [x if x.stride(1) == 1 else x.contiguous() for x in product.values()]
        return cls(Sums(tuple(Outlet(x, x.stride(0), x.shape[1]) for x in values)), 1, len(values[0]))


class Sink:
    """A projection as a kernel writes to it."""

    def __init__(self, projection: Projection, rows: int, width: int, device: torch.device) -> None:
        self._projection = projection
        self.feed = projection.feed(rows) if isinstance(projection, PackedProjection | Tapped) else None
        self.inlets: tuple[Inlet, ...] = self.feed.inlets if self.feed else (plain_inlet(rows, width, device),)

    def product(self) -> Product:
        """Once the inlets are written."""
        return self.feed or self._projection.start(self.inlets[0].out)


def add_norm(
    residual: Residual, delta: Product | None, norm: RmsNorm, then: Projection, *, tails: bool
) -> tuple[Residual, Product]:
    before, (delta, inner) = residual.total.contiguous(), unwrapped(delta)
    rows, width = before.shape
    sink = Sink(then, rows, width, before.device)
    shares, divisor = (Shares(parts, width) for parts in before.new_empty(2, rows, SHARES))
    stage = AddNorm(before, before if delta is None else torch.empty_like(before), shares, norm.weight, norm.eps)
    if inner is not None:  # which needs whole rows too, so there is no tail
        stage, tails = stage._replace(inner=(InnerNorm(inner.weight, inner.eps),)), False
    result = Residual(stage.total, shares.parts)
    feed = sink.feed
    # The library's product has FP16 results, which a stand-in's would not fit.
    defers = feed is not None and feed.projection.is_direct(rows) and width <= 128 * SHARES
    if tails and feed and defers and residual.shares is not None and (source := _with_tail(delta)):
        factor = _HEADROOM / (norm.gain * feed.projection.intake.gain)
        stage = stage._replace(stand_in=(StandIn(Shares(residual.shares, width), factor, divisor),))
        source.projection.multiply(source, Relay(Sums(()), (stage,), sink.inlets, width))
        return result, replace(feed, divisor=(divisor,))
    launched = Source(Sums(()), 1, rows) if delta is None else Source.of(delta)
    run_relay(Relay(launched.sums, (stage,), sink.inlets, width), launched.splits, rows)
    return result, sink.product()


def swiglu(gate_up: Product, then: Projection, activation: Activation = "silu", *, tails: bool) -> Product:
    cubic = () if activation == "silu" else (GELU_LINEAR, GELU_CUBIC)
    if tails and (source := _with_tail(gate_up)):
        width = source.projection.widths[0]
        sink = Sink(then, source.rows, width, source.inlets[0].out.device)
        source.projection.multiply(source, Relay(Sums(()), (), sink.inlets, width, cubic))
        return sink.product()
    launched = Source.of(gate_up)
    gate = launched.sums.outlets[0]
    sink = Sink(then, launched.rows, gate.width, gate.sums.device)
    run_relay(Relay(launched.sums, (), sink.inlets, gate.width, cubic), launched.splits, launched.rows)
    return sink.product()


def _with_tail(product: Product | None) -> Feed | None:
    return product if isinstance(product, Feed) and product.projection.runs_tail(product.rows) else None

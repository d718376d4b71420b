"""The Triton backends' fused operations between two projections, either of which may belong to another backend."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kodkod.kernels.gpu.fusion.activation import curves_of
from kodkod.kernels.gpu.fusion.epilogue import AddNorm, DeferredNorm, Epilogue, InnerNorm, run_epilogue
from kodkod.kernels.gpu.fusion.input_transform import plain_input_buffer
from kodkod.kernels.gpu.fusion.operands import SQUARE_PARTS, Accumulator, InputBuffer, PartialMean, PartialSquares, Sums
from kodkod.kernels.gpu.linear import PackedProjection, PendingProduct
from kodkod.kernels.gpu.side_projection import SideProjection
from kodkod.kernels.ops.activations import Activation
from kodkod.kernels.ops.projection import Product, Projection, Residual, RmsNorm, unwrapped

_HEADROOM = 2.0**-10
"""The size of a typical input under a deferred norm. The residual may grow 2^26 times in one addition before FP16
overflows, and shrink 16 times before its rounding gets coarser."""


@dataclass(frozen=True)
class ProductSource:
    """A product as a kernel reads it. Making one launches the product."""

    sums: Sums
    splits: int
    rows: int

    @classmethod
    def of(cls, product: Product) -> "ProductSource":
        if isinstance(product, PendingProduct):
            return cls(*product.projection.multiply(product), product.rows)
        values = [x if x.stride(1) == 1 else x.contiguous() for x in product.values()]
        return cls(Sums(tuple(Accumulator(x, x.stride(0), x.shape[1]) for x in values)), 1, len(values[0]))


class ProjectionSink:
    """A projection as a kernel writes to it."""

    def __init__(self, projection: Projection, rows: int, width: int, device: torch.device) -> None:
        self._projection = projection
        self.pending = projection.pending(rows) if isinstance(projection, PackedProjection | SideProjection) else None
        self.input_buffers: tuple[InputBuffer, ...] = (
            self.pending.input_buffers if self.pending else (plain_input_buffer(rows, width, device),)
        )

    def product(self) -> Product:
        """The projection's product, once the input buffers are written."""
        return self.pending or self._projection.start(self.input_buffers[0].out)


def add_norm(
    residual: Residual, delta: Product | None, norm: RmsNorm, then: Projection, *, fuse: bool
) -> tuple[Residual, Product]:
    before, (delta, inner) = residual.total.contiguous(), unwrapped(delta)
    rows, width = before.shape
    sink = ProjectionSink(then, rows, width, before.device)
    squares, divisor = before.new_empty(2, *((3,) if norm.centred else ()), rows, SQUARE_PARTS)
    total = before if delta is None else torch.empty_like(before)
    stage = AddNorm(before, total, _partial(squares, width), norm.weight, norm.eps, lags=(True,) if norm.lags else ())
    if inner is not None:  # which needs whole rows too, so the epilogue cannot be fused
        stage, fuse = stage._replace(inner=(InnerNorm(inner.weight, inner.eps, inner.keeps),)), False
    result = Residual(total, squares)
    pending = sink.pending
    # The library's product has FP16 results, which a deferred norm's would not fit.
    defers = pending is not None and pending.projection.is_direct(rows) and width <= 128 * SQUARE_PARTS
    responses = norm.response.outputs if norm.response and norm.response.projection is then else ()
    defers = defers and (not norm.centred or norm.lags or (bool(responses) and isinstance(then, PackedProjection)))
    if fuse and pending and defers and residual.squares is not None and (source := _fusible(delta)):
        factor = 1.0 if norm.lags else _HEADROOM / (norm.gain * pending.projection.input_transform.gain)
        rest = _partial(divisor, width, responses)
        stage = stage._replace(deferred=(DeferredNorm(_partial(residual.squares, width), factor, rest),))
        source.projection.multiply(source, Epilogue(Sums(()), (stage,), sink.input_buffers, width))
        return result, pending if norm.lags else replace(pending, divisor=(rest,))
    launched = ProductSource(Sums(()), 1, rows) if delta is None else ProductSource.of(delta)
    run_epilogue(Epilogue(launched.sums, (stage,), sink.input_buffers, width), launched.splits, rows)
    return result, sink.product()


def swiglu(gate_up: Product, then: Projection, activation: Activation = "silu", *, fuse: bool) -> Product:
    if fuse and (source := _fusible(gate_up)):
        width, *others = source.projection.widths
        curves = curves_of(activation, gated=bool(others))
        sink = ProjectionSink(then, source.rows, width, source.input_buffers[0].out.device)
        source.projection.multiply(source, Epilogue(Sums(()), (), sink.input_buffers, width, curves))
        return sink.product()
    launched = ProductSource.of(gate_up)
    gate, *ups = launched.sums.accumulators
    curves = curves_of(activation, gated=bool(ups))
    sink = ProjectionSink(then, launched.rows, gate.width, gate.sums.device)
    run_epilogue(Epilogue(launched.sums, (), sink.input_buffers, gate.width, curves), launched.splits, launched.rows)
    return sink.product()


def _partial(parts: Tensor, width: int, responses: tuple[Tensor, ...] = ()) -> PartialSquares:
    """parts: [rows, SQUARE_PARTS], or for a LayerNorm three of those."""
    if parts.ndim == 2:
        return PartialSquares(parts, width)
    return PartialSquares(parts[0], width, (PartialMean(parts[1], parts[2], responses),))


def _fusible(product: Product | None) -> PendingProduct | None:
    return product if isinstance(product, PendingProduct) and product.projection.fuses_epilogue(product.rows) else None

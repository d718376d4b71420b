"""The epilogue of a product: it finishes the sums, applies a norm or SwiGLU, and emits the inputs of the next.

It runs as a kernel of its own, or *fused* into a tuned product, on each 128 columns as soon as they are complete.

A norm needs a whole row, which a fused epilogue does not have. But the next product is linear, so the norm is
*deferred*: the epilogue scales by the residual's inverse norm before this addition, and the next divides by the rest.
A LayerNorm likewise subtracts the mean from before, and the next epilogue takes off what the rest of the mean gave.
A norm that lags, where a block's halves are parallel, is of the residual before the addition, so it leaves no rest.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from kodkod.kernels.gpu.fusion.activation import Curve, activate, up_factor
from kodkod.kernels.gpu.fusion.operands import (
    SQUARE_PARTS,
    InputBuffer,
    PartialSquares,
    Sums,
    finish,
    herald,
    inverse_root,
    mean_of,
    write_inputs,
)
from kodkod.kernels.gpu.runtime.launch import launch

_PARTS = tl.constexpr(SQUARE_PARTS)
_BLOCK = 512  # values of a row that a program takes, if there is no norm


class DeferredNorm(NamedTuple):
    before: PartialSquares  # of the residual before the addition
    factor: float  # keeps the scaled values well inside FP16
    divisor: PartialSquares  # written for the next product


class InnerNorm(NamedTuple):
    """A norm of the product, applied before it is added."""

    weight: Tensor
    eps: float
    keeps: float  # multiplies the residual


class AddNorm(NamedTuple):
    residual: Tensor  # float32 [rows, width]
    total: Tensor  # written: the residual plus the product, if there is one
    squares: PartialSquares  # written: of the total
    weight: Tensor
    eps: float
    deferred: tuple[DeferredNorm, ...] = ()
    inner: tuple[InnerNorm, ...] = ()
    lags: tuple[bool, ...] = ()  # present if the norm is of `residual`


class Epilogue(NamedTuple):
    """The operands of an epilogue. Two accumulators are gate and up. With a norm there may be none."""

    sums: Sums
    norm: tuple[AddNorm, ...]
    input_buffers: tuple[InputBuffer, ...]
    width: int
    activation: tuple[Curve, ...] = ()


@triton.jit
def epilogue_tile(epilogue, splits, rows, row, first, COLUMNS: tl.constexpr):
    n = first + tl.arange(0, COLUMNS)[None, :]
    if len(epilogue.sums.accumulators) > 0:
        x = finish(epilogue.sums, 0, splits, rows, row, n)
    else:
        x = tl.zeros((row.shape[0], COLUMNS), tl.float32)
    if len(epilogue.sums.accumulators) == 2:
        x = activate(x, epilogue.activation)
        x *= up_factor(finish(epilogue.sums, 1, splits, rows, row, n), epilogue.activation)
    elif len(epilogue.activation) > 0:
        x = activate(x, epilogue.activation)
    if len(epilogue.norm) > 0:
        x = _add_norm(epilogue.norm[0], x, epilogue.width, row, first, n, len(epilogue.sums.accumulators) > 0)
    write_inputs(epilogue.input_buffers, x, epilogue.width, row, first)


@triton.jit
def _add_norm(norm, delta, width, row, first, n, ADDS: tl.constexpr):
    offsets = row.to(tl.int64) * width + n
    if len(norm.inner) > 0:
        inner = norm.inner[0]
        delta *= tl.rsqrt(tl.sum(delta * delta, 1, keep_dims=True) / width + inner.eps)
        delta *= tl.load(inner.weight + n, n < width, other=0.0)
        total = tl.fma(tl.load(norm.residual + offsets, n < width, other=0.0), inner.keeps, delta)
    else:
        total = tl.load(norm.residual + offsets, n < width, other=0.0) + delta
    values = total
    if len(norm.squares.mean) > 0:
        if len(norm.deferred) > 0:
            estimate = mean_of(norm.deferred[0].before, row)
        else:
            estimate = tl.sum(total, 1, keep_dims=True) / width
        values = tl.where(n < width, total - estimate, 0.0)
    weight = tl.load(norm.weight + n, n < width, other=0.0)
    weighted = values * weight
    mean_square = tl.sum(values * values, 1, keep_dims=True) / width + tl.where(first == 0, norm.eps, 0.0)
    if len(norm.deferred) > 0:
        deferred = norm.deferred[0]
        scale = inverse_root(deferred.before, row) * deferred.factor
        tl.store(norm.squares.parts + row * _PARTS + first // 128, mean_square)
        if len(norm.lags) == 0:
            tl.store(deferred.divisor.parts + row * _PARTS + first // 128, mean_square * scale * scale)
        if len(norm.squares.mean) > 0:
            rest = tl.sum(values, 1, keep_dims=True) / width
            tl.store(norm.squares.mean[0].estimate + row * _PARTS + first // 128, estimate)
            tl.store(norm.squares.mean[0].rest + row * _PARTS + first // 128, rest)
            if len(norm.lags) == 0:
                tl.store(deferred.divisor.mean[0].rest + row * _PARTS + first // 128, rest * scale)
    else:
        scale = tl.rsqrt(mean_square)
        part = tl.arange(0, _PARTS)[None, :]
        tl.store(norm.squares.parts + row * _PARTS + part, tl.where(part == 0, mean_square, 0.0))
        if len(norm.squares.mean) > 0:
            tl.store(norm.squares.mean[0].estimate + row * _PARTS, estimate)
            tl.store(norm.squares.mean[0].rest + row * _PARTS + part, 0.0)
    if len(norm.lags) > 0:
        values = tl.load(norm.residual + offsets, n < width, other=0.0)
        if len(norm.squares.mean) > 0:
            if len(norm.deferred) == 0:
                estimate = tl.sum(values, 1, keep_dims=True) / width
            values = tl.where(n < width, values - estimate, 0.0)
        if len(norm.deferred) == 0:
            scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + norm.eps)
        weighted = values * weight
    if ADDS:
        tl.store(norm.total + offsets, total, n < width)
    return weighted * scale


@triton.jit(do_not_specialize=["splits"])
def epilogue_rows(out, epilogue, splits, COLUMNS: tl.constexpr):
    """`out` only names the device. Before a dependent launch, this is one too. Grid: rows, blocks of columns."""
    if len(epilogue.input_buffers[0].dependent) > 0:
        gdc_wait()
    herald(epilogue.input_buffers, tl.program_id(0), tl.program_id(1) * COLUMNS, COLUMNS)
    row = tl.program_id(0) + tl.zeros((1, 1), tl.int32)
    epilogue_tile(epilogue, splits, tl.num_programs(0), row, tl.program_id(1) * COLUMNS, COLUMNS)


def run_epilogue(epilogue: Epilogue, splits: int, rows: int) -> None:
    columns = max(triton.next_power_of_2(epilogue.width), 128) if epilogue.norm else _BLOCK
    grid, warps = (rows, triton.cdiv(epilogue.width, columns)), min(max(columns // 256, 4), 16)
    first = epilogue.input_buffers[0]
    launch(epilogue_rows, grid, first.out, epilogue, splits, columns, num_warps=warps, launch_pdl=bool(first.dependent))

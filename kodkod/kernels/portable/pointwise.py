"""The small operations between the matrix products, a launch each. `reference.pointwise` defines them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.launch import launch
from kodkod.kernels.portable.blocks import to_half

_BLOCK = 1024


@triton.jit
def add_norm_rows(residual, delta, weight, total_out, out, width, eps, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    inside, offsets = column < width, tl.program_id(0).to(tl.int64) * width + column
    total = tl.load(residual + offsets, inside, other=0.0)
    if delta is not None:
        total += tl.load(delta + offsets, inside, other=0.0)
        tl.store(total_out + offsets, total, inside)
    normed = total * tl.rsqrt(tl.sum(total * total) / width + eps) * tl.load(weight + column, inside, other=0.0)
    tl.store(out + offsets, to_half(normed), inside)


@triton.jit
def swiglu_rows(gate, up, out, width, BLOCK: tl.constexpr):
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, offsets = column < width, tl.program_id(0).to(tl.int64) * width + column
    x = tl.load(gate + offsets, inside, other=0.0).to(tl.float32)
    silu = x / (1.0 + tl.exp(tl.minimum(-x, 80.0)))
    tl.store(out + offsets, to_half(silu * tl.load(up + offsets, inside, other=0.0)), inside)


def add_norm(residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    residual, (rows, width) = residual.contiguous(), residual.shape
    total = residual if delta is None else torch.empty_like(residual)
    out = torch.empty_like(residual, dtype=torch.float16)
    block = triton.next_power_of_2(width)
    operands = residual, None if delta is None else delta.contiguous(), weight, total, out, width, eps, block
    launch(add_norm_rows, (rows,), *operands, num_warps=8 if block >= 4096 else 4)
    return total, out


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    out, (rows, width) = gate.new_empty(gate.shape), gate.shape
    launch(swiglu_rows, (rows, triton.cdiv(width, _BLOCK)), gate.contiguous(), up.contiguous(), out, width, _BLOCK)
    return out

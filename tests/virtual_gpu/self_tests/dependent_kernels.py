"""Ordinary Triton kernels that overlap with the launch before them."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def add(early, late, out, RELEASE_FIRST: tl.constexpr, N: tl.constexpr):
    """Reads `early` before its wait, and `late` after it."""
    n = tl.program_id(0) * N + tl.arange(0, N)
    if RELEASE_FIRST:
        gdc_launch_dependents()
    first = tl.load(early + n)
    gdc_wait()
    gdc_launch_dependents()
    tl.store(out + n, first + tl.load(late + n))


@triton.jit
def clear_then_wait(out, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), 0.0)
    gdc_wait()


@triton.jit
def prefetch(x, N: tl.constexpr):
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [x + tl.arange(0, N)], tl.int32, False, 1)

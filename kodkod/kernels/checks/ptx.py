"""Holds each PTX primitive, as a card runs it, to `ptx_emulation`, which follows NVIDIA's manual.

A probe gives every thread WORDS random words and takes up to four back. The operands are chosen so that every result
is exact or has only one correct rounding, and so they are compared to the bit.
"""

# Triton reads a kernel's annotations as its own types, so kernel bodies cannot carry Python's.
# mypy: disable-error-code="assignment, no-untyped-call, no-untyped-def, untyped-decorator"

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl

from kodkod.kernels.checks.comparison import Disagreement
from kodkod.kernels.gpu.runtime.launch import launch
from kodkod.kernels.gpu.runtime.ptx_emulation import PtxOperand, Register, execute
from kodkod.kernels.gpu.tuned import ptx

WORDS = 12
_WARPS, _PROGRAMS = 4, 8
_THREADS = 32 * _WARPS * _PROGRAMS

Instruction = Callable[..., PtxOperand]
"""The model of one opcode. It takes the sources, each a register, a list of them or a number."""


@dataclass(frozen=True)
class Probe:
    opcode: str
    expected: Callable[[Instruction, PtxOperand], PtxOperand]  # from the model of the opcode, and the threads' words
    operands: Callable[[np.random.Generator], Register]  # uint32 [threads, WORDS]
    capability: int = 75  # the oldest card that has the instruction


@triton.jit
def _probe(words, results, NAME: tl.constexpr, WORDS: tl.constexpr, WARPS: tl.constexpr):
    thread = tl.program_id(0) * 32 * WARPS + tl.arange(0, 32 * WARPS)
    own, out = words + thread * WORDS, results + thread * 4
    w = _words(own)
    if NAME == "store4":
        ptx.store4(out, (w[0], w[1], w[2], w[3]))
    else:
        got = _apply(own, w, NAME)
        for index in tl.static_range(len(got)):
            tl.store(out + index, got[index].to(tl.int32, bitcast=True))


@triton.jit
def _words(own):
    w = ()
    for index in tl.static_range(10):
        w += (tl.load(own + index).to(tl.uint32, bitcast=True),)
    return w


@triton.jit
def _apply(own, w, NAME: tl.constexpr):
    a, b, c = w[0], w[1], w[2]
    if NAME == "pick_bytes":
        got = (ptx.pick_bytes(a, b, 0x0473), ptx.pick_bytes(a, b, 0x6521))
    elif NAME == "select_bytes":
        got = (ptx.select_bytes(a, b, c & 0x7FFF7777),)
    elif NAME == "h2_spread":
        got = ptx.h2_spread(a)
    elif NAME == "funnel_right":
        got = (ptx.funnel_right(a, b, 0), ptx.funnel_right(a, b, 13), ptx.funnel_right(a, b, 36))
    elif NAME == "and_or":
        got = (ptx.and_or(a, 0x8FF0F00F, b),)
    elif NAME == "and_xor":
        got = (ptx.and_xor(a, 0x8FF0F00F, b),)
    elif NAME == "byte_sum":
        got = (ptx.byte_sum(a, 0x6400),)
    elif NAME == "pick_half":
        got = (ptx.pick_half(a, 0), ptx.pick_half(a, 1))
    elif NAME == "h2_add":
        got = (ptx.h2_add(a, b),)
    elif NAME == "h2_sub":
        got = (ptx.h2_sub(a, b),)
    elif NAME == "h2_mul":
        got = (ptx.h2_mul(a, b),)
    elif NAME == "h2_fma":
        got = (ptx.h2_fma(a, b, c),)
    elif NAME == "load2_early":
        got = ptx.load2_early(own + 2)
    elif NAME == "load4_early":
        got = ptx.load4_early(own + 4)
    elif NAME == "load4":
        got = ptx.load4(own + 4)
    elif NAME == "load4_coherent":
        got = ptx.load4_coherent(own + 4)
    elif NAME == "swap_lanes":
        x = a.to(tl.float32, bitcast=True)
        got = (ptx.swap_lanes(x, 1), ptx.swap_lanes(x, 2), ptx.swap_lanes(x, 12), ptx.swap_lanes(x, 16))
    elif NAME == "transpose":
        got = (ptx.transpose(a),)
    elif NAME == "mma_f16":
        got = ptx.mma_f16((a, b, c, w[3]), (w[4], w[5]), _sums(w, tl.float32), False)
    elif NAME == "mma_f16, Turing":
        got = ptx.mma_f16((a, b, c, w[3]), (w[4], w[5]), _sums(w, tl.float32), True)
    elif NAME == "mma_f16_half_depth":
        got = ptx.mma_f16_half_depth(a, b, w[4], _sums(w, tl.float32))
    elif NAME == "mma_bytes":
        got = ptx.mma_bytes((a, b, c, w[3]), (w[4], w[5]), _sums(w, tl.int32), False)
    else:
        tl.static_assert(NAME == "mma_bytes, Turing")
        got = ptx.mma_bytes((a, b, c, w[3]), (w[4], w[5]), _sums(w, tl.int32), True)
    return got


@triton.jit
def _sums(w, DTYPE: tl.constexpr):
    sums = ()
    for index in tl.static_range(6, 10):
        sums += (w[index].to(DTYPE, bitcast=True),)
    return sums


def _any_bits(random: np.random.Generator) -> Register:
    return random.integers(0, 2**32, (_THREADS, WORDS), dtype=np.uint32)


def _halves(random: np.random.Generator) -> Register:
    """Every finite FP16 is as likely, subnormals too. The bits of a NaN are the card's to choose."""
    size, sign = random.integers(0, 0x7C00, (_THREADS, 2 * WORDS)), random.integers(0, 2, (_THREADS, 2 * WORDS))
    return (size | sign << 15).astype(np.uint16).view(np.uint32)


def _half_matrices(random: np.random.Generator) -> Register:
    """Sums of these fit float32 exactly, in any order, and are never zero, which could have either sign."""
    a, b = (random.integers(-top, top, (_THREADS, n)).astype(np.float16) for top, n in ((2048, 8), (16, 4)))
    c = (random.integers(-999, 999, (_THREADS, WORDS - 6)) + 0.5).astype(np.float32)
    return np.concatenate([part.view(np.uint32) for part in (a, b, c)], axis=1)


def _byte_matrices(random: np.random.Generator) -> Register:
    words = _any_bits(random)
    words[:, 6:] = (words[:, 6:].view(np.int32) >> 8).view(np.uint32)  # room for the products
    return words


def _addresses(rows: Register) -> Register:
    return np.uint64(rows.ctypes.data) + np.arange(len(rows), dtype=np.uint64) * np.uint64(rows.strides[0])


def _loaded(first: int, load: Instruction, w: PtxOperand) -> PtxOperand:
    memory = np.stack(w, axis=1)
    return load(_addresses(memory[:, first:]))


def _stored(store: Instruction, w: PtxOperand) -> PtxOperand:
    memory = np.zeros((_THREADS, 4), np.uint32)
    store(_addresses(memory), w[:4])
    return list(memory.T)


def _whole(mma: Instruction, w: PtxOperand) -> PtxOperand:
    return mma(w[0:4], w[4:6], w[6:10])


def _half(mma: Instruction, w: PtxOperand) -> PtxOperand:
    return mma(w[0:2], w[4], w[6:10])


def _in_halves(mma: Instruction, w: PtxOperand) -> PtxOperand:
    return mma(w[2:4], w[5], _half(mma, w))


def _in_quarters(mma: Instruction, w: PtxOperand) -> PtxOperand:
    return mma(w[2], w[5], mma(w[0], w[4], w[6:8])) + mma(w[3], w[5], mma(w[1], w[4], w[8:10]))


PROBES = {
    "pick_bytes": Probe("prmt.b32", lambda op, w: op(w[0], w[1], 0x0473) + op(w[0], w[1], 0x6521), _any_bits),
    "select_bytes": Probe("prmt.b32", lambda op, w: op(w[0], w[1], w[2] & 0x7FFF7777), _any_bits),
    "h2_spread": Probe("prmt.b32", lambda op, w: op(w[0], 0, 0x1010) + op(w[0], 0, 0x3232), _any_bits),
    "funnel_right": Probe("shf.r.wrap.b32", lambda op, w: [op(w[0], w[1], n)[0] for n in (0, 13, 36)], _any_bits),
    "and_or": Probe("lop3.b32", lambda op, w: op(w[0], 0x8FF0F00F, w[1], 0xF0 & 0xCC | 0xAA), _any_bits),
    "and_xor": Probe("lop3.b32", lambda op, w: op(w[0], 0x8FF0F00F, w[1], 0xF0 & 0xCC ^ 0xAA), _any_bits),
    "byte_sum": Probe("dp4a.u32.u32", lambda op, w: op(w[0], 0x01010101, 0x6400), _any_bits),
    "pick_half": Probe("dp2a.lo.u32.u32", lambda op, w: op(w[0], 0x001, 0) + op(w[0], 0x100, 0), _any_bits),
    "h2_add": Probe("add.rn.f16x2", lambda op, w: op(*w[:2]), _halves),
    "h2_sub": Probe("sub.rn.f16x2", lambda op, w: op(*w[:2]), _halves),
    "h2_mul": Probe("mul.rn.f16x2", lambda op, w: op(*w[:2]), _halves),
    "h2_fma": Probe("fma.rn.f16x2", lambda op, w: op(*w[:3]), _halves),
    "load4_early": Probe("ld.relaxed.cta.global.v4.b32", functools.partial(_loaded, 4), _any_bits),
    "load2_early": Probe("ld.relaxed.cta.global.v2.b32", functools.partial(_loaded, 2), _any_bits),
    "load4": Probe("ld.global.nc.v4.b32", functools.partial(_loaded, 4), _any_bits),
    "load4_coherent": Probe("ld.global.v4.b32", functools.partial(_loaded, 4), _any_bits),
    "store4": Probe("st.global.v4.b32", _stored, _any_bits),
    "swap_lanes": Probe("shfl.sync.bfly.b32", lambda op, w: [op(w[0], n, 31, -1)[0] for n in (1, 2, 12, 16)], _halves),
    "transpose": Probe("movmatrix.sync.aligned.m8n8.trans.b16", lambda op, w: op(w[0]), _any_bits),
    "mma_f16": Probe("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", _whole, _half_matrices, capability=80),
    "mma_f16, Turing": Probe("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32", _in_halves, _half_matrices),
    "mma_f16_half_depth": Probe("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32", _half, _half_matrices),
    "mma_bytes": Probe("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32", _whole, _byte_matrices, capability=80),
    "mma_bytes, Turing": Probe("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32", _in_quarters, _byte_matrices),
}
"""The probes, by the name of the primitive in `tuned/ptx.py`. A new one needs a line here and a branch in `_apply`."""


def run_probe(name: str, words: Register, device: torch.device) -> Register:
    """uint32 [threads, WORDS] -> uint32 [threads, 4], with zeros where the primitive has no result."""
    results = torch.zeros(len(words), 4, dtype=torch.int32, device=device)
    probe = functools.partial(launch, _probe, (_PROGRAMS,), num_warps=_WARPS)
    probe(torch.tensor(words.view(np.int32), device=device), results, name, WORDS, _WARPS)
    return results.cpu().numpy().view(np.uint32)


def check_primitive(name: str, device: torch.device) -> None:
    probe = PROBES[name]
    words = probe.operands(np.random.default_rng(0))
    expected = np.zeros((_THREADS, 4), np.uint32)
    for index, register in enumerate(probe.expected(functools.partial(execute, probe.opcode), list(words.T))):
        expected[:, index] = register.view(np.uint32)
    got = run_probe(name, words, device)
    if len(wrong := np.argwhere(got != expected)):
        thread, index = wrong[0]
        raise Disagreement(
            f"{probe.opcode} differs from its model in {len(wrong)} words, first in result {index} of thread {thread}: "
            f"{got[thread, index]:#010x}, not {expected[thread, index]:#010x}"
        )

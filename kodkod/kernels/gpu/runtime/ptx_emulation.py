"""The PTX instructions that the tuned kernels use, in NumPy: what `checks.ptx` holds a card to.

A register is an array with an element for each thread; 32 consecutive ones are a warp.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Register = NDArray[Any]
PtxOperand = list[Register]  # one register, or the several of a {vector}


def execute(opcode: str, *sources: Register | PtxOperand | int) -> PtxOperand:
    """Runs one instruction, and returns its output registers. A source is a register, a vector of them or a number."""
    operands: list[PtxOperand] = []
    for source in sources:
        if isinstance(source, int):  # never the first
            operands.append([np.full(operands[0][0].shape, source & 0xFFFFFFFF, np.uint32)])
        else:
            operands.append([_bits(register) for register in (source if isinstance(source, list) else [source])])
    with np.errstate(all="ignore"):
        return _INSTRUCTIONS[opcode](*operands)


def _bits(value: Register) -> Register:
    return np.ascontiguousarray(value).view(np.uint64 if value.itemsize == 8 else np.uint32)


def _parts(register: Register, dtype: type) -> Register:
    """[threads] -> [threads, parts], lowest first."""
    return register.view(dtype).reshape(len(register), -1)


def _join(parts: Register) -> Register:
    return np.ascontiguousarray(parts).view(np.uint32).reshape(-1)


def _prmt(a: PtxOperand, b: PtxOperand, selector: PtxOperand) -> PtxOperand:
    picks = (selector[0][:, None] >> np.array([0, 4, 8, 12], np.uint32)) & 15
    assert picks.max() < 8, "sign replication is not modelled"
    source = np.concatenate([_parts(a[0], np.uint8), _parts(b[0], np.uint8)], axis=1)
    return [_join(np.take_along_axis(source, picks, axis=1))]


def _funnel_right(low: PtxOperand, high: PtxOperand, shift: PtxOperand) -> PtxOperand:
    return [((high[0].astype(np.uint64) << np.uint64(32) | low[0]) >> (shift[0] & 31)).astype(np.uint32)]


def _lop3(a: PtxOperand, b: PtxOperand, c: PtxOperand, table: PtxOperand) -> PtxOperand:
    result = np.zeros_like(a[0])
    for row in range(8):
        if int(table[0][0]) >> row & 1:
            result |= (a[0] if row & 4 else ~a[0]) & (b[0] if row & 2 else ~b[0]) & (c[0] if row & 1 else ~c[0])
    return [result]


def _dot(part: type, a: PtxOperand, b: PtxOperand, c: PtxOperand) -> PtxOperand:
    left = _parts(a[0], part).astype(np.uint32)
    return [(left * _parts(b[0], np.uint8)[:, : left.shape[1]]).sum(axis=1, dtype=np.uint32) + c[0]]


def _half2(function: Callable[..., Register], *operands: PtxOperand) -> PtxOperand:
    exact = function(*(_parts(operand[0], np.float16).astype(np.float64) for operand in operands))
    return [_join(exact.astype(np.float16))]


def _memory(address: Register, words: int) -> tuple[Register, Register]:
    """The memory that spans these addresses, and each one's index in it."""
    first, last = int(address.min()), int(address.max())
    assert not (address % (4 * words)).any(), "misaligned address"
    memory = np.ctypeslib.as_array((ctypes.c_uint32 * ((last - first) // 4 + words)).from_address(first))
    return memory, (address - np.uint64(first)).astype(np.int64) // 4


def _load(words: int, address: PtxOperand) -> PtxOperand:
    memory, index = _memory(address[0], words)
    return [memory[index + word] for word in range(words)]


def _store(address: PtxOperand, words: PtxOperand) -> PtxOperand:
    memory, index = _memory(address[0], len(words))
    for offset, word in enumerate(words):
        memory[index + offset] = word
    return [np.zeros_like(words[0])]


def _butterfly(value: PtxOperand, mask: PtxOperand, clamp: PtxOperand, members: PtxOperand) -> PtxOperand:
    assert (clamp[0] == 31).all() and (members[0] == 0xFFFFFFFF).all(), "only whole warps are modelled"
    return [value[0][np.arange(len(mask[0])) ^ mask[0]]]


# Matrices are made of tiles of 8 rows. In a tile, lane 4 * r + q holds the q-th quarter of row r.


def _tile(register: Register, dtype: type) -> Register:
    """[threads] -> [warps, 8, columns]."""
    return register.view(dtype).reshape(len(register) // 32, 8, -1)


def _transpose(a: PtxOperand) -> PtxOperand:
    return [_join(_tile(a[0], np.uint16).transpose(0, 2, 1))]


def _mma(counts: tuple[int, ...], types: tuple[type, ...], a: PtxOperand, b: PtxOperand, c: PtxOperand) -> PtxOperand:
    """D = A B + C. A's tiles run down the rows first, then along the depth; B is held transposed, a tile for each step
    along the depth; a tile of C or D takes two registers, for its even and its odd columns."""
    assert (len(a), len(b), len(c)) == counts and len(a[0]) % 32 == 0
    a_type, b_type, sum_type = types
    row_tiles = len(c) // 2
    right = np.concatenate([_tile(register, b_type) for register in b], axis=2).astype(np.float64)
    results: PtxOperand = []
    for tile in range(row_tiles):
        left = np.concatenate([_tile(register, a_type) for register in a[tile::row_tiles]], axis=2).astype(np.float64)
        product = left @ right.transpose(0, 2, 1)
        for parity in range(2):
            total = product[:, :, parity::2].reshape(-1) + c[2 * tile + parity].view(sum_type)
            results.append(total.astype(sum_type))
    return results


_HALF, _BYTE = (np.float16, np.float16, np.float32), (np.uint8, np.int8, np.int32)
_INSTRUCTIONS: dict[str, Callable[..., PtxOperand]] = {
    "prmt.b32": _prmt,
    "shf.r.wrap.b32": _funnel_right,
    "lop3.b32": _lop3,
    "dp4a.u32.u32": functools.partial(_dot, np.uint8),
    "dp2a.lo.u32.u32": functools.partial(_dot, np.uint16),
    "add.rn.f16x2": functools.partial(_half2, np.add),
    "sub.rn.f16x2": functools.partial(_half2, np.subtract),
    "mul.rn.f16x2": functools.partial(_half2, np.multiply),
    "fma.rn.f16x2": functools.partial(_half2, lambda a, b, c: a * b + c),
    "ld.relaxed.cta.global.v2.b32": functools.partial(_load, 2),
    "ld.global.nc.v4.b32": functools.partial(_load, 4),
    "ld.global.v4.b32": functools.partial(_load, 4),
    "ld.relaxed.cta.global.v4.b32": functools.partial(_load, 4),
    "st.global.v4.b32": _store,
    "shfl.sync.bfly.b32": _butterfly,
    "movmatrix.sync.aligned.m8n8.trans.b16": _transpose,
    "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32": functools.partial(_mma, (2, 1, 4), _HALF),
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32": functools.partial(_mma, (4, 2, 4), _HALF),
    "mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32": functools.partial(_mma, (1, 1, 2), _BYTE),
    "mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32": functools.partial(_mma, (4, 2, 4), _BYTE),
}

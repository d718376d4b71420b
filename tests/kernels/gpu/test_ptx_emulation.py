"""The PTX model's matrix fragments, against NVIDIA's own description of them."""

import itertools

import numpy as np
import pytest

from kodkod.kernels.gpu.runtime.ptx_emulation import execute

# CUTLASS's thread-value layouts (include/cute/atom/mma_traits_sm75.hpp and mma_traits_sm80.hpp), as (sizes, strides):
# two modes for the lane, then those of its values, fastest first. They map to m + M k in A, n + N k in B, m + M n in C.
C_16X8 = (4, 8, 2, 2), (32, 1, 16, 8)
LAYOUTS = {
    "m16n8k8.row.col.f32.f16.f16.f32": (C_16X8, ((4, 8, 2), (16, 1, 8)), C_16X8),
    "m16n8k16.row.col.f32.f16.f16.f32": (
        ((4, 8, 2, 2, 2), (32, 1, 16, 8, 128)),
        ((4, 8, 2, 2), (16, 1, 8, 64)),
        C_16X8,
    ),
    "m8n8k16.row.col.s32.u8.s8.s32": (((4, 8, 4), (32, 1, 8)), ((4, 8, 4), (32, 1, 8)), ((4, 8, 2), (16, 1, 8))),
    "m16n8k32.row.col.s32.u8.s8.s32": (
        ((4, 8, 4, 2, 2), (64, 1, 16, 8, 256)),
        ((4, 8, 4, 2), (32, 1, 8, 128)),
        C_16X8,
    ),
}


def registers(matrices, layout):
    """[warps, rows, columns] -> [registers, threads]."""
    sizes, strides = layout
    index = np.array([np.dot(at[::-1], strides) for at in itertools.product(*map(range, sizes[::-1]))])
    values = np.concatenate([matrix.flatten(order="F")[index.reshape(-1, 32).T] for matrix in matrices])
    return list(np.ascontiguousarray(values).view(np.uint32).T)


@pytest.mark.parametrize("shape", LAYOUTS)
def test_mma_fragments_are_those_of_cutlass(shape):
    m, k = (16 if shape.startswith("m16") else 8), int(shape.split(".")[0].split("k")[1])
    types = (np.uint8, np.int8, np.int32) if "u8" in shape else (np.float16, np.float16, np.float32)
    random = np.random.default_rng(0)
    a = random.integers(0, 256, (2, m, k))
    b, c = random.integers(-128, 128, (2, 8, k)), random.integers(-999, 999, (2, m, 8))
    operands = [registers(x.astype(t), layout) for x, t, layout in zip((a, b, c), types, LAYOUTS[shape], strict=True)]
    got = execute(f"mma.sync.aligned.{shape}", *operands)
    expected = registers((a @ b.transpose(0, 2, 1) + c).astype(types[2]), LAYOUTS[shape][2])
    assert np.array_equal(np.stack(got).view(np.uint32), np.stack(expected))


def test_movmatrix_transposes_a_fragment():
    matrix, layout = np.arange(64, dtype=np.uint16).reshape(1, 8, 8), ((4, 8, 2), (16, 1, 8))
    got = execute("movmatrix.sync.aligned.m8n8.trans.b16", registers(matrix, layout))
    assert np.array_equal(got, registers(matrix.transpose(0, 2, 1), layout))


@pytest.mark.parametrize(
    ("opcode", "inputs", "expected"),
    [
        ("prmt.b32", [0x33221100, 0x77665544, 0x0473], 0x00447733),
        ("shf.r.wrap.b32", [0x89ABCDEF, 0x01234567, 36], 0x789ABCDE),
        ("lop3.b32", [0xF0, 0xCC, 0xAA, 0x6A], 0x6A),
        ("dp4a.u32.u32", [0xFF020304, 0x01010102, 1000], 1268),
        ("dp2a.lo.u32.u32", [0xFFFF0003, 0x09090102, 0], 0xFFFF + 6),
        ("sub.rn.f16x2", [0x42003C00, 0x3C004000], 0x4000BC00),  # (3, 1) - (1, 2)
        ("fma.rn.f16x2", [0x3C01, 0x3C01, 0xBC02], 0x0010),  # 2^-20, which rounding twice would lose
    ],
)
def test_scalar_instructions(opcode, inputs, expected):
    assert execute(opcode, *(np.array([value], np.uint32) for value in inputs))[0][0] == expected

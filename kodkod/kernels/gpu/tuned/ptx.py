"""The PTX primitives, an instruction each. `ptx_emulation` says what they compute. "h2" is two FP16s in a uint32."""

import triton
import triton.language as tl


@triton.jit
def word(VALUE: tl.constexpr):
    return tl.full((), VALUE, tl.uint32)


@triton.jit
def pick_bytes(a, b, SELECTOR: tl.constexpr):
    """Each nibble of the selector names a byte: 0 to 3 of a, 4 to 7 of b."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, word(SELECTOR)], tl.uint32, True, 1)


@triton.jit
def funnel_right(low, high, SHIFT: tl.constexpr):
    return tl.inline_asm_elementwise(
        "shf.r.wrap.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, word(SHIFT)], tl.uint32, True, 1
    )


@triton.jit
def and_or(a, MASK: tl.constexpr, b):
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xea;", "=r,r,r,r", [a, word(MASK), b], tl.uint32, True, 1
    )


@triton.jit
def and_xor(a, MASK: tl.constexpr, b):
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0x6a;", "=r,r,r,r", [a, word(MASK), b], tl.uint32, True, 1
    )


@triton.jit
def byte_sum(a, PLUS: tl.constexpr):
    return tl.inline_asm_elementwise(
        "dp4a.u32.u32 $0, $1, $2, $3;", "=r,r,r,r", [a, word(0x01010101), word(PLUS)], tl.uint32, True, 1
    )


@triton.jit
def pick_half(a, HALF: tl.constexpr):
    """The low or high 16 bits, by a dot product, which runs on the multiply pipe and spares the logic pipe."""
    return tl.inline_asm_elementwise(
        "dp2a.lo.u32.u32 $0, $1, $2, 0;", "=r,r,r", [a, word(1 << (8 * HALF))], tl.uint32, True, 1
    )


@triton.jit
def h2_add(a, b):
    return tl.inline_asm_elementwise("add.rn.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.uint32, True, 1)


@triton.jit
def h2_sub(a, b):
    return tl.inline_asm_elementwise("sub.rn.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.uint32, True, 1)


@triton.jit
def h2_mul(a, b):
    return tl.inline_asm_elementwise("mul.rn.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.uint32, True, 1)


@triton.jit
def h2_fma(a, b, c):
    return tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, True, 1)


@triton.jit
def h2_spread(a):
    """(the low half twice, the high half twice). The compiler folds these into the FP16 operations that use them."""
    return pick_bytes(a, a, 0x1010), pick_bytes(a, a, 0x3232)


@triton.jit
def load2_early(pointer):
    return tl.inline_asm_elementwise(
        "ld.relaxed.cta.global.v2.b32 {$0, $1}, [$2];", "=r,=r,l", [pointer], (tl.uint32, tl.uint32), False, 1
    )


@triton.jit
def load4(pointer):
    """For data that nothing writes while the launch is under way."""
    return tl.inline_asm_elementwise(
        "ld.global.nc.v4.b32 {$0, $1, $2, $3}, [$4];",
        "=r,=r,=r,=r,l",
        [pointer],
        (tl.uint32, tl.uint32, tl.uint32, tl.uint32),
        False,
        1,
    )


@triton.jit
def load4_coherent(pointer):
    """For data that the launch before a dependent one writes."""
    return tl.inline_asm_elementwise(
        "ld.global.v4.b32 {$0, $1, $2, $3}, [$4];",
        "=r,=r,=r,=r,l",
        [pointer],
        (tl.uint32, tl.uint32, tl.uint32, tl.uint32),
        False,
        1,
    )


@triton.jit
def load4_early(pointer):
    """The assembler sinks plain loads down to their first use, but keeps these in order. So they all go out together
    if the last one is needed first."""
    return tl.inline_asm_elementwise(
        "ld.relaxed.cta.global.v4.b32 {$0, $1, $2, $3}, [$4];",
        "=r,=r,=r,=r,l",
        [pointer],
        (tl.uint32, tl.uint32, tl.uint32, tl.uint32),
        False,
        1,
    )


@triton.jit
def store4(pointer, words):
    """Inline assembly must have an output, so this one names a register that it never writes."""
    tl.inline_asm_elementwise(
        "st.global.v4.b32 [$1], {$2, $3, $4, $5};",
        "=r,l,r,r,r,r",
        [pointer, words[0], words[1], words[2], words[3]],
        tl.uint32,
        False,
        1,
    )


@triton.jit
def swap_lanes(value, MASK: tl.constexpr):
    """The float32 of lane ^ MASK."""
    return tl.inline_asm_elementwise(
        "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "=f,f,r", [value, word(MASK)], tl.float32, False, 1
    )


@triton.jit
def transpose(tile):
    """Transposes an 8x8 FP16 matrix in which lane (g, t) holds columns 2t and 2t + 1 of row g."""
    return tl.inline_asm_elementwise(
        "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", "=r,r", [tile], tl.uint32, False, 1
    )


@triton.jit
def mma_f16(a, b, c, TURING: tl.constexpr):
    """c + a b, for 16 rows, 8 columns and a depth of 16.

    Lane (g, t) has two h2 along the depth, p and q. a = (row g at p, row g + 8 at p, row g at q, row g + 8 at q);
    b = (column g at p, at q); c = (row g at columns 2t, 2t + 1, then row g + 8 at the same), in float32.
    """
    if TURING:
        c = mma_f16_half_depth(a[2], a[3], b[1], mma_f16_half_depth(a[0], a[1], b[0], c))
    else:
        c = tl.inline_asm_elementwise(
            "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
            "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
            "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
            [a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]],
            (tl.float32, tl.float32, tl.float32, tl.float32),
            False,
            1,
        )
    return c


@triton.jit
def mma_f16_half_depth(upper, lower, b, c):
    """As `mma_f16`, with p alone."""
    return tl.inline_asm_elementwise(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {$0, $1, $2, $3}, {$4, $5}, {$6}, {$7, $8, $9, $10};",
        "=f,=f,=f,=f,r,r,r,f,f,f,f",
        [upper, lower, b, c[0], c[1], c[2], c[3]],
        (tl.float32, tl.float32, tl.float32, tl.float32),
        False,
        1,
    )


@triton.jit
def mma_bytes(a, b, c, TURING: tl.constexpr):
    """As `mma_f16`, with four bytes in place of each h2: a unsigned, b signed, c int32."""
    if TURING:
        upper = _mma_bytes_quarter(a[2], b[1], _mma_bytes_quarter(a[0], b[0], (c[0], c[1])))
        lower = _mma_bytes_quarter(a[3], b[1], _mma_bytes_quarter(a[1], b[0], (c[2], c[3])))
        c = (upper[0], upper[1], lower[0], lower[1])
    else:
        c = tl.inline_asm_elementwise(
            "mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 "
            "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
            "=r,=r,=r,=r,r,r,r,r,r,r,r,r,r,r",
            [a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]],
            (tl.int32, tl.int32, tl.int32, tl.int32),
            False,
            1,
        )
    return c


@triton.jit
def _mma_bytes_quarter(a, b, c):
    return tl.inline_asm_elementwise(
        "mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {$0, $1}, {$2}, {$3}, {$4, $5};",
        "=r,=r,r,r,r,r",
        [a, b, c[0], c[1]],
        (tl.int32, tl.int32),
        False,
        1,
    )


@triton.jit
def select_bytes(a, b, selector):
    """As `pick_bytes`, by the low four nibbles of a register."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, selector], tl.uint32, True, 1)

"""Products with packed matrices in their layout on disk: decode a tile by index arithmetic, then `tl.dot`."""

import functools
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.fusion.epilogue import Epilogue
from kodkod.kernels.gpu.fusion.expert_stacks import BLOCKS, Packing
from kodkod.kernels.gpu.fusion.input_transform import Form
from kodkod.kernels.gpu.fusion.operands import InputBuffer
from kodkod.kernels.gpu.runtime.launch import Target, launch
from kodkod.kernels.ops import weights as formats
from kodkod.kernels.ops.alike import ALIKE_ROWS
from kodkod.kernels.ops.blocks.schemes import Scheme
from kodkod.kernels.ops.blocks.weights import BY_COLUMN, BlockWeights
from kodkod.kernels.ops.weights import INCREMENTS, MAX_SPLITS, MULTIPLIERS, GroupedWeights, TrellisWeights, Weights
from kodkod.kernels.reference.blocks import code_values, step_values

_ROWS, _DEPTH, _COLUMNS = 16, 32, 64  # a tile; every matrix's depth is a multiple of 32
_BLOCKS = tl.constexpr(BLOCKS)
_MUL1 = tl.constexpr(MULTIPLIERS["mul1"])
_MASK, _FLIP = tl.constexpr(formats.HALVES_MASK), tl.constexpr(formats.HALVES_FLIP)
_STEP, _BIAS = tl.constexpr(formats.MUL1_STEP), tl.constexpr(formats.MUL1_BIAS)


@triton.jit
def _unsigned(pointer):
    return tl.load(pointer).to(tl.uint32, bitcast=True)


@triton.jit
def _grouped_tile(matrix, columns, k, n, FORMAT: tl.constexpr):
    words, nibbles, scales, index = matrix
    entry = index + k // 16 * 3
    bits, group = tl.load(entry), tl.load(entry + 1)
    start = tl.load(entry + 2) + k % 16 * bits
    low = _unsigned(words + start // 32 * columns + n) >> (start % 32)
    high = _unsigned(words + (start + bits - 1) // 32 * columns + n) << 1 << (31 - start % 32)
    codes = (low | high).to(tl.int32, bitcast=True) & ((1 << bits) - 1)
    nibble = (tl.load(nibbles + group * (columns // 8) + n // 8) >> (n % 8 * 4)) & 15
    if FORMAT == "EXL2":
        zero = 1 << (bits - 1)
        scale = ((nibble + 1) * (nibble + 1)).to(tl.float16) * tl.load(scales + group)
    else:
        zero = nibble + (1 if FORMAT == "GPTQ v1" else 0)
        scale = tl.load(scales + group * columns + n)
    return (codes - zero).to(tl.float16) * scale


@triton.jit
def _small_field(string, columns, index, bits, n):
    """A field of 1, 2, 4 or 8 bits in each column's string of bytes. With no bits it is 0, and nothing is read."""
    byte = tl.load(string + index * bits // 8 * columns + n, bits > 0, other=0).to(tl.int32)
    return (byte >> (index * bits % 8)) & ((1 << bits) - 1)


@triton.jit
def _block_tile(matrix, columns, k, n):
    """One compiled kernel serves every scheme. `scheme_tables` says what it is."""
    words, highs, signs, steps, offset_steps, scales, offsets, factors, tables = matrix
    facts = ()
    for index in tl.static_range(11):
        facts += (tl.load(tables + index).to(tl.int32),)
    bits, width, group, block, step_bits, high_bits, signed, zeros, scaled, shifted, factored = facts  # type: ignore[misc]
    code, group, block = k >> width, k >> group, (k >> block) * columns + n
    start = code * bits
    low = _unsigned(words + start // 32 * columns + n) >> (start % 32)
    high = _unsigned(words + (start + bits - 1) // 32 * columns + n) << 1 << (31 - start % 32)
    row = (low | high).to(tl.int32, bitcast=True) & ((1 << bits) - 1) | _small_field(
        highs, columns, code, high_bits, n
    ) << 8
    weights = tl.load(tables + 16 + 256 + (row << width) + (k & ((1 << width) - 1)))
    negated = tl.load(signs + k // 32 * columns + n, signed > 0, other=0) >> (k % 32) & 1
    step = tl.load(tables + 16 + _small_field(steps, columns, group, step_bits, n))
    weights = tl.where(zeros > 0, weights - step, tl.where(negated > 0, -weights, weights) * step)
    weights *= tl.load(scales + block, scaled > 0, other=1.0)
    offset_step = tl.load(tables + 16 + _small_field(offset_steps, columns, group, step_bits * shifted, n))
    weights -= tl.load(offsets + block, shifted > 0, other=0.0) * offset_step
    return (weights * tl.load(factors + n, factored > 0, other=1.0)).to(tl.float16)


@triton.jit
def _half(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def _trellis_tile(matrix, columns, k, n, CODEBOOK: tl.constexpr):
    WORDS: tl.constexpr = 4 * CODEBOOK[0]
    tile = matrix[0] + (k // 16 * (columns // 16) + n // 16) * WORDS
    value = n % 8 * 32 + k % 8 // 2 * 8 + n % 16 // 8 * 4 + k % 16 // 8 * 2 + k % 2
    last_bit = (value + 1) * CODEBOOK[0] // 2 - 1
    low = _unsigned(tile + last_bit // 32) >> (31 - last_bit % 32)
    high = _unsigned(tile + (last_bit // 32 + WORDS - 1) % WORDS) << 1 << (last_bit % 32)
    hashed = ((low | high) & 0xFFFF) * tl.full((), CODEBOOK[1], tl.uint32) + CODEBOOK[2]
    if CODEBOOK[1] == _MUL1:
        pairs = (hashed & 0x00FF00FF) + ((hashed >> 8) & 0x00FF00FF)
        weights = (((pairs & 0xFFFF) + (pairs >> 16) + 1024).to(tl.float32) * _STEP + _BIAS).to(tl.float16)
    else:
        halves = (hashed & tl.full((), _MASK, tl.uint32)) ^ _FLIP
        weights = _half(halves) + _half(halves >> 16)
    return weights


@triton.jit
def decode_tile(matrix, columns, k, n, FORMAT: tl.constexpr, CODEBOOK: tl.constexpr):
    """float16 weights at rows k [depth, 1] and columns n [1, columns]. Columns past the last repeat it."""
    n = tl.minimum(n, columns - 1)
    if FORMAT == _BLOCKS:
        tile = _block_tile(matrix, columns, k, n)
    elif CODEBOOK is None:
        tile = _grouped_tile(matrix, columns, k, n, FORMAT)
    else:
        tile = _trellis_tile(matrix, columns, k, n, CODEBOOK)
    return tile


@triton.jit(do_not_specialize=["rows"])
def portable_matmul(
    x,
    out,
    matrix,
    depth,
    columns,
    stride,
    rows,
    split_depth,
    FORMAT: tl.constexpr,
    CODEBOOK: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """out: float32 [splits, rows, stride]. Grid: row blocks, column blocks, splits."""
    m = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    n = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    split = tl.program_id(2)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(split * split_depth, tl.minimum((split + 1) * split_depth, depth), DEPTH):
        k = first + tl.arange(0, DEPTH)
        activations = tl.load(x + m * depth + k[None, :], m < rows, other=0.0)
        sums = tl.dot(activations, decode_tile(matrix, columns, k[:, None], n, FORMAT, CODEBOOK), sums)
    tl.store(out + (split * rows + m) * stride + n, sums, (m < rows) & (n < columns))


@triton.jit(do_not_specialize=["columns", "first_column", "count"])
def portable_expand(
    out,
    matrix,
    order,
    stride,
    columns,
    first_column,
    count,
    FORMAT: tl.constexpr,
    CODEBOOK: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """out: float16 [count, stride], with a column's stored rows; or if the tuple `order` holds one, [in_features,
    stride]. Grid: column blocks, depth blocks."""
    n = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    k = tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)[:, None]
    tile = decode_tile(matrix, columns, k, first_column + n, FORMAT, CODEBOOK)
    if len(order) > 0:
        feature = tl.load(order[0] + k)
        tl.store(out + feature * stride + n, tile, (n < count) & (feature >= 0))
    else:
        tl.store(out + n * stride + k, tile, n < count)


class PortableMatrices:
    """The portable backend's `PackedMatrices`, which take a launch for each matrix."""

    fuses_epilogues = False
    alike_rows = ALIKE_ROWS

    def __init__(self, weights: Sequence[Weights], target: Target) -> None:
        self.columns, self._depth = [matrix.columns for matrix in weights], weights[0].depth
        self._matrices = [operands_of(matrix) for matrix in weights]
        splits = triton.cdiv(target.warps // 4, triton.cdiv(max(self.columns), _COLUMNS))  # a program has 4 warps
        self._split_depth: int = 256 * triton.cdiv(self._depth, 256 * min(splits, MAX_SPLITS))

    def form(self, rows: int) -> Form:
        return Form.PAIRS

    def splits(self, rows: int) -> int:
        return math.ceil(self._depth / self._split_depth)

    def overlapped(self, input_buffers: tuple[InputBuffer, ...], rows: int) -> tuple[InputBuffer, ...]:
        return input_buffers

    def multiply(self, input_buffers: Sequence[InputBuffer], sums: Tensor, epilogue: Epilogue | None) -> None:
        assert epilogue is None
        splits, rows, stride = sums.shape
        outs = sums.split_with_sizes(self.columns, dim=2)
        for buffer, out, columns, (matrix, *codes) in zip(
            input_buffers, outs, self.columns, self._matrices, strict=True
        ):
            grid = triton.cdiv(rows, _ROWS), triton.cdiv(columns, _COLUMNS), splits
            operands = buffer.out, out, matrix, self._depth, columns, stride, rows, self._split_depth
            launch(portable_matmul, grid, *operands, *codes, _ROWS, _DEPTH, _COLUMNS, num_stages=1)

    def expand(self, index: int, first_column: int, out: Tensor) -> None:
        grid, (matrix, *codes) = (triton.cdiv(len(out), _COLUMNS), self._depth // _DEPTH), self._matrices[index]
        operands = out, matrix, (), self._depth, self.columns[index], first_column, len(out)
        launch(portable_expand, grid, *operands, *codes, _DEPTH, _COLUMNS)


def expand_blocks(weights: BlockWeights, out: Tensor) -> None:
    """out: float16 [in_features, at least the columns], whose rows may have gaps between them."""
    grid, (matrix, *codes) = (triton.cdiv(weights.columns, _COLUMNS), weights.depth // _DEPTH), operands_of(weights)
    operands = out, matrix, (weights.order,), out.stride(0), weights.columns, 0, weights.columns
    launch(portable_expand, grid, *operands, *codes, _DEPTH, _COLUMNS)


def codebook_of(name: formats.Codebook, pair_bits: int) -> tuple[int, int, int]:
    """The bits for two weights, a multiplier and an increment."""
    return pair_bits, MULTIPLIERS[name], INCREMENTS[name]


def rate_code(pair_bits: int) -> int:
    """Encodes a rate as an odd number, since Triton would compile anew for 16."""
    return 2 * pair_bits + 1


def operands_of(weights: Weights) -> tuple[tuple[Tensor, ...], str | None, tuple[int, int, int] | None]:
    """A kernel's arguments for these weights: the matrix, FORMAT and CODEBOOK."""
    if isinstance(weights, TrellisWeights):
        return (weights.tiles,), None, codebook_of(weights.codebook, weights.pair_bits)
    if isinstance(weights, GroupedWeights):
        return (weights.words, weights.nibbles, weights.scales, _index(weights)), Packing.of(weights).format, None
    own, device = weights.by_column, weights.words.device
    fields = [own[name].contiguous() if name in own else _nothing(dtype, device) for name, dtype in BY_COLUMN.items()]
    return (*fields, scheme_tables(weights.scheme, weights.factors is not None, device)), BLOCKS, None


@functools.cache
def _nothing(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(16, dtype=dtype, device=device)


@functools.cache
def scheme_tables(scheme: Scheme, factors: bool, device: torch.device) -> Tensor:
    """float32: 16 places for the facts that `_block_tile` reads, the values of 256 steps, and those of each code."""
    bits, shifts = scheme.bits * scheme.width, (n.bit_length() - 1 for n in (scheme.width, scheme.group, scheme.block))
    flags = scheme.signs, scheme.steps == "zero", scheme.scaled, scheme.offsets, factors
    facts = torch.tensor([bits, *shifts, scheme.step_bits, scheme.high_bits, *flags, 0, 0, 0, 0, 0.0])
    steps, codes = torch.arange(256).to(torch.uint8), torch.arange(max(1 << bits + scheme.high_bits, 16))
    values = code_values(scheme, (codes if scheme.high_bits else codes.to(torch.uint8))[None])[0]
    return torch.cat([facts, step_values(scheme, steps).float(), values]).to(device)


def _index(weights: GroupedWeights) -> Tensor:
    """int32 [depth / 16, 3]: for each 16 stored rows, their width, their group and the bit at which they start."""
    entries = [
        (section.bits, groups.start + row // section.group_size, 32 * words.start + row * section.bits)
        for section, _, words, groups in weights.spans()
        for row in range(0, section.rows, 16)
    ]
    return torch.tensor(entries, dtype=torch.int32, device=weights.words.device)

"""Products with stacked experts in plain Triton. Unquantized experts come here in both backends."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.fusion.expert_epilogue import GateEpilogue, MixEpilogue
from kodkod.kernels.gpu.fusion.expert_stacks import ExpertJob, Packing
from kodkod.kernels.gpu.fusion.input_transform import Form
from kodkod.kernels.gpu.fusion.primitives import to_half, where_each
from kodkod.kernels.gpu.fusion.routing import member, own_block
from kodkod.kernels.gpu.portable.matmul import codebook_of, decode_tile, operands_of, rate_code
from kodkod.kernels.gpu.runtime.launch import Target, launch
from kodkod.kernels.ops.expert_costs import ExpertLoad
from kodkod.kernels.ops.weights import Weights

_COLUMNS, _SPLIT_DEPTH = 64, 256


@triton.jit
def own_expert(stacks, second, expert):
    """One expert's matrix in the first of two stacks, or in the second: pointers to its parts, then its codes."""
    parts, own = where_each(second, stacks[1].parts, stacks[0].parts), ()
    if len(stacks[0].table) > 0:
        entry = tl.where(second, stacks[1].table[0], stacks[0].table[0]) + expert * (len(parts) + len(stacks[0].codes))
        for index in tl.static_range(len(parts)):
            own += (parts[index] + tl.load(entry + index).to(tl.int64) * 16,)
        for index in tl.static_range(len(stacks[0].codes)):
            own += (tl.load(entry + len(parts) + index),)
    else:
        sizes = where_each(second, stacks[1].sizes, stacks[0].sizes)
        for index in tl.static_range(len(parts)):
            own += (parts[index] + expert.to(tl.int64) * sizes[index],)
        for index in tl.static_range(len(stacks[0].codes)):
            own += (tl.where(second, stacks[1].codes[index], stacks[0].codes[index]),)
    return own


@triton.jit
def _add_span(
    sums,
    x,
    matrix,
    n,
    span,
    shape,
    PACKED: tl.constexpr,
    FORMAT: tl.constexpr,
    CODEBOOK: tl.constexpr,
    DEPTH: tl.constexpr,
    SUMS: tl.constexpr = tl.float32,
):
    depth, columns = shape
    for first in range(span[0], span[1], DEPTH):
        k = first + tl.arange(0, DEPTH)
        if PACKED:
            activations = tl.load(x + k[None, :])
            weights = decode_tile(matrix, columns, k[:, None], n, FORMAT, CODEBOOK)
        else:
            activations = tl.load(x + k[None, :], k[None, :] < depth, other=0.0)
            weights = tl.load(matrix[0] + n * depth + k[:, None], (k[:, None] < depth) & (n < columns), other=0.0)
        if tl.float16 == SUMS:
            sums += tl.dot(activations, weights, out_dtype=tl.float16)
        else:
            sums = tl.dot(activations, weights, sums)
    return sums


@triton.jit(do_not_specialize=["rows", "sharing"])
def portable_experts(
    out,
    stacks,
    inputs,
    units,
    picks,
    rows,
    sharing,
    depth,
    columns,
    stride,
    ACTIVE: tl.constexpr,
    PACKED: tl.constexpr,
    FORMAT: tl.constexpr,
    CODEBOOKS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """out: [splits, picks, stride]. There is a loop for each of EXL3's rates. With `units` for both stacks' input
    rows, unquantized experts have FP16 sums. Grid: blocks of picks, each matrix's blocks of columns, splits."""
    block = own_block(picks)
    if block[2] > 0:
        across, split = tl.cdiv(columns, COLUMNS), tl.program_id(2)
        second, index = tl.program_id(1) >= across, tl.arange(0, ROWS)[:, None]
        n = tl.program_id(1) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        pick, matrix = member(picks, block, index, rows), own_expert(stacks, second, block[0])
        x = tl.where(second, inputs[1], inputs[0]) + (pick // sharing).to(tl.int64) * depth
        share = tl.cdiv(depth, 256 * tl.num_programs(2)) * 256
        span, shape = (split * share, tl.minimum((split + 1) * share, depth)), (depth, columns)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        if len(units) > 0:
            sums = _add_span(sums, x, matrix, n, span, shape, False, None, None, DEPTH, tl.float16)
            sums *= tl.load(tl.where(second, units[1], units[0]) + pick // sharing)
        elif CODEBOOKS is None:
            sums = _add_span(sums, x, matrix, n, span, shape, PACKED, FORMAT, None, DEPTH)
        else:
            for book in tl.static_range(len(CODEBOOKS)):
                own = span[0], tl.where(matrix[1] // 2 == CODEBOOKS[book][0], span[1], span[0])
                sums = _add_span(sums, x, matrix, n, own, shape, True, None, tl.constexpr(CODEBOOKS[book]), DEPTH)
        place = (split * rows * ACTIVE + pick).to(tl.int64) * stride + tl.program_id(1) // across * columns + n
        results = to_half(sums) if out.dtype.element_ty == tl.float16 else sums
        tl.store(out + place, results, (index < block[2]) & (n < columns))


def codebooks_of(packings: Sequence[Packing]) -> tuple[tuple[int, int, int], ...]:
    return tuple(sorted({codebook_of(packing.codebook, packing.pair_bits) for packing in packings if packing.codebook}))


class PortableExperts:
    def __init__(self, packings: Sequence[Packing], stacks: int, target: Target) -> None:
        """`packings` lists every packing that occurs in the stacks."""
        first, self._target, self._count = packings[0], target, stacks
        self._depth, self.columns, self._packed = first.depth, first.columns, first.packed
        codebooks = codebooks_of(packings) or None
        self._format = {"PACKED": first.packed, "FORMAT": None if codebooks else first.format, "CODEBOOKS": codebooks}

    @staticmethod
    def repack(matrix: Weights) -> tuple[Tensor, ...]:
        return operands_of(matrix)[0]

    def codes(self, packing: Packing) -> Sequence[int]:
        return [rate_code(packing.pair_bits)] if packing.codebook else []

    def form(self, load: ExpertLoad) -> Form:
        return Form.PAIRS

    def block(self, load: ExpertLoad) -> int:
        return 64 if load == ExpertLoad.MANY else 16

    def splits(self, load: ExpertLoad, blocks: int, most: int) -> int:
        programs = blocks * self._count * math.ceil(self.columns / _COLUMNS)
        wanted = min(math.ceil(self._target.warps / 4 / programs), most)  # a program has 4 warps
        return math.ceil(self._depth / (_SPLIT_DEPTH * math.ceil(self._depth / (_SPLIT_DEPTH * wanted))))

    def multiply(self, job: ExpertJob, ending: GateEpilogue | MixEpilogue | None) -> bool:
        splits, count, stride = job.sums.shape
        grid = len(job.picks.blocks), self._count * triton.cdiv(self.columns, _COLUMNS), splits
        stacks, inputs = (job.stacks[0], job.stacks[-1]), (job.input_buffers[0].out, job.input_buffers[-1].out)
        units = job.input_buffers[0].units + job.input_buffers[-1].units
        assert not (units and self._packed)
        buffers = job.sums, stacks, inputs, units, job.picks
        numbers = job.rows, job.sharing, self._depth, self.columns, stride, count // job.rows
        pipelined = not self._packed and not self._target.turing
        tile = {"ROWS": self.block(job.load), "DEPTH": 64 if pipelined else 32, "COLUMNS": _COLUMNS}
        launch(portable_experts, grid, *buffers, *numbers, **self._format, **tile, num_stages=3 if pipelined else 1)
        return False

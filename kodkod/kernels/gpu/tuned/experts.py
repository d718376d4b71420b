"""Products with stacked experts, through the loops of `grouped` and `trellis`.

A program reads its block to learn whose weights to take, and points each lane at one of the block's picks.

    FEW, SOME   4, 8 or 16 picks   as in a dense product: the warps share a strip, and the epilogue is fused
    MANY        32 picks           each warp has a strip of its own and all of its depth, so nothing is added up
                                   afterwards, and the warps find each other's inputs in the L1 cache

MANY may take the loops of `fp16_sums` instead.
"""

import dataclasses
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.fusion.expert_epilogue import GateEpilogue, MixEpilogue, gate_tile, mix_tile
from kodkod.kernels.gpu.fusion.expert_stacks import ExpertJob, Packing
from kodkod.kernels.gpu.fusion.input_transform import Form
from kodkod.kernels.gpu.fusion.primitives import is_last, to_half, where_each
from kodkod.kernels.gpu.fusion.routing import member, own_block
from kodkod.kernels.gpu.portable.experts import codebooks_of, own_expert
from kodkod.kernels.gpu.portable.matmul import rate_code
from kodkod.kernels.gpu.runtime.launch import Target, launch
from kodkod.kernels.gpu.tuned import fp16_sums, grouped, split_k, trellis
from kodkod.kernels.gpu.tuned.fragments import ALL_REGISTERS, MAX_REGISTERS, STRIP, TRIP
from kodkod.kernels.gpu.tuned.trellis import BYTES, PAIRS
from kodkod.kernels.ops.expert_costs import ExpertLoad, most_blocks, most_rows
from kodkod.kernels.ops.experts import Routing
from kodkod.kernels.ops.weights import TrellisWeights, Weights

_TILES = {ExpertLoad.FEW: 1, ExpertLoad.SOME: 2, ExpertLoad.MANY: 4}
_SHORT = 1024  # a depth that would leave some of eight warps idle


@triton.jit
def _input_rows(x, picks, block, lane, rows, sharing, depth, FORM: tl.constexpr, TILES: tl.constexpr):
    """As `fragments.activation_rows`, for a block's picks."""
    words, pointers = x.to(tl.pointer_type(tl.int32)), ()
    for tile in tl.static_range(TILES):
        if FORM == BYTES:
            row = member(picks, block, lane // 8, rows) // sharing * 2 + lane // 4 % 2
        else:
            row = member(picks, block, 8 * tile + lane // 4, rows) // sharing
        pointers += (words + row.to(tl.int64) * (depth // 2 if FORM == PAIRS else depth),)
    return pointers


@triton.jit
def _store_shared(out, sums, picks, block, rows, stride, FORM: tl.constexpr, TILES: tl.constexpr):
    for tile in tl.static_range(TILES):
        total, index, column = trellis.add_totals(sums, tile) if FORM == BYTES else split_k.add_tile(sums, tile)
        tl.store(out + member(picks, block, index, rows) * stride + column, total, index < block[2])


@triton.jit
def _store_own(out, sums, units, picks, block, lane, rows, sharing, stride):
    """Stores each thread's C operands, as float16. `units` holds those of the input rows, or nothing."""
    for tile in tl.static_range(len(sums[0])):
        for parity in tl.static_range(2):
            index = 8 * tile + lane % 4 * 2 + parity
            pick = member(picks, block, index, rows)
            pointer = out + pick.to(tl.int64) * stride + lane // 4
            unit = tl.load(units[0] + pick // sharing) if len(units) > 0 else 1.0
            for eighth in tl.static_range(8):
                value = sums[eighth // 2][tile][eighth % 2 * 2 + parity]
                tl.store(pointer + 8 * eighth, to_half(value * unit), index < block[2])


@triton.jit
def _run_gating(gating, tickets, picks, block, rows, strip, strips, ACTIVE: tl.constexpr, WARPS: tl.constexpr):
    """The fused activation, with a ticket for each block and 128 columns."""
    splits, counter = tl.num_programs(2), tickets + strip // 2 * tl.num_programs(0) + tl.program_id(0)
    if is_last(counter, len(gating.accumulators) * tl.minimum(strips - strip // 2 * 2, 2) * splits):
        tl.store(counter, 0)
        for start in range(0, block[2], WARPS):
            pick = member(picks, block, start + tl.arange(0, WARPS)[:, None], rows)
            gate_tile(gating, block[0], splits, rows * ACTIVE, pick, strip // 2 * 128, 128)


@triton.jit
def _run_mixing(mixing, tickets, picks, strip, strips, ACTIVE: tl.constexpr):
    """The fused sum of a lone row's picks. Each 128 columns have a ticket, which all its blocks draw, held or not."""
    splits, counter = tl.num_programs(2), tickets + strip // 2
    if is_last(counter, ACTIVE * tl.minimum(strips - strip // 2 * 2, 2) * splits):
        tl.store(counter, 0)
        mix_tile(mixing, picks, splits, 1, tl.full((), 0, tl.int32), strip // 2 * 128, ACTIVE, 128)


@triton.jit(do_not_specialize=["rows", "sharing", "depth", "split_depth", "strips"])
def tuned_experts(
    out,
    stacks,
    inputs,
    picks,
    gating,
    mixing,
    tickets,
    rows,
    sharing,
    depth,
    split_depth,
    strips,
    stride,
    ACTIVE: tl.constexpr,
    LOOPS: tl.constexpr,
    CODEBOOKS: tl.constexpr,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
    WARPS: tl.constexpr,
    STRIP_WARPS: tl.constexpr,
    TURING: tl.constexpr,
    FP16_SUMS: tl.constexpr,
):
    """out: [splits, picks, stride]. Each of the two stacks has its `inputs`: a buffer's tensor, then its units or 16
    zeros. STRIP_WARPS share a strip: all warps, or one. `gating` and `mixing` hold a fused epilogue or nothing. Grid:
    blocks of picks, each matrix's strips in the numbers that a program takes, splits."""
    block, thread = own_block(picks), tl.arange(0, 32 * WARPS)
    across = strips if STRIP_WARPS == WARPS else tl.cdiv(strips, WARPS)
    second, split, lane = tl.program_id(1) >= across, tl.program_id(2), thread % 32
    strip = tl.program_id(1) - tl.where(second, across, 0)
    if STRIP_WARPS < WARPS:
        strip, thread = tl.minimum(strip * WARPS + thread // 32, strips - 1), lane  # spare warps repeat the last
    if block[2] > 0:
        matrix = own_expert(stacks, second, block[0])
        x, extra = where_each(second, inputs[1], inputs[0])
        x = _input_rows(x, picks, block, lane, rows, sharing, depth, FORM, TILES)
        first, end = split * split_depth, tl.minimum((split + 1) * split_depth, depth)
        if FP16_SUMS:
            sums = fp16_sums.strip_sums(matrix, strip, thread, (first, end), x, depth, LOOPS, CODEBOOKS, STRIP_WARPS)
        elif CODEBOOKS is None:
            span = first // 32, end // 32
            sums = grouped.strip_sums(matrix, strip, thread, span, x, LOOPS, STRIP_WARPS, TURING)
        else:
            trips, span = depth // 64, (first // 64, end // 64)
            words = matrix[0] + (64 * strip).to(tl.int64) * (trips * (matrix[1] // 2))
            own = (extra + member(picks, block, lane % 4, rows) // sharing * trips,) if FORM == BYTES else extra
            sums = trellis.strip_sums(words, matrix[1], x, own, thread, span, CODEBOOKS, FORM, STRIP_WARPS, TURING)
        place = out + split * rows * ACTIVE * stride + 64 * (strip + tl.where(second, strips, 0))
        if STRIP_WARPS < WARPS:
            _store_own(place, sums, (extra,) if FP16_SUMS else (), picks, block, lane, rows, sharing, stride)
        else:
            _store_shared(place, sums, picks, block, rows, stride, FORM, TILES)
        if len(gating) > 0:
            _run_gating(gating[0], tickets, picks, block, rows, strip, strips, ACTIVE, WARPS)
    if len(mixing) > 0:  # noqa: SIM102
        if rows == 1:
            _run_mixing(mixing[0], tickets, picks, strip, strips, ACTIVE)


class TunedExperts:
    def __init__(
        self, packings: Sequence[Packing], stacks: int, routing: Routing, target: Target, device: torch.device
    ) -> None:
        """`packings` lists every packing that occurs in the stacks."""
        first, self._count, self._depth = packings[0], stacks, packings[0].depth
        self.columns = triton.cdiv(first.columns, STRIP) * STRIP
        warps = min(target.tuning.matmul_warps, 4) if self._depth <= _SHORT else target.tuning.matmul_warps
        self._target = dataclasses.replace(target, tuning=dataclasses.replace(target.tuning, matmul_warps=warps))
        self._codebooks = codebooks_of(packings)
        self._loops = () if first.codebook else grouped.loops_of(packings)
        self._format = {"LOOPS": self._loops or None, "CODEBOOKS": self._codebooks or None}
        self._few = {None: Form.PAIRS, "mul1": Form.BYTES}.get(first.codebook, Form.HALVES)
        fused_loads = ExpertLoad.FEW, ExpertLoad.SOME
        blocks = max(self._most_blocks(routing, load) for load in fused_loads)
        self._tickets = torch.zeros(blocks * triton.cdiv(self.columns, 128), dtype=torch.int32, device=device)
        self._zeros = self._tickets.new_zeros(16)

    @staticmethod
    def repack(matrix: Weights) -> tuple[Tensor, ...]:
        return (trellis.repack(matrix),) if isinstance(matrix, TrellisWeights) else grouped.repack(matrix)

    def codes(self, packing: Packing) -> Sequence[int]:
        if packing.codebook:
            return [rate_code(packing.pair_bits)]
        return grouped.codes_of(packing, self._loops)

    def form(self, load: ExpertLoad) -> Form:
        return self._few if load == ExpertLoad.FEW else Form.PAIRS

    def block(self, load: ExpertLoad) -> int:
        return 4 if self.form(load) == Form.BYTES else 8 * _TILES[load]

    def splits(self, load: ExpertLoad, blocks: int, most: int) -> int:
        filling = split_k.split_depth(self._target, self._depth, blocks * self._count * self.columns, self._trip(load))
        return math.ceil(self._depth / max(filling, self._split_depth(load, most)))

    def multiply(self, job: ExpertJob, ending: GateEpilogue | MixEpilogue | None) -> bool:
        splits, count, stride = job.sums.shape
        form, strips, own_strips = self.form(job.load), self.columns // STRIP, job.load == ExpertLoad.MANY
        warps = 4 if own_strips else self._target.tuning.matmul_warps
        fuse = self._target.tuning.fuse_tails and not own_strips
        gating = (ending,) if fuse and isinstance(ending, GateEpilogue) else ()
        mixing = (ending,) if fuse and isinstance(ending, MixEpilogue) and job.load == ExpertLoad.FEW else ()
        inputs = [(buffer.out, *(buffer.units or (self._zeros,))) for buffer in job.input_buffers]
        matrices = (job.stacks[0], job.stacks[-1]), (inputs[0], inputs[-1])
        buffers = job.sums, *matrices, job.picks, gating, mixing, self._tickets
        depths = self._depth, self._split_depth(job.load, splits)
        numbers = job.rows, job.sharing, *depths, strips, stride, count // job.rows
        shape = {
            "FORM": form.value,
            "TILES": _TILES[job.load],
            "WARPS": warps,
            "STRIP_WARPS": 1 if own_strips else warps,
            "FP16_SUMS": own_strips and bool(job.input_buffers[0].units),
        }
        options = self._format | shape | self._limits(job.load) | {"TURING": self._target.turing}
        grid = len(job.picks.blocks), self._count * (triton.cdiv(strips, warps) if own_strips else strips), splits
        launch(tuned_experts, grid, *buffers, *numbers, **options, num_warps=warps)
        return bool(gating or (mixing and job.rows == 1))

    def _limits(self, load: ExpertLoad) -> dict[str, object]:
        limits: dict[str, object] = {"maxnreg": MAX_REGISTERS}
        if self._codebooks:
            limits = trellis.assembler_options(self._codebooks, self.form(load), self._target)
        return limits | {"maxnreg": ALL_REGISTERS} if load == ExpertLoad.MANY else limits

    def _most_blocks(self, routing: Routing, load: ExpertLoad) -> int:
        return max(most_blocks(routing, rows, self.block(load)) for rows in (1, most_rows(routing, load)))

    def _trip(self, load: ExpertLoad) -> int:
        return 2 * TRIP if self.form(load) == Form.BYTES else TRIP

    def _split_depth(self, load: ExpertLoad, splits: int) -> int:
        """The depth of a split, in whole rounds."""
        round_rows = self._target.tuning.matmul_warps * self._trip(load)
        return math.ceil(self._depth / (round_rows * splits)) * round_rows

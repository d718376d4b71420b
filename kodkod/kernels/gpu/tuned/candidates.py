"""The tuned backend's matrices, with the products that they offer beside the standard one.

    17 rows to the prefill threshold   fp16-sums from the packed weights
    from there to BATCH_ROWS           the same, or int8 tiles
    above                              fp16-sums or int8, both in tiles

Below the threshold, writing and reading int8 tiles would take longer than the whole standard product.

Only the first projection of a `shape` holds the contests, so a shape names all that makes Triton compile anew.
"""

import struct
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.choice.results import INT8
from kodkod.kernels.gpu.portable.matmul import rate_code
from kodkod.kernels.gpu.prefill.contest import FP16_SUMS, Candidate, RowRange
from kodkod.kernels.gpu.prefill.rows import largest_weight, rounded_rows, scaled_rows
from kodkod.kernels.gpu.prefill.tiles import TileProduct
from kodkod.kernels.gpu.runtime.launch import Target, launch
from kodkod.kernels.gpu.tuned import ptx, trellis
from kodkod.kernels.gpu.tuned.batch import BatchProduct
from kodkod.kernels.gpu.tuned.fragments import STRIP, TRIP
from kodkod.kernels.gpu.tuned.grouped import TunedGrouped
from kodkod.kernels.gpu.tuned.trellis import TunedTrellis
from kodkod.kernels.ops.blocks.weights import BlockWeights
from kodkod.kernels.ops.costs import BATCH_ROWS
from kodkod.kernels.ops.weights import Codebook, GroupedWeights, TrellisWeights, Weights
from kodkod.kernels.reference.dequantize import codebook_values

Offers = dict[RowRange, dict[str, Candidate]]

_FIRST_BATCH = 17  # the standard product decodes its weights once for each 16 rows
_INT8_RATE = 4.5  # the most bits a weight, over a projection, at which its codes lose several times more than int8


class ContestedGrouped(TunedGrouped):
    def __init__(self, weights: Sequence[GroupedWeights | BlockWeights], target: Target) -> None:
        super().__init__(weights, target)
        self._bound = _bound(weights)
        in_order = all(bool((matrix.order.diff() == 1).all()) for matrix in weights)
        loops = len(self._loops)
        kind = "/".join(dict.fromkeys(each.name if each.scheme else each.format for each in self._packings))
        self.shape = f"{kind}{'' if in_order else ' permuted'} {_sizes(weights)}" + f", {loops} widths" * (loops > 6)

    def offers(self) -> Offers:
        constants, target = {"LOOPS": self._loops, "CODEBOOKS": None}, self._target
        batch = BatchProduct(self._matrices, constants, self.columns, self._depth, self._bound, target.multiprocessors)
        return _offers(self, target, batch, {})


class ContestedTrellis(TunedTrellis):
    def __init__(self, weights: Sequence[TrellisWeights], target: Target) -> None:
        super().__init__(weights, target)
        self._bound, self._steps = _bound(weights), int8_steps(weights[0].codebook)
        self._coarse = sum(w.pair_bits * w.columns for w in weights) <= 2 * _INT8_RATE * sum(self.columns)
        rates = "/".join(f"{matrix.pair_bits / 2:g}" for matrix in weights)
        self.shape = f"EXL3 {weights[0].codebook} {rates}-bit {_sizes(weights)}"

    def offers(self) -> Offers:
        matrices = [(words, rate_code(book[0])) for words, book in zip(self._words, self._codebooks, strict=True)]
        constants = {"LOOPS": None, "CODEBOOKS": tuple(sorted(set(self._codebooks)))}
        batch = BatchProduct(matrices, constants, self.columns, self._depth, self._bound, self._target.multiprocessors)
        int8 = TileProduct(self.columns, lambda x, _: rounded_rows(x, 1 / self._steps), self.expand_int8)
        return _offers(self, self._target, batch, {INT8: int8} if self._coarse else {})

    def expand_int8(self, index: int, first_column: int, out: Tensor) -> None:
        """As `expand`, with each weight times `int8_steps` and rounded."""
        trips, steps = self._depth // TRIP, int.from_bytes(struct.pack("<ee", self._steps, self._steps), "little")
        operands = out.view(torch.int32), self._words[index], trips, first_column // STRIP, self._codebooks[index]
        launch(trellis_int8, (trips // 2, len(out) // STRIP), *operands, steps, num_warps=2)


def contested(weights: Sequence[Weights], target: Target) -> ContestedGrouped | ContestedTrellis:
    """Takes matrices of one family."""
    if trellises := [matrix for matrix in weights if isinstance(matrix, TrellisWeights)]:
        return ContestedTrellis(trellises, target)
    return ContestedGrouped([matrix for matrix in weights if not isinstance(matrix, TrellisWeights)], target)


def int8_steps(codebook: Codebook) -> float:
    """The FP16 factor that takes the codebook's largest value to 127."""
    return float(127 / codebook_values(codebook, torch.device("cpu")).abs().max())


def _bound(weights: Sequence[Weights]) -> float:
    return float(torch.stack([largest_weight(matrix) for matrix in weights]).max())


def _sizes(weights: Sequence[Weights]) -> str:
    return f"{weights[0].in_features}x{'+'.join(str(matrix.out_features) for matrix in weights)}"


def _offers(
    matrices: TunedGrouped | TunedTrellis, target: Target, batch: BatchProduct, lossy: dict[str, Candidate]
) -> Offers:
    direct, bound = target.tuning.direct_rows, batch.weight_bound
    tiles = TileProduct(matrices.columns, lambda x, free: scaled_rows(x, bound, in_place=free), matrices.expand)
    offers: Offers = {
        RowRange(_FIRST_BATCH, min(direct, BATCH_ROWS)): {FP16_SUMS: batch},
        RowRange(max(direct + 1, _FIRST_BATCH), BATCH_ROWS): {FP16_SUMS: batch, **lossy},
        RowRange(max(direct, BATCH_ROWS) + 1): {FP16_SUMS: tiles, **lossy},
    }
    return {rows: own for rows, own in offers.items() if rows.first in rows}


@triton.jit(do_not_specialize=["trips", "first_strip"])
def trellis_int8(out, words, trips, first_strip, CODEBOOK: tl.constexpr, STEPS: tl.constexpr):
    """out: int8 [strips * 64, depth] seen as int32. STEPS: an h2. Grid: pairs of trips, strips."""
    thread, strip = tl.arange(0, 64), tl.program_id(1)
    trip, lane = 2 * tl.program_id(0) + thread // 32, thread % 32
    words += ((first_strip + strip).to(tl.int64) * trips + trip) * (64 * CODEBOOK[0])
    planes = trellis.load_trip(trellis.trip_places(words, lane, CODEBOOK[0]), 0, CODEBOOK[0])
    out += ((strip * 64 + lane // 4) * trips + trip) * 16 + lane % 4 * 4
    for run in tl.static_range(4):
        pairs = trellis.decode_run(planes, run, CODEBOOK, trellis.PAIRS)
        for half in tl.static_range(2):
            fours = ()
            for i in tl.static_range(4):
                # FP16 holds whole numbers alone around 1536, and its low byte there is their distance from it.
                low = ptx.h2_fma(pairs[4 * i + half], ptx.word(STEPS), ptx.word(0x66006600))
                high = ptx.h2_fma(pairs[4 * i + 2 + half], ptx.word(STEPS), ptx.word(0x66006600))
                fours += (ptx.pick_bytes(low, high, 0x6420),)
            ptx.store4(out + (16 * run + 8 * half) * trips * 16, fours)

"""EXL3 matrices in fragment order.

Values 32g to 32g + 31 of a tile are its columns g and g + 8, so they are a lane's run as they stand. Read as a number,
with its last bit lowest, a run has each value's 16-bit state at a fixed offset; the first few states reach up into the
run before it, which belongs to lane (g - 1, t).

    words  int32 [strip][trip][plane][lane][run]   plane 0 is the run's lowest word
           then, at a half rate, int16 [lane][run] with the top 16 bits, to end each trip

A few rows leave most of the tensor core idle, so it then does the codebook's last step too:

    PAIRS   any codebook, any rows    weights are decoded to FP16
    HALVES  3inst and mcg, 8 rows     a hash's two FP16 halves meet the same activation
    BYTES   mul1, 4 rows              a hash's four bytes meet the same integer activation, whose high and low byte
                                      take a row each
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels import weights as formats
from kodkod.kernels.launch import Target, launch
from kodkod.kernels.portable.stages import Rotate
from kodkod.kernels.tuned import fragments, ptx
from kodkod.kernels.tuned.fragments import ALL_REGISTERS, MAX_REGISTERS, STRIP, TRIP
from kodkod.kernels.tuned.runs import load_planes, run_of
from kodkod.kernels.weights import INCREMENTS, MULTIPLIERS, TrellisWeights, column_blocks

PAIRS, HALVES, BYTES = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_MUL1 = tl.constexpr(MULTIPLIERS["mul1"])
_MASK, _FLIP = tl.constexpr(formats.HALVES_MASK), tl.constexpr(formats.HALVES_FLIP)
_STEP, _BIAS = tl.constexpr(formats.MUL1_STEP), tl.constexpr(formats.MUL1_BIAS)


@triton.jit
def _load_trip(words, lane, PAIR_BITS: tl.constexpr):
    """The planes of four runs, with one more on top that continues each into the run before it."""
    planes = load_planes(words + lane * 4, PAIR_BITS // 2, 128)
    before = ptx.load4(words + (lane + 28) % 32 * 4)
    if PAIR_BITS % 2:
        tops = ptx.load2(words + PAIR_BITS // 2 * 128 + lane * 2)
        joined = ()
        for run in tl.static_range(4):
            joined += (ptx.pick_bytes(tops[run // 2], before[run], 0x5410 + 0x22 * (run % 2)),)
        planes += (joined,)
    else:
        planes += (before,)
    return planes


@triton.jit
def _shifted(run, WORD: tl.constexpr, SHIFT: tl.constexpr):
    if SHIFT == 0:
        bits = run[WORD]
    elif len(run) > WORD + 1:
        bits = ptx.funnel_right(run[WORD], run[WORD + 1], SHIFT)
    else:
        bits = run[WORD] >> SHIFT
    return bits


@triton.jit
def _hash(run, ROW: tl.constexpr, COLUMN: tl.constexpr, CODEBOOK: tl.constexpr, SPARE_LOGIC: tl.constexpr):
    """The hashed state of one weight. States that are whole bytes apart share a shift."""
    PAIR_BITS: tl.constexpr = CODEBOOK[0]
    VALUE: tl.constexpr = ROW % 8 // 2 * 8 + COLUMN * 4 + ROW // 8 * 2 + ROW % 2
    OFFSET: tl.constexpr = 16 * PAIR_BITS - (VALUE + 1) * PAIR_BITS // 2
    BYTE: tl.constexpr = OFFSET % 32 // 8
    low = _shifted(run, OFFSET // 32, OFFSET % 8)
    if SPARE_LOGIC and BYTE % 2 == 0:
        hashed = ptx.pick_half(low, BYTE // 2) * ptx.word(CODEBOOK[1])
    else:
        # One instruction cannot take two words and also clear the top half, so the state goes into both halves. That
        # multiplies it by 0x10001, which the multiplier undoes: 0x10001 * 0xFFFF0001 is 1 modulo 2^32.
        high = _shifted(run, OFFSET // 32 + 1, OFFSET % 8) if BYTE == 3 else low
        twice = ptx.pick_bytes(low, high, (0x11 * BYTE + 0x10) * 0x101)
        hashed = twice * ptx.word(CODEBOOK[1] * 0xFFFF0001 % (1 << 32))
    return hashed + ptx.word(CODEBOOK[2])


@triton.jit
def _pair(run, STEP: tl.constexpr, COLUMN: tl.constexpr, CODEBOOK: tl.constexpr):
    first = _hash(run, 2 * STEP, COLUMN, CODEBOOK, CODEBOOK[1] != _MUL1)
    second = _hash(run, 2 * STEP + 1, COLUMN, CODEBOOK, CODEBOOK[1] != _MUL1)
    if CODEBOOK[1] == _MUL1:
        sums = ptx.pick_bytes(ptx.byte_sum(first, 0x6400), ptx.byte_sum(second, 0x6400), 0x5410)  # as FP16, 1024 + sum
        pair = ptx.h2_fma(sums, ptx.word(0x1EEE1EEE), ptx.word(0xC931C931))  # the step and the bias
    else:
        first, second = ptx.and_xor(first, _MASK, ptx.word(_FLIP)), ptx.and_xor(second, _MASK, ptx.word(_FLIP))
        pair = ptx.h2_add(ptx.pick_bytes(first, second, 0x5410), ptx.pick_bytes(first, second, 0x7632))
    return pair


@triton.jit
def _decode(planes, RUN: tl.constexpr, CODEBOOK: tl.constexpr, FORM: tl.constexpr):
    run = run_of(planes, RUN)
    decoded = ()
    for entry in tl.static_range(16 if FORM == PAIRS else 32):
        if FORM == PAIRS:
            decoded += (_pair(run, entry // 2, entry % 2, CODEBOOK),)
        elif FORM == HALVES:
            decoded += (ptx.and_xor(_hash(run, entry // 2, entry % 2, CODEBOOK, True), _MASK, ptx.word(_FLIP)),)
        else:
            decoded += (_hash(run, entry // 2, entry % 2, CODEBOOK, False),)
    return decoded


@triton.jit
def _store_byte_sums(out, sums, totals, strip, lane, rows, columns):
    """Lane (g, t) has the sums over row t's high and low bytes. totals: float32 [rows, 2], each row's unit and sum."""
    row = tl.minimum(lane % 4, rows - 1)
    unit, total = tl.load(totals + 2 * row), tl.load(totals + 2 * row + 1)
    pointer = out + row * columns + strip * 64 + lane // 4
    for run in tl.static_range(4):
        for half in tl.static_range(2):
            c = sums[run][0]
            weighted = c[2 * half].to(tl.float32) * 256 + c[2 * half + 1].to(tl.float32)
            value = (weighted * _STEP + total * (1024 * _STEP + _BIAS)) * unit
            tl.store(pointer + 16 * run + 8 * half, value, lane % 4 < rows)


@triton.jit(do_not_specialize=["trips", "strips", "rows", "split_trips"])
def trellis_matmul(
    words,
    trips,
    strips,
    x,
    totals,
    out,
    rows,
    split_trips,
    CODEBOOK: tl.constexpr,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
    WARPS: tl.constexpr,
    TURING: tl.constexpr,
):
    """CODEBOOK: bits for two weights, multiplier, increment. x and totals come from `Rotate`, in this FORM.
    out: float32 [splits, rows, columns]. Grid: row blocks, strips, splits."""
    WORDS: tl.constexpr = 8 if FORM == PAIRS else 16
    strip, lane = fragments.place(tl.program_id(1), strips, WARPS)
    first_row, split = tl.program_id(0) * (8 * TILES), tl.program_id(2)
    first = split * split_trips
    x_rows = 2 * rows if FORM == BYTES else rows
    offsets = fragments.activation_offsets(lane, first_row, x_rows, trips * (4 * WORDS), TILES, WORDS)
    sums = fragments.zero_sums(lane, TILES, tl.int32 if FORM == BYTES else tl.float32)
    words += (strip.to(tl.int64) * trips + first) * (64 * CODEBOOK[0])
    for trip in range(first, tl.minimum(first + split_trips, trips)):
        planes = _load_trip(words, lane, CODEBOOK[0])
        activations = fragments.load_activations(x + trip * (4 * WORDS), offsets, WORDS)
        result = ()
        for run in tl.static_range(4):
            decoded = _decode(planes, run, CODEBOOK, FORM)
            result += (fragments.accumulate(decoded, activations, sums[run], FORM == BYTES, TURING),)
        sums = result
        words += 64 * CODEBOOK[0]
    out += split * rows * strips * 64
    if FORM == BYTES:
        _store_byte_sums(out, sums, totals + split * rows * 2, strip, lane, rows, strips * 64)
    else:
        fragments.store_sums(out, sums, strip, lane, first_row, rows, strips * 64)


@triton.jit(do_not_specialize=["trips", "strips", "first_strip"])
def trellis_expand(words, trips, strips, out, first_strip, CODEBOOK: tl.constexpr, WARPS: tl.constexpr):
    """out: float16 [strips * 64, depth] seen as int32. Grid: strips, trips."""
    strip, lane = fragments.place(tl.program_id(0), strips, WARPS)
    trip = tl.program_id(1)
    words += ((first_strip + strip).to(tl.int64) * trips + trip) * (64 * CODEBOOK[0])
    planes = _load_trip(words, lane, CODEBOOK[0])
    for run in tl.static_range(4):
        fragments.store_run(out, _decode(planes, run, CODEBOOK, PAIRS), run, strip, lane, trip, trips * 32)


class TunedTrellis:
    def __init__(self, weights: TrellisWeights, target: Target) -> None:
        self.depth, self.columns = weights.depth, weights.columns
        self.stages = Rotate(weights)
        self._target, self._strips, self._trips = target, self.columns // STRIP, self.depth // TRIP
        self._split_trips = fragments.trips_per_split(target, self._strips, self._trips)
        self._mul1 = weights.codebook == "mul1"
        # Pairs of the other codebooks, and of half rates, take more temporaries.
        self._pair_registers = MAX_REGISTERS if self._mul1 and weights.pair_bits % 2 == 0 else ALL_REGISTERS
        self._codebook = weights.pair_bits, MULTIPLIERS[weights.codebook], INCREMENTS[weights.codebook]
        self._words = weights.tiles.new_empty(self._strips, self._trips, 64 * weights.pair_bits)
        for block in column_blocks(self.depth, self.columns):
            tiles = weights.tiles[:, block.start // 16 : block.stop // 16]
            self._words[block.start // STRIP : block.stop // STRIP] = _repack(tiles)

    def multiply(self, x: Tensor) -> Tensor:
        rows, warps, totals = len(x), self._target.matmul_warps, None
        if self._mul1 and rows <= 4:
            form, tiles = BYTES, 1
            x, totals = self.stages.prepare_bytes(x, self._split_trips * TRIP)
        elif not self._mul1 and rows <= 8:
            form, tiles, x = HALVES, 1, self.stages.prepare_doubled(x)
        else:
            form, tiles, x = PAIRS, 2, self.stages.prepare(x).view(torch.int32)
        grid = triton.cdiv(rows, 16), triton.cdiv(self._strips, warps), triton.cdiv(self._trips, self._split_trips)
        out = x.new_empty((grid[2], rows, self.columns), dtype=torch.float32)
        operands = self._words, self._trips, self._strips, x, totals, out, rows, self._split_trips
        options = {"FORM": form.value, "TILES": tiles, "WARPS": warps, "TURING": self._target.turing}
        registers = self._pair_registers if form == PAIRS else MAX_REGISTERS
        launch(trellis_matmul, grid, *operands, self._codebook, **options, num_warps=warps, maxnreg=registers)
        return out

    def expand(self, first_column: int, out: Tensor) -> None:
        strips, warps = len(out) // STRIP, self._target.matmul_warps
        operands = self._words, self._trips, strips, out.view(torch.int32), first_column // STRIP, self._codebook
        launch(trellis_expand, (triton.cdiv(strips, warps), self._trips), *operands, warps, num_warps=warps)


def _repack(tiles: Tensor) -> Tensor:
    """int32 [depth / 16, columns / 16, words] -> [strip, trip, words of a trip]."""
    halves = tiles.view(torch.int16).unflatten(-1, (-1, 2)).flip(-1)  # the ring's order, top half of each word first
    # Axes: (trip, t), (strip, run), (g, halves of a run). The flip puts a run's lowest half first.
    runs = halves.reshape(len(tiles) // 4, 4, tiles.shape[1] // 4, 4, 8, -1).flip(-1).permute(2, 0, 4, 1, 3, 5)
    whole = runs.shape[-1] // 2 * 2
    planes = runs[..., :whole].unflatten(-1, (-1, 2)).movedim(-2, 2)
    return torch.cat([planes.flatten(2), runs[..., whole:].flatten(2)], dim=2).view(torch.int32)

"""EXL3 matrices in fragment order.

Values 32g to 32g + 31 of a tile are its columns g and g + 8, so they are a lane's run as they stand. Read as a number,
with its last bit lowest, a run has each value's 16-bit state at a fixed offset; the first few states reach up into the
run before it, which belongs to lane (g - 1, t).

    words  int32 [strip][trip][plane][lane][run]   plane 0 is the run's lowest word
           then, at a half rate, int16 [lane][run] with the top 16 bits, to end each trip

A few rows leave most of the tensor core idle, so it then does the codebook's last step too:

    PAIRS   any codebook, any rows    weights are decoded to FP16
    HALVES  3inst and mcg, 8 rows     a hash's two FP16 halves meet the same activation
    BYTES   mul1, 8 rows              a hash's four bytes meet the same integer activation, whose high and low byte
                                      take a row each. From 5 rows on there are two tiles, and each byte comes once

The forms round differently. Beyond 8 rows the last two would ask more of a GeForce's tensor cores than they can do in
the time that the weights take to arrive, so only 8 rows are alike.
"""

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.fusion.epilogue import Epilogue
from kodkod.kernels.gpu.fusion.input_transform import Form
from kodkod.kernels.gpu.fusion.operands import InputBuffer
from kodkod.kernels.gpu.portable.matmul import codebook_of, rate_code
from kodkod.kernels.gpu.runtime.launch import Target, launch
from kodkod.kernels.gpu.tuned import fragments, ptx, split_k
from kodkod.kernels.gpu.tuned.fragments import ALL_REGISTERS, MAX_REGISTERS, STRIP, TRIP
from kodkod.kernels.gpu.tuned.product import TunedProduct
from kodkod.kernels.gpu.tuned.unpack import load_planes, run_of
from kodkod.kernels.ops import weights as formats
from kodkod.kernels.ops.weights import BLOCK_WEIGHTS, MULTIPLIERS, TrellisWeights, column_blocks

PAIRS, HALVES, BYTES = (tl.constexpr(form.value) for form in (Form.PAIRS, Form.HALVES, Form.BYTES))
_MUL1 = tl.constexpr(MULTIPLIERS["mul1"])
_MASK, _FLIP = tl.constexpr(formats.HALVES_MASK), tl.constexpr(formats.HALVES_FLIP)
_STEP, _BIAS = tl.constexpr(formats.MUL1_STEP), tl.constexpr(formats.MUL1_BIAS)


@triton.jit
def trip_places(words, lane, PAIR_BITS: tl.constexpr):
    """In the trip at `words`: a lane's own planes, those of the lane before it, and its top halves."""
    return words + lane * 4, words + (lane + 28) % 32 * 4, words + PAIR_BITS // 2 * 128 + lane * 2


@triton.jit
def load_trip(places, offset, PAIR_BITS: tl.constexpr):
    """The planes of four runs, with one more on top that continues each into the run before it."""
    planes = load_planes(places[0] + offset, PAIR_BITS // 2, 128)
    before = ptx.load4_early(places[1] + offset)
    if PAIR_BITS % 2:
        tops = ptx.load2_early(places[2] + offset)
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
def decode_run(planes, RUN: tl.constexpr, CODEBOOK: tl.constexpr, FORM: tl.constexpr):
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
def _add_trip(sums, planes, activations, CODEBOOK: tl.constexpr, FORM: tl.constexpr, TURING: tl.constexpr):
    result = ()
    for run in tl.static_range(4):
        decoded = decode_run(planes, run, CODEBOOK, FORM)
        result += (fragments.accumulate(decoded, activations, sums[run], FORM == BYTES, TURING),)
    return result


@triton.jit
def _add_halves(
    sums,
    words,
    x,
    zeros,
    thread,
    span,
    CODEBOOK: tl.constexpr,
    FORM: tl.constexpr,
    WARPS: tl.constexpr,
    TURING: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Adds a span of trips. Warps past its end repeat the last one, against zeros."""
    WORDS: tl.constexpr = 8 if FORM == PAIRS else 16
    places = trip_places(words, thread % 32, CODEBOOK[0])
    for first in range(span[0], span[1], WARPS):
        trip, real = tl.minimum(first + thread // 32, span[1] - 1), first + thread // 32 < span[1]
        planes = load_trip(places, trip.to(tl.int64) * (64 * CODEBOOK[0]), CODEBOOK[0])
        activations = ()
        for tile in tl.static_range(len(x)):
            pointer = tl.where(real, x[tile] + thread % 4 * WORDS + trip * (4 * WORDS), zeros)
            activations += (fragments.load_words(pointer, WORDS, tile == 0, DEPENDENT),)
        sums = _add_trip(sums, planes, activations, CODEBOOK, FORM, TURING)
    return sums


@triton.jit
def _add_block(totals, sums, scaling, real):
    """Adds the integer sums of 128 inputs. scaling: for each tile, their unit and their own sum."""
    result = ()
    for tile in tl.static_range(len(totals)):
        unit, own = tl.where(real, scaling[tile][0].to(tl.float32, bitcast=True), 0.0), ()
        for entry in tl.static_range(8):
            c = sums[entry // 2][tile]
            own += (tl.fma((c[entry % 2 * 2] * 256 + c[entry % 2 * 2 + 1]).to(tl.float32), unit, totals[tile][entry]),)
        own += (totals[tile][8] + tl.where(real, scaling[tile][1].to(tl.float32, bitcast=True), 0.0),)
        result += (own,)
    return result


@triton.jit
def _add_bytes(
    totals,
    words,
    x,
    units,
    thread,
    span,
    CODEBOOK: tl.constexpr,
    WARPS: tl.constexpr,
    TURING: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Adds a span of trips, two at a time, since each 128 inputs have a unit of their own. Lane (g, t) has row t.
    A tile's totals: for each of its 8 columns, the byte sums times the inputs; and last, the sum of the inputs."""
    places, own = trip_places(words, thread % 32, CODEBOOK[0]), x[0] + thread % 4 * 16
    for first in range(span[0] // 2, span[1] // 2, WARPS):
        block, real = tl.minimum(first + thread // 32, span[1] // 2 - 1), first + thread // 32 < span[1] // 2
        wide, planes, activations = block.to(tl.int64), (), ()
        scaling = ptx.load2_early(units[0] + wide * 2)
        for trip in tl.static_range(2):
            planes += (load_trip(places, (2 * wide + trip) * (64 * CODEBOOK[0]), CODEBOOK[0]),)
        for trip in tl.static_range(2):
            activations += (fragments.load_words(own + wide * 128 + trip * 64, 16, trip == 0, DEPENDENT),)
        sums = fragments.zero_sums(thread, 1, tl.int32)
        for trip in tl.static_range(2):
            sums = _add_trip(sums, planes[trip], (activations[trip],), CODEBOOK, BYTES, TURING)
        totals = _add_block(totals, sums, (scaling,), real)
    return totals


@triton.jit
def _add_single_trip(sums, planes, activations, CODEBOOK: tl.constexpr, TURING: tl.constexpr):
    """`_add_trip` for bytes that come once. It takes two at a time through all runs, so that few are held repeated."""
    for step in tl.static_range(8):
        repeated, result = (), ()
        for tile in tl.static_range(len(activations)):
            word = activations[tile][step // 2]
            first = ptx.pick_bytes(word, word, 0x2222 * (step % 2))
            repeated += ((first, ptx.pick_bytes(word, word, 0x2222 * (step % 2) + 0x1111)),)
        for run in tl.static_range(4):
            hashes = ()
            for entry in tl.static_range(4):
                hashes += (_hash(run_of(planes, run), 2 * step + entry // 2, entry % 2, CODEBOOK, False),)
            result += (fragments.accumulate(hashes, repeated, sums[run], True, TURING),)
        sums = result
    return sums


@triton.jit
def _add_single_bytes(
    totals,
    words,
    x,
    units,
    thread,
    span,
    CODEBOOK: tl.constexpr,
    WARPS: tl.constexpr,
    TURING: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """The very sums of `_add_bytes`, for two tiles. Those leave registers for only one trip at a time."""
    places, sums = trip_places(words, thread % 32, CODEBOOK[0]), fragments.zero_sums(thread, 2, tl.int32)
    for count in range(2 * tl.cdiv(span[1] // 2 - span[0] // 2, WARPS)):
        wanted = span[0] // 2 + count // 2 * WARPS + thread // 32
        block = tl.minimum(wanted, span[1] // 2 - 1)
        trip, scaling, activations = 2 * block + count % 2, (), ()
        for tile in tl.static_range(2):
            scaling += (ptx.load2_early(units[tile] + block * 2),)
        planes = load_trip(places, trip.to(tl.int64) * (64 * CODEBOOK[0]), CODEBOOK[0])
        for tile in tl.static_range(2):
            activations += (fragments.load_words(x[tile] + thread % 4 * 4 + trip * 16, 4, tile == 0, DEPENDENT),)
        sums = _add_single_trip(sums, planes, activations, CODEBOOK, TURING)
        if count % 2 == 1:
            totals = _add_block(totals, sums, scaling, wanted < span[1] // 2)
            sums = fragments.zero_sums(thread, 2, tl.int32)
    return totals


@triton.jit
def strip_sums(
    words,
    rate,
    x,
    extra,
    thread,
    span,
    CODEBOOKS: tl.constexpr,
    FORM: tl.constexpr,
    WARPS: tl.constexpr,
    TURING: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
):
    """Each warp's share of a span of the strip at `words`, times the rows that `x` points to: one for each tile and
    lane. `thread` counts within the WARPS that share the strip. For BYTES, `extra` points to the units of row t of
    each tile, and otherwise to 16 words of zeros."""
    if FORM == BYTES:
        zero, sums = tl.zeros(thread.shape, tl.float32), ()
        for _ in tl.static_range(len(x)):
            sums += ((zero, zero, zero, zero, zero, zero, zero, zero, zero),)
    else:
        sums = fragments.zero_sums(thread, len(x), tl.float32)
    for index in tl.static_range(len(CODEBOOKS)):
        own = span[0], tl.where(rate // 2 == CODEBOOKS[index][0], span[1], span[0])
        if FORM == BYTES and len(x) == 2:
            sums = _add_single_bytes(
                sums, words, x, extra, thread, own, tl.constexpr(CODEBOOKS[index]), WARPS, TURING, DEPENDENT
            )
        elif FORM == BYTES:
            sums = _add_bytes(
                sums, words, x, extra, thread, own, tl.constexpr(CODEBOOKS[index]), WARPS, TURING, DEPENDENT
            )
        else:
            sums = _add_halves(
                sums, words, x, extra, thread, own, tl.constexpr(CODEBOOKS[index]), FORM, WARPS, TURING, DEPENDENT
            )
    return sums


@triton.jit
def add_totals(sums, TILE: tl.constexpr):
    """As `split_k.add_tile`, for BYTES."""
    values, offset = (), sums[TILE][8] * (1024 * _STEP + _BIAS)
    for index in tl.static_range(8):
        values += (tl.fma(sums[TILE][index], _STEP, offset),)
    entry = tl.arange(0, 256)
    return split_k.add_warps(values), 4 * TILE + entry // 8 % 4, entry % 8 * 8 + entry // 32


@triton.jit(do_not_specialize=["rows", "trips", "span_size", "longer_spans"])
def trellis_matmul(
    out,
    matrices,
    epilogue,
    tickets,
    zeros,
    rows,
    trips,
    span_size,
    longer_spans,
    first_reads,
    CODEBOOKS: tl.constexpr,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
    WARPS: tl.constexpr,
    TURING: tl.constexpr,
):
    """out: float32 [splits, rows, columns]. A matrix is its first column, its columns, its words, its `rate_code`,
    its inputs in this FORM, and any units. A codebook is the bits for two weights, a multiplier and an increment;
    there is a loop for each. A dependent launch has `first_reads`. Grid: blocks of 16 rows, strips, splits."""
    thread = tl.arange(0, 32 * WARPS)
    column, stride, split = 64 * tl.program_id(1), 64 * tl.num_programs(1), tl.program_id(2)
    DEPENDENT: tl.constexpr = len(first_reads) > 0
    matrix = split_k.start_program(matrices, first_reads, column)
    words = matrix[2] + (column - matrix[0]).to(tl.int64) * (trips * (matrix[3] // 2))
    start, end = split_k.own_span(span_size, longer_spans, 2 if FORM == BYTES else 1)
    span = start, tl.minimum(end, trips)
    if FORM == BYTES:
        x = fragments.activation_rows(matrix[4], thread % 32, 2 * rows, (64 if TILES == 1 else 16) * trips, TILES)
        extra = ()
        for tile in tl.static_range(TILES):
            extra += (matrix[5] + tl.minimum(4 * tile + thread % 4, rows - 1) * trips,)
    else:
        x = fragments.activation_rows(matrix[4], thread % 32, rows, (32 if FORM == PAIRS else 64) * trips, TILES)
        extra = zeros
    sums = strip_sums(words, matrix[3], x, extra, thread, span, CODEBOOKS, FORM, WARPS, TURING, DEPENDENT)
    out += split * rows * stride + column
    if FORM == BYTES:
        for tile in tl.static_range(TILES):
            total, row, place = add_totals(sums, tile)
            tl.store(out + row * stride + place, total, row < rows)
    else:
        split_k.store_sums(out, sums, 16 * tl.program_id(0), rows, stride)
    if len(epilogue) > 0:
        split_k.run_fused_epilogue(epilogue[0], tickets, column - matrix[0], matrix[1], rows, WARPS)


@triton.jit(do_not_specialize=["trips", "first_strip"])
def trellis_expand(out, words, trips, first_strip, CODEBOOK: tl.constexpr):
    """out: float16 [strips * 64, depth] seen as int32. Grid: pairs of trips, strips."""
    thread, strip = tl.arange(0, 64), tl.program_id(1)
    trip, lane = 2 * tl.program_id(0) + thread // 32, thread % 32
    words += ((first_strip + strip).to(tl.int64) * trips + trip) * (64 * CODEBOOK[0])
    planes = load_trip(trip_places(words, lane, CODEBOOK[0]), 0, CODEBOOK[0])
    out += (strip * 64 * trips + trip) * 32 + lane % 4 * 8
    for run in tl.static_range(4):
        fragments.store_run(out, decode_run(planes, run, CODEBOOK, PAIRS), run, lane, trips * 32)


class TunedTrellis(TunedProduct):
    alike_rows = 8

    def __init__(self, weights: Sequence[TrellisWeights], target: Target) -> None:
        self._mul1, self._zeros = weights[0].codebook == "mul1", weights[0].tiles.new_zeros(16)
        self._codebooks = [codebook_of(matrix.codebook, matrix.pair_bits) for matrix in weights]
        super().__init__(weights, [repack(matrix) for matrix in weights], target, f"EXL3 {weights[0].codebook}")

    def form(self, rows: int) -> Form:
        if rows > self.alike_rows:
            return Form.PAIRS
        if self._mul1:
            return Form.BYTES if rows <= 4 else Form.SINGLE_BYTES
        return Form.HALVES

    def multiply(self, input_buffers: Sequence[InputBuffer], sums: Tensor, epilogue: Epilogue | None) -> None:
        splits, rows, columns = sums.shape
        form, spans, warps = self.form(rows), self.spans(rows), self._target.tuning.matmul_warps
        starts = itertools.accumulate(self.columns, initial=0)
        parts = zip(starts, self.columns, self._words, self._codebooks, input_buffers, strict=False)
        matrices = [(start, n, words, rate_code(book[0]), x.out, *x.units) for start, n, words, book, x in parts]
        buffers = sums, split_k.padded(matrices), (epilogue,) if epilogue else (), self._tickets, self._zeros
        numbers = rows, self._depth // TRIP, spans.size, spans.longer
        loop, tiles = Form.BYTES if form.is_integer else form, 1 if form in (Form.BYTES, Form.HALVES) else 2
        options = {"FORM": loop.value, "TILES": tiles, "WARPS": warps, "TURING": self._target.turing}
        fixed = {"CODEBOOKS": tuple(sorted(set(self._codebooks)))} | self._dependence(rows)
        limits = assembler_options(self._codebooks, form, self._target)
        grid = triton.cdiv(rows, 16), columns // STRIP, splits
        launch(trellis_matmul, grid, *buffers, *numbers, **fixed, **options, num_warps=warps, **limits)

    def expand(self, index: int, first_column: int, out: Tensor) -> None:
        trips = self._depth // TRIP
        operands = out.view(torch.int32), self._words[index], trips, first_column // STRIP, self._codebooks[index]
        launch(trellis_expand, (trips // 2, len(out) // STRIP), *operands, num_warps=2)

    def _words_before(self, index: int, row: int) -> int:
        return row * self._codebooks[index][0]


def assembler_options(codebooks: Sequence[tuple[int, int, int]], form: Form, target: Target) -> dict[str, object]:
    """Register limits that let two programs share a multiprocessor, unless they would spill."""
    pair_bits = [codebook[0] for codebook in codebooks]
    if form == Form.PAIRS:  # those of the other codebooks, and of half rates, take more temporaries
        lean = codebooks[0][1] == MULTIPLIERS["mul1"] and all(bits % 2 == 0 for bits in pair_bits)
    elif form == Form.BYTES:  # two trips are held at once; from sm_90 on, the assembler also spills at 2.5 bits
        lean = max(pair_bits) <= 12 and not (5 in pair_bits and target.capability >= 90)
    elif form == Form.SINGLE_BYTES:  # these rates would spill
        lean = not set(pair_bits) & ({5, 6, 10, 14} if target.turing else {5, 14})
    else:
        lean = True
    options: dict[str, object] = {"maxnreg": MAX_REGISTERS if lean else ALL_REGISTERS}
    if target.capability >= 90:  # at its default level, their assembler spills a few bytes in some variants
        options["ptx_options"] = "--register-usage-level=10"
    return options


def repack(weights: TrellisWeights) -> Tensor:
    words = weights.tiles.new_empty(weights.columns // STRIP, weights.depth // TRIP, 64 * weights.pair_bits)
    for block in column_blocks(weights.depth, weights.columns, 16 * BLOCK_WEIGHTS):  # the copies stay packed
        tiles = weights.tiles[:, block.start // 16 : block.stop // 16]
        words[block.start // STRIP : block.stop // STRIP] = _repack(tiles)
    return words


def _repack(tiles: Tensor) -> Tensor:
    """int32 [depth / 16, columns / 16, words] -> [strip, trip, words of a trip]."""
    halves = tiles.view(torch.int16).unflatten(-1, (-1, 2)).flip(-1)  # the ring's order, top half of each word first
    # Axes: (trip, t), (strip, run), (g, halves of a run). The flip puts a run's lowest half first.
    runs = halves.reshape(len(tiles) // 4, 4, tiles.shape[1] // 4, 4, 8, -1).flip(-1).permute(2, 0, 4, 1, 3, 5)
    whole = runs.shape[-1] // 2 * 2
    planes = runs[..., :whole].unflatten(-1, (-1, 2)).movedim(-2, 2)
    return torch.cat([planes.flatten(2), runs[..., whole:].flatten(2)], dim=2).view(torch.int32)

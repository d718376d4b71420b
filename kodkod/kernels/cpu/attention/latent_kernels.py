"""The CPU's kernels for latent attention, which is always absorbed.

A tile of the cache has the latents and then the rotary keys, each laid out as a `Side` of values. All heads read the
same tokens, so the heads are a vector's lanes, and a decoded value is spread over them.

The context is cut into fixed spans. Each gives a *partial*: a vector for the highest scores, one for the sums of the
weights, and one for each dimension of the weighted sum. Partials are merged in order, whichever thread made them. So a
token's result is the same to the bit in a prefill, in a decode step, and with any number of threads.
"""

from kodkod.kernels.cpu.attention.layout import Side
from kodkod.kernels.cpu.jit.arithmetic import TILE, exp, fma, fold, from_half, inverse_root, multiply_tile, real
from kodkod.kernels.cpu.jit.code import F32, I16, I32, I64, Code, Value
from kodkod.kernels.cpu.jit.isa import Isa
from kodkod.kernels.ops.attention import GROUP, KV_TILE
from kodkod.kernels.ops.latent import CPU_SPAN, LatentSpec
from kodkod.system.units import ceil_div, round_up

_UNSEEN = -1e30


def lanes_of(spec: LatentSpec, isa: Isa) -> int:
    """The heads of a block. Spare lanes repeat the last head."""
    return round_up(ceil_div(spec.heads, spec.head_blocks), isa.lanes)


def _sides(spec: LatentSpec) -> list[tuple[Side, int, int]]:
    """The latents' and the rotary keys', each with its offset in a tile and in a token's float32 values."""
    latents = Side(spec.bits, spec.stored_rank // GROUP)
    return [(latents, 0, 0), (Side(16, spec.stored_rotary // GROUP), latents.nbytes, 4 * spec.stored_rank)]


def _tile(spec: LatentSpec, cache: Value, slot: Value) -> Value:
    return cache + slot // KV_TILE * (spec.page_bytes * KV_TILE // spec.page_size)


def _integer(c: Code, table: Value, index: Value) -> Value:
    return c.load(table + index * 4, I32).to(I64)


def _norm(c: Code, x: Value, weight: Value, eps: Value, out: Value, width: int) -> None:
    squares = {lanes: c.variable(c.constant(0.0, F32, lanes)) for lanes in (GROUP, 1)}
    for at, lanes in c.strips(0, c.constant(width), GROUP):
        values = c.load(x + at * 4, F32, lanes)
        squares[lanes].value = fma(c, values, values, squares[lanes].value)
    whole, rest = (fold(each.value) for each in squares.values())
    factor = inverse_root(c, (whole + rest) * (1 / width) + real(eps))
    for at, lanes in c.strips(0, c.constant(width), GROUP):
        c.store(out + at * 4, c.load(x + at * 4, F32, lanes) * factor * c.load(weight + at * 4, F32, lanes))


def _turn(c: Code, spec: LatentSpec, x: Value, angles: tuple[Value, Value], position: Value, out: Value) -> None:
    """Positions a rotary part, whose pairs come out as two halves, followed by zeros."""
    half, whole = spec.rotary_dim // 2, c.load(x, F32, spec.rotary_dim)
    a, b = (whole.pick(range(side, 2 * half, 2)) for side in (0, 1)) if spec.interleaved else whole.parts(half)
    cos, sin = (c.load(table + position * (4 * half), F32, half) for table in angles)
    c.store(out + 4 * (spec.stored_rotary - GROUP), c.constant(0.0, F32, GROUP))
    c.store(out, a * cos - b * sin)
    c.store(out + 4 * half, b * cos + a * sin)


def norm_queries(
    c: Code, row: Value, x: Value, pitch: Value, weight: Value, eps: Value, out: Value, *, width: int
) -> None:
    _norm(c, x + row * pitch, weight, eps, out + row * (4 * width), width)


def append(
    c: Code,
    row: Value,
    cache: Value,
    slots: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    x: Value,
    pitch: Value,
    weight: Value,
    eps: Value,
    *,
    spec: LatentSpec,
) -> None:
    x, slot, token = x + row * pitch, _integer(c, slots, row), c.stack(4 * spec.stored_dim)
    c.store(token + 4 * (spec.stored_rank - GROUP), c.constant(0.0, F32, GROUP))
    _norm(c, x, weight, eps, token, spec.rank)
    _turn(c, spec, x + 4 * spec.rank, (cos, sin), _integer(c, positions, row), token + 4 * spec.stored_rank)
    for side, stored, first in _sides(spec):
        for group in c.range(0, side.groups):
            values = c.load(token + first + group * (4 * GROUP), F32, GROUP)
            side.store_value(c, _tile(spec, cache, slot) + stored, slot % KV_TILE, group, values)


def multiply_heads(
    c: Code,
    task: Value,
    rows: Value,
    x: Value,
    pitch: Value,
    head_pitch: Value,
    weights: Value,
    panels: Value,
    out: Value,
    out_pitch: Value,
    *,
    depth: int,
) -> None:
    """Multiplies each head's inputs by its own matrix. A task takes one panel of FP16 weights
    [heads, panels, depth, TILE], and out is [rows, heads, panels, TILE]."""
    tile = c.stack(4 * TILE * depth)
    for k in c.range(0, depth):
        c.store(tile + k * (4 * TILE), from_half(c, c.load(weights + (task * depth + k) * (2 * TILE), I16, TILE)))
    inputs = x + task // panels * head_pitch, pitch
    multiply_tile(c, (out + task * (4 * TILE), out_pitch), inputs, tile, rows, depth, adding=False)


def attend(
    c: Code,
    task: Value,
    cache: Value,
    rows: Value,
    tables: Value,
    table_pitch: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    gains: Value,
    absorbed: Value,
    q: Value,
    q_pitch: Value,
    out: Value,
    parts: Value,
    partials: Value,
    spans: Value,
    *,
    spec: LatentSpec,
) -> None:
    """A task has one row and one block of heads. `absorbed` and `out` are [rows, heads, stored_rank], and `gains` may
    be 0. With several `parts`, a task takes every so-manyth span, and leaves them for `merge` in `partials`,
    [rows, blocks, spans]."""
    work, part, block = _Block(c, spec), task % parts, task // parts % spec.head_blocks
    row = rows - 1 - task // parts // spec.head_blocks  # the last tokens take longest, so they go first
    position, size = _integer(c, positions, row), (2 + spec.stored_rank) * work.pitch
    total, latest, rotary = c.stack(size), c.stack(size), c.stack(4 * spec.stored_rotary)
    gain = c.variable(c.constant(spec.scale, F32))
    with c.when(gains > 0):
        gain.value *= c.load(gains + position * 4, F32)
    with c.when(part * CPU_SPAN < position + 1):
        for lane in c.range(0, work.lanes):
            head = (block * work.lanes + lane).min(spec.heads - 1)
            own = q + row * q_pitch + (head * spec.query_dim + spec.plain_dim) * 4
            _turn(c, spec, own, (cos, sin), position, rotary)
            plain = absorbed + (row * spec.heads + head) * (4 * spec.stored_rank)
            for source, first, count in ((plain, 0, spec.stored_rank), (rotary, spec.stored_rank, spec.stored_rotary)):
                for dim in c.range(0, count):
                    c.store(
                        work.queries + (dim + first) * work.pitch + lane * 4, c.load(source + dim * 4, F32) * gain.value
                    )
        work.clear(total, spec.stored_rank)
    for span in c.range(part, position // CPU_SPAN + 1, parts):
        target = latest.unless(parts > 1, partials + ((row * spec.head_blocks + block) * spans + span) * size)
        work.clear(target, spec.stored_rank)
        for token in c.range(span * CPU_SPAN, (span * CPU_SPAN + CPU_SPAN).min(position + 1), KV_TILE):
            page = _integer(c, tables + row * table_pitch, token // spec.page_size)
            tile = _tile(spec, cache, page * spec.page_size + token % spec.page_size)
            work.add_tile(target, tile, (position + 1 - token).min(KV_TILE))
        with c.when(parts < 2):
            work.merge(total, latest, 0, spec.stored_rank)
    with c.when(parts < 2):
        work.finish(total, out, row, block, spec.stored_rank)


def merge(
    c: Code, task: Value, positions: Value, out: Value, partials: Value, spans: Value, *, spec: LatentSpec
) -> None:
    """A task has one group of the latent's dimensions, of one row and block of heads."""
    work, groups = _Block(c, spec), spec.stored_rank // GROUP
    unit, first, total = task // groups, task % groups * GROUP, c.stack((2 + GROUP) * work.pitch)
    row = unit // spec.head_blocks
    work.clear(total, GROUP)
    for span in c.range(0, _integer(c, positions, row) // CPU_SPAN + 1):
        work.merge(total, partials + (unit * spans + span) * ((2 + spec.stored_rank) * work.pitch), first, GROUP)
    work.finish(total, out + first * 4, row, unit % spec.head_blocks, GROUP)


class _Block:
    """The memory and the code for one block of heads."""

    def __init__(self, c: Code, spec: LatentSpec) -> None:
        self._c, self._spec, self.lanes = c, spec, lanes_of(spec, c.isa)
        self.pitch = 4 * self.lanes
        self.queries, self._scores = c.stack(spec.stored_dim * self.pitch), c.stack(KV_TILE * self.pitch)
        self._tokens = c.stack(KV_TILE * 4 * spec.stored_dim)

    def clear(self, partial: Value, dims: int) -> None:
        self._c.store(partial, self._c.constant(_UNSEEN, F32, self.lanes))
        for index in self._c.range(1, 2 + dims):
            self._c.store(partial + index * self.pitch, self._c.constant(0.0, F32, self.lanes))

    def add_tile(self, partial: Value, tile: Value, count: Value) -> None:
        """Continues a partial with a tile's first `count` tokens."""
        c, spec, row = self._c, self._spec, 4 * self._spec.stored_dim
        for token in c.range(0, count):
            for side, stored, first in _sides(spec):
                for group in c.range(0, side.groups):
                    values = side.decode_value(c, tile + stored, token, group)
                    c.store(self._tokens + token * row + first + group * (4 * GROUP), values)
        self._multiply(self._scores, (row, 4), self.queries, count, c.constant(spec.stored_dim), None)
        before = self._vector(partial, 0)
        top = c.variable(before)
        for token in c.range(0, count):
            top.value = top.value.max(self._vector(self._scores, token))
        decay = exp(c, before - top.value)
        total = c.variable(self._vector(partial, 1) * decay)
        for token in c.range(0, count):
            weights = exp(c, self._vector(self._scores, token) - top.value)
            c.store(self._scores + token * self.pitch, weights)
            total.value += weights
        c.store(partial, top.value)
        c.store(partial + self.pitch, total.value)
        self._multiply(partial + 2 * self.pitch, (4, row), self._scores, c.constant(spec.stored_rank), count, decay)

    def merge(self, total: Value, partial: Value, first: Value | int, dims: int) -> None:
        """Adds a partial's `dims` dimensions, from the `first`, to a total that has only those."""
        c, tops = self._c, [self._vector(each, 0) for each in (total, partial)]
        top = tops[0].max(tops[1])
        earlier, later = (exp(c, each - top) for each in tops)
        c.store(total, top)
        for index in c.range(1, 2 + dims):
            own = self._vector(partial, (index + first).unless(index < 2, index))
            c.store(total + index * self.pitch, fma(c, own, later, self._vector(total, index) * earlier))

    def finish(self, total: Value, out: Value, row: Value, block: Value, dims: int) -> None:
        c, spec = self._c, self._spec
        for head in c.range(block * self.lanes, (block * self.lanes + self.lanes).min(spec.heads)):
            own, target = total + head % self.lanes * 4, out + (row * spec.heads + head) * (4 * spec.stored_rank)
            factor = c.constant(1.0, F32) / c.load(own + self.pitch, F32)
            for dim in c.range(0, dims):
                c.store(target + dim * 4, c.load(own + (dim + 2) * self.pitch, F32) * factor)

    def _vector(self, vectors: Value, index: Value | int) -> Value:
        return self._c.load(vectors + index * self.pitch, F32, self.lanes)

    def _multiply(
        self, out: Value, steps: tuple[int, int], vectors: Value, rows: Value, depth: Value, decay: Value | None
    ) -> None:
        """out [rows] = the decoded tokens [rows, depth] @ vectors [depth], plus any `decay` of what `out` held. `steps`
        are the bytes from one row to the next, and along the depth."""
        c, lanes = self._c, self._c.isa.lanes
        offsets = range(0, self.pitch, 4 * lanes)
        together = min(max((c.isa.registers - 1) // len(offsets) - 1, 1), 8)
        for first, count in c.strips(0, rows, together):
            places = [[out + (first + row) * self.pitch + offset for offset in offsets] for row in range(count)]
            sums = [[c.variable(c.constant(0.0, F32, lanes)) for _ in offsets] for _ in places]
            for k in c.range(0, depth):
                parts = [c.load(vectors + k * self.pitch + offset, F32, lanes) for offset in offsets]
                for row, own in enumerate(sums):
                    x = c.load(self._tokens + (first + row) * steps[0] + k * steps[1], F32)
                    for total, part in zip(own, parts, strict=True):
                        total.value = fma(c, part, x, total.value)
            factors = [] if decay is None else decay.parts(lanes)
            for own, cells in zip(sums, places, strict=True):
                for index, (total, at) in enumerate(zip(own, cells, strict=True)):
                    c.store(at, fma(c, c.load(at, F32, lanes), factors[index], total.value) if factors else total.value)

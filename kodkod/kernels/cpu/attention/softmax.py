"""Attention over the cache as it is stored. A KV tile is decoded into memory that never leaves the core's own cache.

The context is cut into fixed *spans*. Each gives a *partial* for a query: the weighted sum of its values, its highest
score and the sum of its weights. Partials are merged in order, whichever thread made them. So a token's result is the
same to the bit in a prefill, in a decode step, and with any number of threads. A query's sink travels behind its
partials, and joins the sum of the weights last.
"""

from kodkod.kernels.cpu.attention.heads import AttentionShape, CacheArguments, prepare_query, term_row
from kodkod.kernels.cpu.jit.arithmetic import TILE, exp, fma, fold, from_half, hadamard, multiply_tile
from kodkod.kernels.cpu.jit.code import F32, I16, I32, I64, Code, Value
from kodkod.kernels.ops.attention import GROUP, KV_TILE, all_terms

SPAN = 128
_QUERIES = 64  # that share the decoding of a KV tile, about
_UNSEEN = -1e30


def block_tokens(shape: AttentionShape) -> int:
    """The tokens of a prefill that one task takes."""
    return max(_QUERIES // shape.queries // 8 * 8, 2)


def partial_bytes(shape: AttentionShape) -> int:
    return 4 * shape.dim + 64


def attend_kv(
    c: Code,
    task: Value,
    constants: Value,
    rows: Value,
    block: Value,
    positions: Value,
    tables: Value,
    table_pitch: Value,
    depths: Value,
    together: Value,
    q: Value,
    q_pitch: Value,
    out: Value,
    parts: Value,
    partials: Value,
    spans: Value,
    *,
    shape: AttentionShape,
) -> None:
    """A task has one KV head and a `block` of consecutive tokens, and each block has the next of the `tables`.

    Decodes are blocks of one token. If `together` is more than 1, the task of a run's first row takes so many of the
    run instead, as does that of every so-manyth, and the others do nothing.

    With several `parts`, blocks are single tokens, and a task takes every so-manyth span. It leaves them for `merge` in
    `partials`, [rows, kv_heads, spans, queries].
    """
    layer, size, most = CacheArguments.at(c, constants), partial_bytes(shape), block_tokens(shape) * shape.queries
    part, head = task % parts, task // parts % layer.kv_heads
    index = (rows - 1) // block - task // parts // layer.kv_heads  # the last tokens take longest, so they go first
    first, tokens = index * block, (rows - index * block).min(block)
    tokens = _tokens_of_run(c, depths, first, rows, together).unless(together < 2, tokens)
    position, count = c.load(positions + first * 4, I32).to(I64), tokens * shape.queries
    seen = (position + 1 - layer.window).max(0), (position + tokens).unless(tokens < 1, 0)
    work = SpanWork(c, shape, layer, head, tables + index * table_pitch, most)
    totals, latest = c.stack(most * size), c.stack(most * size)

    def own_head(query: Value) -> tuple[Value, Value]:
        return first + query // shape.queries, head * shape.queries + query % shape.queries

    with c.when((seen[0] // SPAN + part) * SPAN < seen[1]):
        for query in c.range(0, count):
            row, own = own_head(query)
            places = work.queries + query * work.query_bytes, _sink(shape, totals + query * size)
            prepare_query(c, shape, layer, q + row * q_pitch, position + row - first, own, *places)
            _clear(c, shape, totals + query * size)
    for span in c.range(seen[0] // SPAN + part, (seen[1] + SPAN - 1) // SPAN, parts):
        kept = partials + ((first * layer.kv_heads + head) * spans + span) * (shape.queries * size)
        target = latest.unless(parts > 1, kept)
        work.span((span * SPAN).max(seen[0]), (span * SPAN + SPAN).min(seen[1]), position, count, target)
        if shape.sinks:
            for query in c.range(0, count):
                c.store(_sink(shape, target + query * size), c.load(_sink(shape, totals + query * size), F32))
        for query in c.range(0, count.unless(parts > 1, 0)):
            _merge(c, shape, totals + query * size, latest + query * size)
    for query in c.range(0, count.unless(parts > 1, 0)):
        row, own = own_head(query)
        _finish(c, shape, totals + query * size, _output(shape, layer, out, row, own))


def _tokens_of_run(c: Code, depths: Value, first: Value, rows: Value, together: Value) -> Value:
    tokens = c.variable(c.constant(0))
    with c.when(together > 1):
        depth = c.load(depths + first * 4, I32).to(I64)
        for row in c.range(first, (first + together).min(rows).unless(depth % together > 0, 0)):
            follows = c.load(depths + row * 4, I32).to(I64).equals(depth + row - first)
            tokens.value = tokens.value.unless(follows, tokens.value + 1)
    return tokens.value


def merge(
    c: Code,
    row: Value,
    constants: Value,
    positions: Value,
    out: Value,
    partials: Value,
    spans: Value,
    *,
    shape: AttentionShape,
) -> None:
    layer, size = CacheArguments.at(c, constants), partial_bytes(shape)
    position, total = c.load(positions + row * 4, I32).to(I64), c.stack(size)
    for head in c.range(0, layer.kv_heads * shape.queries):
        _clear(c, shape, total)
        for span in c.range((position + 1 - layer.window).max(0) // SPAN, position // SPAN + 1):
            index = ((row * layer.kv_heads + head // shape.queries) * spans + span) * shape.queries
            _merge(c, shape, total, partials + (index + head % shape.queries) * size)
        _finish(c, shape, total, _output(shape, layer, out, row, head))


class SpanWork:
    """The memory of one task, and the code for one span."""

    def __init__(
        self, c: Code, shape: AttentionShape, layer: CacheArguments, head: Value, table: Value, most: int
    ) -> None:
        self._c, self._shape, self._layer, self._head, self._table = c, shape, layer, head, table
        width = shape.dim + 2 * all_terms(shape.head_dim) * shape.calibrated
        self.query_bytes = 4 * width
        self.queries, self._scores = c.stack(most * self.query_bytes), c.stack(most * 4 * SPAN)
        self._tile = c.stack(4 * TILE * max(width, SPAN))

    def span(self, start: Value, stop: Value, position: Value, count: Value, partials: Value) -> None:
        """Attends to the tokens from `start` to `stop`. The first of the `count` queries is at `position`."""
        c, shape, size = self._c, self._shape, partial_bytes(self._shape)
        scores = self._scores - start // SPAN * (4 * SPAN)  # so that a position indexes them
        kv_tiles = start // KV_TILE * KV_TILE, stop, KV_TILE
        for token in c.range(*kv_tiles):
            self._score(token, count, scores + token * 4)
        for query in c.range(0, count):
            last = position + query // shape.queries
            self._weigh(scores + query * (4 * SPAN), kv_tiles, last, partials + query * size + 4 * shape.dim)
        for group in c.range(0, shape.values.groups):
            for kv_tile in c.range(*kv_tiles):
                side = self._kv_tile(kv_tile) + shape.keys.nbytes
                for token in c.range(kv_tile.max(start), (kv_tile + KV_TILE).min(stop)):
                    values = shape.values.decode_value(c, side, token - kv_tile, group)
                    c.store(self._tile + (token - start) * (4 * TILE), values)
            out, weights = (partials + group * (4 * GROUP), size), (scores + start * 4, 4 * SPAN)
            multiply_tile(c, out, weights, self._tile, count, stop - start, adding=False, unit=shape.queries)

    def _kv_tile(self, token: Value) -> Value:
        index, layer = token // KV_TILE, self._layer
        page = self._c.load(self._table + index // layer.page_tiles * 4, I32).to(I64)
        return layer.kv_tile(self._shape, page * layer.page_tiles + index % layer.page_tiles, self._head)

    def _score(self, token: Value, count: Value, scores: Value) -> None:
        c, shape, layer = self._c, self._shape, self._layer
        kv_tile = self._kv_tile(token)
        for offset in c.range(shape.keys.nbytes, shape.tile_bytes, 256):
            c.prefetch(kv_tile + offset, 256)
        shape.keys.decode_keys(c, kv_tile, self._tile)
        if shape.calibrated:
            for term in c.range(0, layer.term_count):
                row = token // KV_TILE * all_terms(shape.head_dim) + term_row(c, layer, self._head, term)
                waves = c.load(layer.waves + row * (4 * KV_TILE), I32, KV_TILE)
                for index, bits in enumerate((waves, waves >> 16)):
                    c.store(self._tile + (term * 2 + shape.dim + index) * (4 * TILE), from_half(c, bits.to(I16)))
        queries, depth = (self.queries, self.query_bytes), layer.term_count * 2 + shape.dim
        multiply_tile(c, (scores, 4 * SPAN), queries, self._tile, count, depth, adding=False, unit=shape.queries)

    def _weigh(self, scores: Value, kv_tiles: tuple[Value, Value, int], last: Value, summary: Value) -> None:
        """Turns the scores of the query at `last` into weights, which are 0 for the tokens that it does not see."""
        c = self._c

        def hidden(token: Value) -> Value:
            age = (last - token).to(I32).spread(KV_TILE) - list(range(KV_TILE))
            return (age < 0) | (age >= self._layer.window.to(I32))

        highest, total = (c.variable(c.constant(value, F32, KV_TILE)) for value in (_UNSEEN, 0.0))
        for token in c.range(*kv_tiles):
            if cap := self._shape.softcap:
                grown = exp(c, (c.load(scores + token * 4, F32, KV_TILE) * (2 / cap)).min(60.0))
                c.store(scores + token * 4, (grown - 1.0) / (grown + 1.0) * cap)
            highest.value = highest.value.max(c.load(scores + token * 4, F32, KV_TILE).unless(hidden(token), _UNSEEN))
        top = fold(highest.value, Value.max)
        for token in c.range(*kv_tiles):
            weights = exp(c, c.load(scores + token * 4, F32, KV_TILE) - top).unless(hidden(token), 0.0)
            c.store(scores + token * 4, weights)
            total.value += weights
        c.store(summary, top)
        c.store(summary + 4, fold(total.value))


def _sink(shape: AttentionShape, partial: Value) -> Value:
    return partial + (4 * shape.dim + 8)


def _clear(c: Code, shape: AttentionShape, total: Value) -> None:
    c.store(total, c.constant(0.0, F32, shape.dim + 2).with_lane(shape.dim, c.constant(_UNSEEN, F32)))


def _merge(c: Code, shape: AttentionShape, total: Value, partial: Value) -> None:
    end = 4 * shape.dim
    tops = c.load(total + end, F32).spread(2).with_lane(1, c.load(partial + end, F32))
    top = fold(tops, Value.max)
    factors = exp(c, tops - top)
    for offset, lanes in ((0, shape.dim), (end + 4, 1)):
        earlier, later = (c.load(each + offset, F32, lanes) for each in (total, partial))
        c.store(total + offset, fma(c, later, factors.lane(1), earlier * factors.lane(0)))
    c.store(total + end, top)
    if shape.sinks:
        c.store(_sink(shape, total), c.load(_sink(shape, partial), F32))


def _finish(c: Code, shape: AttentionShape, total: Value, out: Value) -> None:
    if shape.values.bits < 16:  # a sum of rotated values is rotated back once
        for at in c.range(total, total + 4 * shape.dim, 4 * GROUP):
            c.store(at, hadamard(c, c.load(at, F32, GROUP)))
    weight = c.load(total + 4 * shape.dim + 4, F32)
    if shape.sinks:
        weight += exp(c, c.load(_sink(shape, total), F32) - c.load(total + 4 * shape.dim, F32))
    c.store(out, c.load(total, F32, shape.head_dim) * (weight.like(1.0) / weight))


def _output(shape: AttentionShape, layer: CacheArguments, out: Value, row: Value, head: Value) -> Value:
    return out + (row * layer.kv_heads * shape.queries + head) * (4 * shape.head_dim)

"""Attention to chosen blocks on the CPU. A task copies a span of them, as stored, into KV tiles of its own, and then
attends to those as to any others."""

from torch import Tensor

from kodkod.kernels.cpu.attention.cache import CpuAttention
from kodkod.kernels.cpu.attention.heads import AttentionShape, CacheArguments, prepare_query, term_row
from kodkod.kernels.cpu.attention.index import CpuIndex, row_slices, whole_number
from kodkod.kernels.cpu.attention.layout import Side
from kodkod.kernels.cpu.attention.softmax import SPAN, SpanWork, partial_bytes
from kodkod.kernels.cpu.jit.code import I8, I32, Code, Value
from kodkod.kernels.cpu.jit.compiler import address_of
from kodkod.kernels.cpu.jit.isa import Isa
from kodkod.kernels.cpu.jit.program import KernelStage, call
from kodkod.kernels.cpu.jit.recording import dense_rows, invoke, pitch, temporary
from kodkod.kernels.ops.attention import GROUP, KV_TILE, AttentionSpec, HeadNorms, PagedStep, Rotary, all_terms
from kodkod.kernels.ops.sparse import CPU_ROWS, IndexWeights, SparseCache, SparseStep
from kodkod.system.units import ceil_div


class _Copied(SpanWork):
    """Its `table` is the KV tiles themselves."""

    def _kv_tile(self, token: Value) -> Value:
        return self._table + token // KV_TILE * self._shape.tile_bytes


def _copy_side(c: Code, side: Side, sides: list[Value], tokens: list[Value], run: int, *, keys: bool) -> None:
    """Copies `run` tokens. sides and tokens: the source's and the target's."""

    def copy(first: int, lines: int, size: int) -> None:
        """Each line has `size` bytes for every token of the tile."""
        for line in c.range(0, lines):
            source, target = (
                at + (line * KV_TILE + token) * size + first for at, token in zip(sides, tokens, strict=True)
            )
            c.store(target, c.load(source, I8, run * size))

    record = side.groups * 4 * side.bits
    if keys:
        copy(0, *((side.groups * GROUP, 2) if side.bits == 16 else (record // 4, 4)))
    else:
        for at in c.range(0, run * record, record // side.groups):
            source, target = (each + token * record + at for each, token in zip(sides, tokens, strict=True))
            c.store(target, c.load(source, I8, record // side.groups))
    if side.bits < 16:
        copy(KV_TILE * record, side.groups, 2)


def attend_chosen(
    c: Code,
    task: Value,
    constants: Value,
    kept: Value,
    chosen: Value,
    positions: Value,
    tables: Value,
    table_pitch: Value,
    q: Value,
    q_pitch: Value,
    lasts: Value,
    partials: Value,
    spans: Value,
    *,
    shape: AttentionShape,
    block: int,
) -> None:
    """A task is one of `partials`, [rows, kv_heads, spans]. `lasts` gets the place of each row's last chosen token,
    which `merge` takes for its position."""
    layer, run, wave_bytes = (
        CacheArguments.at(c, constants),
        min(block, KV_TILE),
        4 * KV_TILE * all_terms(shape.head_dim),
    )
    start, head, row = task % spans * SPAN, task // spans % layer.kv_heads, task // spans // layer.kv_heads
    position = whole_number(c, positions, row)
    total = ((position + 1) // block).min(kept) * block + (position + 1) % block
    with c.when((start + head).equals(0)):
        c.store(lasts + row * 4, (total - 1).to(I32))
    with c.when(start < total):
        count, tiles, waves = (
            (total - start).min(SPAN),
            *(c.stack(SPAN // KV_TILE * n) for n in (shape.tile_bytes, wave_bytes)),
        )
        for at in c.range(0, count, run):
            token = whole_number(c, chosen, row * (kept + 1) + (start + at) // block) * block + (start + at) % block
            tile, tokens = token // KV_TILE, [token % KV_TILE, at % KV_TILE]
            page = whole_number(c, tables + row * table_pitch, tile // layer.page_tiles)
            source = layer.kv_tile(shape, page * layer.page_tiles + tile % layer.page_tiles, head)
            sides = [source, tiles + at // KV_TILE * shape.tile_bytes]
            _copy_side(c, shape.keys, sides, tokens, run, keys=True)
            _copy_side(c, shape.values, [each + shape.keys.nbytes for each in sides], tokens, run, keys=False)
            for term in c.range(0, layer.term_count) if shape.calibrated else ():
                line = term_row(c, layer, head, term) * KV_TILE
                wave = c.load(layer.waves + tile * wave_bytes + (line + tokens[0]) * 4, I32, run)
                c.store(waves + at // KV_TILE * wave_bytes + (line + tokens[1]) * 4, wave)
        work, queries = (
            _Copied(c, shape, layer._replace(waves=waves), head, tiles, shape.queries),
            c.constant(shape.queries),
        )
        for query in c.range(0, queries):
            place = work.queries + query * work.query_bytes
            prepare_query(c, shape, layer, q + row * q_pitch, position, head * shape.queries + query, place, place)
        work.span(c.constant(0), count, count - 1, queries, partials + task * (shape.queries * partial_bytes(shape)))


class CpuSparse(SparseCache, CpuAttention):
    def __init__(
        self, spec: AttentionSpec, pages: int, rotary: Rotary, norms: HeadNorms | None, weights: IndexWeights, isa: Isa
    ) -> None:
        assert not spec.sinks and spec.window is None
        CpuAttention.__init__(self, spec, pages, rotary, norms, isa)
        self.index = CpuIndex(weights, pages, spec.page_size, rotary, isa)
        self._attend_chosen = address_of(attend_chosen, isa, shape=self._shape, block=weights.shape.block)

    def _attending(self, q: Tensor, step: PagedStep, stages: list[KernelStage]) -> Tensor:
        if not isinstance(step, SparseStep):
            return super()._attending(q, step, stages)
        q, index, layer, most = dense_rows(q), self.index.shape, self._layer(), min(len(q), CPU_ROWS)
        spans, out, lasts = ceil_div(index.most_tokens, SPAN), temporary(*q.shape), temporary(most)
        partials = temporary(most * spans * self.spec.heads, partial_bytes(self._shape) // 4)
        for first, count, *tables in row_slices(step):
            chosen, positions, own, target = (
                x.data_ptr() + first * pitch(x) for x in (step.chosen, step.positions, q, out)
            )
            rows = layer, index.kept, chosen, positions, *tables, own, pitch(q)
            attending = call(self._attend_chosen, *rows, lasts, partials, spans)
            stages.append(KernelStage(count * self.spec.kv_heads * spans, (attending,)))
            stages.append(KernelStage(count, (call(self._merge, layer, lasts, target, partials, spans),)))
        invoke(*stages)
        return out

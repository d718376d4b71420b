"""The index of `ops.sparse` on the CPU."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kodkod.kernels.cpu.jit.arithmetic import fold, inverse_root, real
from kodkod.kernels.cpu.jit.code import F32, I32, I64, Code, Value
from kodkod.kernels.cpu.jit.compiler import address_of
from kodkod.kernels.cpu.jit.isa import Isa
from kodkod.kernels.cpu.jit.program import KernelStage, call
from kodkod.kernels.cpu.jit.recording import dense_rows, invoke, pitch, temporary
from kodkod.kernels.ops.attention import PagedStep, Rotary
from kodkod.kernels.ops.sparse import CPU_ROWS, Index, IndexShape, IndexWeights

_INFINITY = 0x7F800000


def whole_number(c: Code, table: Value, index: Value) -> Value:
    return c.load(table + index * 4, I32).to(I64)


def row_slices(step: PagedStep) -> Iterator[tuple[int, int, int, int]]:
    """Cuts a step into slices of at most CPU_ROWS: the first row, the count, its table's address, and the pitch from
    there to the next row's."""
    tables, between, row = step.tables.data_ptr(), pitch(step.tables), step.decodes
    for first in range(0, row, CPU_ROWS):
        yield first, min(CPU_ROWS, row - first), tables + first * between, between
    for sequence, span in enumerate(step.prefills, step.decodes):
        for first in range(0, span.count, CPU_ROWS):
            yield row + first, min(CPU_ROWS, span.count - first), tables + sequence * between, 0
        row += span.count


def append_index(
    c: Code,
    row: Value,
    pages: Value,
    projected: Value,
    row_pitch: Value,
    positions: Value,
    slots: Value,
    cos: Value,
    sin: Value,
    angle_pitch: Value,
    norms: Value,
    eps: Value,
    out: Value,
    *,
    shape: IndexShape,
    page_size: int,
) -> None:
    size, block = 4 * shape.dim, shape.block
    position, slot = whole_number(c, positions, row), whole_number(c, slots, row)

    def place(x: Value, norm: Value, at: Value, target: Value) -> None:
        c.store(target, x * inverse_root(c, fold(x * x) * (1 / shape.dim) + real(eps)) * c.load(norm, F32, shape.dim))
        a, b = (c.load(target + 4 * first, F32, shape.pairs) for first in (0, shape.pairs))
        real_part, imaginary = (c.load(table + at * angle_pitch, F32, shape.pairs) for table in (cos, sin))
        c.store(target, a * real_part - b * imaginary)
        c.store(target + 4 * shape.pairs, b * real_part + a * imaginary)

    for head in c.range(0, shape.heads):
        query = c.load(projected + row * row_pitch + head * size, F32, shape.dim)
        place(query, norms, position, out + (row * shape.heads + head) * size)
    page, keys = pages + slot // page_size * (shape.page_keys(page_size) * size), projected + shape.heads * size
    c.store(page + slot % page_size * size, c.load(keys + row * row_pitch, F32, shape.dim))
    with c.when((position % block).equals(block - 1)):
        total = c.variable(c.constant(0.0, F32, shape.dim))
        for back in c.range(0, block):  # another task may not have stored a key of this step yet
            earlier = (row - back).max(0)
            in_step = whole_number(c, slots, earlier).equals(slot - back)
            cached = page + (slot - back) % page_size * size
            total.value += c.load(cached.unless(in_step, keys + earlier * row_pitch), F32, shape.dim)
        target = page + (slot % page_size // block + page_size) * size
        place(total.value * (1 / block), norms + size, position - (block - 1), target)


def score_blocks(
    c: Code,
    task: Value,
    parts: Value,
    kept: Value,
    pages: Value,
    queries: Value,
    positions: Value,
    tables: Value,
    table_pitch: Value,
    scores: Value,
    score_pitch: Value,
    *,
    shape: IndexShape,
    page_size: int,
) -> None:
    """A task has every so-manyth page of one row."""
    row, size, per_page = task // parts, 4 * shape.dim, page_size // shape.block
    count = (whole_number(c, positions, row) + 1) // shape.block
    for first in c.range(task % parts * per_page, count.unless(count < kept + 1, 0), parts * per_page):
        page = whole_number(c, tables + row * table_pitch, first // per_page)
        keys = pages + (page * shape.page_keys(page_size) + page_size - first) * size
        for block in c.range(first, (first + per_page).min(count)):
            key, total = c.load(keys + block * size, F32, shape.dim), c.variable(c.constant(0.0, F32))
            for head in c.range(0, shape.heads):
                total.value += fold(key * c.load(queries + (row * shape.heads + head) * size, F32, shape.dim)).max(0.0)
            c.store(scores + row * score_pitch + block * 4, total.value)


def choose_blocks(
    c: Code, row: Value, block: Value, kept: Value, positions: Value, scores: Value, score_pitch: Value, out: Value
) -> None:
    """Scores are not negative, so their bits have their order. Bisection finds bounds with at least `kept` scores from
    `low` up and fewer from `high` up, between which the scores are all equal or all chosen."""
    count, out = (whole_number(c, positions, row) + 1) // block, out + row * (kept + 1) * 4

    def bits(at: Value, lanes: int | None = None) -> Value:
        return c.load(scores + row * score_pitch + at * 4, I32, lanes).max(0).min(_INFINITY)

    low, high, above, reached = (
        c.variable(x) for x in (c.constant(0), c.constant(_INFINITY + 1), c.constant(0), count)
    )
    for _ in c.repeat(lambda: (reached.value > kept) & (high.value - low.value > 1)):
        middle = (low.value + high.value) // 2
        counts = {lanes: c.variable(c.constant(0, I32, lanes)) for lanes in (c.isa.panel, 1)}
        for at, lanes in c.strips(0, count, c.isa.panel):
            counts[lanes].value += (bits(at, lanes) >= middle.to(I32)).widen(I32)
        found = (fold(counts[c.isa.panel].value) + fold(counts[1].value)).to(I64)
        enough = found >= kept
        low.value, reached.value = low.value.unless(enough, middle), reached.value.unless(enough, found)
        high.value, above.value = middle.unless(enough, high.value), found.unless(enough, above.value)
    taken, spare = c.variable(c.constant(0)), c.variable(kept - above.value)
    for at in c.range(0, count):
        score = bits(at).to(I64)  # anything, if all are chosen
        between = (score >= low.value) & (score < high.value) & (spare.value > 0)
        c.store(out + taken.value * 4, at.to(I32))
        taken.value += (between | (score >= high.value)).widen(I64)
        spare.value -= between.widen(I64)
    c.store(out + taken.value * 4, count.to(I32))


class CpuIndex(Index):
    def __init__(self, weights: IndexWeights, pages: int, page_size: int, rotary: Rotary, isa: Isa) -> None:
        super().__init__(weights, pages, page_size, rotary, torch.float32)
        shape = weights.shape._replace(kept=0)  # which is an argument
        self._append, self._score = (
            address_of(kernel, isa, shape=shape, page_size=page_size) for kernel in (append_index, score_blocks)
        )
        self._choose = address_of(choose_blocks, isa)

    def append(self, projected: Tensor, step: PagedStep) -> Tensor:
        projected, out = dense_rows(projected), temporary(len(projected), self.shape.heads * self.shape.dim)
        tokens = projected, pitch(projected), step.positions, step.slots
        tables = *self._angles, pitch(self._angles[0]), self.weights.norms, float(self.weights.eps)
        invoke(KernelStage(len(out), (call(self._append, self.pages, *tokens, *tables, out),)))
        return out

    def choose(self, queries: Tensor, step: PagedStep) -> Tensor:
        shape, parts, stages = self.shape, torch.get_num_threads(), list[KernelStage]()
        chosen = temporary(len(queries), shape.kept + 1).view(torch.int32)
        scores = temporary(min(len(queries), CPU_ROWS), step.tables.shape[1] * self.page_size // shape.block)
        for first, count, *tables in row_slices(step):
            own, positions, out = (x.data_ptr() + first * pitch(x) for x in (queries, step.positions, chosen))
            scoring = call(self._score, parts, shape.kept, self.pages, own, positions, *tables, scores, pitch(scores))
            choosing = call(self._choose, shape.block, shape.kept, positions, scores, pitch(scores), out)
            stages += KernelStage(count * parts, (scoring,)), KernelStage(count, (choosing,))
        invoke(*stages)
        return chosen

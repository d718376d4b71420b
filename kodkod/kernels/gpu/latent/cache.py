"""One layer's latent cache, and the launches of a step."""

import math
from dataclasses import replace

import torch
import triton
from torch import Tensor

from kodkod.kernels.gpu.fused_ops import ProductSource, ProjectionSink
from kodkod.kernels.gpu.fusion.operands import InputBuffer
from kodkod.kernels.gpu.fusion.runs import Runs
from kodkod.kernels.gpu.latent.absorb import ROWS, absorb_queries, project_values
from kodkod.kernels.gpu.latent.decode import MERGED, attend_latents, merge_latents
from kodkod.kernels.gpu.latent.pages import LatentLayout, append_latents, gather_latents
from kodkod.kernels.gpu.runtime.launch import Target, launch
from kodkod.kernels.ops.attention import KV_TILE, AttentionSpec, PagedStep, Rotary
from kodkod.kernels.ops.latent import ABSORBED_ROWS, LatentCache, LatentSpec, LatentWeights
from kodkod.kernels.ops.projection import Product, Projection, Ready
from kodkod.kernels.reference.latent import positioned_queries, stored_up
from kodkod.kernels.reference.linear import saturate
from kodkod.kernels.reference.sdpa import UNPACKED_BYTES, attend_span

_WAVES = 4  # of programs, where a graph's rows may be one sequence's or many's. Those without work end at once


def _blocks(spec: LatentSpec, target: Target) -> tuple[int, tuple[int, int]]:
    """The COLUMNS of `absorb_queries` and the SHAPE of `attend_latents`, which the shared memory limits."""
    if target.turing:  # whose `tl.dot` does without the tensor cores, and widens its operands
        return 16, (8, 16)
    # Before 3.9, Triton keeps the queries in shared memory, and not in registers.
    crowded = spec.warps > 4 and tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)
    return 64, (16 if spec.heads <= 16 else 32, 16 if crowded else 32)


class TritonLatent(LatentCache):
    def __init__(self, spec: LatentSpec, pages: int, rotary: Rotary, weights: LatentWeights, target: Target) -> None:
        assert spec.page_size % KV_TILE == 0
        super().__init__(spec)
        self._rotary, self._layout, self._blocks = rotary, LatentLayout.of(spec), _blocks(spec, target)
        self._angles = rotary.cos.contiguous(), rotary.sin.contiguous()
        self._norm, self._query_norm = weights.norm, weights.query_norm
        self._up = stored_up(spec, weights.up, torch.float16)
        self._programs = min(max(8 // spec.warps, 1) * target.multiprocessors, spec.most_programs)
        # The library's fused attention needs rows on 16 bytes.
        self._expands = spec.plain_dim % 8 == spec.rotary_dim % 8 == spec.value_dim % 8 == 0
        self.allocate(pages)

    def allocate(self, pages: int) -> None:
        self._cache = self._up.new_empty(0)  # frees the old pages first
        self._cache = self._up.new_zeros(pages, self.spec.page_bytes // 2)  # unused tokens must be finite

    def by_page(self) -> tuple[Tensor, ...]:
        return (self._cache,)

    def store(self, entry: Product, step: PagedStep) -> None:
        self._append(ProductSource.of(entry), None, step)

    def between(self, entry: Product, query_up: Projection | None, step: PagedStep, then: Projection) -> Product:
        """Beside the products, a decode step takes five launches: append, absorb, attend, merge and project."""
        assert step.bounds is None
        source, width = ProductSource.of(entry), self.spec.heads * self.spec.value_dim
        projected = self._append(source, query_up, step)
        if step.only_decodes:
            queries = source if projected is None else ProductSource.of(projected)
            sink = ProjectionSink(then, source.rows, width, self._cache.device)
            self._absorbed(queries, step, sink.input_buffers)
            return sink.product()
        q, row = (projected or entry).values()[0], step.decodes
        out = q.new_empty(len(q), width)

        def absorbed(rows: slice, part: PagedStep) -> None:
            self._absorbed(ProductSource.of(Ready((q[rows],))), part, (InputBuffer(out[rows], width),))

        if row:
            absorbed(slice(row), step)
        for span, table in zip(step.prefills, step.tables[step.decodes :], strict=False):
            tokens, row = slice(row, row + span.count), row + span.count
            if span.count > ABSORBED_ROWS and self._expands:
                self._expanded(q[tokens], step.positions[tokens], table, span.length, out[tokens])
                continue
            for first in range(tokens.start, row, ABSORBED_ROWS):
                rows = slice(first, min(first + ABSORBED_ROWS, row))
                absorbed(rows, _as_run(step, rows, table))
        return then.start(out)

    def _append(self, entry: ProductSource, query_up: Projection | None, step: PagedStep) -> Product | None:
        """Stores the tokens, and starts any `query_up`."""
        tokens = entry.sums, entry.splits, entry.rows, step.positions, step.slots
        arguments = self._cache, *tokens, *self._angles, self._norm.weight, self._norm.eps
        if query_up is None or (norm := self._query_norm) is None:
            launch(append_latents, (entry.rows, 2), *arguments, None, 0.0, (), self._layout)
            return None
        sink = ProjectionSink(query_up, entry.rows, self.spec.query_rank, self._cache.device)
        launch(append_latents, (entry.rows, 3), *arguments, norm.weight, norm.eps, sink.input_buffers, self._layout)
        return sink.product()

    def _absorbed(self, q: ProductSource, step: PagedStep, input_buffers: tuple[InputBuffer, ...]) -> None:
        """Attends for a step's decodes."""
        spec, layout, rows, empty = self.spec, self._layout, step.decodes, self._cache.new_empty
        columns, shape = self._blocks
        queries, row_blocks = empty(rows, spec.heads, spec.stored_dim), triton.cdiv(rows, ROWS.value)
        grid = triton.cdiv(spec.stored_rank, columns) + 1, spec.heads, row_blocks
        angles = step.positions, *self._angles, self._rotary.query_gains
        launch(absorb_queries, grid, queries, q.sums, q.splits, rows, self._up, *angles, layout, columns)

        blocks = triton.cdiv(spec.heads, shape[0])
        runs = Runs.of(step, *(max(self._programs // (blocks * count), 1) for count in (1, rows)))
        partial = empty(rows, spec.heads, runs.lone_splits, spec.stored_rank)
        logs, merged = empty(partial.shape[:3], dtype=torch.float32), empty(rows, spec.heads, spec.stored_rank)
        buffers = self._cache, queries, partial, logs, step.tables, step.tables.stride(0)
        programs, scale = blocks * min(runs.lone_splits, _WAVES * runs.batch_splits), spec.scale * math.log2(math.e)
        launch(
            attend_latents, (programs, rows), *buffers, *runs, scale, layout, shape, num_warps=spec.warps, num_stages=1
        )

        grid = rows, spec.heads, triton.cdiv(spec.stored_rank, MERGED.value)
        launch(merge_latents, grid, partial, logs, merged, *runs, layout)
        outputs = triton.cdiv(spec.heads * spec.value_dim, 128)
        launch(project_values, (outputs, row_blocks), merged, rows, self._up, input_buffers, layout, num_stages=4)

    def _expanded(self, q: Tensor, positions: Tensor, table: Tensor, length: int, out: Tensor) -> None:
        """Attends to FP16 keys and values of the whole context, a few heads at a time.

        A token's row has its rotary key, its plain key and its value. The library wants keys and values of one width,
        so the narrower overlaps the other: queries are padded with zeros, or the results' first columns are dropped.
        """
        spec, rotary_dim = self.spec, self.spec.rotary_dim
        width, pitch = max(spec.query_dim, spec.value_dim), spec.query_dim + spec.value_dim
        # torch keeps a freed block but cannot enlarge it, so a new size for each chunk of a prompt would fill the card.
        capacity = min(max(triton.next_power_of_2(length), KV_TILE), len(table) * spec.page_size)
        context = q.new_empty(capacity, spec.stored_dim)
        launch(gather_latents, (triton.cdiv(length, 16),), self._cache, table, context, self._layout)
        latents, keys = context[:length, : spec.stored_rank], context[:length, spec.stored_rank :][:, :rotary_dim]
        queries = q.new_zeros(len(q), spec.heads, width)
        plain, rotary = (saturate(x, q.dtype) for x in positioned_queries(spec, q, self._rotary, positions))
        queries[..., :rotary_dim], queries[..., rotary_dim : spec.query_dim] = rotary, plain
        head = capacity * pitch
        room = q.new_empty(min(spec.heads * head, max(UNPACKED_BYTES // 2, head)))
        results, most = torch.unflatten(out, 1, (spec.heads, -1)), len(room) // head
        for start in range(0, spec.heads, most):
            count, heads = min(most, spec.heads - start), slice(start, start + most)
            rows = room[: count * head].view(count, capacity, pitch)[:, :length]
            rows[..., :rotary_dim] = keys
            torch.bmm(latents.expand(count, -1, -1), self._up[heads].mT, out=rows[..., rotary_dim:])
            own, rows = (
                AttentionSpec(count, count, width, spec.scale, None, 16, 16, spec.page_size),
                rows.transpose(0, 1),
            )
            attended = attend_span(own, queries[:, heads], rows[..., :width], rows[..., -width:])
            results[:, heads] = attended[..., -spec.value_dim :]


def _as_run(step: PagedStep, rows: slice, table: Tensor) -> PagedStep:
    """Some rows of a prefill whose tokens are stored, as a run of decodes."""
    positions = step.positions[rows]
    count = len(positions)
    depths = torch.arange(count, dtype=torch.int32, device=positions.device)
    tables = table.expand(count, -1)
    return replace(step, positions=positions, tables=tables, lengths=positions + 1, decodes=count, depths=depths)

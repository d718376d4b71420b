"""A layer's latent cache on the CPU, and the stages of a step."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.cpu.attention import latent_kernels as kernels
from kodkod.kernels.cpu.jit.arithmetic import TILE
from kodkod.kernels.cpu.jit.compiler import address_of
from kodkod.kernels.cpu.jit.isa import Isa
from kodkod.kernels.cpu.jit.program import Call, KernelStage, call
from kodkod.kernels.cpu.jit.recording import dense_rows, invoke, pitch, temporary
from kodkod.kernels.ops.attention import GROUP, KV_TILE, PagedStep, Rotary
from kodkod.kernels.ops.latent import CPU_SPAN, CPU_SPLIT_BLOCKS, LatentCache, LatentSpec, LatentWeights
from kodkod.kernels.ops.projection import Product, Projection
from kodkod.kernels.reference.latent import stored_up
from kodkod.system.units import ceil_div


class _HeadMatrices:
    """A matrix for each head, from float16 weights [heads, depth, columns]."""

    def __init__(self, weights: Tensor, isa: Isa) -> None:
        panels = torch.unflatten(F.pad(weights, (0, -weights.shape[2] % TILE)), 2, (-1, TILE))
        self._panels = panels.transpose(1, 2).contiguous()
        self._kernel = address_of(kernels.multiply_heads, isa, depth=weights.shape[1])

    def times(self, x: Tensor) -> tuple[Tensor, KernelStage]:
        """The product [rows, heads * padded columns] with the first inputs of each head of x, and its stage."""
        heads, panels = self._panels.shape[:2]
        out, inputs = temporary(len(x), heads * panels * TILE), (x, pitch(x), 4 * x.shape[1] // heads)
        work = call(self._kernel, len(x), *inputs, self._panels, panels, out, pitch(out))
        return out, KernelStage(heads * panels, (work,))


class CpuLatent(LatentCache):
    def __init__(self, spec: LatentSpec, pages: int, rotary: Rotary, weights: LatentWeights, isa: Isa) -> None:
        assert spec.page_size % KV_TILE == 0
        super().__init__(spec)
        self._angles, self._gains = (rotary.cos.contiguous(), rotary.sin.contiguous()), rotary.query_gains
        self._norm, self._query_norm, self._lanes = weights.norm, weights.query_norm, kernels.lanes_of(spec, isa)
        up = stored_up(spec, weights.up, torch.float16)
        self._to_keys = _HeadMatrices(up[:, : spec.plain_dim], isa)
        self._to_values = _HeadMatrices(up[:, spec.plain_dim :].mT, isa)
        self._append, self._attend, self._merge = (
            address_of(kernel, isa, spec=spec) for kernel in (kernels.append, kernels.attend, kernels.merge)
        )
        self._norm_queries = spec.query_rank and address_of(kernels.norm_queries, isa, width=spec.query_rank)
        self.allocate(pages)

    def allocate(self, pages: int) -> None:
        self._cache = torch.zeros(pages, self.spec.page_bytes, dtype=torch.uint8)

    def by_page(self) -> tuple[Tensor, ...]:
        return (self._cache,)

    def store(self, entry: Product, step: PagedStep) -> None:
        compressed = dense_rows(entry.values()[1])
        invoke(KernelStage.rows(len(compressed), self._appending(compressed, step)))

    def between(self, entry: Product, query_up: Projection | None, step: PagedStep, then: Projection) -> Product:
        assert step.bounds is None
        spec, (q, compressed) = self.spec, map(dense_rows, entry.values())
        invoke(KernelStage.rows(len(q), self._appending(compressed, step)))
        if query_up is not None and (norm := self._query_norm) is not None:
            normed = temporary(*q.shape)
            invoke(
                KernelStage.rows(len(q), call(self._norm_queries, q, pitch(q), norm.weight, float(norm.eps), normed))
            )
            q = dense_rows(query_up.start(normed).values()[0])
        absorbed, absorbing = self._to_keys.times(q)
        merged, partials = temporary(*absorbed.shape), self._partials(step)
        out, projecting = self._to_values.times(merged)
        invoke(absorbing, *self._attending(absorbed, q, merged, partials, step), projecting)
        if spec.value_dim % TILE:
            out = torch.unflatten(out, 1, (spec.heads, -1))[..., : spec.value_dim].contiguous().flatten(1)
        return then.start(out)

    def _appending(self, compressed: Tensor, step: PagedStep) -> Call:
        assert all(x.dtype == torch.int32 and x.stride(-1) == 1 for x in (step.positions, step.slots, step.tables))
        places, norm = (step.slots, step.positions, *self._angles), self._norm
        return call(self._append, self._cache, *places, compressed, pitch(compressed), norm.weight, float(norm.eps))

    def _partials(self, step: PagedStep) -> Tensor | None:
        """Few decodes would leave threads idle, so their contexts are shared out, and this holds the results."""
        spec, threads, blocks = self.spec, torch.get_num_threads(), step.decodes * self.spec.head_blocks
        if threads == 1 or not 0 < blocks <= CPU_SPLIT_BLOCKS:
            return None
        return temporary(
            blocks, ceil_div(step.tables.shape[1] * spec.page_size, CPU_SPAN), 2 + spec.stored_rank, self._lanes
        )

    def _attending(
        self, absorbed: Tensor, q: Tensor, out: Tensor, partials: Tensor | None, step: PagedStep
    ) -> list[KernelStage]:
        spec, stages = self.spec, list[KernelStage]()

        def add(row: int, count: int, tables: tuple[int, int], split: tuple[int, Tensor | None, int]) -> None:
            positions, plain, queries, target = (
                x.data_ptr() + row * pitch(x) for x in (step.positions, absorbed, q, out)
            )
            angles = positions, *self._angles, self._gains
            work = call(self._attend, self._cache, count, *tables, *angles, plain, queries, pitch(q), target, *split)
            stages.append(KernelStage(count * spec.head_blocks * split[0], (work,), waits=not stages))

        row, tables, whole = step.decodes, step.tables.data_ptr(), (1, None, 0)
        for index, prefill in enumerate(step.prefills, step.decodes):
            add(row, prefill.count, (tables + index * pitch(step.tables), 0), whole)
            row += prefill.count
        if step.decodes:
            split = whole if partials is None else (torch.get_num_threads(), partials, partials.shape[1])
            add(0, step.decodes, (tables, pitch(step.tables)), split)
        if partials is not None:
            merging = call(self._merge, step.positions, out, partials, partials.shape[1])
            stages.append(KernelStage(len(partials) * spec.stored_rank // GROUP, (merging,)))
        return stages

"""A layer's cache on the CPU, and attention over it."""

from array import array

import torch
from torch import Tensor

from kodkod.kernels.cpu.attention.heads import APPENDED, AttentionShape, append
from kodkod.kernels.cpu.attention.layout import Side
from kodkod.kernels.cpu.attention.softmax import SPAN, attend_kv, block_tokens, merge, partial_bytes
from kodkod.kernels.cpu.jit.compiler import address_of
from kodkod.kernels.cpu.jit.isa import Isa
from kodkod.kernels.cpu.jit.program import KernelStage, call
from kodkod.kernels.cpu.jit.recording import dense_rows, invoke, pitch, temporary
from kodkod.kernels.ops.attention import (
    GROUP,
    KV_TILE,
    AttentionSpec,
    Cache,
    HeadNorms,
    KeyCalibration,
    PagedStep,
    Rotary,
)
from kodkod.kernels.ops.costs import SPLIT_HEADS
from kodkod.kernels.ops.projection import Product
from kodkod.system.units import ceil_div

_Tables = tuple[int, int, Tensor | None, int]
"""The arguments of `attend_kv` from `tables` to `together`."""


class CpuAttention(Cache):
    def __init__(self, spec: AttentionSpec, pages: int, rotary: Rotary, norms: HeadNorms | None, isa: Isa) -> None:
        super().__init__(spec, rotary, norms)
        assert spec.page_size % KV_TILE == 0
        keys, values = (Side(bits, spec.stored_dim // GROUP) for bits in (spec.key_bits, spec.value_bits))
        variant = norms is not None, tuple(spec.order or ()), spec.softcap or 0.0, rotary.query_gains is not None
        sizes = spec.head_dim, spec.heads // spec.kv_heads, keys, values
        self._shape = shape = AttentionShape(*sizes, *variant, spec.sinks, spec.value_eps, spec.centred)
        self._kv_tiles = torch.zeros(
            pages * spec.page_size // KV_TILE, spec.kv_heads, shape.tile_bytes, dtype=torch.uint8
        )
        self._tables = rotary.cos.contiguous(), rotary.sin.contiguous(), rotary.query_gains
        self._waves = rotary.waves if shape.calibrated else None
        self._norms = (None, None) if norms is None else (norms.query.contiguous(), norms.key.contiguous())
        self._append, self._attend, self._merge = (address_of(k, isa, shape=shape) for k in (append, attend_kv, merge))
        self._bound: tuple[KeyCalibration | None, KeyCalibration | None, array[int]] | None = None

    def by_page(self) -> tuple[Tensor, ...]:
        return (self._kv_tiles.view(len(self._kv_tiles) * KV_TILE // self.spec.page_size, -1),)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, step: PagedStep) -> Tensor:
        k, v = map(dense_rows, (k, v))
        return self._attending(q, step, [self._appending(k, v, step)])

    def read(self, q: Tensor, step: PagedStep) -> Tensor:
        return self._attending(q, step, [])

    def _attending(self, q: Tensor, step: PagedStep, stages: list[KernelStage]) -> Tensor:
        """Runs `stages`, and then attention."""
        assert step.bounds is None
        assert all(x.dtype == torch.int32 and x.stride(-1) == 1 for x in (step.positions, step.slots, step.tables))
        q, heads, before = dense_rows(q), self.spec.kv_heads, len(stages)
        layer, out = self._layer(), temporary(*q.shape)

        def add(row: int, count: int, block: int, table: _Tables, split: tuple[int, Tensor | None, int]) -> None:
            positions, queries, target = (x.data_ptr() + row * pitch(x) for x in (step.positions, q, out))
            work = call(self._attend, layer, count, block, positions, *table, queries, pitch(q), target, *split)
            stages.append(KernelStage(ceil_div(count, block) * heads * split[0], (work,), waits=len(stages) == before))

        row, table = step.decodes, step.tables.data_ptr()
        for index, prefill in enumerate(step.prefills, step.decodes):
            own = table + index * pitch(step.tables), 0, None, 1
            add(row, prefill.count, block_tokens(self._shape), own, (1, None, 0))
            row += prefill.count
        if step.decodes:
            split = self._split(step)
            together = 1 if split[0] > 1 or step.depths is None else self._together(step.decodes)
            add(0, step.decodes, 1, (table, pitch(step.tables), step.depths, together), split)
            if split[0] > 1:
                stages.append(KernelStage.rows(step.decodes, call(self._merge, layer, step.positions, out, *split[1:])))
        invoke(*stages)
        return out

    def store(self, qkv: Product, step: PagedStep) -> None:
        kv = [dense_rows(x) for x in qkv.values()[1:]]
        invoke(self._appending(kv[0], kv[-1], step))

    def _appending(self, k: Tensor, v: Tensor, step: PagedStep) -> KernelStage:
        adding = call(self._append, self._layer(), len(k), step.positions, step.slots, k, pitch(k), v, pitch(v))
        return KernelStage(ceil_div(len(k), APPENDED) * self.spec.kv_heads, (adding,))

    def _together(self, rows: int) -> int:
        """The rows of a run that share the decoding of its KV tiles: as many as leave each thread a few tasks."""
        threads, most = torch.get_num_threads(), block_tokens(self._shape)
        return most if threads == 1 else min(max(rows * self.spec.kv_heads // (2 * threads), 1), most)

    def _split(self, step: PagedStep) -> tuple[int, Tensor | None, int]:
        """Few heads would leave threads idle, so their contexts are shared out. Ends `attend_kv`'s arguments."""
        threads, heads = torch.get_num_threads(), step.decodes * self.spec.kv_heads
        if threads == 1 or heads > min(4 * threads, SPLIT_HEADS):
            return 1, None, 0
        spans = ceil_div(step.tables.shape[1] * self.spec.page_size, SPAN)
        return threads, temporary(heads * spans * self._shape.queries, partial_bytes(self._shape) // 4), spans

    def _layer(self) -> int:
        """The address of the words that `CacheArguments` names."""
        if self._bound is None or self._bound[0] is not self.calibration:
            spec, calibration = self.spec, self.calibration and self.calibration.to(self._kv_tiles.device)
            sizes = spec.kv_heads, spec.page_size // KV_TILE, spec.reach, float(spec.scale)
            norms = *self._norms, 0.0 if self.norms is None else float(self.norms.eps)
            calibrated = (None,) * 5 if calibration is None else (*calibration, calibration.terms.shape[1])
            words = call(0, self.owner._kv_tiles, *sizes, *self._tables, *norms, self._waves, *calibrated)[2:]
            self._bound = self.calibration, calibration, array("q", [*words, *call(0, self.sinks)[2:]])
        return self._bound[2].buffer_info()[0]

"""Grouped-query self-attention over a paged cache."""

from dataclasses import dataclass

from kodkod.engine.checkpoint import Checkpoint
from kodkod.engine.formats import find_linear, load_projection, projection_scratch
from kodkod.engine.layers.norm import StoredNorm
from kodkod.engine.layers.specs import SelfAttentionSpec
from kodkod.engine.placement import Footprint
from kodkod.engine.types import PAGE_SIZE, CacheMode
from kodkod.kernels.paged import Attend, AttentionSpec, HeadNorms, PagedStep, Rotary
from kodkod.kernels.projection import Product, Projection
from kodkod.kernels.tiers import Kernels

_MASK_BYTES = 4096  # for each position, when prefill builds a mask for a few hundred queries


@dataclass(frozen=True)
class Attention:
    kernels: Kernels
    entry: Projection  # query, key and value
    cache: Attend
    output: Projection

    def __call__(self, entry: Product, step: PagedStep) -> Product:
        return self.kernels.attend(self.cache, entry, step, self.output)


class StoredAttention:
    def __init__(self, checkpoint: Checkpoint, spec: SelfAttentionSpec, cache_mode: CacheMode) -> None:
        self._spec = spec
        self.linears = [find_linear(checkpoint, m.name, m.in_features, m.out_features) for m in spec.matrices]
        if spec.needs_bias:
            for matrix in (spec.query, spec.key, spec.value):
                checkpoint.info(f"{matrix.name}.bias")
        self._norms = []
        if spec.head_norms:
            query, key = spec.head_norms
            self._norms = [StoredNorm(checkpoint, query, spec.heads), StoredNorm(checkpoint, key, spec.kv_heads)]
        self._paged = AttentionSpec(
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            scale=spec.head_dim**-0.5,
            window=spec.window,
            key_bits=cache_mode.key_bits,
            value_bits=cache_mode.value_bits,
            page_size=PAGE_SIZE,
        )

    def footprint(self, kernels: Kernels, rows: int) -> Footprint:
        paged, item = self._paged, kernels.dtype.itemsize
        matmul = max(projection_scratch(linears, kernels, rows) for linears in (self.linears[:3], self.linears[3:]))
        # Queries, keys and values as projected and as rotated; the output by sequence and joined.
        activations = rows * paged.stored_dim * (4 * paged.heads + 4 * paged.kv_heads) * item
        return Footprint(
            weights=sum(linear.nbytes(kernels) for linear in self.linears) + sum(norm.nbytes for norm in self._norms),
            page=paged.page_bytes,
            scratch=activations + matmul,
            # Prefill unpacks one sequence's keys and values, through two 32-bit temporaries at worst.
            scratch_per_position=paged.kv_heads * paged.stored_dim * (2 * item + 8) + _MASK_BYTES,
        )

    def load(self, kernels: Kernels, pages: int, rotary: Rotary) -> Attention:
        norms = None
        if self._norms:
            query_norm, key_norm = self._norms
            norms = HeadNorms(query_norm.read(kernels.device), key_norm.read(kernels.device), query_norm.eps)
        entry, output = load_projection(self.linears[:3], kernels), load_projection(self.linears[3:], kernels)
        return Attention(kernels, entry, kernels.attention(self._paged, pages, rotary, norms), output)

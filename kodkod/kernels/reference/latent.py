"""Latent attention in PyTorch, always absorbed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.ops.attention import GROUP, AttentionSpec, PagedStep, Rotary
from kodkod.kernels.ops.latent import LatentCache, LatentSpec, LatentWeights
from kodkod.kernels.ops.projection import Product, Projection, rms_norm, widen
from kodkod.kernels.reference.attention import decode, encode, turn
from kodkod.kernels.reference.hadamard import hadamard
from kodkod.kernels.reference.linear import saturate
from kodkod.kernels.reference.sdpa import attend_span


def stored_up(spec: LatentSpec, up: Tensor, dtype: torch.dtype) -> Tensor:
    """`LatentWeights.up` for latents as they are cached: padded, and rotated if quantized. No step undoes either."""
    up = F.pad(up, (0, spec.stored_rank - spec.rank))
    return (hadamard(up.float(), GROUP) if spec.bits < 16 else up).to(dtype).contiguous()


def turned(x: Tensor, rotary: Rotary, positions: Tensor, interleaved: bool) -> Tensor:
    """Positions x [..., T, heads, rotary_dim]. Interleaved pairs come out as two halves."""
    return turn(torch.cat([x[..., 0::2], x[..., 1::2]], -1) if interleaved else x, rotary, positions)


def positioned_queries(spec: LatentSpec, q: Tensor, rotary: Rotary, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The plain and the rotary parts of q [T, heads * query_dim], widened, each [T, heads, its width]."""
    q = torch.unflatten(widen(q), 1, (-1, spec.query_dim))
    if rotary.query_gains is not None:
        q = q * rotary.query_gains.index_select(0, positions)[:, None, None]
    return q[..., : spec.plain_dim], turned(q[..., spec.plain_dim :], rotary, positions, spec.interleaved)


def _attend_pages(q: Tensor, held: list[Tensor], table: Tensor, length: int, scale: float, shape: list[int]) -> Tensor:
    """held: the records of the latents and of the rotary keys. shape: the latents' bits, and the page size."""
    (bits, page_size), tokens = shape, torch.arange(length, device=q.device)
    slots = table[tokens // page_size] * page_size + tokens % page_size
    latents, keys = (decode(x.index_select(0, slots), b, q.dtype) for x, b in zip(held, (bits, 16), strict=True))
    whole = torch.cat([latents, keys], -1)[:, None]
    spec = AttentionSpec(q.shape[1], 1, q.shape[2], scale, None, 16, 16, page_size)
    return attend_span(spec, q, whole, whole)[..., : latents.shape[1]]


def _attend_decodes(
    q: Tensor, held: list[Tensor], tables: Tensor, lengths: Tensor, scale: float, shape: list[int]
) -> Tensor:
    rows = enumerate(lengths.tolist())
    return torch.cat([_attend_pages(q[row : row + 1], held, tables[row], end, scale, shape) for row, end in rows])


# An operator, so that a recorded step can be replayed at other lengths.
_LIBRARY = torch.library.Library("kodkod", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define(  # type: ignore[no-untyped-call]
    "attend_latents(Tensor q, Tensor[] held, Tensor tables, Tensor lengths, float scale, int[] shape) -> Tensor"
)
_LIBRARY.impl("attend_latents", _attend_decodes, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]


class ReferenceLatent(LatentCache):
    def __init__(
        self, spec: LatentSpec, pages: int, rotary: Rotary, weights: LatentWeights, dtype: torch.dtype
    ) -> None:
        super().__init__(spec)
        self._rotary, self._query_norm, self._norm = rotary, weights.query_norm, weights.norm
        self._up = stored_up(spec, weights.up, dtype)
        self.allocate(pages)

    def allocate(self, pages: int) -> None:
        spec, empty = self.spec, self._up.new_empty(0, dtype=torch.int16)
        widths = spec.page_bytes // spec.page_size // 2 - spec.stored_rotary, spec.stored_rotary
        self._held = [empty]  # frees the old pages first
        self._held = [empty.new_zeros(pages * spec.page_size, width) for width in widths]

    def by_page(self) -> tuple[Tensor, ...]:
        return tuple(x.view(len(x) // self.spec.page_size, -1) for x in self._held)

    def store(self, entry: Product, step: PagedStep) -> None:
        self._append(entry.values()[1], step)

    def between(self, entry: Product, query_up: Projection | None, step: PagedStep, then: Projection) -> Product:
        assert step.bounds is None
        spec, (q, compressed) = self.spec, entry.values()
        self._append(compressed, step)
        if query_up is not None and (norm := self._query_norm) is not None:
            (q,) = query_up.start(saturate(rms_norm(widen(q), norm.weight, norm.eps), q.dtype)).values()
        plain, rotary = positioned_queries(spec, q, self._rotary, step.positions)
        to_keys, to_values = self._up.to(plain.dtype).split_with_sizes([spec.plain_dim, spec.value_dim], 1)
        absorbed = torch.bmm(plain.transpose(0, 1), to_keys).transpose(0, 1)
        queries = F.pad(torch.cat([absorbed, rotary], -1), (0, spec.stored_rotary - spec.rotary_dim))
        values = torch.bmm(self._attend(queries, step).transpose(0, 1), to_values.mT).transpose(0, 1)
        return then.start(saturate(values.flatten(1), q.dtype))

    def _append(self, compressed: Tensor, step: PagedStep) -> None:
        spec, norm = self.spec, self._norm
        latents, keys = widen(compressed).split_with_sizes([spec.rank, spec.rotary_dim], 1)
        latents = F.pad(rms_norm(latents, norm.weight, norm.eps), (0, spec.stored_rank - spec.rank))
        keys = turned(keys[:, None], self._rotary, step.positions, spec.interleaved)[:, 0]
        self._held[0][step.slots] = encode(latents, spec.bits)
        self._held[1][step.slots] = encode(F.pad(keys, (0, spec.stored_rotary - spec.rotary_dim)), 16)

    def _attend(self, q: Tensor, step: PagedStep) -> Tensor:
        row, parts, constants = step.decodes, [], (self.spec.scale, [self.spec.bits, self.spec.page_size])
        if row:
            pages = self._held, step.tables[:row], step.lengths[:row]
            parts.append(torch.ops.kodkod.attend_latents(q[:row], *pages, *constants))
        for span, table in zip(step.prefills, step.tables[step.decodes :], strict=False):
            parts.append(_attend_pages(q[row : row + span.count], self._held, table, span.length, *constants))
            row += span.count
        return torch.cat(parts)

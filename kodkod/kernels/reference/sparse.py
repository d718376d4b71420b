"""Sparse attention in PyTorch, a token at a time."""

import torch
from torch import Tensor

from kodkod.kernels.ops.attention import AttentionSpec, HeadNorms, PagedStep, Rotary
from kodkod.kernels.ops.projection import rms_norm, widen
from kodkod.kernels.ops.recording.graph_break import on_host
from kodkod.kernels.ops.sparse import Index, IndexWeights, SparseCache, SparseStep, sequences_of_rows
from kodkod.kernels.reference.attention import ReferenceAttention, attend_tokens
from kodkod.kernels.reference.linear import saturate


def turned_index(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns as many pairs of x [..., dim] as the tables have columns."""
    first, second, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def best_blocks(scores: Tensor, kept: int) -> Tensor:
    """The places of the `kept` highest scores along the last axis. Of equals, the earlier wins."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :kept]


class ReferenceIndex(Index):
    def append(self, projected: Tensor, step: PagedStep) -> Tensor:
        """An open block gets a key too, which nothing reads."""
        shape, size, keys = self.shape, self.page_size, self.pages.flatten(0, 1)
        heads = torch.unflatten(projected, 1, (-1, shape.dim))
        page, offset = (step.slots // size).long() * self.pages.shape[1], step.slots % size
        keys.index_copy_(0, page + offset, heads[:, -1])
        members = (page + offset - offset % shape.block)[:, None] + torch.arange(shape.block, device=keys.device)
        means = widen(keys[members]).mean(1, keepdim=True)
        pooled = self._positioned(means, 1, step.positions - step.positions % shape.block)
        keys.index_copy_(0, page + size + offset // shape.block, pooled[:, 0])
        return self._positioned(widen(heads[:, :-1]), 0, step.positions).flatten(1)

    def choose(self, queries: Tensor, step: PagedStep) -> Tensor:
        shape, chosen = self.shape, step.positions.new_zeros(len(queries), self.shape.kept + 1)

        def work() -> None:
            for row, (sequence, position) in enumerate(
                zip(sequences_of_rows(step), step.positions.tolist(), strict=True)
            ):
                count, pages = (position + 1) // shape.block, step.tables[sequence, : position // self.page_size + 1]
                keys = self.pages[pages, self.page_size :].flatten(0, 1)[:count]
                scores = (widen(keys) @ widen(queries[row]).view(-1, shape.dim).T).relu().sum(1)
                chosen[row] = count
                chosen[row, : min(count, shape.kept)] = best_blocks(scores, shape.kept).sort().values

        on_host(work)
        return chosen

    def _positioned(self, x: Tensor, norm: int, positions: Tensor) -> Tensor:
        angles = (table.index_select(0, positions)[:, None, : self.shape.pairs] for table in self._angles)
        return saturate(
            turned_index(rms_norm(x, self.weights.norms[norm], self.weights.eps), *angles), self.pages.dtype
        )


class ReferenceSparse(SparseCache, ReferenceAttention):
    def __init__(
        self,
        spec: AttentionSpec,
        pages: int,
        rotary: Rotary,
        norms: HeadNorms | None,
        weights: IndexWeights,
        dtype: torch.dtype,
    ) -> None:
        self.index = ReferenceIndex(weights, pages, spec.page_size, rotary, dtype)
        ReferenceAttention.__init__(self, spec, pages, rotary, norms)

    def _attend(self, q: Tensor, step: PagedStep) -> Tensor:
        if not isinstance(step, SparseStep):
            return super()._attend(q, step)
        shape, out = self.index.shape, torch.zeros_like(q)

        def work() -> None:
            within = torch.arange(shape.block, device=q.device)
            for row, (sequence, position) in enumerate(
                zip(sequences_of_rows(step), step.positions.tolist(), strict=True)
            ):
                blocks, rest = divmod(position + 1, shape.block)
                tokens = (step.chosen[row, :, None] * shape.block + within).flatten()
                tokens = tokens[: min(blocks, shape.kept) * shape.block + rest]
                out[row] = attend_tokens(self.spec, q[row : row + 1], self._held, None, step.tables[sequence], tokens)[
                    0
                ]

        on_host(work)
        return out

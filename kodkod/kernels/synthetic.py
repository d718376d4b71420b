"""Random matrices and attention layers of any shape, in every format."""

import torch

from kodkod.kernels.backends import Backend
from kodkod.kernels.paged import AttentionSpec, HeadNorms, Prefill, Rotary
from kodkod.kernels.selfcheck import paged_step
from kodkod.kernels.weights import Codebook, GroupedWeights, Section, TrellisWeights


def _random_words(*shape: int) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def grouped(sections: tuple[Section, ...], columns: int, zero_offset: int | None = None) -> GroupedWeights:
    """EXL2, or with a zero offset, act-order GPTQ."""
    rows, groups = sum(s.rows for s in sections), sum(s.groups for s in sections)
    scales = torch.rand(groups) * 1e-4 if zero_offset is None else torch.rand(groups, columns) * 1e-2
    words, nibbles = _random_words(sum(s.words for s in sections), columns), _random_words(groups, columns // 8)
    order = torch.randperm(rows, dtype=torch.int32)
    return GroupedWeights(words, sections, order, nibbles, scales.half(), zero_offset, None, rows, columns)


def trellis(codebook: Codebook, rate: float, depth: int, columns: int) -> TrellisWeights:
    tiles = _random_words(depth // 16, columns // 16, int(8 * rate))
    scales = (torch.randn(depth) / 50).half(), torch.randn(columns).half()
    return TrellisWeights(tiles, codebook, *scales, torch.randn(columns).half(), depth, columns)


def run_attention(backend: Backend, spec: AttentionSpec, *, normed: bool = False, prefill: bool = False) -> None:
    """One step of one sequence."""
    angles = torch.zeros(2, spec.head_dim // 2)
    weights = (torch.ones(heads, spec.head_dim) for heads in (spec.heads, spec.kv_heads))
    attend = backend.attention(spec, 1, Rotary(angles, angles), HeadNorms(*weights, 1e-6) if normed else None)
    span = Prefill(2 if prefill else 1, 2)
    q, k, v = (torch.zeros(span.count, n * spec.head_dim).half() for n in (spec.heads, spec.kv_heads, spec.kv_heads))
    attend(q, k, v, paged_step((span,), 0 if prefill else 1, torch.zeros(1, 1, dtype=torch.int32), spec.page_size))

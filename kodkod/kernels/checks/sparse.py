"""The self-check of sparse attention."""

import torch
from torch import Tensor

from kodkod.kernels.checks.comparison import ROUNDING, Disagreement, Tolerance, compare
from kodkod.kernels.checks.random_weights import random_calibration
from kodkod.kernels.ops.attention import AttentionSpec, HeadNorms, Prefill, Rotary, paged_step
from kodkod.kernels.ops.backend import Backend
from kodkod.kernels.ops.recording.dry_run import is_dry
from kodkod.kernels.ops.sparse import IndexShape, IndexWeights, SparseCache, SparseStep
from kodkod.kernels.reference.sparse import ReferenceSparse
from kodkod.system.units import ceil_div

_BUDGET = 68  # tokens, in place of the layer's: enough for two splits. No kernel is compiled for a budget
_ALIKE = 0.8  # the share of rows that must choose as the reference does. Rounding decides between close scores


def check_sparse(backend: Backend, spec: AttentionSpec, shape: IndexShape, normed: bool, device: torch.device) -> None:
    """Checks a layer with each size of key calibration that it may get."""
    for terms in spec.term_counts or (0,):
        _check_steps(backend, spec, shape._replace(kept=ceil_div(_BUDGET, shape.block)), normed, terms, device)


def _check_steps(
    backend: Backend, spec: AttentionSpec, shape: IndexShape, normed: bool, terms: int, device: torch.device
) -> None:
    """Two sequences on interleaved pages: prefills within the budget, one past it, and then a draft of the long one
    beside the short one. Both sides attend to the blocks that the candidate chose."""
    generator, cpu, short = torch.Generator().manual_seed(0), torch.device("cpu"), shape.most_tokens - 1
    long = short + max(3 * shape.block, 23)
    steps: list[tuple[list[int], tuple[Prefill, ...], int]] = [
        ([0, 1], (Prefill(short, short), Prefill(5, 5)), 0),
        ([1, 0], (Prefill(1, 6), Prefill(long - short, long)), 1),
        ([0] * 5 + [1], (*(Prefill(1, long + 1 + depth) for depth in range(5)), Prefill(1, 7)), 6),
    ]
    pages = ceil_div(long + 5, spec.page_size)
    tables = torch.arange(2 * pages, 0, -1, dtype=torch.int32).view(pages, 2).T.contiguous()

    def random(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator)

    angles = random(long + 5, spec.head_dim // 2) * 3
    angles[0] = 0
    factors = [
        1 + random(*sizes) / 4
        for sizes in ((spec.heads, spec.head_dim), (spec.kv_heads, spec.head_dim), (2, shape.dim))
    ]

    def state(on: torch.device) -> tuple[int, Rotary, HeadNorms | None, IndexWeights]:
        query, key, index = (x.to(on) for x in factors)
        rotary, norms = Rotary(angles.cos().to(on), angles.sin().to(on)), HeadNorms(query, key, 1e-6)
        return 2 * pages + 1, rotary, norms if normed else None, IndexWeights(shape, index, 1e-6)

    reference: SparseCache = ReferenceSparse(spec, *state(cpu), backend.dtype)
    candidate = backend.sparse_attention(spec, *state(device))
    if terms:
        reference.calibration = calibration = random_calibration(spec, terms, generator)
        candidate.calibration = calibration.to(device)
    # In a quantized cache, a key on the edge between two codes can change a row altogether.
    tolerance = Tolerance() if min(spec.key_bits, spec.value_bits) == 16 else Tolerance(None, 3 * ROUNDING)
    for sequences, spans, decodes in steps:
        tokens, widths = sum(span.count for span in spans), (spec.heads * spec.head_dim, *spec.widths[1:], shape.width)
        q, k, v, index = (random(tokens, width).to(backend.dtype) for width in widths)
        on_cpu, step = (paged_step(spans, decodes, tables[sequences].to(on), spec.page_size) for on in (cpu, device))
        on_cpu, step = reference.choosing(index, on_cpu), candidate.choosing(index.to(device), step)
        if isinstance(on_cpu, SparseStep) and isinstance(step, SparseStep) and not is_dry():
            _adopt(on_cpu, step.chosen.cpu(), shape)
        compare(candidate(q.to(device), k.to(device), v.to(device), step), reference(q, k, v, on_cpu), tolerance)


def _adopt(step: SparseStep, chosen: Tensor, shape: IndexShape) -> None:
    """Puts `chosen` in place of the step's own choice, which it must all but equal."""
    unused = torch.arange(shape.kept + 1) > ((step.positions + 1) // shape.block)[:, None]
    if ((chosen == step.chosen) | unused).all(1).float().mean() < _ALIKE:
        raise Disagreement("it chooses other blocks")
    step.chosen.copy_(chosen)

"""Self-checks of projections, attention and whole blocks, at a model's own shapes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kodkod.kernels.checks import comparison
from kodkod.kernels.checks.comparison import ROUNDING, Tolerance, check_results
from kodkod.kernels.checks.random_weights import LayerWeights, RandomBlock, random_calibration, random_rows
from kodkod.kernels.ops.attention import AttentionSpec, HeadNorms, PagedStep, Prefill, Rotary, paged_step
from kodkod.kernels.ops.backend import Backend
from kodkod.kernels.ops.projection import Ready
from kodkod.kernels.ops.weights import Weights
from kodkod.kernels.reference.attention import ReferenceAttention
from kodkod.kernels.reference.backend import reference_backend
from kodkod.kernels.reference.linear import DequantizingLinear
from kodkod.system.units import ceil_div

_WINDOW = 48  # at most, so that it hides some of a self-check's tokens. The kernels take it as an argument


def _random(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator).half()


def row_counts(direct_rows: int) -> tuple[int, ...]:
    """The step sizes that run every variant of a product. From 17 rows on, the card may have chosen another one."""
    return 1, 4, 8, 9, 19, direct_rows + 1


def _cache_tolerance(spec: AttentionSpec) -> Tolerance:
    """The tolerance through a cache, where a value on the edge between two codes may take either."""
    return Tolerance(ROUNDING + 0.5 / (1 << min(spec.key_bits, spec.value_bits)))


def check_projection(backend: Backend, weights: Sequence[Weights], device: torch.device) -> None:
    counts = row_counts(backend.direct_rows)
    x = _random(torch.Generator().manual_seed(0), max(counts), weights[0].in_features).to(device)
    expected, projection = [DequantizingLinear(matrix)(x) for matrix in weights], backend.projection(weights)
    for rows in counts:
        check_results(projection.start(x[:rows]).values, [wanted[:rows] for wanted in expected], Tolerance())


def check_layer(
    backend: Backend, weights: LayerWeights, device: torch.device, counts: Sequence[int], repeats: int = 0
) -> None:
    """Checks a whole decoder block with its fused operations, in a step of each of `counts` rows."""
    spec = weights.spec
    pages = 2 + max(counts) // spec.page_size
    reference, layer = (
        RandomBlock(weights, backend, pages, device) for backend in (reference_backend(torch.float16), backend)
    )

    def run(which: RandomBlock, hidden: Tensor, step: PagedStep) -> tuple[Tensor, ...]:
        residual, product = which(hidden, step)
        return residual.total, *product.values()

    for rows in counts:
        hidden, step = (
            random_rows(rows, len(weights.norm), device).float(),
            synthetic_step(rows, 0, spec.page_size, device),
        )
        expected, tolerance = run(reference, hidden, step), _cache_tolerance(spec)
        check_results(partial(run, layer, hidden, step), expected, tolerance, repeats=repeats, inputs=f"{rows} rows")


def check_attention(
    backend: Backend, spec: AttentionSpec, normed: bool, device: torch.device, gains: bool = False
) -> None:
    """Checks attention with each size of key calibration that the layer may get."""
    spec = replace(spec, window=spec.window and min(spec.window, _WINDOW))
    for terms in spec.term_counts or (0,):
        _check_steps(backend, spec, normed, terms, device, gains)
        if spec.lends:
            _check_steps(backend, replace(spec, projected=1), normed, terms, device, gains)


def _check_steps(
    backend: Backend, spec: AttentionSpec, normed: bool, terms: int, device: torch.device, gains: bool
) -> None:
    """Two sequences on interleaved pages: prefills, decodes beside later chunks, then decodes. The expected values
    are computed on the CPU, so the library's attention on the card is tried as well. The first two prefills end with
    a query that is alone in a block of 64 or 32, where the library's kernels take another path. The card chooses a way
    for each range of rows, so there are decodes of 2, of 1 and of 17."""
    generator, both = torch.Generator().manual_seed(0), [0, 1]
    steps: list[tuple[list[int], tuple[Prefill, ...], int]] = [
        (both, (Prefill(129, 129), Prefill(33, 33)), 0),
        (both, (Prefill(1, 130), Prefill(9, 42)), 1),
        ([0, 0, 1], (Prefill(1, 131), Prefill(1, 132), Prefill(2, 44)), 2),
        (both, (Prefill(1, 133), Prefill(1, 45)), 2),
        ([1], (Prefill(1, 46),), 1),
        ([1] * 17, tuple(Prefill(1, length) for length in range(47, 64)), 17),
    ]
    pages = ceil_div(133, spec.page_size)
    tables = torch.arange(2 * pages, 0, -1, dtype=torch.int32).view(pages, 2).T.contiguous()
    angles = _random(generator, 133, spec.head_dim // 2).float() * 3
    angles[0] = 0
    weights = [1 + _random(generator, heads, spec.head_dim).float() / 4 for heads in (spec.heads, spec.kv_heads)]

    def state(on: torch.device) -> tuple[int, Rotary, HeadNorms | None]:
        norms = HeadNorms(weights[0].to(on), weights[1].to(on), 1e-6) if normed else None
        growing = torch.linspace(1, 1.5, len(angles), device=on) if gains else None
        return 2 * pages + 1, Rotary(angles.cos().to(on), angles.sin().to(on), growing), norms

    cpu = torch.device("cpu")
    reference, candidate = ReferenceAttention(spec, *state(cpu)), backend.attention(spec, *state(device))
    if reads := spec.projected == 1:
        earlier = replace(spec, projected=3)
        reference.read_from(ReferenceAttention(earlier, *state(cpu)))
        candidate.read_from(backend.attention(earlier, *state(device)))
    if terms:
        reference.owner.calibration = calibration = random_calibration(spec, terms, generator)
        candidate.owner.calibration = calibration.to(device)
    if reference.sinks is not None and candidate.sinks is not None:
        candidate.sinks.copy_(reference.sinks.normal_(3, 1, generator=generator))
    for sequences, spans, decodes in steps:
        tokens = sum(span.count for span in spans)
        qkv = [_random(generator, tokens, width) for width in spec.widths]
        on_cpu, step = (paged_step(spans, decodes, tables[sequences].to(on), spec.page_size) for on in (cpu, device))
        if reads:
            written = [_random(generator, tokens, width) for width in reference.owner.spec.widths]
            reference.owner.store(Ready(tuple(written)), on_cpu)
            candidate.owner.store(Ready(tuple(x.to(device) for x in written)), step)
        expected = reference.unprojected(qkv, on_cpu)
        got = candidate.unprojected([x.to(device) for x in qkv], step)
        comparison.compare(got, expected, _cache_tolerance(spec))


def synthetic_step(rows: int, prefilled: int, page_size: int, device: torch.device) -> PagedStep:
    """A step with a sequence for each token, which sees those before it on its page. It fills the pages from 1 on.
    With `prefilled=1`, the last token is a prefill."""
    row = torch.arange(rows, dtype=torch.int32, device=device)
    positions, pages = row % page_size, 1 + row // page_size
    prefills = (Prefill(1, (rows - 1) % page_size + 1),) * prefilled
    states = torch.zeros_like(row), torch.zeros_like(row)
    return PagedStep(positions, page_size + row, pages[:, None], positions + 1, rows - prefilled, prefills, states)

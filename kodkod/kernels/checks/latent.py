"""The self-check of latent attention, at a model's own shape."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kodkod.kernels.checks.comparison import ROUNDING, Tolerance, compare
from kodkod.kernels.ops.attention import Prefill, Rotary, paged_step
from kodkod.kernels.ops.backend import Backend
from kodkod.kernels.ops.latent import ABSORBED_ROWS, LatentCache, LatentSpec, LatentWeights
from kodkod.kernels.ops.projection import Identity, Projection, Ready, RmsNorm
from kodkod.kernels.reference.backend import reference_backend
from kodkod.system.units import ceil_div

_LONG = ABSORBED_ROWS + 1
_STEPS: list[tuple[list[int], tuple[Prefill, ...], int]] = [
    ([0, 1], (Prefill(3, 3), Prefill(19, 19)), 0),
    ([1, 0], (Prefill(1, 20), Prefill(_LONG, _LONG + 3)), 1),
    ([0, 0, 1], (Prefill(1, _LONG + 4), Prefill(1, _LONG + 5), Prefill(2, 22)), 2),
    ([0, 1], (Prefill(1, _LONG + 6), Prefill(1, 23)), 2),
    ([0], (Prefill(1, _LONG + 7),), 1),
    ([1] * 17, tuple(Prefill(1, length) for length in range(24, 41)), 17),
]
"""The sequences of each step, their spans, and how many are decodes."""


@dataclass(frozen=True)
class RandomLatent:
    """A layer with the same random weights on any backend. Its scores have a deviation of about 1."""

    cache: LatentCache
    query_up: Projection | None

    @classmethod
    def of(cls, backend: Backend, spec: LatentSpec, pages: int, device: torch.device, gains: bool) -> "RandomLatent":
        generator, positions = torch.Generator().manual_seed(0), pages * spec.page_size

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(device)

        def norm(width: int) -> RmsNorm:
            return RmsNorm(1 + random(width) / 4, 1e-2, 1.0)

        angles, growing = 3 * random(positions, spec.rotary_dim // 2), torch.linspace(1, 2, positions, device=device)
        up = (random(spec.heads, spec.plain_dim + spec.value_dim, spec.rank) * spec.rank**-0.5).half()
        weights = LatentWeights(norm(spec.query_rank) if spec.query_rank else None, norm(spec.rank), up)
        rotary, query_up = Rotary(angles.cos(), angles.sin(), growing if gains else None), None
        if spec.query_rank:
            query_up = _Repeated(torch.arange(spec.heads * spec.query_dim, device=device) % spec.query_rank)
        return cls(backend.latent_attention(spec, pages, rotary, weights), query_up)


@dataclass(frozen=True, eq=False)
class _Repeated:
    """A projection that only picks inputs, so that no product's kernel is compiled or blamed."""

    inputs: Tensor

    def start(self, x: Tensor) -> Ready:
        return Ready((x.index_select(1, self.inputs),))


def check_latent(backend: Backend, spec: LatentSpec, device: torch.device, gains: bool = False) -> None:
    """Two sequences on interleaved pages: short prefills, a long one, drafts and decodes. The expected values are
    computed on the CPU, so the library's attention on the card is tried as well."""
    generator, cpu = torch.Generator().manual_seed(1), torch.device("cpu")
    pages = ceil_div(_LONG + 7, spec.page_size)
    tables = torch.arange(2 * pages, 0, -1, dtype=torch.int32).view(pages, 2).T.contiguous()
    reference = RandomLatent.of(reference_backend(backend.dtype), spec, 2 * pages + 1, cpu, gains)
    candidate = RandomLatent.of(backend, spec, 2 * pages + 1, device, gains)
    widths = spec.query_rank or spec.heads * spec.query_dim, spec.rank + spec.rotary_dim
    for sequences, spans, decodes in _STEPS:
        tokens, results = sum(span.count for span in spans), list[Tensor]()
        entry = [torch.randn(tokens, width, generator=generator).to(backend.dtype) for width in widths]
        for layer, on in ((candidate, device), (reference, cpu)):
            step = paged_step(spans, decodes, tables[sequences].to(on), spec.page_size)
            given = Ready(tuple(x.to(on) for x in entry))
            results += layer.cache.between(given, layer.query_up, step, Identity()).values()
        compare(results[0], results[1], Tolerance(ROUNDING + 0.5 / (1 << spec.bits)))  # a value may take either code

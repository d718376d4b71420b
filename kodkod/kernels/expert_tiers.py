"""Which tier runs a layer's experts."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kodkod.kernels import selfcheck
from kodkod.kernels.backends import Backend
from kodkod.kernels.experts import Expert, Experts, Routing
from kodkod.kernels.host_work import on_host
from kodkod.kernels.reference import experts as reference
from kodkod.kernels.reference.linear import saturate
from kodkod.kernels.tiers import Kernels

AddShared = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""As `reference.experts.add_shared`."""

TRIED_EXPERTS = 2
"""A trial's layer repeats this many, so that the reference needs no copy of them all."""


def make_experts(kernels: Kernels, routing: Routing, experts: Sequence[Expert]) -> Experts:
    """`experts` may read each one when it is asked for."""
    samples = [experts[index] for index in range(min(TRIED_EXPERTS, len(experts)) if kernels.trials else 1)]
    key = routing, *map(_signature, samples)
    backend = kernels.choose(key, "mixture of experts", lambda backend: _trial(kernels, backend, routing, samples))
    samples.clear()
    return _make(kernels, backend, routing, experts)


def shared_adder(kernels: Kernels) -> AddShared:
    return reference.add_shared


@dataclass(frozen=True)
class Offloaded:
    """Experts on the CPU, for activations that are elsewhere."""

    experts: Experts

    def __call__(self, x: Tensor, scores: Tensor) -> Tensor:
        both, out, hidden = torch.cat([x, scores], dim=1), torch.empty_like(x), x.shape[1]

        def work() -> None:
            fetched = both.cpu().float()
            out.copy_(saturate(self.experts(fetched[:, :hidden], fetched[:, hidden:]), out.dtype))

        on_host(work)
        return out


def _make(kernels: Kernels, backend: Backend, routing: Routing, experts: Sequence[Expert]) -> Experts:
    if backend.name == "reference" or kernels.native:
        return reference.ReferenceExperts(routing, experts, kernels.dtype)
    from kodkod.kernels.launch import Target
    from kodkod.kernels.triton_experts import triton_experts

    return triton_experts(routing, experts, Target.of(kernels.device, kernels.tuning), tuned=backend.name == "tuned")


def _signature(expert: Expert) -> Hashable:
    return tuple((m.shape, m.dtype) if isinstance(m, Tensor) else m.signature for m in expert)


def _trial(kernels: Kernels, backend: Backend, routing: Routing, samples: Sequence[Expert]) -> None:
    experts = [samples[index % len(samples)] for index in range(len(routing.held))]
    gate, counts = samples[0].gate, selfcheck.row_counts(backend.direct_rows)
    generator, hidden = (
        torch.Generator().manual_seed(0),
        gate.shape[1] if isinstance(gate, Tensor) else gate.in_features,
    )
    x, scores = (torch.randn(max(counts), width, generator=generator) for width in (hidden, routing.total))
    scores[::2, routing.held.start] += 4  # one expert is crowded, and the first row is sure to use one that is here
    x, scores = x.to(kernels.device, kernels.dtype), scores.to(kernels.device, kernels.dtype)
    expected = reference.ReferenceExperts(routing, experts, kernels.dtype)(x, scores)
    candidate = _make(kernels, backend, routing, experts)
    for rows in counts:
        selfcheck.check_junction([candidate(x[:rows], scores[:rows])], [expected[:rows]])

"""Which tier runs a layer's experts."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kodkod.kernels.checks import dense
from kodkod.kernels.cpu.jit.isa import best_isa, isa_named
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.backend import Backend
from kodkod.kernels.ops.expert_costs import trial_rows
from kodkod.kernels.ops.experts import Expert, Experts, Routing
from kodkod.kernels.reference import experts as reference

AddShared = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""As `reference.experts.add_shared`."""

_SPARE_EXPERTS = 4  # that a trial uses beside those that one row does


def make_experts(kernels: Kernels, routing: Routing, experts: Sequence[Expert]) -> Experts:
    """`experts` may read each one when it is asked for. Every layer has a trial of its own, which it outlives."""
    passed: list[Experts] = []

    def trial(backend: Backend) -> None:
        candidate = _make(kernels, backend, routing, experts)
        _check(kernels, candidate, routing, experts)
        passed.append(candidate)

    backend = kernels.choose(object(), "mixture of experts", trial)
    return passed.pop() if passed else _make(kernels, backend, routing, experts)


def shared_adder(kernels: Kernels) -> AddShared:
    if not kernels.native:
        return reference.add_shared
    from kodkod.kernels.cpu.experts import SharedAdder

    return SharedAdder(best_isa())


def _make(kernels: Kernels, backend: Backend, routing: Routing, experts: Sequence[Expert]) -> Experts:
    if backend.name == "reference":
        return reference.ReferenceExperts(routing, experts, kernels.dtype)
    if kernels.native:
        from kodkod.kernels.cpu.experts import CpuExperts

        return CpuExperts(routing, experts, isa_named(backend.name))
    from kodkod.kernels.gpu.experts import triton_experts
    from kodkod.kernels.gpu.runtime.launch import Target

    return triton_experts(routing, experts, Target.of(kernels.device, kernels.tuning), tuned=backend.name == "tuned")


def _check(kernels: Kernels, candidate: Experts, routing: Routing, experts: Sequence[Expert]) -> None:
    """Of the experts that are here, the scores pick only a few, and the reference holds one of those at a time."""
    held, counts, gate = routing.held, trial_rows(routing), experts[0].gate
    few = sorted({round(at) for at in torch.linspace(held[0], held[-1], routing.active + _SPARE_EXPERTS).tolist()})
    hidden = gate.shape[1] if isinstance(gate, Tensor) else gate.in_features
    generator = torch.Generator().manual_seed(0)
    x, scores = (torch.randn(max(counts), width, generator=generator) for width in (hidden, routing.total))
    scores[:, held.start : held.stop] -= 32
    scores[:, few] += 34
    x, scores = x.to(kernels.device, kernels.dtype), scores.to(kernels.device, kernels.dtype)
    expected = torch.zeros_like(x, dtype=torch.float32)
    for index in few:
        alone = replace(routing, held=range(index, index + 1))
        expected += reference.ReferenceExperts(alone, [experts[index - held.start]], kernels.dtype)(x, scores)
    for rows in counts:
        dense.check_fused_op([candidate(x[:rows], scores[:rows])], [expected[:rows]])

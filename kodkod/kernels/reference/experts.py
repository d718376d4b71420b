"""A mixture of experts in PyTorch, and the definition of routing."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from kodkod.kernels.ops.experts import Expert, Routing
from kodkod.kernels.ops.projection import widen
from kodkod.kernels.reference.linear import reference_linear, saturate
from kodkod.kernels.reference.pointwise import swiglu


def route(routing: Routing, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's experts, best first, and their weights. Both are [rows, active]."""
    ranked, experts = widen(scores).sort(dim=1, descending=True, stable=True)
    counted = ranked[:, : routing.active] if routing.normalised else ranked
    return experts[:, : routing.active], counted.softmax(1)[:, : routing.active]


def add_shared(routed: Tensor, shared: Tensor, gate: Tensor | None) -> Tensor:
    """routed + sigmoid(gate) * shared, where `gate` is [rows, 1]."""
    if gate is None:
        return saturate(widen(routed) + shared, routed.dtype)
    return saturate(torch.addcmul(routed, widen(gate).sigmoid(), shared), routed.dtype)


class ReferenceExperts:
    def __init__(self, routing: Routing, experts: Sequence[Expert], dtype: torch.dtype) -> None:
        assert len(experts) == len(routing.held)
        self._routing = routing
        self._linears = [[reference_linear(matrix, dtype) for matrix in expert] for expert in experts]
        _LIVING[id(self)] = self

    def __call__(self, x: Tensor, scores: Tensor) -> Tensor:
        out: Tensor = torch.ops.kodkod.mix_experts(x, scores, id(self))
        return out

    def mix(self, x: Tensor, scores: Tensor) -> Tensor:
        chosen, weights = route(self._routing, scores)
        held, total = self._routing.held, weights.new_zeros(x.shape)
        for expert in sorted(set(chosen.flatten().tolist()).intersection(held)):
            gate, up, down = self._linears[expert - held.start]
            rows, places = (chosen == expert).nonzero(as_tuple=True)
            given = x[rows]
            total[rows] += down(swiglu(gate(given), up(given))) * weights[rows, places, None]
        return saturate(total, x.dtype)


def _mix(x: Tensor, scores: Tensor, layer: int) -> Tensor:
    return _LIVING[layer].mix(x, scores)


# As an operator, a layer is one opaque step that reads its routing from a tensor, just as a kernel launch is. That lets
# a recorded step be replayed with other experts. An operator takes no Python object, so it is given the layer's id.
_LIVING = weakref.WeakValueDictionary[int, ReferenceExperts]()
_LIBRARY = torch.library.Library("kodkod", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define("mix_experts(Tensor x, Tensor scores, int layer) -> Tensor")  # type: ignore[no-untyped-call]
_LIBRARY.impl("mix_experts", _mix, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]

"""A mixture of experts in PyTorch, and the definition of routing."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.ops.alike import ALIKE_ROWS
from kodkod.kernels.ops.experts import LEAST_SUM, Expert, Routing
from kodkod.kernels.ops.projection import Product, Ready, widen
from kodkod.kernels.ops.weights import Linear, Weights
from kodkod.kernels.reference.linear import dense_linear, reference_linear, saturate
from kodkod.kernels.reference.pointwise import swiglu


def route(routing: Routing, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's experts, best first, and their weights. Both are [rows, active]."""
    if routing.is_plain:
        ranked, experts = widen(scores).sort(dim=1, descending=True, stable=True)
        counted = ranked[:, : routing.active] if routing.normalised else ranked
        return experts[:, : routing.active], counted.softmax(1)[:, : routing.active]
    weights = widen(scores).sigmoid() if routing.sigmoid else widen(scores).softmax(1)
    (bias, scales), (groups, kept) = routing.table(scores.device), routing.groups
    merits = weights.detach().float() + bias
    if kept < groups:
        grouped = merits.unflatten(1, (groups, -1))
        worst = grouped.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True)[:, kept:]
        grouped.scatter_(1, worst[:, :, None].expand(-1, -1, grouped.shape[2]), -torch.inf)
    experts = merits.argsort(dim=1, descending=True, stable=True)[:, : routing.active]
    weights = weights.gather(1, experts)
    if routing.normalised:
        weights = weights / (weights.sum(1, keepdim=True) + LEAST_SUM)
    return experts, weights * scales[experts]


def add_shared(routed: Tensor, shared: Tensor, gate: Tensor | None) -> Tensor:
    """routed + sigmoid(gate) * shared, where `gate` is [rows, 1]."""
    total = routed + shared if gate is None else torch.addcmul(routed, widen(gate).sigmoid(), shared)
    return saturate(total, routed.dtype)


@dataclass(frozen=True, eq=False)
class Fp32Router:
    """A projection of FP16 inputs with float32 weights and results. Few rows are padded, as `padded` explains."""

    weight: Tensor  # one matrix above the other
    bias: Tensor | None
    widths: list[int]

    def start(self, x: Tensor) -> Product:
        wide = x.new_empty((max(len(x), ALIKE_ROWS), x.shape[1]), dtype=torch.float32)
        wide[: len(x)] = x
        return Ready(F.linear(wide, self.weight, self.bias)[: len(x)].split_with_sizes(self.widths, dim=1))


class ReferenceExperts:
    def __init__(self, routing: Routing, experts: Sequence[Expert], dtype: torch.dtype) -> None:
        assert len(experts) == len(routing.held)
        self._routing = routing
        self._experts = [([_linear(*pair, dtype) for pair in each.with_biases()], each.activation) for each in experts]
        _LIVING[id(self)] = self

    def __call__(self, x: Tensor, scores: Tensor) -> Tensor:
        out: Tensor = torch.ops.kodkod.mix_experts(x, scores, id(self))
        return out

    def mix(self, x: Tensor, scores: Tensor) -> Tensor:
        chosen, weights = route(self._routing, scores)
        held, total = self._routing.held, weights.new_zeros(x.shape)
        for expert in sorted(set(chosen.flatten().tolist()).intersection(held)):
            (*entry, down), activation = self._experts[expert - held.start]
            rows, places = (chosen == expert).nonzero(as_tuple=True)
            given = x[rows]
            total[rows] += down(swiglu([each(given) for each in entry], activation)) * weights[rows, places, None]
        return saturate(total, x.dtype)


def _linear(matrix: Weights | Tensor, bias: Tensor | None, dtype: torch.dtype) -> Linear:
    if isinstance(matrix, Tensor) and bias is not None:
        return dense_linear(matrix.to(dtype), bias.to(dtype))
    return reference_linear(matrix, dtype)


def _mix(x: Tensor, scores: Tensor, layer: int) -> Tensor:
    return _LIVING[layer].mix(x, scores)


# As an operator, a layer is one opaque step that reads its routing from a tensor, just as a kernel launch is. That lets
# a recorded step be replayed with other experts. An operator takes no Python object, so it is given the layer's id.
_LIVING = weakref.WeakValueDictionary[int, ReferenceExperts]()
_LIBRARY = torch.library.Library("kodkod", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define("mix_experts(Tensor x, Tensor scores, int layer) -> Tensor")  # type: ignore[no-untyped-call]
_LIBRARY.impl("mix_experts", _mix, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]

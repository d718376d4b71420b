"""Self-checks of a layer's experts: a model's own, and random ones of any shape."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from kodkod.kernels.checks.comparison import IF_FINITE, Disagreement, check_results
from kodkod.kernels.ops.activations import Activation, ClampedSwiglu
from kodkod.kernels.ops.backend import Backend
from kodkod.kernels.ops.expert_costs import variant_rows
from kodkod.kernels.ops.experts import Expert, Experts, Routing
from kodkod.kernels.ops.weights import GroupedWeights, Weights, moved
from kodkod.kernels.reference.experts import ReferenceExperts, route

MakeExpertMatrix = Callable[[int, int], Weights | Tensor]
"""Makes a matrix from in_features and out_features."""

_SPARE_EXPERTS = 4  # that a self-check uses beside those that one row does
_NUDGE = 1e-3


@dataclasses.dataclass(frozen=True)
class ExpertDesign:
    """How random experts are built, apart from their sizes and format."""

    activation: Activation = "silu"
    gated: bool = True
    biased: bool = False


SWIGLU, RELU2 = ExpertDesign(), ExpertDesign("relu2", gated=False)
CLAMPED = ExpertDesign(ClampedSwiglu(1.702, 1.0, 0.5), biased=True)


def sigmoid_routing(total: int, active: int, held: range, groups: tuple[int, int] = (1, 1)) -> Routing:
    """A routing with a choice bias, a scaling factor and scores in FP32."""
    bias = tuple(0.1 * math.sin(expert) for expert in range(total))
    return Routing(total, active, True, held, True, bias, (2.5,) * total, groups, fp32_scores=True)


def unquantized(in_features: int, out_features: int) -> Tensor:
    return (torch.randn(out_features, in_features) / math.sqrt(in_features)).half()


def random_experts(
    make: MakeExpertMatrix,
    count: int,
    hidden: int,
    inner: int,
    device: torch.device,
    *,
    one_order: bool = True,
    design: ExpertDesign = SWIGLU,
) -> list[Expert]:
    """Random experts. With `one_order`, all gates and ups have one permutation, as EXL2's converter leaves them."""
    orders: list[Tensor] = []

    def matrix(in_features: int, out_features: int, shares_order: bool) -> Weights | Tensor:
        made = make(in_features, out_features)
        if isinstance(made, Tensor):
            return made.to(device)
        if shares_order and isinstance(made, GroupedWeights):
            orders.append(made.order)
            made = dataclasses.replace(made, order=orders[0])
        return moved(dataclasses.replace(made, bias=None), device)

    def expert() -> Expert:
        gate = matrix(hidden, inner, one_order) if design.gated else None
        up, down = matrix(hidden, inner, one_order), matrix(inner, hidden, False)
        widths = (inner, inner, hidden) if design.gated else (inner, hidden)
        biases = tuple((torch.randn(width) / 4).half().to(device) for width in widths if design.biased)
        return Expert(gate, up, down, design.activation, biases)

    return [expert() for _ in range(count)]


def checked_experts(backend: Backend, routing: Routing, experts: Sequence[Expert], device: torch.device) -> Experts:
    """Builds a model's layer and checks it. To save time, the scores favour a few of the experts that are here."""
    layer, held, counts, up = backend.experts(routing, experts), routing.held, variant_rows(routing), experts[0].up
    few = sorted({round(at) for at in torch.linspace(held[0], held[-1], routing.active + _SPARE_EXPERTS).tolist()})
    hidden = up.shape[1] if isinstance(up, Tensor) else up.in_features
    generator = torch.Generator().manual_seed(0)
    x, scores = (torch.randn(max(counts), width, generator=generator) for width in (hidden, routing.total))
    scores[:, held.start : held.stop] -= 32
    scores[:, few] += 34
    x, scores = x.to(device, backend.dtype), decisive(routing, scores.to(backend.dtype)).to(device)
    _check_rows(layer, x, scores, expected_mix(routing, experts, x, scores), counts)
    return layer


def decisive(routing: Routing, scores: Tensor) -> Tensor:
    """Replaces the rows in which the last bit of a sigmoid or softmax could change the choice. Both are on the CPU."""
    if routing.is_plain:
        return scores
    nudge = _NUDGE * torch.randn(scores.shape, generator=torch.Generator().manual_seed(1))
    above, below = (route(routing, scores + each)[0].sort().values for each in (nudge, -nudge))
    firm = (above == below).all(1)
    return torch.where(firm[:, None], scores, scores[int(firm.int().argmax())])


def expected_mix(routing: Routing, experts: Sequence[Expert], x: Tensor, scores: Tensor) -> Tensor:
    """The reference's result in float32. It holds one of the chosen experts at a time, on the device of x."""
    expected, held = torch.zeros_like(x, dtype=torch.float32), routing.held
    for index in sorted(set(route(routing, scores)[0].flatten().tolist()).intersection(held)):
        alone = dataclasses.replace(routing, held=range(index, index + 1))
        expected += ReferenceExperts(alone, [experts[index - held.start].to(x.device)], x.dtype)(x, scores)
    return expected


def check_experts(
    backend: Backend, routing: Routing, experts: Sequence[Expert], x: Tensor, counts: Sequence[int], repeats: int = 0
) -> None:
    """Checks all the experts with random scores, on each of `counts` first rows of x."""
    scores = torch.randn(len(x), routing.total, generator=torch.Generator().manual_seed(0))
    scores = decisive(routing, scores.to(x.dtype)).to(x.device)
    expected = ReferenceExperts(routing, experts, x.dtype)(x, scores)
    if not expected.isfinite().all():
        raise Disagreement("the reference's own result is not finite")
    _check_rows(backend.experts(routing, experts), x, scores, expected, counts, repeats)


def _check_rows(
    layer: Experts, x: Tensor, scores: Tensor, expected: Tensor, counts: Sequence[int], repeats: int = 0
) -> None:
    def run(rows: int) -> list[Tensor]:
        return [layer(x[:rows], scores[:rows])]

    for rows in counts:
        check_results(partial(run, rows), [expected[:rows]], IF_FINITE, repeats=repeats, inputs=f"{rows} rows")

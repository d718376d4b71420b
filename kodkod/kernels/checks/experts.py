"""Random experts of any shape, and holding a Triton tier to the reference on them."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kodkod.kernels.checks.dense import Disagreement, check_fused_op
from kodkod.kernels.ops.experts import Expert, Experts, Routing
from kodkod.kernels.ops.weights import GroupedWeights, Weights, moved
from kodkod.kernels.reference.experts import ReferenceExperts

MakeExpertMatrix = Callable[[int, int], Weights | Tensor]
"""From in_features and out_features."""


def unquantized(in_features: int, out_features: int) -> Tensor:
    return (torch.randn(out_features, in_features) / math.sqrt(in_features)).half()


def random_experts(
    make: MakeExpertMatrix, count: int, hidden: int, inner: int, device: torch.device, *, one_order: bool = True
) -> list[Expert]:
    """With `one_order`, all gates and ups have the same permutation, as EXL2's converter leaves them."""
    orders: list[Tensor] = []

    def matrix(in_features: int, out_features: int, shares_order: bool) -> Weights | Tensor:
        made = make(in_features, out_features)
        if isinstance(made, Tensor):
            return made.to(device)
        if shares_order and isinstance(made, GroupedWeights):
            orders.append(made.order)
            made = dataclasses.replace(made, order=orders[0])
        return moved(dataclasses.replace(made, bias=None), device)

    shapes = (hidden, inner, one_order), (hidden, inner, one_order), (inner, hidden, False)
    return [Expert(*(matrix(*shape) for shape in shapes)) for _ in range(count)]


def check_experts(
    candidate: Experts, routing: Routing, experts: Sequence[Expert], x: Tensor, counts: Sequence[int], repeats: int = 0
) -> None:
    """On the first rows of x. Each repeat must give the same bits, which a race or an unreset counter would not."""
    scores = torch.randn(len(x), routing.total, generator=torch.Generator().manual_seed(0)).to(x)
    expected = ReferenceExperts(routing, experts, x.dtype)(x, scores)
    if not expected.isfinite().all():
        raise Disagreement("the reference's own result is not finite")
    for rows in counts:
        got = candidate(x[:rows], scores[:rows])
        check_fused_op([got], [expected[:rows]])
        if not all(torch.equal(candidate(x[:rows], scores[:rows]), got) for _ in range(repeats)):
            raise Disagreement(f"the same {rows} rows gave different results in two runs")

"""A layer's experts that live on the CPU, computed on a GPU. Importing this imports Triton.

The host reads the router's choices, and sends only the experts that have rows. They travel in *groups*, busiest first,
so that those of a group have about as many rows and one batched product serves them all. Each pick's result has a place
of its own, and a row's are added in a fixed order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.cpu.matmul.layouts import Layout
from kodkod.kernels.offload.costs import group_experts, group_rows
from kodkod.kernels.offload.product import multiply, parcel_bytes
from kodkod.kernels.offload.staging import Staging
from kodkod.kernels.ops.activations import Activation
from kodkod.kernels.ops.experts import Experts, Routing
from kodkod.kernels.reference.experts import route
from kodkod.kernels.reference.linear import saturate
from kodkod.kernels.reference.pointwise import activated

_LARGEST = torch.finfo(torch.float16).max

ExpertLayouts = Callable[[int], Sequence[Layout]]
"""An expert's matrices."""


class _Group(NamedTuple):
    experts: list[int]
    picks: Tensor  # int64 [experts, the most picks of any]. Padding names one pick past the step's last


class ExpertVisit:
    """Takes activations of any float dtype on any device, and returns the same."""

    def __init__(
        self, routing: Routing, layouts: ExpertLayouts, staging: Staging, activation: Activation = "silu"
    ) -> None:
        assert routing.held == range(routing.total)
        self._routing, self._layouts, self._staging, self._activation = routing, layouts, staging, activation
        largest = max(parcel_bytes(matrix) for expert in routing.held for matrix in layouts(expert))
        self._most = min(group_experts(*layouts(0)[0].features), max(staging.slot_bytes // largest, 1))

    def __call__(self, x: Tensor, scores: Tensor) -> Tensor:
        device, (rows, hidden), active = self._staging.device, x.shape, self._routing.active
        inputs = (x if x.dtype == torch.float16 else saturate(x, torch.float16)).to(device)
        chosen, weights = route(self._routing, scores.to(device))
        chosen = chosen.flatten().cpu()
        groups = self._groups(chosen, rows)
        lists = torch.cat([group.picks.flatten() for group in groups]).to(device)
        results = inputs.new_empty(rows * active + 1, hidden)
        for group, picks in zip(groups, lists.split_with_sizes([each.picks.numel() for each in groups]), strict=True):
            results.index_copy_(0, picks, self._run(group.experts, inputs, (picks // active).clamp_(max=rows - 1)))
        total = weights.new_zeros(rows, hidden)
        for slot, result in enumerate(results[:-1].view(rows, active, hidden).unbind(1)):
            total.addcmul_(result, weights[:, slot, None])
        return saturate(total, x.dtype).to(x.device)

    def _groups(self, chosen: Tensor, rows: int) -> list[_Group]:
        counts, by_expert = chosen.bincount(), F.pad(chosen.argsort(stable=True), (0, 1), value=len(chosen))
        starts, waiting = counts.cumsum(0) - counts, counts.argsort(descending=True, stable=True)
        waiting, groups = waiting[: int(counts.count_nonzero())], []
        while len(waiting):
            longest = int(counts[waiting[0]])
            size = max(min(self._most, group_rows(rows) // longest), 1)
            experts, waiting, place = waiting[:size, None], waiting[size:], torch.arange(longest)
            picks = by_expert[torch.where(place < counts[experts], starts[experts] + place, len(chosen))]
            groups.append(_Group(experts.flatten().tolist(), picks))
        return groups

    def _run(self, experts: list[int], x: Tensor, rows: Tensor) -> Tensor:
        """The results of a group's picks, whose `rows` of x are listed expert by expert."""
        *entries, downs = zip(*map(self._layouts, experts), strict=True)
        x = x.index_select(0, rows).view(len(experts), -1, x.shape[1])
        x = activated([multiply(self._staging, x, each) for each in entries], self._activation)
        return multiply(self._staging, x.clamp_(-_LARGEST, _LARGEST).contiguous(), downs).flatten(0, 1)


@dataclass(frozen=True, eq=False)
class VisitingExperts:
    """Experts that visit the GPU in a step of `least_rows` or more. A step that is captured as a graph never does."""

    at_home: Experts
    visit: Experts
    least_rows: int

    def __call__(self, x: Tensor, scores: Tensor) -> Tensor:
        stays = len(x) < self.least_rows or (x.is_cuda and torch.cuda.is_current_stream_capturing())
        return (self.at_home if stays else self.visit)(x, scores)

"""Runs a sampler on some rows of a batch. The other rows are not touched, and cost nothing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from kodkod.engine.devices.copies import upload


@dataclass(frozen=True)
class Stage:
    function: Callable[..., Tensor]
    index: Tensor | None  # the rows that take part, unless they are the whole batch
    columns: tuple[Tensor, ...]  # the function's parameters, each float32 [rows, 1]

    def __call__(self, scores: Tensor, *extra: Tensor) -> Tensor:
        """The batch's new scores. The old ones may be overwritten."""
        if self.index is None:
            return self.function(scores, *self.columns, *extra)
        part = self.function(scores.index_select(0, self.index), *self.columns, *extra)
        return scores.index_copy_(0, self.index, part)


def stage(
    function: Callable[..., Tensor], parameters: Mapping[int, tuple[float, ...]], batch: int, device: torch.device
) -> Stage | None:
    """`parameters` has those of each row that takes part, in rising order of rows. None if no row does."""
    if not parameters:
        return None
    index = None if len(parameters) == batch else upload(list(parameters), torch.int64, device)
    table = upload(list(zip(*parameters.values(), strict=True)), torch.float32, device)
    return Stage(function, index, table.unsqueeze(2).unbind())

"""A `Transform` describes a sampler. A `Stage` is that sampler with one batch's parameters on the device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from kodkod.engine.devices.copies import upload
from kodkod.protocol.types import Sampling

LARGEST_PARAMETER = 1e9
"""Parameters are clamped to this magnitude, which keeps float32 scores finite."""

NEUTRAL = Sampling()


def clamp(value: float, low: float = -LARGEST_PARAMETER, high: float = LARGEST_PARAMETER) -> float:
    return min(max(value, low), high)


@dataclass(frozen=True)
class Stage:
    """Runs a sampler on some rows of a batch. The other rows are not touched, and cost nothing."""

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


@dataclass(frozen=True)
class Transform:
    """A sampler as a row of the table. A field's neutral value is its default in `Sampling`."""

    function: Callable[..., Tensor]  # takes the scores, and then a column for each parameter
    fields: Mapping[str, float]  # those of `Sampling` that it reads, each with a value for the warm-up
    parameters: Callable[..., tuple[float, ...]] = lambda *values: tuple(map(clamp, values))  # from the fields
    when: Callable[[Sampling], bool] | None = None  # by default, when the first field is not neutral
    whole_batch: bool = False  # the other rows run too, with neutral parameters, which is cheaper than selecting

    def applies(self, row: Sampling) -> bool:
        first = next(iter(self.fields))
        return self.when(row) if self.when else getattr(row, first) != getattr(NEUTRAL, first)

    def parameters_of(self, row: Sampling) -> tuple[float, ...]:
        return self.parameters(*(getattr(row, name) for name in self.fields))

    def stage(self, rows: list[Sampling], known: int, device: torch.device) -> Stage | None:
        """The stage for a batch with these rows and `known` tokens, or None if no row needs it."""
        chosen = {at: self.parameters_of(row) for at, row in enumerate(rows) if self.applies(row)}
        if chosen and self.whole_batch:
            chosen = dict.fromkeys(range(len(rows)), self.parameters_of(NEUTRAL)) | chosen
        return stage(self.function, chosen, len(rows), device)

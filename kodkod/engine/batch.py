"""One step's input to a model, on one device."""

from dataclasses import dataclass

from torch import Tensor

from kodkod.kernels.paged import PagedStep


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # int32 [T]
    paged: PagedStep
    logit_rows: Tensor  # int32 [R]: the tokens that need logits; may be empty
    windowed: PagedStep | None = None  # for window layers, if they have pages of their own

"""The part of a matrix that one rank holds, and the indices that read it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kodkod.checkpoint.reader import Index


@dataclass(frozen=True, eq=False)
class Scattered:
    """Features picked by a permutation. Planning needs only their count, so `find` is called only to load."""

    count: int
    find: Callable[[], Tensor]  # int64 [count]

    def __len__(self) -> int:
        return self.count


Features = range | Scattered


@dataclass(frozen=True)
class Cut:
    """A rank's shard of a matrix: features of the whole, in the order in which the shard has them."""

    inputs: Features
    outputs: Features
    biased: bool = True  # where the ranks' results are added up, only one of them adds the bias


def index_of(features: Features) -> Index:
    return slice(features.start, features.stop) if isinstance(features, range) else features.find()


def listed(features: Features) -> Tensor:
    return torch.arange(features.start, features.stop) if isinstance(features, range) else features.find()


def padded_index(features: Features, unit: int) -> Index:
    """The features' index, padded to whole units by repeating the last. A slice starts on a multiple of 8."""
    if isinstance(features, range) and features.start % 8 == 0 and len(features) % unit == 0:
        return index_of(features)
    index = listed(features)
    return torch.cat([index, index[-1:].expand(-len(index) % unit)])

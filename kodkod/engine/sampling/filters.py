"""The samplers that run on a whole batch. Scores are float32 [rows, vocabulary], and a parameter is a column [rows, 1].

A neutral parameter leaves its row exactly as it was, so a row never depends on what it is batched with.

`counts`, int32 like the scores, is twice a token's count in the completion, plus one if the prompt has it.
"""

import math

import numpy as np
import torch
from torch import Tensor

COLDEST = 1e-5
"""A temperature below this means greedy."""


def penalize_repetition(scores: Tensor, penalty: Tensor, counts: Tensor) -> Tensor:
    return torch.where(counts > 0, torch.where(scores < 0, scores * penalty, scores / penalty), scores)


def penalize_frequency(scores: Tensor, penalty: Tensor, counts: Tensor) -> Tensor:
    return scores - (counts >> 1) * penalty


def penalize_presence(scores: Tensor, penalty: Tensor, counts: Tensor) -> Tensor:
    return torch.addcmul(scores, counts > 1, penalty, value=-1)


def subtract_max(scores: Tensor) -> Tensor:
    """A copy in which each row's best score is 0, so that a small temperature cannot overflow it."""
    return scores - scores.amax(dim=1, keepdim=True)


def drop_below(scores: Tensor, floor: Tensor) -> Tensor:
    """Rule out the scores below `floor`, in place. Tokens that tie with it are kept."""
    return scores.masked_fill_(scores < floor, -math.inf)


def top_p_floor(scores: Tensor, ordered: Tensor, top_p: Tensor) -> Tensor:
    """The lowest of the fewest scores whose probabilities reach `top_p`. `ordered` comes from `best`, and holds it.

    The sums are of integers, since the order in which torch adds depends on the number of rows.
    """
    wanted = _masses(scores).sum(dim=1, keepdim=True).double().mul_(top_p).long()
    return ordered.gather(1, torch.searchsorted(_masses(ordered[:, :-1]).cumsum_(dim=1), wanted))


def _masses(scores: Tensor) -> Tensor:
    """The odds against the best score, which must be 0, in fixed point: int64."""
    return scores.exp().mul_(2.0**40).long()


def best(scores: Tensor, count: int) -> Tensor:
    """Each row's `count` highest scores, in falling order."""
    if count < scores.shape[1]:
        return scores.topk(count, dim=1).values
    if scores.is_cpu:
        # torch sorts the indices too, which on a CPU takes as long as several layers of a small model.
        return torch.from_numpy(np.sort(scores.numpy())).flip(1)
    return scores.sort(dim=1, descending=True).values


def rising_order(values: Tensor) -> Tensor:
    """The indices, int64, that sort each row."""
    if values.is_cpu:
        return torch.from_numpy(np.argsort(values.numpy()))  # several times as fast as torch's
    return values.argsort(dim=1, stable=True)

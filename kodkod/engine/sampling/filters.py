"""The samplers' mathematics. Scores are float32 [rows, vocabulary], and each parameter is a column [rows, 1].

A neutral parameter leaves its row exactly as it was, so a row never depends on what it is batched with.
"""

import math

import numpy as np
import torch
from torch import Tensor


def penalize(scores: Tensor, counts: Tensor, repetition: Tensor, presence: Tensor, frequency: Tensor) -> Tensor:
    """`counts`, int32 like `scores`, is twice a token's count in the completion, plus one if the prompt has it."""
    scores = torch.where(counts > 0, torch.where(scores < 0, scores * repetition, scores / repetition), scores)
    generated = counts >> 1
    return scores - generated * frequency - (generated > 0) * presence


def temper(scores: Tensor, temperature: Tensor) -> Tensor:
    """Each row's best score becomes 0 first, so that a small temperature cannot overflow it."""
    return (scores - scores.amax(dim=1, keepdim=True)) / temperature


def keep_top(scores: Tensor, top_k: Tensor, top_p: Tensor, depth: int) -> Tensor:
    """Keep the `top_k` (int64; 0 keeps all) best tokens, then the fewest of those whose probabilities reach `top_p`.

    No row that is cut may need more than `depth` tokens. Tokens that tie with the last one kept are kept too.
    """
    ordered = _best(scores, depth)
    kth = ordered.gather(1, (top_k - 1).clamp(min=0))
    scores = scores.masked_fill((scores < kth) & (top_k > 0), -math.inf)
    reached = (ordered - scores.logsumexp(dim=1, keepdim=True)).exp().cumsum(dim=1)
    last = ordered.gather(1, (reached < top_p).sum(dim=1, keepdim=True).clamp(max=depth - 1))
    return scores.masked_fill((scores < last) & (top_p < 1), -math.inf)


def _best(scores: Tensor, count: int) -> Tensor:
    """Each row's `count` highest scores, in falling order."""
    if count < scores.shape[1]:
        return scores.topk(count, dim=1).values
    if scores.is_cpu:
        # torch sorts the indices too, which on a CPU takes as long as several layers of a small model.
        return torch.from_numpy(np.sort(scores.numpy())).flip(1)
    return scores.sort(dim=1, descending=True).values


def keep_min_p(scores: Tensor, min_p: Tensor) -> Tensor:
    """Keep the tokens that are at least `min_p` times as likely as the best."""
    return scores.masked_fill(scores < scores.amax(dim=1, keepdim=True) + min_p.log(), -math.inf)

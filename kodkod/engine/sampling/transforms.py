"""The samplers that run only on the rows that ask for them. Each may overwrite its scores, and returns the new ones.

Scores are float32 [rows, vocabulary], and each parameter is a column [rows, 1]. Minus infinity marks a token that is
ruled out: it stays so, and counts in no statistic. Every function leaves at least one token in each row.
"""

import math

import torch
from torch import Tensor

from kodkod.engine.sampling.filters import COLDEST, best, drop_below, rising_order, subtract_max

_OUTLIER = -100.0
"""Below the best score. Only bias and penalties put a token there, and one such token could decide the deviation."""

_NEGLIGIBLE = 1e-8
"""XTC and adaptive-P promote unlikely tokens, but none below this probability, so that a strong bias still holds."""

_ADAPTIVE_WIDTH = 0.3
_ADAPTIVE_SHARPNESS = 10.0


def top_n_sigma(scores: Tensor, sigmas: Tensor) -> Tensor:
    """Keep the scores within so many standard deviations of the best. The best score must be 0."""
    counted = scores.masked_fill(scores < _OUTLIER, math.nan)
    variance = counted.sub_(counted.nanmean(dim=1, keepdim=True)).square_().nanmean(dim=1, keepdim=True)
    return drop_below(scores, variance.sqrt_().mul_(sigmas).neg_())


def smooth(scores: Tensor, square: Tensor, cube: Tensor) -> Tensor:
    """Bend the scores by a polynomial with these coefficients. The best score must be 0, and is 0 afterwards."""
    gaps = scores.clamp(min=-1e6)  # whose cube is finite
    smoothed = torch.addcmul(square, gaps, cube).mul_(gaps).mul_(gaps)
    return subtract_max(smoothed.masked_fill_(scores == -math.inf, -math.inf))


def dynamic_temperature(scores: Tensor, low: Tensor, span: Tensor, exponent: Tensor) -> Tensor:
    """Apply a temperature that rises from `low` by up to `span` with the row's entropy. The best score must be 0."""
    most = _candidates(scores).clamp_(min=2).float().log_()
    share = _entropy(scores.log_softmax(dim=1)).div_(most).clamp_(0, 1)
    return scores.div_(torch.addcmul(low, span, share.pow_(exponent)).clamp_(min=COLDEST))


def top_a(scores: Tensor, factor: Tensor) -> Tensor:
    """Drop the tokens below `factor` times the square of the best probability. The best score must be 0."""
    return drop_below(scores, (factor / scores.exp().sum(dim=1, keepdim=True)).log_().clamp_(max=0))


def tail_free(scores: Tensor, mass: Tensor) -> Tensor:
    if scores.shape[1] < 3:
        return scores
    count, ordered = _candidates(scores), best(scores, scores.shape[1])
    bends = ordered.softmax(dim=1).diff(n=2, dim=1).abs_()
    reached = bends.masked_fill_(ordered[:, 2:] == -math.inf, 0).cumsum_(dim=1)
    last = torch.searchsorted(reached, reached[:, -1:] * mass, right=True)
    last = torch.where(count < 3, count - 1, torch.minimum(last, count - 2))
    return drop_below(scores, ordered.gather(1, last.clamp_(min=0)))  # a row of NaN has no candidates


def typical(scores: Tensor, mass: Tensor) -> Tensor:
    """Keep the `mass` whose surprise is nearest the entropy. The best token may go. The best score stays 0."""
    logprobs = scores.sub_(scores.logsumexp(dim=1, keepdim=True))
    distances = (logprobs + _entropy(logprobs)).abs_()
    order = rising_order(distances)
    reached = logprobs.gather(1, order[:, :-1]).exp_().cumsum_(dim=1)
    furthest = distances.gather(1, order.gather(1, torch.searchsorted(reached, mass)))
    return subtract_max(logprobs.masked_fill_(distances > furthest, -math.inf))


def exclude_top_choices(scores: Tensor, threshold: Tensor, spared: Tensor) -> Tensor:
    """XTC's cut. The `spared` tokens, bool [vocabulary], are neither removed nor counted among the choices."""
    passed_over = (scores.softmax(dim=1) < threshold.clamp(min=_NEGLIGIBLE)).logical_or_(spared)
    least = scores.masked_fill(passed_over, math.inf).amin(dim=1, keepdim=True)
    return subtract_max(scores.masked_fill_((scores > least).masked_fill_(passed_over, False), -math.inf))


def limit_surprise(scores: Tensor, bits: Tensor) -> Tensor:
    """Mirostat's cut. The best score must be 0."""
    floor = scores.logsumexp(dim=1, keepdim=True).sub_(bits, alpha=math.log(2))
    return drop_below(scores, floor.clamp_(max=0))


def favour_probability(scores: Tensor, target: Tensor) -> Tensor:
    """Adaptive-P's curve, which peaks at the tokens whose probability is `target`."""
    probabilities = scores.softmax(dim=1)
    negligible = probabilities < _NEGLIGIBLE
    distances = probabilities.sub_(target).abs_().div_(_ADAPTIVE_WIDTH)
    return distances.square().div_(distances.add_(1)).mul_(-_ADAPTIVE_SHARPNESS).masked_fill_(negligible, -math.inf)


def skew(scores: Tensor, power: Tensor) -> Tensor:
    """Raises the cumulative distribution, from the likeliest token down, to `power`."""
    order = rising_order(scores.neg_())
    probabilities = scores.gather(1, order).neg_().softmax(dim=1)
    reached = probabilities.cumsum(dim=1)
    # log(c^n - (c - p)^n), in a form that keeps a small p.
    shares = probabilities.div_(reached).clamp_(max=1).neg_().log1p_().mul_(power).expm1_().neg_().log_()
    return scores.scatter_(1, order, shares.addcmul_(reached.log_(), power))


def _candidates(scores: Tensor) -> Tensor:
    return (scores > -math.inf).sum(dim=1, keepdim=True)


def _entropy(logprobs: Tensor) -> Tensor:
    return logprobs.exp().mul_(logprobs).nansum(dim=1, keepdim=True).neg_()  # 0 * -inf is NaN

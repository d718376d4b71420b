"""Choosing a `KeyCalibration` from a sample of a layer's queries and keys.

The rotation spreads a key's rounding error evenly over its dimensions, in proportion to the key's size. With K and Q
the mean squares of a rotary pair in centred keys and in queries, and s its scale, a score's error therefore has the
variance sum(K / s^2) * sum(Q * s^2). That is least at s = (K / Q)^(1/4), where the error is sum(sqrt(K * Q)).
"""

import torch
from torch import Tensor

from kodkod.kernels.ops.attention import FEW_TERMS, AttentionSpec, KeyCalibration

_SCALE_RANGE = 16.0  # either way, so that scaled queries and keys stay well inside FP16
_FLOOR = 0.01  # of a head's median mean square: a pair that the sample leaves idle may wake up on other text
_ROUNDING = 1.4  # the error of b-bit codes for 32 normal values, in 2^-b of their deviation
_WORTH_ALL_TERMS = 1.5  # how many times larger a head's error must be without them


def query_squares(spec: AttentionSpec, q: Tensor) -> Tensor:
    """[kv_heads, head_dim], added up over the tokens of q [T, heads, head_dim] and over each KV head's queries."""
    return torch.unflatten(q[1:], 1, (spec.kv_heads, -1)).square().sum((0, 2))


def fit_keys(spec: AttentionSpec, k: Tensor, squares: Tensor) -> KeyCalibration:
    """k [T, kv_heads, head_dim] are a sequence's first keys, not yet turned, and `squares` are its `query_squares`.
    A head's centres and scales depend on no other head. The result is on the CPU."""
    k, squares, cpu = k.cpu().double(), squares.cpu().double(), torch.device("cpu")
    if not (k.isfinite().all() and squares.isfinite().all()):  # its requests will say that the model is damaged
        return KeyCalibration.neutral(spec, cpu)
    mean = k[1:].mean(0)
    queries, centred = _floored(_by_pair(squares)), _floored(_by_pair((k[1:] - mean).square().mean(0)))
    whole = centred + _by_pair(mean.square())

    uncentred, least = (whole * queries).sqrt(), (centred * queries).sqrt()
    pairs = (least - uncentred).argsort(dim=1, stable=True)[:, : FEW_TERMS - 1]
    chosen = torch.zeros_like(least, dtype=torch.bool).scatter_(1, pairs, True)
    needs_all = (torch.where(chosen, least, uncentred).sum(1) > _WORTH_ALL_TERMS * least.sum(1)) & spec.key_bias
    chosen[needs_all] = True
    first = k[0].float()
    if spec.softcap is not None:  # centres come back less a constant, which a softmax ignores but a cap does not
        chosen, first = torch.zeros_like(chosen), torch.zeros_like(first)
    terms = KeyCalibration.neutral(spec, cpu, spec.term_counts[-1] if needs_all.any() else FEW_TERMS).terms
    if terms.shape[1] <= spec.head_dim // 2:
        terms[:, 1:] = 1 + pairs

    scale = (torch.where(chosen, centred, whole) / queries) ** 0.25
    scale = (scale / scale.median(1, keepdim=True).values).clamp(1 / _SCALE_RANGE, _SCALE_RANGE)
    return KeyCalibration((mean * chosen.repeat(1, 2)).float(), first, scale.float(), terms)


def score_error(spec: AttentionSpec, fit: KeyCalibration, q: Tensor, k: Tensor) -> float:
    """The deviation in nats that rounding the keys still gives this sample's scores, as a mean over the heads."""
    q, k, scale = q[1:].cpu().float(), k[1:].cpu().float(), fit.scale.repeat(1, 2)
    keys = ((k - fit.key_mean) / scale).square().sum(2).mean(0) / spec.stored_dim
    queries = (torch.unflatten(q, 1, (spec.kv_heads, -1)) * scale[:, None]).square().sum(3).mean(0)
    return float((keys[:, None] * queries).sqrt().mean()) * spec.scale * _ROUNDING / (1 << spec.key_bits)


def _by_pair(squares: Tensor) -> Tensor:
    return torch.unflatten(squares, 1, (2, -1)).sum(1)


def _floored(squares: Tensor) -> Tensor:
    return squares + _FLOOR * squares.median(1, keepdim=True).values + 1e-12

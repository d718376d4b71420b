"""The operations of `ops.streams` in PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.ops.projection import Product, Projection, RmsNorm, rms_norm, widen
from kodkod.kernels.ops.streams import LEAST_SCORE, Injected, MixedResidual, NgramWeights, StreamMixer
from kodkod.kernels.reference.linear import saturate
from kodkod.kernels.reference.pointwise import swiglu


def stream_norm(x: Tensor, weight: Tensor, eps: float, streams: int) -> Tensor:
    """The RMSNorm of each stream of x [..., streams * hidden], as [..., streams, hidden]."""
    return rms_norm(torch.unflatten(x, -1, (streams, -1)), weight.view(streams, -1), eps)


def gated_values(x: Tensor, keys: Tensor, value: Tensor, weights: NgramWeights) -> tuple[Tensor, Tensor]:
    """What n-grams add to the streams x at once, and the convolution's inputs. Both are shaped as x."""
    k, q = (stream_norm(each, weights.norms[at], weights.eps, weights.streams) for at, each in enumerate((keys, x)))
    scores = (k * q).sum(-1, keepdim=True) * k.shape[-1] ** -0.5
    gated = ((scores.abs().clamp(min=LEAST_SCORE).sqrt() * scores.sign()).sigmoid() * value[..., None, :]).flatten(-2)
    return gated, stream_norm(gated, weights.norms[2], weights.eps, weights.streams).flatten(-2)


def mix_streams(
    total: Tensor, delta: Injected | None, norm: RmsNorm, mixer: StreamMixer, then: Projection, dtype: torch.dtype
) -> tuple[MixedResidual, Product]:
    total = total if delta is None else total + delta.values()[0]
    normed = stream_norm(widen(total), norm.weight, norm.eps, mixer.streams)
    (gates,) = mixer.up.start(swiglu(mixer.down.start(saturate(normed.flatten(1), dtype)).values())).values()
    mixed, gains = (normed * widen(gates).sigmoid().view_as(normed)).sum(1), None
    if mixer.inject is not None:
        gains = (2 * F.linear(normed.flatten(1), widen(mixer.inject)).sigmoid()).float()
    return MixedResidual(total, gains=gains), then.start(saturate(mixed, dtype))


def add_ngrams(total: Tensor, product: Product, weights: NgramWeights, inputs: Tensor, taps: Tensor) -> Tensor:
    keys, value = map(widen, product.values())
    gated, normed = gated_values(widen(total), keys, value, weights)
    inputs[: len(total)] = saturate(normed, inputs.dtype)
    mixed = torch.zeros_like(gated)
    for rows, factors in zip(taps.T, weights.filters, strict=True):
        mixed.addcmul_(widen(inputs.index_select(0, rows)), factors)
    return (total + gated + F.silu(mixed)).float()

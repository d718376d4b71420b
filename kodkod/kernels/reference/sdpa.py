"""Attention for a span of new tokens over plain keys and values, through the library's fused kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kodkod.kernels.ops.attention import AttentionSpec
from kodkod.kernels.ops.costs import CAPPED_ROWS
from kodkod.system.units import MB

UNPACKED_BYTES = 256 * MB
"""The most of a context that Triton's prefill copies to FP16 for `attend_span`, unless one KV head takes more."""

# Not cuDNN's, which plans anew for every length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MASKED_ROWS = 256  # queries that share an explicit mask, which grows with rows x context
_SINK_DIMS = 8  # the kernels take heads in multiples of this


def first_visible(spec: AttentionSpec, count: int, length: int) -> int:
    """The earliest token that any of the last `count` of `length` tokens can see."""
    return 0 if spec.window is None else max(0, length - count - spec.window + 1)


def attend_span(spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None) -> Tensor:
    """q [count, heads, dim] are the last tokens of keys and values [length, kv_heads, dim]. Returns q's shape.
    sinks: [heads], or [count, heads]."""
    if sinks is not None and q.is_cuda and spec.softcap is None and spec.window is None:
        return _attend_beside_sinks(spec, q, keys, values, sinks)
    if sinks is not None:
        sinks = torch.unflatten(sinks.expand(q.shape[:2]).T, 0, (spec.kv_heads, -1))[..., None]
    # KV heads become the batch, and a stride of 0 repeats each for its queries. Unlike `enable_gqa`, this also suits
    # the memory-efficient kernel, which is the only fused one on Turing.
    q = torch.unflatten(q, 1, (spec.kv_heads, -1)).permute(1, 2, 0, 3)
    keys, values = (x.transpose(0, 1)[:, None].expand(-1, q.shape[1], -1, -1) for x in (keys, values))
    with sdpa_kernel(_BACKENDS):
        out = _attend(spec, q, keys, values) if sinks is None else _attend_masked(spec, q, keys, values, sinks)
    return out.permute(2, 0, 1, 3).flatten(1, 2)


def _attend_beside_sinks(spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, sinks: Tensor) -> Tensor:
    """Keeps sinks on the fused kernels, as one more token before the others, whose value is zero. Its key is 1 in two
    new dimensions, where a query holds its sink as the sum of two numbers, since one in FP16 would be too coarse."""
    dim, wanted = q.shape[2], (sinks.expand(q.shape[:2]) / spec.scale).clamp(-6e4, 6e4)
    q = F.pad(q, (0, _SINK_DIMS))
    q[..., dim] = wanted
    q[..., dim + 1] = wanted - q[..., dim]
    keys, values = (F.pad(x, (0, _SINK_DIMS, 0, 0, 1, 0)) for x in (keys, values))
    keys[0, :, dim : dim + 2].fill_(1)
    return attend_span(spec, q, keys, values)[..., :dim]


def _attend(spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    count, length = q.shape[2], keys.shape[2]
    if spec.softcap is not None:
        return _attend_masked(spec, q, keys, values)
    whole = spec.window is None or length <= spec.window
    if whole and count in (1, length):
        return F.scaled_dot_product_attention(q, keys, values, is_causal=count > 1, scale=spec.scale)
    if whole and q.is_cuda:
        return F.scaled_dot_product_attention(q, keys, values, causal_bias(count, length), scale=spec.scale)
    return _attend_masked(spec, q, keys, values)


def causal_bias(count: int, length: int) -> Tensor:
    """torch's `causal_lower_right`, but empty. That one hands its arguments to `Tensor.__new__` as a shape, and so
    allocates 8 * count * length bytes on the host that nothing reads."""
    from torch.nn.attention.bias import CausalBias, CausalVariant  # takes seconds to import, and gains nothing on a CPU

    bias = CausalBias.__new__(CausalBias)
    CausalBias.__init__(bias, CausalVariant.LOWER_RIGHT, count, length)
    return bias


def _attend_masked(spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None) -> Tensor:
    parts, fused = [], spec.softcap is None and sinks is None
    end, size = keys.shape[2] - q.shape[2], _MASKED_ROWS if fused else CAPPED_ROWS
    for index, rows in enumerate(torch.split(q, size, dim=2)):
        count = rows.shape[2]
        end += count
        start = first_visible(spec, count, end)
        age = torch.arange(end - count, end, device=q.device)[:, None] - torch.arange(start, end, device=q.device)
        visible = (age >= 0) & (age < (spec.window or end))
        seen = keys[:, :, start:end], values[:, :, start:end]
        if fused:
            parts.append(_attend_visible(rows, *seen, visible, spec.scale))
        else:
            own = None if sinks is None else sinks.narrow(2, index * size, count)
            parts.append(_attend_written_out(spec, rows, *seen, visible, own))
    return torch.cat(parts, dim=2)


def _attend_visible(q: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float) -> Tensor:
    """Masked attention, with the stride of 0 on the batch. On the heads, it makes the memory-efficient kernel give a
    query that is alone in its block the first query's mask (pytorch/pytorch#191937)."""
    q, keys, values = (x.transpose(0, 1) for x in (q, keys, values))
    return F.scaled_dot_product_attention(q, keys, values, visible, scale=scale).transpose(0, 1)


def _attend_written_out(
    spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, visible: Tensor, sinks: Tensor | None
) -> Tensor:
    """Attention with a soft cap or sinks. The library's fused kernels have neither, so the scores are written out."""
    wide, cap = torch.promote_types(q.dtype, torch.float32), spec.softcap
    scores = (q.flatten(1, 2).to(wide) * (spec.scale / (cap or 1))) @ keys[:, 0].mT.to(wide)
    if cap is not None:
        scores.tanh_().mul_(cap)
    scores = torch.unflatten(scores, 1, q.shape[1:3]).masked_fill_(~visible, -torch.inf)
    kept = None if sinks is None else (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
    weights = scores.softmax(-1) if kept is None else scores.softmax(-1).mul_(kept)
    return (weights.flatten(1, 2).to(q.dtype) @ values[:, 0]).view(q.shape)

"""Softmax attention in plain float32 torch, between its entry and its output matrix."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kodkod.engine.layers.rotary import rotary_tables
from kodkod.kernels.ops.attention import Rotary
from kodkod.models.specs import MatrixSpec, NormSpec, RopeSpec, SelfAttentionSpec
from kodkod.quantize.forward.past import Past
from kodkod.quantize.forward.weights import LinearActivations, PlainWeights


@dataclass(frozen=True)
class Positions:
    """Where the tokens of a forward pass lie in their rows."""

    length: int  # of the whole rows
    first: int = 0


def attend(
    weights: PlainWeights, spec: SelfAttentionSpec, x: Tensor, positions: Positions, past: Past | None
) -> tuple[LinearActivations, Tensor]:
    """Attends over normed x [rows, tokens, hidden]. Returns the QKV activations and the input of `spec.output`."""
    entry, q, kv = project_heads(weights, spec, x, positions)
    assert kv is not None
    return entry, mix_heads(weights, spec, entry, q, kv, past)


def project_heads(
    weights: PlainWeights, spec: SelfAttentionSpec, x: Tensor, positions: Positions
) -> tuple[LinearActivations, Tensor, tuple[Tensor, Tensor] | None]:
    """The activations, the queries, and the keys and values unless the layer borrows them. Heads are normed and
    turned, as [rows, tokens, heads, head_dim]."""
    entry = weights.multiply(x, *spec.matrices[:-1])
    tables = rotary_tables(spec.rope.within(positions.length), positions.length, x.device)

    def heads(y: Tensor, index: int) -> Tensor:
        if spec.norms:
            norm = spec.norms[index]
            y = weights.norm(y.reshape(*y.shape[:2], -1, norm.width), norm)
        return _rotate(y.reshape(*y.shape[:2], -1, spec.head_dim), spec.rope, tables, positions.first)

    q = heads(_by_head(entry, spec, spec.query)[:, :, :: 2 if spec.gated else 1], 0)
    if spec.borrows:
        return entry, q, None
    v = _by_head(entry, spec, spec.value or spec.key)
    if spec.value_eps is not None:
        v = weights.norm(v, NormSpec.unweighted(spec.head_dim, spec.value_eps))
    return entry, q, (heads(entry.outputs[spec.key], 1), v)


def mix_heads(
    weights: PlainWeights,
    spec: SelfAttentionSpec,
    entry: LinearActivations,
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    past: Past | None,
    bias: Tensor | None = None,
) -> Tensor:
    """The input of `spec.output`, from what `project_heads` returns. `bias` [rows, tokens, keys] joins the scores."""
    k, v = kv
    if past is not None:
        k, v = past.extend("keys", torch.stack([k, v]).permute(2, 0, 1, 3, 4)).permute(1, 2, 0, 3, 4)
    places = torch.arange(k.shape[1], device=q.device)
    own = places[-q.shape[1] :, None]
    if spec.rope.query_growth:
        rate, period = spec.rope.query_growth
        q = q * (1 + rate * torch.log1p(own[:, None] // period))
    # Written out, because the gradients of torch's fused attention differ from run to run on a GPU.
    scores = torch.einsum("rthgd,rshd->rhgts", torch.unflatten(q, 2, (spec.kv_heads, -1)) * spec.scale, k)
    if spec.softcap:
        scores = spec.softcap * torch.tanh(scores / spec.softcap)
    age = own - places
    scores = scores.masked_fill((age < 0) | (age >= (spec.window or len(places))), -torch.inf)
    if bias is not None:
        scores = scores + bias[:, None, None]
    shares = scores.softmax(-1)
    if spec.sinks is not None:
        sinks = weights.plain[spec.sinks].view(spec.kv_heads, -1, 1, 1)
        shares = shares * (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
    mixed = torch.einsum("rhgts,rshd->rthgd", shares, v).flatten(2)
    if spec.gated:
        return mixed * _by_head(entry, spec, spec.query)[:, :, 1::2].flatten(2).sigmoid()
    return mixed if spec.gate is None else mixed * entry.outputs[spec.gate].sigmoid()


def _by_head(entry: LinearActivations, spec: SelfAttentionSpec, matrix: MatrixSpec) -> Tensor:
    return torch.unflatten(entry.outputs[matrix], -1, (-1, spec.head_dim))


def _rotate(x: Tensor, rope: RopeSpec, tables: Rotary, start: int) -> Tensor:
    """Applies RoPE to x [rows, tokens, heads, head_dim], from position `start` on."""
    if not (pairs := len(rope.frequencies)):
        return x
    span = slice(start, start + x.shape[1])
    cos, sin = tables.cos[span, None, :pairs], tables.sin[span, None, :pairs]
    turning, still = x[..., : 2 * pairs], x[..., 2 * pairs :]
    # Interleaved pairs come out as two halves, which changes no product of a query and a key.
    first, second = (turning[..., 0::2], turning[..., 1::2]) if rope.interleaved else turning.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, still], -1)

"""Softmax attention in plain float32 torch, between its entry and its output matrix."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kodkod.engine.layers.rotary import rotary_tables
from kodkod.kernels.ops.attention import Rotary
from kodkod.models.specs import RopeSpec, SelfAttentionSpec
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
    entry = weights.multiply(x, spec.query, spec.key, spec.value)
    q, k, v = (torch.unflatten(each, -1, (-1, spec.head_dim)) for each in entry.outputs.values())
    gates = None
    if spec.gated:
        q, gates = q[:, :, 0::2], q[:, :, 1::2]
    if spec.norms:
        q, k = weights.norm(q, spec.norms[0]), weights.norm(k, spec.norms[1])
    tables = rotary_tables(spec.rope.within(positions.length), positions.length, x.device)
    q, k = (_rotate(each, spec.rope, tables, positions.first) for each in (q, k))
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
    mixed = torch.einsum("rhgts,rshd->rthgd", scores.softmax(-1), v).flatten(2)
    return entry, mixed if gates is None else mixed * gates.flatten(2).sigmoid()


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

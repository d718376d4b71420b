"""Latent attention in plain float32 torch, between its entry and its output matrix."""

import torch
from torch import Tensor

from kodkod.engine.layers.rotary import rotary_tables
from kodkod.kernels.reference.latent import turned
from kodkod.models.latent import LatentAttentionSpec
from kodkod.quantize.forward.attention import Positions
from kodkod.quantize.forward.past import Past
from kodkod.quantize.forward.weights import LinearActivations, PlainWeights


def attend_latents(
    weights: PlainWeights, spec: LatentAttentionSpec, x: Tensor, positions: Positions, past: Past | None
) -> tuple[*tuple[LinearActivations, ...], Tensor]:
    """Takes normed x [rows, tokens, hidden]. Returns its matrices' activations, and the input of `spec.output`."""
    products = [weights.multiply(x, spec.query, spec.down)]
    q, compressed = products[0].outputs.values()
    if spec.bottleneck is not None:
        norm, matrix = spec.bottleneck
        products.append(weights.multiply(weights.norm(q, norm), matrix))
        q = products[1].outputs[matrix]
    tables, rank = rotary_tables(spec.rope.within(positions.length), positions.length, x.device), spec.norm.width
    own = positions.first + torch.arange(x.shape[1], device=x.device)
    q = torch.unflatten(q, -1, (spec.heads, -1)) * spec.scale
    if tables.query_gains is not None:
        q = q * tables.query_gains[own, None, None]
    turning = q[..., spec.plain_dim :], compressed[:, :, None, rank:]
    rotary, keys = (turned(each, tables, own, spec.rope.interleaved) for each in turning)
    context = torch.cat([weights.norm(compressed[..., :rank], spec.norm), keys[:, :, 0]], -1)
    if past is not None:
        context = past.extend("latents", context.transpose(0, 1)).transpose(0, 1)
    # Absorbed, so that writing a token does not project every earlier one again.
    up = weights.plain[f"{spec.up.name}.weight"][: spec.up.out_features, :rank].view(spec.heads, -1, rank)
    absorbed = torch.einsum("rthd,hdc->rthc", q[..., : spec.plain_dim], up[:, : spec.plain_dim])
    scores = torch.einsum("rthc,rsc->rhts", torch.cat([absorbed, rotary], -1), context)
    places = torch.arange(context.shape[1], device=x.device)
    scores = scores.masked_fill(places[-q.shape[1] :, None] < places, -torch.inf)
    mixed = torch.einsum("rhts,rsc->rthc", scores.softmax(-1), context[..., :rank])
    return *products, torch.einsum("rthc,hdc->rthd", mixed, up[:, spec.plain_dim :]).flatten(2)

"""The gated delta rule in PyTorch, a token at a time.

The state is rounded to float32 after every token, so a result does not depend on where steps begin and end.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.ops.attention import PagedStep
from kodkod.kernels.ops.projection import rms_norm, widen
from kodkod.kernels.ops.recurrent import LENGTH_EPS, Recurrence, RecurrentShape, slots_of
from kodkod.kernels.reference.linear import saturate


def by_head(x: Tensor, shape: RecurrentShape) -> Tensor:
    """[rows, channels] -> [value_heads, rows, head_channels]."""
    keys = shape.key_heads * shape.key_dim
    q, k = (torch.unflatten(x[:, at : at + keys], 1, (-1, 1, shape.key_dim)) for at in (0, keys))
    shared = [each.expand(-1, -1, shape.group, -1).flatten(1, 2) for each in (q, k)]
    return torch.cat([*shared, torch.unflatten(x[:, 2 * keys :], 1, (-1, shape.value_dim))], 2).transpose(0, 1)


def _read(held: Tensor, slot: Tensor) -> Tensor:
    """Reads `slot`, int32 [1]. Selecting, and not multiplying by 0, keeps another's NaN out of the empty state."""
    return torch.where(slot > 0, held.index_select(0, (slot - 1).clamp(min=0))[0], 0)


def _write(held: Tensor, slot: Tensor, x: Tensor) -> None:
    index = (slot - 1).clamp(min=0).long()
    held.index_copy_(0, index, torch.where(slot > 0, x, held.index_select(0, index)))


def _advance(
    inputs: Tensor, strengths: Tensor, decays: Tensor, held: list[Tensor], source: Tensor, target: Tensor
) -> Tensor:
    """Advances one sequence, with heads first and tokens second. held: the filters by head, history and states."""
    filters, history, states = held
    count, key_dim = inputs.shape[1], states.shape[2]
    inputs = torch.cat([_read(history, source), inputs], 1)
    _write(history, target, inputs[:, count:])
    wide = widen(inputs)
    mixed = wide[:, :count] * filters[:, :1]
    for tap in range(1, filters.shape[1]):
        mixed += wide[:, tap : tap + count] * filters[:, tap : tap + 1]
    q, k, v = F.silu(mixed, inplace=True).tensor_split([key_dim, 2 * key_dim], 2)
    q, k = (x * torch.rsqrt(x.square().sum(2, keepdim=True) + LENGTH_EPS) for x in (q, k))
    state, results = _read(states, source), []
    tokens = zip(*(torch.split(x, 1, 1) for x in (q, k, v, strengths, decays)), strict=True)
    for query, key, value, strength, decay in tokens:
        kept = state * decay
        updated = torch.addcmul(kept, key.mT, (value - key @ kept) * strength)
        results.append(query @ updated)
        state = updated.float()
    _write(states, target, state)
    return torch.cat(results, 1).mul_(key_dim**-0.5)


def _advance_decodes(
    inputs: Tensor, strengths: Tensor, decays: Tensor, held: list[Tensor], sources: Tensor, targets: Tensor
) -> Tensor:
    """Advances the rows in order, which is all that it takes for one to continue another."""
    parts = (torch.split(x, 1, 1) for x in (inputs, strengths, decays))
    rows = zip(*parts, sources[:, None], targets[:, None], strict=True)
    return torch.cat([_advance(x, b, a, held, source, target) for x, b, a, source, target in rows], 1)


# One operator, so that a recorded step does not hold dozens of operations for each row.
_LIBRARY = torch.library.Library("kodkod", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define(  # type: ignore[no-untyped-call]
    "advance_decodes(Tensor x, Tensor b, Tensor a, Tensor(a!)[] held, Tensor sources, Tensor targets) -> Tensor"
)
_LIBRARY.impl("advance_decodes", _advance_decodes, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]


class ReferenceRecurrence(Recurrence):
    def __call__(self, qkv: Tensor, gate: Tensor, strength: Tensor, decay: Tensor, step: PagedStep) -> Tensor:
        assert step.bounds is None
        weights, (sources, targets), row = self.weights, slots_of(step), step.decodes
        decays = (weights.rates * F.softplus(widen(decay) + weights.offsets)).exp()
        tokens = by_head(qkv, weights.shape), widen(strength).sigmoid().T[..., None], decays.T[..., None]
        held, parts = [by_head(weights.filters, weights.shape), self.history, self.states], []
        if row:
            decodes = (x[:, :row] for x in tokens)
            parts.append(torch.ops.kodkod.advance_decodes(*decodes, held, sources[:row], targets[:row]))
        for index, span in enumerate(step.prefills, step.decodes):
            x, b, a = (each[:, row : row + span.count] for each in tokens)
            parts.append(_advance(x, b, a, held, sources[index : index + 1], targets[index : index + 1]))
            row += span.count
        normed = rms_norm(torch.cat(parts, 1), weights.norm, weights.eps).transpose(0, 1).flatten(1)
        return saturate(normed * F.silu(widen(gate)), qkv.dtype)

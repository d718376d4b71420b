"""The gated delta rule and Mamba-2 in PyTorch, a token at a time.

The state is rounded to float32 after every token, so a float32 result does not depend on where steps begin and end.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.ops.attention import PagedStep
from kodkod.kernels.ops.projection import rms_norm, widen
from kodkod.kernels.ops.recurrent import (
    DITHER_PERIOD,
    DITHER_STEP,
    LENGTH_EPS,
    DecodeRows,
    Records,
    Recurrence,
    RecurrentShape,
    in_pieces,
    slots_of,
)
from kodkod.kernels.reference.linear import saturate


def by_head(x: Tensor, shape: RecurrentShape) -> Tensor:
    """[rows, channels] -> [value_heads, rows, head_channels]."""
    keys, order = shape.key_heads * shape.key_dim, slice(None, None, -1 if shape.mamba else 1)
    q, k, v = x.split_with_sizes([keys, keys, shape.width][order], 1)[order]
    q, k = (torch.unflatten(each, 1, (-1, 1, shape.key_dim)) for each in (q, k))
    shared = [each.expand(-1, -1, shape.group, -1).flatten(1, 2) for each in (q, k)]
    return torch.cat([*shared, torch.unflatten(v, 1, (-1, shape.value_dim))], 2).transpose(0, 1)


def separated(x: Tensor, key_heads: int, key_dim: int) -> tuple[Tensor, Tensor]:
    """The qkv and the gate among the outputs [..., channels + width] of an interleaved matrix."""
    heads = torch.unflatten(x, -1, (key_heads, -1))
    values = heads.shape[-1] // 2 - key_dim
    q, k, v, gate = (each.flatten(-2) for each in heads.split_with_sizes([key_dim, key_dim, values, values], -1))
    return torch.cat([q, k, v], -1), gate


def dithered(state: Tensor, position: int) -> Tensor:
    """A float32 state after the token at `position`, with the precision of FP16 but not its ceiling."""
    power = (state.view(torch.int32) & 0x7F800000).view(torch.float32).clamp(min=2**-14)
    offset = (position * DITHER_STEP % DITHER_PERIOD + 0.5) / DITHER_PERIOD - 0.5
    return state.add(power, alpha=offset * 2**-10).add_(power, alpha=1.5 * 2**13).sub_(power, alpha=1.5 * 2**13)


def _read(held: Tensor, slot: Tensor) -> Tensor:
    """Reads `slot`, int32 [1]. Selecting, and not multiplying by 0, keeps another's NaN out of the empty state."""
    return torch.where(slot > 0, held.index_select(0, (slot - 1).clamp(min=0))[0], 0)


def _write(held: Tensor, slot: Tensor, x: Tensor) -> None:
    index = (slot - 1).clamp(min=0).long()
    held.index_copy_(0, index, torch.where(slot > 0, saturate(x, held.dtype), held.index_select(0, index)))


def _mixed(inputs: Tensor, filters: Tensor, key_dim: int, mamba: bool) -> Iterator[tuple[Tensor, ...]]:
    """Each token's query, key and value, from the history and the tokens. Heads come first, and tokens second."""
    taps = filters.shape[1] - mamba
    wide, count = widen(inputs), inputs.shape[1] - taps + 1
    mixed = wide[:, :count] * filters[:, :1]
    for tap in range(1, taps):
        mixed += wide[:, tap : tap + count] * filters[:, tap : tap + 1]
    if mamba:
        mixed += filters[:, taps:]
    q, k, v = F.silu(mixed, inplace=True).tensor_split([key_dim, 2 * key_dim], 2)
    if not mamba:
        q, k = (x * torch.rsqrt(x.square().sum(2, keepdim=True) + LENGTH_EPS) for x in (q, k))
    return zip(*(torch.split(x, 1, 1) for x in (q, k, v)), strict=True)


def _update(state: Tensor, key: Tensor, value: Tensor, strength: Tensor, decay: Tensor, mamba: bool) -> list[Tensor]:
    """A token's key, change and decay, in the float32 of a record. Mamba's strength is its step."""
    wanted = value if mamba else value - key @ state.to(key.dtype) * decay
    return [x.float() for x in (key, wanted * strength, decay)]


def _result(state: Tensor, query: Tensor, value: Tensor, skips: Tensor | None) -> Tensor:
    recalled = query @ state.to(query.dtype)
    return recalled if skips is None else recalled + skips[:, None, None] * value


def _applied(state: Tensor, key: Tensor, change: Tensor, decay: Tensor) -> Tensor:
    return (widen(state) * decay).add_(widen(key).mT * change).float()


def _prefill(
    inputs: Tensor,
    strengths: Tensor,
    decays: Tensor,
    held: list[Tensor],
    skips: Tensor | None,
    source: Tensor,
    target: Tensor,
) -> Tensor:
    """Advances one sequence. held: the filters by head, the history and the states."""
    (filters, history, states), mamba = held, skips is not None
    inputs = torch.cat([_read(history, source), inputs], 1)
    _write(history, target, inputs[:, strengths.shape[1] :])
    state, results = _read(states, source).float(), []
    for at, (query, key, value) in enumerate(_mixed(inputs, filters, states.shape[2], mamba)):
        state = _applied(state, *_update(state, key, value, strengths[:, at, None], decays[:, at, None], mamba))
        results.append(_result(state, query, value, skips))
    _write(states, target, state)
    return torch.cat(results, 1)


def _advance_decodes(
    inputs: Tensor, strengths: Tensor, decays: Tensor, held: list[Tensor], skips: Tensor | None, entries: list[Tensor]
) -> Tensor:
    """held: as for a prefill, and then the `Records`. entries: the `DecodeRows`."""
    (filters, history, states), records, rows = held[:3], Records(*held[3:]), DecodeRows(*entries)
    depths, firsts, counts, positions = (x[: inputs.shape[1]].tolist() for x in rows[2:])
    results, mamba = [], skips is not None

    def advanced(state: Tensor, position: int, key: Tensor, change: Tensor, decay: Tensor) -> Tensor:
        state = _applied(state, key, change, decay)
        return dithered(state, position) if states.dtype == torch.float16 else state

    for row, (depth, first, count, position) in enumerate(zip(depths, firsts, counts, positions, strict=True)):
        if not depth:
            state, recent = _read(states, rows.sources[row, None]).float(), _read(history, rows.sources[row, None])
            for at in range(first, first + count):
                kept = records.keys[at, :, None], records.changes[at, :, None], records.decays[at, :, None, None]
                state = advanced(state, position - count + at - first, *kept)
                recent = torch.cat([recent[:, 1:], records.inputs[at, :, None]], 1)
        recent = torch.cat([recent, inputs[:, row, None]], 1)
        ((query, key, value),) = _mixed(recent, filters, states.shape[2], mamba)
        update = _update(state, key, value, strengths[:, row, None], decays[:, row, None], mamba)
        state, recent = advanced(state, position, *update), recent[:, 1:]
        results.append(_result(state, query, value, skips))
        _write(states, rows.targets[row, None], state)
        _write(history, rows.targets[row, None], recent)
        if depth:
            for place, x in zip(records, (*update, inputs[:, row]), strict=True):
                place[first + count] = x.reshape(place.shape[1:])
    return torch.cat(results, 1)


# One operator, so that a recorded step reads its rows anew, and does not hold dozens of operations for each.
_LIBRARY = torch.library.Library("kodkod", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define(  # type: ignore[no-untyped-call]
    "advance_decodes(Tensor x, Tensor b, Tensor a, Tensor(a!)[] held, Tensor? skips, Tensor[] entries) -> Tensor"
)
_LIBRARY.impl("advance_decodes", _advance_decodes, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]


class ReferenceRecurrence(Recurrence):
    def __call__(self, qkv: Tensor, gate: Tensor, strength: Tensor, decay: Tensor, step: PagedStep) -> Tensor:
        assert step.bounds is None
        weights, (sources, targets), row = self.weights, slots_of(step), step.decodes
        shape, steps = weights.shape, F.softplus(widen(decay) + weights.offsets)
        if shape.interleaved:
            qkv, gate = separated(qkv, shape.key_heads, shape.key_dim)
        if shape.mamba:
            steps = steps.clamp(*weights.step_limits)
        strengths, decays = steps if shape.mamba else widen(strength).sigmoid(), (weights.rates * steps).exp()
        tokens = by_head(qkv, shape), strengths.T[..., None], decays.T[..., None]
        held, parts = [by_head(weights.filters, weights.shape), self.history, self.states], []
        if row:
            decodes, entries = (x[:, :row] for x in tokens), [*DecodeRows.of(step)]
            parts.append(torch.ops.kodkod.advance_decodes(*decodes, [*held, *self.records], weights.skips, entries))
        for index, span in enumerate(in_pieces(step).prefills, step.decodes):
            x, b, a = (each[:, row : row + span.count] for each in tokens)
            parts.append(_prefill(x, b, a, held, weights.skips, sources[index : index + 1], targets[index : index + 1]))
            row += span.count
        results, gate = torch.cat(parts, 1), widen(gate)
        if shape.mamba:
            groups = torch.unflatten(results.transpose(0, 1).flatten(1) * F.silu(gate), 1, (shape.key_heads, -1))
            return saturate(rms_norm(groups, weights.norm.view(shape.key_heads, -1), weights.eps).flatten(1), qkv.dtype)
        normed = rms_norm(results.mul_(shape.key_dim**-0.5), weights.norm, weights.eps).transpose(0, 1).flatten(1)
        return saturate(normed * (gate.sigmoid() if weights.shape.sigmoid_gate else F.silu(gate)), qkv.dtype)

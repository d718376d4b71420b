"""Rounds a matrix to EXL2 and packs it into the five tensors of that format."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby

import torch
import torch.nn.functional as F
from torch import Tensor

WIDTHS = (2, 3, 4, 5, 6, 8)
ALIGNMENT = 32  # of input features, of groups and of padded outputs

_BATCH = 2**17  # weights searched at a time, few enough to stay in the processor's cache
_SMALLEST_HALF = 2.0**-24

# The search tries scale codes downwards from the smallest that clips nothing. Narrow codes gain most from clipping.
_TRIALS = {2: 6, 3: 5, 4: 4, 5: 3, 6: 2, 8: 2}


@dataclass(frozen=True)
class Group:
    """Consecutive stored rows (input features) that share a width, and a scale in each column."""

    rows: int
    bits: int


def stored_bits(group: Group, out_features: int) -> int:
    """The group's share of the five tensors."""
    columns = out_features + -out_features % ALIGNMENT
    return (group.rows * group.bits + 4) * columns + 32 * group.rows + 32 + 16


def quantize(weight: Tensor, groups: list[Group]) -> dict[str, Tensor]:
    """The tensors for `weight` [out, in], by suffix."""
    stored = F.pad(weight.T, (0, -len(weight) % ALIGNMENT)).contiguous()
    words, scale_codes, units = [], [], []
    for run, bits in _runs(stored, groups):
        codes = []
        for batch in torch.split(run, max(_BATCH // run[0].numel(), 1)):
            values = batch.float()
            unit, steps = _search_scales(values, bits)
            codes.append(_round(values, _scale(unit, steps), bits).add_(2 ** (bits - 1)).byte().flatten(0, 1))
            scale_codes.append(steps[:, 0] - 1)
            units.append(unit.flatten())
        words.append(_pack(torch.cat(codes), bits))
    starts = accumulate((group.rows * group.bits // 32 for group in groups[:-1]), initial=0)
    pairs = [(group.bits, start) for group, start in zip(groups, starts, strict=True)]
    return {
        "q_weight": torch.cat(words),
        "q_groups": torch.tensor(pairs, dtype=torch.int16).flatten(),
        "q_scale": _pack(torch.cat(scale_codes).T, 4).T.contiguous(),
        "q_scale_max": (torch.cat(units) * 256).half(),
        # Only calibration could tell which inputs deserve the wide groups, so they keep their order.
        "q_invperm": torch.arange(len(stored), dtype=torch.int32),
    }


def _runs(stored: Tensor, groups: list[Group]) -> Iterator[tuple[Tensor, int]]:
    """The weights [G, rows, N] of each run of like groups, and their width."""
    start = 0
    for group, run in groupby(groups):
        end = start + group.rows * len(list(run))
        yield stored[start:end].view(-1, group.rows, stored.shape[1]), group.bits
        start = end


def _search_scales(values: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """For values [G, rows, N], each group's unit [G, 1, 1] and each column's step [G, 1, N], from 1 to 16."""
    half = 2 ** (bits - 1)
    needed = torch.maximum(values.amax(1, keepdim=True) / (half - 0.5), values.amin(1, keepdim=True) / -(half + 0.5))
    # Readers round the unit to FP16, where it is often subnormal. Rounding up keeps the largest column in range.
    unit = needed.amax(2, keepdim=True) / 256
    unit = (unit / _SMALLEST_HALF).ceil_().clamp_(min=1).mul_(_SMALLEST_HALF).half().float()
    first = (needed / unit).sqrt_().ceil_().clamp_(1, 16)
    best, least = first, torch.full_like(first, torch.inf)
    for trial in range(_TRIALS[bits]):
        steps = (first - trial).clamp_(min=1)
        scale = _scale(unit, steps)
        error = _round(values, scale, bits).mul_(scale).sub_(values).square_().sum(1, keepdim=True)
        best = torch.where(error < least, steps, best)
        least = torch.minimum(error, least)
    return unit, best


def _scale(unit: Tensor, steps: Tensor) -> Tensor:
    return (steps * steps * unit).half().float()


def _round(values: Tensor, scale: Tensor, bits: int) -> Tensor:
    half = 2 ** (bits - 1)
    return (values * scale.reciprocal()).round_().clamp_(-half, half - 1)


def _pack(codes: Tensor, bits: int) -> Tensor:
    """Each column of codes [32 n, N] as a little-endian string of bits, in int32 words [bits n, N].

    `kernels.bits.pack` gives the same words in fewer operations, but is many times slower on a CPU.
    """
    runs = torch.unflatten(codes, 0, (-1, 32))
    words = torch.zeros(len(runs), bits, runs.shape[2], dtype=torch.int32)
    for row in range(32):
        word, shift = divmod(row * bits, 32)
        code = runs[:, row].int()
        words[:, word] |= code << shift
        if shift + bits > 32:
            words[:, word + 1] |= code >> (32 - shift)
    return words.flatten(0, 1)

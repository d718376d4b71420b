"""Rounds a matrix to EXL2 and packs it into the five tensors of that format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.engine.formats.exl2 import ALIGNMENT, QuantGroup

_BATCH = 2**17  # weights searched at a time, few enough to stay in the processor's cache
_SMALLEST_HALF = 2.0**-24

# The search tries scale codes downwards from the smallest that clips nothing. Narrow codes gain most from clipping.
_TRIALS = {2: 6, 3: 5, 4: 4, 5: 3, 6: 2, 8: 2}


@dataclass(frozen=True)
class Rounded:
    """Consecutive groups of one width."""

    words: Tensor  # int32 [rows * bits / 32, N]
    steps: Tensor  # uint8 [groups, N], from 1 to 16
    units: Tensor  # float32 [groups]

    @classmethod
    def of(cls, codes: Tensor, steps: Tensor, units: Tensor, bits: int) -> "Rounded":
        """Packs signed codes [rows, N]."""
        return cls(_pack((codes + 2 ** (bits - 1)).byte(), bits), steps.byte(), units.flatten())


def quantize(weight: Tensor, groups: list[QuantGroup]) -> dict[str, Tensor]:
    """The tensors for `weight` [out, in], by suffix, with each value rounded to the nearest."""
    stored = F.pad(weight.T, (0, -len(weight) % ALIGNMENT)).contiguous()
    rounded = []
    for run, bits in _runs(stored, groups):
        for batch in torch.split(run, max(_BATCH // run[0].numel(), 1)):
            values = batch.float()
            unit, steps = _search_scales(values, bits)
            codes = round_to(values, scale_of(unit, steps), bits)
            rounded.append(Rounded.of(codes.flatten(0, 1), steps[:, 0], unit, bits))
    # Only calibration could tell which inputs deserve the wide groups, so they keep their order.
    return assemble(rounded, groups, torch.arange(len(stored)))


def assemble(rounded: Sequence[Rounded], groups: Sequence[QuantGroup], places: Tensor) -> dict[str, Tensor]:
    """The five tensors of an EXL2 matrix. `places` has the stored row of each input."""
    starts = accumulate((group.rows * group.bits // 32 for group in groups[:-1]), initial=0)
    pairs = [(group.bits, start) for group, start in zip(groups, starts, strict=True)]
    return {
        "q_weight": torch.cat([each.words for each in rounded]),
        "q_groups": torch.tensor(pairs, dtype=torch.int16).flatten(),
        "q_scale": _pack(torch.cat([each.steps - 1 for each in rounded]).T, 4).T.contiguous(),
        "q_scale_max": (torch.cat([each.units for each in rounded]) * 256).half(),
        "q_invperm": places.int(),
    }


def _runs(stored: Tensor, groups: list[QuantGroup]) -> Iterator[tuple[Tensor, int]]:
    """The weights [G, rows, N] of each run of like groups, and their width."""
    start = 0
    for group, run in groupby(groups):
        end = start + group.rows * len(list(run))
        yield stored[start:end].view(-1, group.rows, stored.shape[1]), group.bits
        start = end


def scale_trials(values: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """For values [G, rows, N], each group's unit [G, 1, 1] and the steps to try [trials, G, 1, N], from 1 to 16."""
    half = 2 ** (bits - 1)
    needed = torch.maximum(values.amax(1, keepdim=True) / (half - 0.5), values.amin(1, keepdim=True) / -(half + 0.5))
    # Readers round the unit to FP16, where it is often subnormal. Rounding up keeps the largest column in range.
    unit = needed.amax(2, keepdim=True) / 256
    unit = (unit / _SMALLEST_HALF).ceil_().clamp_(min=1).mul_(_SMALLEST_HALF).half().float()
    first = (needed / unit).sqrt_().ceil_().clamp_(1, 16)
    return unit, torch.stack([first - trial for trial in range(_TRIALS[bits])]).clamp_(min=1)


def _search_scales(values: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Each group's scale unit, and for each column the step [G, 1, N] of least squared error."""
    unit, trials = scale_trials(values, bits)
    best, least = trials[0], torch.full_like(trials[0], torch.inf)
    for steps in trials:
        scale = scale_of(unit, steps)
        error = round_to(values, scale, bits).mul_(scale).sub_(values).square_().sum(1, keepdim=True)
        best = torch.where(error < least, steps, best)
        least = torch.minimum(error, least)
    return unit, best


def scale_of(unit: Tensor, steps: Tensor) -> Tensor:
    return (steps * steps * unit).half().float()


def round_to(values: Tensor, scale: Tensor, bits: int) -> Tensor:
    half = 2 ** (bits - 1)
    return (values * scale.reciprocal()).round_().clamp_(-half, half - 1)


def _pack(codes: Tensor, bits: int) -> Tensor:
    """Each column of codes [32 n, N] as a little-endian string of bits, in int32 words [bits n, N].

    `kernels.ops.bits.pack` gives the same words in fewer operations, but is many times slower on a CPU.
    """
    runs = torch.unflatten(codes, 0, (-1, 32))
    words = torch.zeros(len(runs), bits, runs.shape[2], dtype=torch.int32, device=codes.device)
    for row in range(32):
        word, shift = divmod(row * bits, 32)
        code = runs[:, row].int()
        words[:, word] |= code << shift
        if shift + bits > 32:
            words[:, word + 1] |= code >> (32 - shift)
    return words.flatten(0, 1)

"""Act-order GPTQ for EXL2: the most active inputs are rounded first, and the others make up for their errors."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.engine.formats.exl2 import ALIGNMENT, QuantGroup
from kodkod.quantize.exl2.pack import Rounded, assemble, round_to, scale_of, scale_trials
from kodkod.quantize.hessian import Moments, factor


def run_harms(weight: Tensor, moments: Moments, sensitivity: Tensor) -> Tensor:
    """For each run of 32 stored rows, the loss from each weight's rounding, up to a factor for the width."""
    order, _, pivots = _act_order(moments)
    peaks = weight[:, order].abs().view(len(weight), -1, ALIGNMENT).amax(2)
    return (sensitivity @ peaks.square_()) * pivots.view(-1, ALIGNMENT).mean(1) / len(weight)


def quantize(
    weight: Tensor, moments: Moments, groups: Sequence[QuantGroup], advance: Callable[[int], None]
) -> dict[str, Tensor]:
    """The tensors for `weight` [out, in], by suffix. `advance` is told of each number of weights that is done."""
    order, feedback, pivots = _act_order(moments)
    rows = F.pad(weight.T[order], (0, -len(weight) % ALIGNMENT)).float()  # a row becomes its error once it is rounded
    rounded, start = [], 0
    for group in groups:
        span = slice(start, start + group.rows)
        targets = torch.addmm(rows[span], feedback[:start, span].T, rows[:start])
        result, rows[span] = _round_group(rows[span], targets, feedback[span, span], pivots[span], group.bits)
        rounded.append(result)
        advance(group.rows * len(weight))
        start = span.stop
    return assemble(rounded, groups, order.argsort())


def _act_order(moments: Moments) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs by falling activity, and in that order the feedback [j, r] of row j's error to row r, and D."""
    rising = moments.activity.argsort(stable=True)
    feedback, pivots = factor(moments.hessian[rising[:, None], rising], 1)
    return rising.flip(0), feedback.flip(0, 1), pivots.flip(0)


def _round_group(
    weights: Tensor, targets: Tensor, feedback: Tensor, pivots: Tensor, bits: int
) -> tuple[Rounded, Tensor]:
    """Rounds [rows, N] under each trial scale at once. Each column keeps the scale whose loss was least."""
    unit, steps = scale_trials(targets[None], bits)
    steps = steps[:, 0, 0]
    scale = scale_of(unit[0], steps)
    codes, errors = (weights.new_empty(len(weights), *steps.shape) for _ in range(2))
    losses = torch.zeros_like(scale)
    for row in range(len(weights)):
        wanted = (feedback[:row, row] @ errors[:row].flatten(1)).view_as(scale).add_(targets[row])
        codes[row] = round_to(wanted, scale, bits)
        values = codes[row] * scale
        torch.sub(weights[row], values, out=errors[row])
        losses.addcmul_(wanted.sub_(values).square_(), pivots[row])
    best = losses.min(0, keepdim=True).indices
    codes, errors = (torch.take_along_dim(each, best[None], 1)[:, 0] for each in (codes, errors))
    return Rounded.of(codes, steps.gather(0, best), unit, bits), errors

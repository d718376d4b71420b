"""The comparison with the reference in which every self-check ends."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kodkod.kernels.ops.recording.dry_run import is_dry

ROUNDING = 1e-2  # FP16 arithmetic is well inside this


class Disagreement(Exception):
    """A kernel's result is not the reference's."""


class Tolerance(NamedTuple):
    """The errors allowed in the worst row and in the median one, as fractions of a row's largest value."""

    worst: float | None = ROUNDING
    median: float | None = None
    if_finite: bool = False  # where a model's own values make the reference overflow, the kernel is not to blame


IF_FINITE = Tolerance(if_finite=True)


def check_results(
    run: Callable[[], Sequence[Tensor]],
    expected: Sequence[Tensor],
    *tolerances: Tolerance,
    repeats: int = 0,
    inputs: str = "inputs",
) -> None:
    """Compares what `run` returns with `expected`, under one tolerance for all results or one for each. Every repeat
    must then give the same bits, which a race or a counter that is not reset would not."""
    got = run()
    for (result, wanted), tolerance in zip(zip(got, expected, strict=True), itertools.cycle(tolerances)):
        compare(result, wanted, tolerance)
    for _ in range(repeats):
        if not all(map(torch.equal, run(), got)):
            raise Disagreement(f"the same {inputs} gave different results in two runs")


def compare(got: Tensor, expected: Tensor, tolerance: Tolerance) -> None:
    if is_dry() or (tolerance.if_finite and not expected.isfinite().all()):
        return
    got, expected = got.float(), expected.to(got.device, torch.float32)
    if got.shape != expected.shape:
        raise Disagreement(f"its result has shape {list(got.shape)}, not {list(expected.shape)}")
    errors = (got - expected).abs().amax(-1) / expected.abs().amax(-1).clamp(min=1e-4)
    for statistic, limit in ((errors.median, tolerance.median), (errors.max, tolerance.worst)):
        if limit is not None and not (error := float(statistic())) <= limit:  # so written that NaN fails
            raise Disagreement(f"its result is off by {error:.1%}")

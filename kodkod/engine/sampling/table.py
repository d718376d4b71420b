"""The samplers, in the order in which they run. Each batch's stages and the warm-up follow from these tables."""

import math

import torch
from torch import Tensor

from kodkod.engine.devices.copies import upload
from kodkod.engine.sampling import filters, transforms
from kodkod.engine.sampling.stage import LARGEST_PARAMETER, Transform, clamp
from kodkod.protocol.types import Sampling

_STEEPEST_CURVE = 1e3
_STRONGEST_SKEW = 10.0


def _smoothing(factor: float, curve: float) -> tuple[float, float]:
    """The coefficients of the square and the cube of a score."""
    factor, curve = clamp(factor), min(curve, _STEEPEST_CURVE)
    return factor * (curve - 3) / 2, factor * (curve - 1) / 2


def _temperatures(*, last: bool) -> tuple[Transform, Transform]:
    """Dynamic and fixed temperature, of which a row has one, for the rows whose `temperature_last` is `last`."""
    dynamic = Transform(
        transforms.dynamic_temperature,
        {"min_temp": 1.0, "max_temp": 2.0, "temp_exponent": 1.0},
        lambda low, high, exponent: (clamp(low), clamp(high - low), clamp(exponent)),
        when=lambda row: row.temperature_last == last and row.max_temp > row.min_temp,
    )
    fixed = Transform(
        Tensor.div_,
        {"temperature": 0.7},
        when=lambda row: row.temperature_last == last and row.max_temp <= row.min_temp and row.temperature != 1,
        whole_batch=True,
    )
    return dynamic, fixed


class Truncation:
    """Top-k, top-p, top-a and min-p, in place. They are one stage, so that they share a sort and their cuts."""

    fields = {"top_k": 0, "top_p": 0.9, "top_a": 0.1, "min_p": 0.05}  # noqa: RUF012

    def __init__(self, rows: list[Sampling], known: int, device: torch.device) -> None:
        # How many of its best tokens a row can need.
        self._depth = max((min(row.top_k or known, known) for row in rows if row.top_k or row.top_p < 1), default=0)
        self._top_k: tuple[Tensor, Tensor] | None = None  # the last rank kept, and the rows that are exempt
        if any(row.top_k for row in rows):
            top_k = upload([[min(row.top_k, known)] for row in rows], torch.int64, device)
            self._top_k = (top_k - 1).clamp_(min=0), top_k == 0
        top_p, min_p = upload([[[row.top_p] for row in rows], [[row.min_p] for row in rows]], torch.float32, device)
        self._top_p = (top_p, top_p >= 1) if any(row.top_p < 1 for row in rows) else None  # with the exempt rows
        self._top_a = Transform(transforms.top_a, {"top_a": self.fields["top_a"]}).stage(rows, known, device)
        self._log_min_p = min_p.log() if any(row.min_p for row in rows) else None

    @classmethod
    def stage(cls, rows: list[Sampling], known: int, device: torch.device) -> "Truncation | None":
        needed = any(row.top_k or row.top_p < 1 or row.top_a or row.min_p for row in rows)
        return cls(rows, known, device) if needed else None

    def __call__(self, scores: Tensor) -> Tensor:
        floor = None
        if self._depth:
            ordered = filters.best(scores, self._depth)
            if self._top_k is not None:
                ranks, exempt = self._top_k
                filters.drop_below(scores, ordered.gather(1, ranks).masked_fill_(exempt, -math.inf))
            if self._top_p is not None:
                top_p, exempt = self._top_p
                floor = filters.top_p_floor(scores, ordered, top_p).masked_fill_(exempt, -math.inf)
        if self._top_a is not None:  # it depends on what top-p leaves, where min-p does not
            scores, floor = self._top_a(scores if floor is None else filters.drop_below(scores, floor)), None
        if self._log_min_p is not None:
            floor = self._log_min_p if floor is None else torch.maximum(floor, self._log_min_p)
        return scores if floor is None else filters.drop_below(scores, floor)


PENALTIES = (
    Transform(
        filters.penalize_repetition,
        {"repetition_penalty": 1.1},
        lambda penalty: (clamp(penalty, 1 / LARGEST_PARAMETER),),
        whole_batch=True,
    ),
    Transform(filters.penalize_frequency, {"frequency_penalty": 0.1}, whole_batch=True),
    Transform(filters.penalize_presence, {"presence_penalty": 0.1}, whole_batch=True),
)
"""These run on greedy rows too, and take the token counts as their last argument."""

SAMPLERS: tuple[Transform | type[Truncation], ...] = (
    Transform(transforms.top_n_sigma, {"top_n_sigma": 1.0}),
    Transform(transforms.smooth, {"smoothing_factor": 0.5, "smoothing_curve": 1.0}, _smoothing),
    *_temperatures(last=False),
    Truncation,
    Transform(transforms.tail_free, {"tfs": 0.9}),
    Transform(transforms.typical, {"typical": 0.9}),
    *_temperatures(last=True),
)
"""Each gets scores whose best is 0, and must leave it 0. Greedy rows skip them."""

SKEW = Transform(
    transforms.skew, {"skew": 1.0}, lambda skew: (math.exp(clamp(skew, -_STRONGEST_SKEW, _STRONGEST_SKEW)),)
)
"""Runs last: after XTC, Mirostat and adaptive-P, whose parameters change with each token."""

"""Chooses the EXL3 rate of every matrix so that the model meets a target size."""

import math
from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from kodkod.errors import KodkodError
from kodkod.kernels.ops.weights import HADAMARD_BLOCK
from kodkod.models.specs import MatrixSpec
from kodkod.quantize.exl3.trellis import RATES
from kodkod.quantize.source import Copies
from kodkod.quantize.targets import TOLERANCE
from kodkod.system.units import round_up

_NEAR = 0.02  # bits per weight


def padded_shape(matrix: MatrixSpec) -> tuple[int, int]:
    return round_up(matrix.in_features, HADAMARD_BLOCK), round_up(matrix.out_features, HADAMARD_BLOCK)


def padded_size(matrix: MatrixSpec) -> int:
    return math.prod(padded_shape(matrix))


def choose_rates(harms: Mapping[MatrixSpec, float], copies: Copies, bits: float) -> dict[MatrixSpec, float]:
    """The rates of least total harm whose size, with scales and markers, is near `bits` for each padded weight."""
    harms = {matrix: copies[matrix] * harm for matrix, harm in harms.items()}
    sizes = {matrix: copies[matrix] * padded_size(matrix) for matrix in harms}
    total = sum(sizes.values())
    budget = bits * total - sum(copies[matrix] * (16 * sum(padded_shape(matrix)) + 32) for matrix in harms)

    def excess(rates: Mapping[MatrixSpec, float]) -> float:
        return (sum(sizes[matrix] * rate for matrix, rate in rates.items()) - budget) / total

    rates = _greedy(harms, sizes, budget)
    if abs(excess(rates)) > _NEAR and max(rates.values()) > min(RATES):  # in a model of few matrices, steps are large
        rates = _exact(harms, sizes, budget)
    if abs(excess(rates)) > TOLERANCE:
        raise KodkodError(
            f"With its scales and a whole rate for each matrix, this model cannot have {bits:g} bits per weight in "
            f"EXL3. Ask for the nearest that it can have: -b {bits + excess(rates):.2f}"
        )
    return rates


def check_reachable(copies: Copies, bits: float) -> None:
    """Refuses a bitrate that cannot be met. That does not depend on the harms, so it is known before they are."""
    choose_rates({matrix: float(matrix.size) for matrix in copies}, copies, bits)


def _greedy(
    harms: Mapping[MatrixSpec, float], sizes: Mapping[MatrixSpec, int], budget: float
) -> dict[MatrixSpec, float]:
    """From the lowest rate, takes the steps that save the most harm for their cost."""
    rates = dict.fromkeys(harms, min(RATES))
    spare = budget - min(RATES) * sum(sizes.values())
    steps = [
        (harm * (RATES[rate][1] - RATES[higher][1]) / (higher - rate) / sizes[matrix], matrix, rate, higher)
        for rate, higher in pairwise(RATES)
        for matrix, harm in harms.items()
    ]
    for _, matrix, rate, higher in sorted(steps, key=lambda step: -step[0]):
        if rates[matrix] == rate and (cost := (higher - rate) * sizes[matrix]) <= spare:
            rates[matrix], spare = higher, spare - cost
    return rates


def _exact(
    harms: Mapping[MatrixSpec, float], sizes: Mapping[MatrixSpec, int], budget: float
) -> dict[MatrixSpec, float]:
    """A knapsack over every size that the matrices can add up to."""
    unit, choices = math.gcd(*sizes.values()) // 2, list(RATES)
    total = sum(sizes.values())
    least, picks = np.full(int(max(RATES) * total) // unit + 1, np.inf), []
    least[0] = 0
    for matrix, harm in harms.items():
        # What wraps round is infinite, since the matrices so far cannot be that large.
        options = np.stack([np.roll(least, int(r * sizes[matrix]) // unit) + harm * RATES[r][1] for r in choices])
        least = options.min(0)
        picks.append(options.argmin(0).astype(np.uint8))
    misses = np.where(np.isfinite(least), abs(np.arange(len(least)) * unit - budget) / total, np.inf)
    size, rates = int(np.where(misses <= max(_NEAR, misses.min()), least, np.inf).argmin()), {}
    for matrix, pick in zip(reversed(list(harms)), reversed(picks), strict=True):
        rates[matrix] = choices[pick[size]]
        size -= int(rates[matrix] * sizes[matrix]) // unit
    return rates

"""Parameters of which only some run by default. The others are marked `slow`."""

import itertools

import pytest


def slow_but(values, *quick):
    assert set(quick) <= set(values)
    return [pytest.param(value, marks=() if value in quick else pytest.mark.slow) for value in values]


def crossed(*axes, rounds=1):
    """Every combination. By default each value of the longest axis runs `rounds` times, and any other at least once."""
    axes = [list(axis) for axis in axes]
    steps = itertools.product(range(max(map(len, axes))), range(rounds))
    quick = {tuple((at + turn * place) % len(axis) for place, axis in enumerate(axes)) for at, turn in steps}
    return [
        pytest.param(
            *(axis[at] for axis, at in zip(axes, spot, strict=True)), marks=() if spot in quick else pytest.mark.slow
        )
        for spot in itertools.product(*(range(len(axis)) for axis in axes))
    ]

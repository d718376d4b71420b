"""Timing the sides of a benchmark in turns."""

import argparse
import time
from collections.abc import Callable

Rates = dict[str, Callable[[], float]]


def in_turns(sides: Rates, turns: int) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(-1, turns):  # the first warms up
        for name in sorted(sides, key=str.lower, reverse=turn % 2 == 1):
            time.sleep(0.1)  # the other side's threads spin for a while after their last step
            rates[name] += [sides[name]()] * (turn >= 0)
    return rates


def parse_with_turns(parser: argparse.ArgumentParser, default: int) -> argparse.Namespace:
    parser.add_argument("--turns", type=int, default=default)
    arguments = parser.parse_args()
    if arguments.turns < 1:
        parser.error("--turns must be at least 1")
    return arguments

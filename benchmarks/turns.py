"""The command line of a benchmark that times its sides in turns."""

import argparse


def parse_with_turns(parser: argparse.ArgumentParser, default: int) -> argparse.Namespace:
    parser.add_argument("--turns", type=int, default=default)
    arguments = parser.parse_args()
    if arguments.turns < 1:
        parser.error("--turns must be at least 1")
    return arguments

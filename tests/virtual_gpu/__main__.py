"""python -m tests.virtual_gpu --cards 3090,3090 -- COMMAND..."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.virtual_gpu.cards import MODELS, parse_cards
from tests.virtual_gpu.environment import obstacle, variables


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m tests.virtual_gpu",
        description="Runs a command, and every Python process that it starts, on virtual cards. A race or a bad access "
        "gives status 1, whatever the command returns. It shows values, never speed.",
    )
    parser.add_argument("--cards", default="3090", help=f"from {', '.join(MODELS)}. 3090:8192 sets the MB")
    parser.add_argument("--hollow", action="store_true", help="skip launches and large operations, so that a 70B loads")
    parser.add_argument("--order", type=int, default=0, help="seeds the order in which programs and warps run")
    parser.add_argument("--report", type=Path, help="a file to which each process adds its counts, as a line of JSON")
    parser.add_argument("command", nargs="+", help="after --")
    options = parser.parse_args()
    try:
        parse_cards(options.cards)
    except ValueError as error:
        parser.error(str(error))
    if reason := obstacle():
        parser.error(reason)
    return options


def run(command: list[str], environment: dict[str, str]) -> int:
    try:
        process = subprocess.Popen(command, env=environment)
    except OSError as error:
        print(f"{command[0]} cannot be run: {error.strerror}", file=sys.stderr)
        return 127
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: process.send_signal(number))
    # A terminal sends Ctrl-C to the command as well, and a second one would cut its shutdown short.
    signal.signal(signal.SIGINT, lambda number, _: None if _has_terminal() else process.send_signal(number))
    status = process.wait()
    return status if status >= 0 else 128 - status


def _has_terminal() -> bool:
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:
        return False


def main() -> int:
    options = parse()
    with tempfile.NamedTemporaryFile("r") as faults:
        environment = os.environ | variables(options.cards, Path(faults.name), hollow=options.hollow)
        environment["VIRTUAL_GPU_ORDER"] = str(options.order)
        environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
        if options.report:
            environment["VIRTUAL_GPU_REPORT"] = str(options.report.absolute())
        status = run(options.command, environment)
        if found := faults.read():
            print(f"The virtual GPU found faults:\n{found}", end="", file=sys.stderr)
    return 1 if found else status


if __name__ == "__main__":
    sys.exit(main())

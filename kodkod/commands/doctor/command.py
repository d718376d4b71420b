"""The flags of `kodkod doctor`, and its entry point. This process never imports torch, which may be what is broken."""

import argparse
import signal
import sys
from collections.abc import Callable
from typing import TypeVar

Number = TypeVar("Number", int, float)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.description = "Checks the installation, and the kernels on each GPU. Paste the table into a bug report."
    add = parser.add_argument
    add("--json", action="store_true", help="print JSON instead of the table, with every check and each traceback")
    add("--jobs", type=_positive(int), metavar="N", help="checks to run at once (default: what cores and memory allow)")
    add("--timeout", type=_positive(float), default=240.0, metavar="SECONDS", help="for each check (default: 240)")


def run(options: argparse.Namespace) -> int:
    """The exit status: 1 if a check failed. When interrupted, it still prints what it has found."""
    from kodkod.commands.doctor import report
    from kodkod.commands.doctor.examine import Limits, examine

    findings, complete = [], True
    print("Checking the environment", file=sys.stderr, flush=True)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    examination = examine(Limits(options.jobs, options.timeout), _show_progress)
    try:
        for finding in examination:
            findings.append(finding)
    except KeyboardInterrupt:
        complete = False
    finally:
        examination.close()
        signal.signal(signal.SIGTERM, before)
    print((report.as_json if options.json else report.as_table)(findings, complete))
    return int(not report.healthy(findings)) if complete else 128 + signal.SIGINT


def _show_progress(device: str, done: int, total: int) -> None:
    text = f"Checking {device}: {done} of {total}"
    if sys.stderr.isatty():
        print(f"\r{text}", end="\n" if done == total else "", file=sys.stderr, flush=True)
    elif done % 10 == 0 or done == total:
        print(text, file=sys.stderr, flush=True)


def _positive(kind: Callable[[str], Number]) -> Callable[[str], Number]:
    def number(text: str) -> Number:
        if not 0 < (value := kind(text)) <= 86400:
            raise argparse.ArgumentTypeError(f"{text} is out of range: use a number above 0, up to 86400")
        return value

    return number

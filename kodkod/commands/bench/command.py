"""The flags of `kodkod bench`, and its entry point. Importing this does not import torch."""

import argparse
import json
import math
import os
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from kodkod.commands.bench.http.endpoint import KEY_VARIABLE, Endpoint
from kodkod.commands.bench.http.remote import measure_remote
from kodkod.commands.bench.plan import PlanOverrides
from kodkod.commands.bench.report import BenchReport
from kodkod.commands.bench.table import render_bench
from kodkod.errors import KodkodError
from kodkod.models.shapes import BITS, SHAPES
from kodkod.protocol.types import LoadOptions
from kodkod.settings.schema import KEYS, flag_for, keys_of
from kodkod.system.logs import warnings_logged
from kodkod.terminal import show

_LOAD_KEYS = keys_of("bench")
_LARGEST_BATCH = 256
_LONGEST_CONTEXT = 2**20
_RESERVE = 512.0  # MB; the cache is made as large as fits, so an estimate that is a little low must do no harm
_QUICK = "--quick only rehearses the run. Its figures mean nothing."


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kodkod bench (MODEL | --synthetic SHAPE | --url URL) [options]"
    parser.description = "Measures decode and prefill speed, of a model here or of any OpenAI-compatible server."
    add = parser.add_argument_group("what to measure").add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a folder, a GGUF, a name under models/, or a Hugging Face id; with --url, one of the server's models",
    )
    add("--synthetic", type=str.lower, choices=SHAPES, metavar="SHAPE", help=f"random weights: {', '.join(SHAPES)}")
    add("--format", type=str.lower, choices=BITS, help="of the synthetic model (default: exl3)")
    add("-b", "--bits", type=float, help="average bits per weight of the synthetic model (default: 4.0)")
    add("--url", help="a running server, such as http://127.0.0.1:5000")
    add("--api-key", metavar="KEY", help=f"for that server (default: the variable {KEY_VARIABLE})")
    add = parser.add_argument_group("loading, as in serve").add_argument
    for name in _LOAD_KEYS:
        key = KEYS[name]
        metavar = {"list": "A,B", "switch": "true|false"}.get(key.shape, "VALUE")
        add(flag_for(name), type=_flag(key.parse), metavar=metavar, help=key.help)
    add = parser.add_argument_group("the run").add_argument
    add("--batch", type=_counts(_LARGEST_BATCH), metavar="A,B", help="sequences at once (default: 1,8,32)")
    add(
        "--context",
        type=_counts(_LONGEST_CONTEXT),
        metavar="A,B",
        help="tokens in each prompt (default: 128,16384, within the model's length; on a CPU, 64,1024)",
    )
    add("--time-limit", type=_seconds, metavar="SECONDS", help="skip cells whose prompts take longer (default: 20)")
    add("--retime", action="store_true", help="time every candidate kernel afresh for this run, and save no choice")
    add(
        "--sweep",
        action="store_true",
        help="time the launch settings and every candidate kernel instead, and save the best for the card",
    )
    add("--quick", action="store_true", help="rehearse with tiny counts; the figures mean nothing")
    add("--json", action="store_true", help="print JSON instead of the tables")


def run(options: argparse.Namespace) -> int:
    """Measure and print. The exit status is 1 if every decode cell was skipped."""
    _check_combination(options)
    with warnings_logged() as warnings, redirect_stdout(sys.stderr):  # what a library prints must stay out of the JSON
        report = _measure(options)
    report = replace(report, notes=(*dict.fromkeys(warnings), *report.notes, *([_QUICK] if report.quick else [])))
    show(json.dumps(asdict(report), indent=2) if options.json else render_bench(report))
    return 1 if report.decode is not None and all(cell.skipped for cell in report.decode) else 0


def _measure(options: argparse.Namespace) -> BenchReport:
    overrides = PlanOverrides(options.batch, options.context, options.time_limit, options.quick)
    if options.url is not None:
        endpoint = Endpoint(options.url, options.api_key or os.environ.get(KEY_VARIABLE))
        return measure_remote(endpoint, options.model, overrides)
    from kodkod.commands.bench.local import measure_local
    from kodkod.commands.bench.source import named_source, synthetic_source
    from kodkod.commands.bench.sweep import measure_sweep

    given = {name: value for name in _LOAD_KEYS if (value := getattr(options, name)) is not None}
    load = LoadOptions(Path(), autosplit_reserve=(_RESERVE,), **given)
    if options.synthetic:
        bits = 4.0 if options.bits is None else options.bits
        source = synthetic_source(options.synthetic, options.format or "exl3", bits, load)
    else:
        source = named_source(options.model, load)
    if options.sweep:
        return measure_sweep(source, overrides)
    return measure_local(source, overrides, retime=options.retime)


def _check_combination(options: argparse.Namespace) -> None:
    def refuse(names: tuple[str, ...], reason: str) -> None:
        for name in names:
            if (value := getattr(options, name)) is not None and (value is not False or name in KEYS):
                raise KodkodError(f"{flag_for(name)} {reason}")

    if options.url is not None:
        local = "synthetic", "format", "bits", *_LOAD_KEYS, "retime", "sweep"
        refuse(local, "cannot change a server at --url. Remove one.")
        return
    refuse(("api_key",), "is for a server. Add --url, or remove it.")
    if options.model:
        refuse(("synthetic",), f"and '{options.model}' are two models. Remove one.")
        refuse(("format", "bits"), "describes a --synthetic model, and a checkpoint has its own. Remove it.")
        if re.match(r"https?://(?!huggingface\.co/)", options.model):
            raise KodkodError(f"To measure a server, write: kodkod bench --url {options.model}")
    elif not options.synthetic:
        raise KodkodError("Say what to measure: a MODEL, --synthetic llama-3.1-8b, or --url http://127.0.0.1:5000.")
    if options.format == "fp16" and options.bits != 16:
        refuse(("bits",), "has no meaning with --format fp16. Remove it, or use exl2 or exl3.")
    if options.sweep:
        refuse(("time_limit", "retime"), "has no effect on --sweep. Remove it.")


def _flag(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def parse_flag(text: str) -> Any:
        try:
            return parse(text)
        except KodkodError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parse_flag


def _counts(most: int) -> Callable[[str], tuple[int, ...]]:
    def parse(text: str) -> tuple[int, ...]:
        words = [word.strip() for word in text.split(",")]
        if not all(re.fullmatch(r"[0-9]{1,9}", word) and 1 <= int(word) <= most for word in words):
            raise argparse.ArgumentTypeError(f"'{text}' must be whole numbers from 1 to {most}, joined by commas.")
        return tuple(sorted(set(map(int, words))))

    return parse


def _seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"'{text}' must be a number of seconds above 0, such as 60.")
    return float(text)

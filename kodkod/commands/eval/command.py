"""The flags of `kodkod eval`, and its entry point. Importing this does not import torch."""

import argparse
import json
import re
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from kodkod.commands.eval.report import EvalReport, render_eval
from kodkod.commands.eval.text import LENGTH, ROWS, check_shape, read_enough
from kodkod.errors import KodkodError
from kodkod.hub.locate import fetched, locate
from kodkod.hub.repository import Repository
from kodkod.protocol.types import CacheMode, LoadOptions
from kodkod.settings import flags
from kodkod.settings.schema import KEYS, keys_of
from kodkod.system.progress import progress_bar
from kodkod.terminal import show


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kodkod eval MODEL --text FILE [--reference MODEL] [--cache-mode M] [options]"
    parser.description = "Measures a model's perplexity on a text, and its KL divergence from a reference model."
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a GGUF, a name under --model-dir, or a Hugging Face id")
    add("--text", required=True, type=Path, metavar="FILE", help="UTF-8 text, of which the start is scored")
    add(
        "--reference",
        metavar="MODEL",
        help="the model to compare with; its cache is always FP16, and it never uses int8",
    )
    add("--cache-mode", default="FP16", metavar="M", help=f"of MODEL: {KEYS['cache_mode'].help} (default: FP16)")
    add("--rows", default=str(ROWS), metavar="N", help=f"pieces of the text, each scored alone (default: {ROWS})")
    add("--length", default=str(LENGTH), metavar="N", help=f"tokens in each row (default: {LENGTH})")
    add("--json", action="store_true", help="print the result as JSON")
    flags.add_config(parser)
    loading = parser.add_argument_group("loading, as in serve")
    flags.add_keys(loading, keys_of("eval"))
    loading.add_argument("--reference-devices", metavar="A,B", help="other devices for the reference, such as cpu")


def run(options: argparse.Namespace) -> None:
    with redirect_stdout(sys.stderr):  # whatever a library prints must stay out of the JSON
        report = _measure(options)
    show(json.dumps(asdict(report), indent=2) if options.json else render_eval(report))


def _measure(options: argparse.Namespace) -> EvalReport:
    rows, length = _whole("--rows", options.rows), _whole("--length", options.length)
    check_shape(rows, length)
    mode = CacheMode.parse(options.cache_mode)
    for flag, name in (("MODEL", options.model), ("--reference", options.reference)):
        if name is not None and not name.strip():
            raise KodkodError(f"{flag} is empty. Give a model's folder or its Hugging Face id.")
    text = read_enough(options.text, rows * length)
    settings = flags.settings_of(options)
    # Only where to run is taken from the settings: a server's cache mode or adapters would change the figures unseen.
    placed = LoadOptions(Path(), **{name: getattr(settings, name) for name in keys_of("eval") if KEYS[name].per_model})
    if options.devices is not None and options.gpu_split is None:  # the config's sizes are for its own devices
        placed = replace(placed, gpu_split=())
    placed_reference = _for_reference(placed, options)
    source = locate(options.model, model_dir=settings.model_dir)
    reference_source = None if options.reference is None else locate(options.reference, model_dir=settings.model_dir)

    from kodkod.commands.eval.evaluate import evaluate

    model = _fetched(source, replace(placed, cache_mode=mode))
    reference = None if reference_source is None else _fetched(reference_source, placed_reference)
    bars = partial(progress_bar, terminal_only=True)
    (report,) = evaluate([model], text, reference, rows=rows, length=length, bars=bars)
    return replace(report, model=options.model, reference=options.reference)


def _for_reference(placed: LoadOptions, options: argparse.Namespace) -> LoadOptions:
    if options.reference_devices is None:
        return placed
    if options.reference is None:
        raise KodkodError("--reference-devices has no effect without a reference. Add --reference MODEL, or remove it.")
    try:
        devices = KEYS["devices"].parse(options.reference_devices)
        return replace(placed, devices=devices, gpu_split=(), gpu_layers=None, cpu_moe_offload_layers=0)
    except KodkodError as error:
        raise KodkodError(f"--reference-devices: {error}") from error


def _fetched(source: Path | Repository, options: LoadOptions) -> LoadOptions:
    from kodkod.engine.devices.budgets import check_room

    return replace(options, folder=fetched(source, partial(check_room, options)))


def _whole(flag: str, text: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,18}", text):
        raise KodkodError(f"{flag} is {text[:80]!r}, but it must be a whole number, such as {flag} 16.")
    return int(text)

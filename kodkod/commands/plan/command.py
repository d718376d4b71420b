"""The flags of `kodkod plan`, and its entry point. Importing this does not import torch."""

import argparse
import json
import os
import shutil
import sys
from dataclasses import asdict, replace
from pathlib import Path

from kodkod.errors import KodkodError
from kodkod.hub.locate import locate
from kodkod.settings import flags, values
from kodkod.settings.schema import keys_of

_MOST_GPUS, _LARGEST_GPU = 64, 4096


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kodkod plan MODEL [--gpus 24,24] [--bpw 4.0] [--json] [options]"
    parser.description = "Says whether a model fits, with the plan that serve would use. No weights are read."
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="a folder, a GGUF, a name under models/, or a Hugging Face id")
    add("--gpus", metavar="GB,GB", help="plan for empty cards of these sizes (default: the cards here, as they are)")
    add("--bpw", metavar="BITS", help="plan from config.json alone, for this many bits per weight: 1 to 8, or 16")
    add("--json", action="store_true", help="print the plan as JSON")
    flags.add_config(parser)
    flags.add_keys(parser.add_argument_group("loading, as in serve"), keys_of("plan"))


def run(options: argparse.Namespace) -> None:
    from kodkod.settings.per_model import settings_for

    gpus, bits, given = _gpus(options.gpus), _bits(options.bpw), flags.given(options)
    settings = flags.settings_of(options)
    if not settings.model_name:
        raise KodkodError("No model is given. Run: kodkod plan MODEL, with a folder or a Hugging Face id.")
    source = locate(settings.model_name, settings.revision, settings.model_dir)
    if isinstance(source, Path):
        settings = settings_for(settings, source, configured=True)
    if gpus:  # the config's placement is that of the cards that are here
        here = {name: () for name in ("devices", "gpu_split") if name not in given}
        settings = replace(settings, **here)  # type: ignore[arg-type]

    from kodkod.commands.plan.report import make_report
    from kodkod.commands.plan.source import open_source
    from kodkod.commands.plan.text import render_plan

    checkpoint = open_source(source, bits)
    report = make_report(checkpoint, settings.load_options(checkpoint.folder), gpus)
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    columns = shutil.get_terminal_size((100, 0)).columns
    print(json.dumps(asdict(report), indent=2) if options.json else render_plan(report, columns, colour=colour))


def _gpus(text: str | None) -> list[float]:
    if text is None:
        return []
    sizes = [values.number(word.lower().removesuffix("b").removesuffix("g")) or 0 for word in values.words(text)]
    if not 0 < len(sizes) <= _MOST_GPUS or not all(0 < size <= _LARGEST_GPU for size in sizes):
        raise KodkodError(f"--gpus is '{text[:80]}', but it must list each card's size in GB, such as 24,12.")
    return sizes


def _bits(text: str | None) -> float | None:
    if text is None:
        return None
    bits = values.number(text.lower().removesuffix("bpw")) or 0
    if not (1 <= bits <= 8 or bits == 16):
        raise KodkodError(f"--bpw is '{text[:80]}', but it must be from 1 to 8, such as 4.25, or 16 for plain weights.")
    return bits

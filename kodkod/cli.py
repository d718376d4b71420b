"""The `kodkod` command. Each subcommand imports what it needs, so that only `serve` needs web packages."""

import argparse
import difflib
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from kodkod import __version__
from kodkod.bench import command as bench
from kodkod.doctor import command as doctor
from kodkod.errors import KodkodError
from kodkod.server.settings import KEYS, Settings, flag_for
from kodkod.server.source import Repository, locate

INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_arguments(sys.argv[1:] if arguments is None else arguments)
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("kodkod").setLevel(logging.INFO)
    try:
        status: int | None = options.run(options)
    except KodkodError as error:
        problem = str(error)
    except ModuleNotFoundError as error:
        problem = f"The Python package '{error.name}' is missing. Run ./install.sh, then use .venv/bin/kodkod."
    except KeyboardInterrupt:
        return INTERRUPTED
    else:
        return status or 0
    print(f"kodkod: {problem}", file=sys.stderr)
    return 1


def _serve(options: argparse.Namespace) -> None:
    _on_stop_signal(lambda: _exit_at_once(0))  # until the server takes over, there is nothing to clean up
    from kodkod.server.config import load_settings

    flags = {name: text for name in KEYS if (text := getattr(options, name)) is not None}
    if options.model:
        if "model_name" in flags:
            raise KodkodError(f"Two models are given, '{options.model}' and '{flags['model_name']}'. Remove one.")
        flags["model_name"] = options.model
    settings = load_settings(flags, os.environ, options.config)
    from kodkod.server.serve import serve

    serve(settings)
    _exit_at_once(0)


def _convert(options: argparse.Namespace) -> None:
    if options.format != "exl2" or not options.fast:
        raise KodkodError(
            "Only EXL2 by plain rounding can be written so far: add --format exl2 --fast. "
            "The default, calibrated EXL3, is not available yet."
        )
    if options.output.exists() and not (options.output.is_dir() and not any(options.output.iterdir())):
        raise KodkodError(f"{options.output} already exists. Choose another folder with -o, or remove this one.")
    _on_stop_signal(lambda: _exit_at_once(INTERRUPTED))
    source = locate(options.input)
    if isinstance(source, Repository):
        from kodkod.engine.hub import fetch_model

        source = fetch_model(source.id, source.revision)
    from kodkod.engine.quantize.convert import convert_fast
    from kodkod.progress import progress_bar

    _on_stop_signal(_unwind)  # from here on there is a partial folder to remove
    with progress_bar("Converting") as progress:
        bits = convert_fast(source, options.output, options.bits, options.head_bits, progress)
    print(f"Wrote {options.output} at {bits:.2f} bits per weight.")


def _bench(options: argparse.Namespace) -> int:
    _on_stop_signal(lambda: _exit_at_once(INTERRUPTED))  # rather than wait for open streams
    return bench.run(options)


def _on_stop_signal(action: Callable[[], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: action())


def _exit_at_once(status: int) -> NoReturn:
    """A normal exit would wait for the threads of an unfinished download."""
    sys.stdout.flush()
    os._exit(status)


def _unwind() -> NoReturn:
    _on_stop_signal(lambda: None)  # a second signal must not cut the clean-up short
    raise KeyboardInterrupt


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    # Without abbreviations, a flag added later cannot change what an existing command line means.
    parser = argparse.ArgumentParser(
        "kodkod", description="An OpenAI-compatible server for EXL2, EXL3 and GPTQ models.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"kodkod {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _add_serve_flags(commands.add_parser("serve", help="serve a model over HTTP", allow_abbrev=False))
    _add_convert_flags(commands.add_parser("convert", help="quantize a model", allow_abbrev=False))
    timing = commands.add_parser("bench", help="measure a model's or a server's speed", allow_abbrev=False)
    timing.set_defaults(run=_bench)
    bench.add_flags(timing)
    checking = commands.add_parser("doctor", help="check this machine and its GPUs", allow_abbrev=False)
    checking.set_defaults(run=doctor.run)
    doctor.add_flags(checking)
    serving = list(arguments[:1]) == ["serve"]
    options, unknown = parser.parse_known_args(_attach_values(arguments) if serving else arguments or ["--help"])
    if unknown:
        word = unknown[0].partition("=")[0]
        close = difflib.get_close_matches(word, map(flag_for, KEYS), n=1, cutoff=0.8) if serving else []
        advice = f"Did you mean {close[0]}?" if close else f"See: kodkod {arguments[0]} --help"
        parser.exit(2, f"kodkod: '{word}' is not an argument of this command. {advice}\n")
    return options


def _add_serve_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_serve)
    parser.usage = "kodkod serve [MODEL] [options]"
    parser.epilog = "Each option is also a key in config.yml, and a variable such as TABBY_NETWORK_PORT."
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a folder, a name under --model-dir, or a Hugging Face id (org/name or org/name@branch); "
        "without one, a small chat model is downloaded and converted",
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="settings to lay over config.yml")
    sections = dict.fromkeys(key.section for key in KEYS.values())
    groups = {section: parser.add_argument_group(section) for section in sections}
    for name, key in KEYS.items():
        default = getattr(Settings, name)
        shown = ",".join(f"{item:g}" for item in default) if isinstance(default, tuple) else default
        groups[key.section].add_argument(
            flag_for(name),
            metavar={"single": "VALUE", "switch": "true|false", "list": "A,B"}[key.shape],
            nargs="?" if key.shape == "switch" else None,
            const="true" if key.shape == "switch" else None,
            help=key.help if shown in (None, "") else f"{key.help} (default: {shown})",
        )


def _attach_values(arguments: Sequence[str]) -> list[str]:
    """Join switches and lists to the words that are valid values for them. argparse would give them MODEL too."""
    keys = {flag_for(name): key for name, key in KEYS.items()}
    words, joined = list(arguments), []
    while words:
        word = words.pop(0)
        key = keys.get(word)
        if key and key.shape == "switch":
            word += "=" + (words.pop(0) if words and key.accepts(words[0]) else "true")
        elif key and key.shape == "list" and words and not words[0].startswith("--"):
            word += "=" + words.pop(0)
            while words and key.accepts(words[0]):
                word += "," + words.pop(0)
        joined.append(word)
    return joined


def _add_convert_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_convert)
    add = parser.add_argument
    add("-i", "--input", required=True, metavar="SRC", help="an unquantized model: a folder, or org/name[@branch]")
    add("-o", "--output", required=True, type=Path, metavar="OUT", help="the folder to create")
    add("-b", "--bits", required=True, type=float, help="average bits per weight, such as 4.2")
    add("-hb", "--head-bits", type=int, default=6, metavar="BITS", help="bits for the output layer (default: 6)")
    add("--format", type=str.lower, choices=["exl2", "exl3"], default="exl3", help="only exl2 is available so far")
    add("--fast", action="store_true", help="round to the nearest value, without calibration; required so far")

"""The `kodkod` command. Each subcommand imports what it needs, so that only `serve` needs web packages."""

import argparse
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import NoReturn

from kodkod.commands.bench import command as bench
from kodkod.commands.convert import command as convert
from kodkod.commands.doctor import command as doctor
from kodkod.commands.eval import command as evaluation
from kodkod.commands.foreign_flags import advice_for, known_advice
from kodkod.commands.plan import command as plan
from kodkod.errors import KodkodError
from kodkod.hub.locate import fetched, locate
from kodkod.settings import flags
from kodkod.settings.schema import keys_of
from kodkod.system import logs
from kodkod.system.progress import progress_bar
from kodkod.terminal import show, tell, tell_traceback
from kodkod.version import __version__

INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_arguments(sys.argv[1:] if arguments is None else arguments)
    sys.excepthook = tell_traceback
    logs.use_format()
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
    tell(f"kodkod: {problem}")
    return 1


def _serve(options: argparse.Namespace) -> NoReturn:
    _on_stop_signal(lambda: _exit_at_once(0))  # until the server takes over, there is nothing to clean up
    with logs.held_back():  # the settings have warnings, and also say what form those take
        settings = flags.settings_of(options, warn_ignored=True)
        logs.use_format(as_json=settings.log_format == "json")
    logging.captureWarnings(True)
    logging.getLogger("kodkod").setLevel(settings.log_level)
    from kodkod.server.serve import serve

    try:
        serve(settings)
    except KodkodError as error:
        if settings.log_format != "json":
            raise
        logging.getLogger("kodkod").critical("%s", error)
        _exit_at_once(1)
    _exit_at_once(0)


def _download(options: argparse.Namespace) -> None:
    from kodkod.hub.download import Download, download
    from kodkod.settings.load import load_settings

    repo_id = options.repository or _repository_among(options.include + options.exclude)
    include, exclude = (
        tuple(word for word in words if word != repo_id) for words in (options.include, options.exclude)
    )
    wanted = Download(repo_id, options.revision, options.folder_name, options.token, include or ("*",), exclude)
    parent = load_settings({"model_dir": options.model_dir}, os.environ, options.config, warn_ignored=False).model_dir
    _on_stop_signal(_unwind)
    try:
        with progress_bar("Downloading", in_bytes=True) as progress:
            folder = download(wanted, parent, progress, threading.Event())
    except KeyboardInterrupt:
        tell("Stopped. Run the same command to go on from here.")
        raise
    show(str(folder))


def _repository_among(patterns: list[str]) -> str:
    """Find REPO, which argparse gives to --include or --exclude when it follows them."""
    if len(patterns) > 1:
        for word in reversed(patterns):
            if "/" in word and not set("*?[") & set(word):
                return word
    raise KodkodError("No repository is given. Run: kodkod download OWNER/NAME[@REVISION]")


def _convert(options: argparse.Namespace) -> None:
    _on_stop_signal(lambda: _exit_at_once(INTERRUPTED))
    convert.run(options, before_writing=lambda: _on_stop_signal(_unwind))  # from then on there are files to tidy


def _stoppable(run: Callable[[argparse.Namespace], int | None], options: argparse.Namespace) -> int | None:
    _on_stop_signal(lambda: _exit_at_once(INTERRUPTED))  # nothing needs tidying, and open streams would delay the exit
    return run(options)


def _join(options: argparse.Namespace) -> None:
    _on_stop_signal(lambda: _exit_at_once(0))
    settings = flags.settings_of(options)
    if not settings.model_name:
        raise KodkodError("No model is given. Run: kodkod join HOST:PORT MODEL, with a copy of the server's model.")
    folder = fetched(locate(settings.model_name, settings.revision, settings.model_dir))
    from kodkod.engine.parallel.join import join

    _on_stop_signal(_unwind)  # from here on there are ranks to end
    with suppress(KeyboardInterrupt):
        join(options.address, replace(settings.load_options(folder), tensor_parallel=True), settings.lora_dir)


def _on_stop_signal(action: Callable[[], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: action())


def _exit_at_once(status: int) -> NoReturn:
    """Exit without clean-up, since a normal exit would wait for the threads of an unfinished download."""
    sys.stdout.flush()
    os._exit(status)


def _unwind() -> NoReturn:
    _on_stop_signal(lambda: None)  # a second signal must not cut the clean-up short
    raise KeyboardInterrupt


def _parser() -> argparse.ArgumentParser:
    # Without abbreviations, a flag added later cannot change what an existing command line means.
    parser = argparse.ArgumentParser(
        "kodkod",
        description="An OpenAI-compatible server for GGUF, EXL3, EXL2, GPTQ, AWQ, FP8 and FP4 models.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"kodkod {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary, add_flags, run in (
        ("serve", "serve a model over HTTP", flags.add_flags, _serve),
        ("plan", "see whether a model fits, without loading it", plan.add_flags, plan.run),
        ("join", "lend GPUs to a server on another machine", _add_join_flags, _join),
        ("download", "download a model into model_dir", _add_download_flags, _download),
        ("convert", "quantize a model to EXL3 or EXL2", convert.add_flags, _convert),
        ("eval", "measure perplexity and KL divergence", evaluation.add_flags, partial(_stoppable, evaluation.run)),
        ("bench", "measure a model's or a server's speed", bench.add_flags, partial(_stoppable, bench.run)),
        ("doctor", "check this machine and its GPUs", doctor.add_flags, doctor.run),
    ):
        command = commands.add_parser(name, help=summary, allow_abbrev=False)
        command.set_defaults(run=run)
        add_flags(command)
    return parser


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser, words = _parser(), list(arguments or ["--help"])
    if words[0].startswith("-") and words[0] not in parser._option_string_actions:
        words.insert(0, "serve")  # TabbyAPI serves without a subcommand
    command, own = words[0], _flags_of(parser, words[0])
    if command in ("serve", "plan", "join", "eval"):
        words = flags.attach_values(words)
    # Before argparse, which would read -cf as -c f, and would name a missing flag sooner than the foreign one.
    names = (word.partition("=")[0] for word in takewhile("--".__ne__, words) if own)
    unknown = [name for name in names if name not in own and _is_foreign(command, own, name)]
    if not unknown:
        options, unknown = parser.parse_known_args(words)
    if unknown:
        word = unknown[0].partition("=")[0]
        parser.exit(2, f"kodkod: '{word}' is not an argument of this command. {advice_for(command, own, word)}\n")
    return options


def _flags_of(parser: argparse.ArgumentParser, command: str) -> list[str]:
    (commands,) = (action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    return list(commands[command]._option_string_actions) if command in commands else []


def _is_foreign(command: str, own: list[str], word: str) -> bool:
    return (word.startswith("--") and " " not in word) or known_advice(command, own, word) is not None


def _add_join_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kodkod join HOST:PORT MODEL [options]"
    parser.epilog = "Joining needs a copy of the server's secret file. Nothing between the machines is encrypted."
    parser.add_argument("address", metavar="HOST:PORT", help="the server's tensor_parallel_address")
    parser.add_argument("model", metavar="MODEL", help="this machine's copy of the model, or its Hugging Face id")
    flags.add_config(parser)
    flags.add_keys(parser, keys_of("join"))


def _add_download_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kodkod download REPO [options]"
    parser.epilog = "A download that was stopped goes on when the command is run again."
    add = parser.add_argument
    add(
        "repository", nargs="?", metavar="REPO", help="a Hugging Face id: org/name, and any @branch, /folder or :Q4_K_M"
    )
    add("--revision", help="branch, tag or commit (default: main)")
    add("--folder-name", metavar="NAME", help="the folder to create (default: the repository's name)")
    add("--token", help="for a private or gated model (default: HF_TOKEN, or that of 'hf auth login')")
    add("--include", nargs="+", action="extend", default=[], metavar="GLOB", help="only the files that match")
    add("--exclude", nargs="+", action="extend", default=[], metavar="GLOB", help="not the files that match")
    add("--model-dir", default="", metavar="DIR", help="where to create the folder (default: the config's model_dir)")
    flags.add_config(parser)

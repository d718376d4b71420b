"""The flags of `kodkod serve`: one for each key, TabbyAPI's included. Only the standard library is used."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from kodkod.errors import KodkodError
from kodkod.settings import values
from kodkod.settings.ignored import IGNORED, RENAMED, SHORT_FLAGS
from kodkod.settings.schema import KEYS, Settings, flag_for

_SHAPES = {name: key.shape for name, key in KEYS.items()} | {name: key.shape for name, key in IGNORED.items()}
_SHAPES |= {old: _SHAPES[new] for old, new in RENAMED.items()}
_METAVARS = {"switch": "true|false", "list": "A,B", "names": "A,B", "adapters": "A,B", "variables": "JSON"}

NAMES = {flag_for(name): name for name in _SHAPES}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kodkod serve [MODEL] [options]"
    parser.epilog = "Each option is also a key in config.yml, and a variable such as TABBY_NETWORK_PORT."
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a folder, a GGUF file, a name under --model-dir, or a Hugging Face id (org/name, org/name@branch, "
        "org/name/folder or org/name:Q4_K_M); "
        "without one, a small chat model is downloaded and converted",
    )
    add_config(parser)
    for section in dict.fromkeys(key.section for key in KEYS.values()):
        add_keys(parser.add_argument_group(section), [name for name, key in KEYS.items() if key.section == section])
    for name in (*IGNORED, *RENAMED):
        parser.add_argument(flag_for(name), help=argparse.SUPPRESS)


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="settings to lay over config.yml")


def add_keys(group: argparse._ActionsContainer, names: Sequence[str]) -> None:
    for name in names:
        key, default = KEYS[name], getattr(Settings(), name)
        shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
        group.add_argument(
            flag_for(name),
            metavar=_METAVARS.get(key.shape, "VALUE"),
            nargs="?" if key.shape == "switch" else None,
            help=key.help if shown in (None, "", {}) else f"{key.help} (default: {shown})",
        )


def given(options: argparse.Namespace) -> dict[str, str]:
    """The text of each flag that was used, by its key's name."""
    flags = {name: text for name in _SHAPES if (text := getattr(options, name, None)) is not None}
    if options.model:
        if "model_name" in flags:
            raise KodkodError(f"Two models are given, '{options.model}' and '{flags['model_name']}'. Remove one.")
        flags["model_name"] = options.model
    return flags


def settings_of(options: argparse.Namespace, *, warn_ignored: bool = False) -> Settings:
    """The settings that a command runs with: its flags, over the variables and the files."""
    from kodkod.settings.load import load_settings  # needs PyYAML, which `bench` runs without

    return load_settings(given(options), os.environ, options.config, warn_ignored=warn_ignored)


def attach_values(arguments: Sequence[str]) -> list[str]:
    """Join switches and lists to the words that are valid values for them. argparse would give them MODEL too."""
    words, joined = [SHORT_FLAGS.get(word, word) for word in arguments], []
    while words:
        word = words.pop(0)
        name = NAMES.get(word, "")
        shape = _SHAPES.get(name)
        if shape == "switch":
            word += "=" + (words.pop(0) if words and _is_value(name, words[0]) else "true")
        elif shape in ("list", "names", "adapters") and words and not words[0].startswith("--"):
            word += "=" + words.pop(0)
            while words and not words[0].startswith("--") and _is_value(name, words[0]):
                word += "," + words.pop(0)
        joined.append(word)
    return joined


def _is_value(name: str, word: str) -> bool:
    if name == "use_as_default":
        return values.key_name(word) in _SHAPES
    if name == "api_servers":
        return word.lower() in ("oai", "kobold")
    if name in KEYS:
        return values.is_unset(word) or KEYS[name].accepts(word)
    if _SHAPES[name] == "switch":
        return values.is_unset(word) or word.lower() in values.TRUTH
    return values.number(word) is not None

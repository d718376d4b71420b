"""Telling whether a model's files are still those that were read, without reading them again."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from kodkod.checkpoint.gguf.files import gguf_files
from kodkod.checkpoint.stamps import Stamp, stamp_of
from kodkod.errors import KodkodError

# Not every file: a log that is written beside the weights would make each load start over.
_READ = re.compile(
    r"(?!\.)(.*\.(safetensors|jinja|model)|.*(config|token|template).*\.json"
    r"|(modules|tekken|vocab)\.json|(merges|vocab)\.txt|tabby_config\.yml)"
)

Version = Mapping[Path, frozenset[Stamp]]
"""For each file or folder, the stamps of its files. One that does not exist has none."""


def version_of(*paths: Path) -> dict[Path, frozenset[Stamp]]:
    return {path: _stamps(path) for path in paths}


def has_changed(version: Version) -> bool:
    return version_of(*version) != version


def _stamps(path: Path) -> frozenset[Stamp]:
    try:
        files = [path / name for name in os.listdir(path) if _READ.fullmatch(name)]
    except OSError:
        files = [path]
    with suppress(KodkodError):
        parts, mtp = gguf_files(path)
        files += [*parts, *filter(None, [mtp])]
    return frozenset(filter(None, map(stamp_of, files)))

"""Telling whether a model's files are still those that were read, without reading them again."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

# Not every file: a log that is written beside the weights would make each load start over.
_READ = re.compile(
    r"(?!\.)(.*\.(safetensors|jinja|model)|.*(config|token|template).*\.json"
    r"|(modules|tekken|vocab)\.json|(merges|vocab)\.txt|tabby_config\.yml)"
)

Stamp = tuple[str, int, int, int]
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
    return frozenset(filter(None, map(_stamp, files)))


def _stamp(file: Path) -> Stamp | None:
    """A file's identity. It includes ctime, since a copy can keep its original's size and mtime."""
    try:
        status = file.stat()
    except OSError:
        return None
    return os.path.realpath(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns

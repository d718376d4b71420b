"""What tells one version of a file from another."""

import os
from pathlib import Path

Stamp = tuple[str, int, int, int]


def stamp_of(file: Path) -> Stamp | None:
    """A file's identity. It includes ctime, since a copy can keep its original's size and mtime."""
    try:
        status = file.stat()
    except OSError:
        return None
    return os.path.realpath(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns

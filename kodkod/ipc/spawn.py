"""The import path for a child process, so that it runs the same modules as this one."""

import os
import sys
from pathlib import Path

_ROOT = str(Path(__file__).absolute().parents[2])


def python_path() -> str:
    """For PYTHONPATH. The empty entry of `python -c` or a notebook follows the working directory, which may no longer
    be the checkout that it found, and may now hold other modules."""
    entries = [os.path.abspath(entry) for entry in sys.path if entry]
    return os.pathsep.join(entries if _ROOT in entries else [_ROOT, *entries])

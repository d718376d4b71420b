"""The import path for a child process, so that it runs the same modules as this one."""

import os
import sys

_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def python_path() -> str:
    """For PYTHONPATH. A checkout may have been found through a working directory that the caller has since left."""
    entries = [os.path.abspath(entry) for entry in sys.path]
    return os.pathsep.join(entries if _ROOT in entries else [_ROOT, *entries])

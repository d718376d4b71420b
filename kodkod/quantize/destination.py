"""Whether a conversion may write to a folder. Free of torch, so that it can be asked before a download."""

from pathlib import Path

from kodkod.checkpoint.folder import UNFINISHED
from kodkod.errors import KodkodError
from kodkod.system.files import is_present

PARTIAL = ".partial-"


def check_free(output: Path, *, resumable: bool = False) -> None:
    try:
        if not is_present(output):
            return
        names = [path.name for path in output.iterdir()] if output.is_dir() else None
    except OSError as error:
        raise KodkodError(f"{output} cannot be read: {error.strerror}. Choose another folder with -o.") from error
    if names is not None and UNFINISHED in names:
        if not resumable:
            raise KodkodError(f"{output} holds an unfinished conversion. Finish it, or choose another folder with -o.")
    elif names is None or any(not name.startswith(PARTIAL) for name in names):
        raise KodkodError(f"{output} already exists, and nothing is overwritten. Choose a new or empty folder with -o.")

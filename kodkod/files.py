"""Reading the user's files, with a clear refusal of whatever only stands in for one."""

import codecs
from pathlib import Path

from kodkod.errors import KodkodError


def is_present(path: Path) -> bool:
    """True for a dangling link too, which has a message of its own."""
    return path.exists() or path.is_symlink()


def read_start(path: Path, count: int = -1) -> bytes:
    """The first `count` bytes of a file, or all of it."""
    if path.is_symlink() and not path.exists():
        raise KodkodError(
            f"{path} is a link to {path.readlink()}, which does not exist. "
            "Download the model again, or copy it with its links followed (cp -rL)."
        )
    try:
        with path.open("rb") as file:
            data = file.read(count)
    except OSError as error:
        raise KodkodError(f"{path} cannot be read: {error.strerror}. Check the file and its permissions.") from error
    if data.startswith(b"version https://git-lfs"):
        raise KodkodError(
            f"{path} is a Git LFS pointer, not the file itself. Install Git LFS and run 'git lfs pull' in "
            f"{path.parent}, or give the model's Hugging Face id instead of a folder."
        )
    return data


def read_text(path: Path) -> str:
    try:
        return read_start(path).decode("utf-8-sig")
    except UnicodeError as error:
        raise KodkodError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8, or download it again.") from error


def read_opening(path: Path, limit: int, flag: str) -> str:
    """Up to `limit` bytes of the text that `flag` names, which may be a whole corpus or a pipe."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(limit)
    except (OSError, RuntimeError) as error:  # the second is for an unknown ~user
        cause = error.strerror if isinstance(error, OSError) else "No such home directory"
        raise KodkodError(f"The text {path} cannot be read: {cause}. Give {flag} a UTF-8 text file.") from error
    fix = f"Save it as plain UTF-8 text, or give {flag} another file."
    if data.startswith(b"PAR1\x15"):
        raise KodkodError(f"{path} is a Parquet file, which is not read. {fix}")
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(data, final=len(data) < limit)
    except UnicodeDecodeError as error:
        raise KodkodError(f"{path} is not UTF-8 text: byte {error.start} is invalid. {fix}") from error
    if "\0" in text:
        raise KodkodError(f"{path} is not UTF-8 text: it holds zero bytes, as UTF-16 and binary files do. {fix}")
    return text.removeprefix("\ufeff")

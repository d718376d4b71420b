"""Reading a model's files, with a clear refusal of whatever only stands in for one."""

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

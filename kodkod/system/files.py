"""Reading the user's files, with clear refusals of broken links and LFS pointers, and writing small ones safely."""

import codecs
import json
import logging
import os
import re
import secrets
import stat
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from kodkod.errors import KodkodError

logger = logging.getLogger(__name__)

_DEEPEST = 64  # printing or copying a value recurses
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def is_present(path: Path) -> bool:
    """Whether the path exists. A dangling link counts, since reading it has a message of its own."""
    return path.exists() or path.is_symlink()


def read_start(path: Path, count: int = -1) -> bytes:
    """The first `count` bytes of a file, or all of it."""
    if path.is_symlink() and not path.exists():
        raise KodkodError(
            f"{path} is a link to {path.readlink()}, which does not exist. "
            "Download the model again, or copy it with its links followed (cp -rL)."
        )
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # a pipe might never open, and a device never end
            raise KodkodError(f"{path} is not an ordinary file. Put the file itself there.")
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


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = parse_json(read_start(path))
    except ValueError as error:
        raise KodkodError(f"{path} is not valid JSON: {error}. Mend it or download it again.") from error
    if not isinstance(content, dict):
        raise KodkodError(f"{path} should hold a JSON object. Download it again.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if is_present(path) else {}


def parse_json(data: bytes) -> Any:
    """Parse JSON into data that is safe to quote in a message or a reply, or raise a ValueError."""
    text, too_deep = data.decode(json.detect_encoding(data)), ValueError(f"it is nested more than {_DEEPEST} deep")
    try:
        content = json.loads(text)
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [[content]]
    for _ in range(_DEEPEST + 1):
        items = (item for node in level for item in (node.values() if isinstance(node, dict) else node))
        level = [item for item in items if isinstance(item, (dict, list))]
    if level:
        raise too_deep
    if _SURROGATE.search(text):
        json.dumps(content, ensure_ascii=False).encode()  # fails on half of a pair
    return content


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


def write_whole(path: Path, text: str, *, mode: int = 0o666, replace: bool = True) -> None:
    """Write a file so that it appears whole or not at all, even on a full disk. Raises OSError."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if not replace:
            try:
                return os.link(partial, path)
            except OSError:  # the file exists, or this file system has no links
                if os.path.lexists(path):
                    raise
        partial.replace(path)
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def shut_out_others(path: Path) -> None:
    """Remove other users' access to a file. Group access stays, and a linked or foreign file only gets a warning."""
    with suppress(OSError):  # a symbolic link, or a read-only mount
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if status.st_uid == os.geteuid() and status.st_nlink == 1 and status.st_mode & stat.S_IRWXO:
                os.fchmod(descriptor, stat.S_IMODE(status.st_mode) & ~stat.S_IRWXO)
                logger.info("Every user of this machine could open %s, so that access was removed.", path)
        finally:
            os.close(descriptor)
    with suppress(OSError):
        if path.stat().st_mode & (stat.S_IROTH | stat.S_IWOTH):
            logger.warning("Every user of this machine can open %s. Run: chmod o= %s", path, path.resolve())


_LONGEST_PART, _LONGEST_NAME = 240, 1024  # bytes; a part leaves room for a suffix within a file system's 255


def inside(directory: Path, name: str, what: str) -> Path:
    """The path for a name that a client sent. `what` says what is named, such as "model".

    Only the name is judged: links in the directory are its owner's, and may lead anywhere.
    """
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
    if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", name):
        fault = "holds a control character"
    elif len(name.encode()) > _LONGEST_NAME or any(len(part.encode()) > _LONGEST_PART for part in parts):
        fault = "is too long"
    elif name.startswith(("/", "\\")) or any(PureWindowsPath(part).drive for part in parts):
        fault = "is an absolute path"
    elif not "".join(parts).strip():
        fault = "is empty"
    elif any(not part.strip(". ") for part in parts):  # Windows drops final dots and spaces
        fault = "leads out of its folder"
    else:
        return directory.joinpath(*parts)
    shown = repr(name if len(name) <= 80 else name[:80] + "...")
    raise KodkodError(f"The {what} name {shown} {fault}. Give a name within the folder '{directory.name}'.")

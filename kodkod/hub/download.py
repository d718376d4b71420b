"""Downloading a Hugging Face repository into a folder that appears only when it is whole.

Until then its files lie in a hidden folder beside it, under names made from their hashes. So a later attempt goes on
with each file that is still the same, and can never mix two versions of one.
"""

import hashlib
import logging
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from filelock import FileLock, Timeout

from kodkod.checkpoint.gguf.names import bitrate_of, stem_of
from kodkod.errors import KodkodError
from kodkod.hub.cache import gguf_downloads
from kodkod.hub.choice import chosen_gguf, files_to_download, model_folders, own_files
from kodkod.hub.client import RemoteFile, branches, list_files
from kodkod.hub.repository import Repository, parse_repository
from kodkod.hub.transfer import Transfer
from kodkod.system.files import inside
from kodkod.system.progress import Progress

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Download:
    """What to fetch. `include` and `exclude` are shell patterns within the model; `timeout` is the total seconds."""

    repo_id: str
    revision: str | None = None
    folder_name: str | None = None
    token: str | None = field(default=None, repr=False)
    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()
    timeout: float | None = None


def download(wanted: Download, parent: Path, progress: Progress | None, cancelled: threading.Event) -> Path:
    """Download into a new folder in `parent`. `progress` gets the bytes on disk and their total, on this thread."""
    source = parse_repository(wanted.repo_id.strip(), (wanted.revision or "").strip() or None)
    given = (wanted.folder_name or "").strip()
    target = inside(parent, given or _joined(source.id.split("/")[1], _variant(source)), "folder")
    source = replace(source, token=(wanted.token or "").strip() or None)
    if source.token and not re.fullmatch(r"[!-~]+", source.token):
        raise KodkodError("The token holds a space or a character that no token has. Copy it again.")
    transfer = Transfer(source, wanted.timeout, cancelled)
    folder, files = _lifted(transfer.ask(lambda: _choose(source, wanted, target)))
    try:
        targets = [target]  # and a second name, in case another branch has the first
        if not given and (source.revision or (_is_taken(target) and transfer.ask(lambda: branches(source)))):
            targets.append(inside(parent, _joined(target.name, source.revision or "main"), "folder"))
        return _settle(files, [each / folder for each in targets], transfer, progress)
    except OSError as error:
        raise KodkodError(
            f"{source} cannot be saved in {target}: {error.strerror or error}. Mend that and try again; "
            "it goes on from where it stopped."
        ) from error


def _variant(source: Repository) -> str:
    """What tells the model from the others in its repository."""
    if not source.names_gguf:
        return source.folder
    named = source.tag or source.folder
    return bitrate_of(named) or stem_of(named)


def _joined(name: str, variant: str) -> str:
    return f"{name}-{re.sub(r'[^A-Za-z0-9_.-]+', '-', variant)}" if variant else name


def _choose(source: Repository, wanted: Download, target: Path) -> list[RemoteFile]:
    """The files to fetch, under their names within the model."""
    listed = {file.name: file for file in list_files(source)}
    chooses = source.names_gguf or all(pattern.strip() in ("", "*") for pattern in wanted.include)
    if chooses and (first := chosen_gguf(source, listed)):
        paths = {PurePosixPath(path).name: path for path in gguf_downloads(source, first, list(listed))}
        logger.info("Fetching %s.", first)
    else:
        paths = own_files(source, listed)
    own = {name: replace(listed[path], name=name) for name, path in paths.items()}
    for name in own:
        inside(target, name, "listed file")
    names, unused = files_to_download(source, own, wanted.include, wanted.exclude)
    if unused:
        message = "Leaving out %d files (%s) that kodkod does not read, such as %s. Include '**' to get everything."
        logger.info(message, len(unused), _size(sum(own[name].size for name in unused)), unused[0])
    return [own[name] for name in names if name not in unused]


def _lifted(files: list[RemoteFile]) -> tuple[str, list[RemoteFile]]:
    """Split off the model's folder if all files lie in it, so that another model can later come beside it."""
    folders = model_folders([file.name for file in files])
    if len(folders) != 1 or not all(file.name.startswith(f"{folders[0]}/") for file in files):
        return "", files
    return folders[0], [replace(file, name=file.name.removeprefix(f"{folders[0]}/")) for file in files]


def _settle(files: list[RemoteFile], targets: list[Path], transfer: Transfer, progress: Progress | None) -> Path:
    """The first of the targets that already has these files, or that is free and is given them."""
    targets = sorted(targets, key=lambda target: not _is_taken(target))
    for target in targets:
        paths = {file: inside(target, file.name, "listed file") for file in files}
        if not _is_taken(target):
            with _holding(work := target.with_name(f".{target.name}.download"), target):
                if not _is_taken(target):  # unless another download finished just now
                    _bring(paths, work, target, transfer, progress)
                    return target
        if (fault := _difference(paths, target, transfer)) is None:
            logger.info("%s is already in %s.", transfer.source, target)
            return target
        if target != targets[-1]:
            logger.info("%s %s, so %s goes in %s.", target, fault, transfer.source, targets[-1])
    raise KodkodError(
        f"{target} already exists, but {fault}: it may hold another version or choice of files. Nothing was changed. "
        "Give another folder name, or remove that folder."
    )


def _is_taken(target: Path) -> bool:
    return target.is_symlink() or (target.exists() and (not target.is_dir() or any(target.iterdir())))


def _difference(paths: dict[RemoteFile, Path], target: Path, transfer: Transfer) -> str | None:
    """How the folder differs from these files, in words."""
    different = [file for file, path in paths.items() if not path.is_file() or path.stat().st_size != file.size]
    if not different:
        logger.info("%s exists. Comparing its files with the repository's.", target)
        different = transfer.compare(paths)
    if not different:
        return None
    return f"{'has another' if paths[different[0]].exists() else 'lacks'} {different[0].name}"


@contextmanager
def _holding(work: Path, target: Path) -> Iterator[None]:
    """Lock the hidden folder for one download. The system releases the lock if this process is killed."""
    work.mkdir(parents=True, exist_ok=True)
    path = work / "lock"
    try:
        lock = FileLock(path).acquire(blocking=False)
    except (Timeout, FileNotFoundError):  # the second, if its last holder has just removed the folder
        raise KodkodError(f"{target} is already being downloaded. Wait for that, or stop it.") from None
    with lock:
        try:
            yield
        finally:
            if list(work.iterdir()) == [path]:
                path.unlink()
                with suppress(OSError):  # the next download may have moved in
                    work.rmdir()


def _bring(
    paths: dict[RemoteFile, Path], work: Path, target: Path, transfer: Transfer, progress: Progress | None
) -> None:
    whole = work / "whole"
    parts = {file: work / _part_name(file) for file in paths}
    places = {file: whole / path.relative_to(target) for file, path in paths.items()}
    for file, part in parts.items():
        if places[file].is_file() and (file.sha256 or file.git_id):
            places[file].replace(part)  # an earlier attempt ended during the last step
        if _length(part) > file.size:
            part.unlink()
    shutil.rmtree(whole, ignore_errors=True)
    total = sum(file.size for file in parts)
    _check_space(work, total - sum(map(_length, parts.values())))

    def tick() -> None:
        if progress is not None:
            progress(sum(map(_length, parts.values())), total)

    pending = parts
    for _ in range(2):  # what an earlier attempt left may have suffered, so a file gets a second chance
        pending = {file: parts[file] for file in transfer.fetch(pending, tick)}
        for part in pending.values():
            part.unlink()
    if pending:
        raise KodkodError(
            f"{next(iter(pending)).name} arrived twice with another hash than is listed. Try again later."
        )
    for file, part in parts.items():
        places[file].parent.mkdir(parents=True, exist_ok=True)
        part.rename(places[file])
    whole.rename(target)  # fails rather than replace anything but an empty folder
    for leftover in work.glob("*.part"):
        leftover.unlink()


def _part_name(file: RemoteFile) -> str:
    identity = f"{file.name} {file.size} {file.sha256 or file.git_id or file.url}"
    return hashlib.sha256(identity.encode()).hexdigest()[:32] + ".part"


def _length(part: Path) -> int:
    return part.stat().st_size if part.exists() else 0


def _check_space(work: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(work).free):
        raise KodkodError(
            f"The download needs {_size(needed)} more, but the disk of {work.parent} has {_size(free)} free. "
            "Make room, or choose another folder."
        )


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"

"""Downloading a Hugging Face repository into a folder that appears only when it is whole.

Until then its files lie in a hidden folder beside it, under names made from their hashes. So a later attempt goes on
with each file that is still the same, and can never mix two versions of one.
"""

import fcntl
import hashlib
import logging
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from kodkod.engine import hub
from kodkod.errors import KodkodError
from kodkod.server.source import Repository, inside, repository
from kodkod.server.transfer import RemoteFile, Transfer, list_files

logger = logging.getLogger(__name__)

_FOREIGN_FOLDERS = ("onnx", "openvino", "coreml", "original", "runs")
_FOREIGN_WEIGHTS = re.compile(
    r".*\.(onnx(_data)?|gguf|h5|msgpack|ot|tflite|pth?|ckpt)|(pytorch_model|adapter_model|training_args).*\.bin(\..+)?"
)


@dataclass(frozen=True)
class Download:
    """`include` and `exclude` are shell patterns for whole paths. `timeout` is in seconds, for everything."""

    repo_id: str
    revision: str | None = None
    folder_name: str | None = None
    token: str | None = field(default=None, repr=False)
    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()
    timeout: float | None = None


def download(
    wanted: Download, parent: Path, progress: Callable[[int, int], None] | None, cancelled: threading.Event
) -> Path:
    """The new folder in `parent`. `progress` is given the bytes on disk and their total, on the caller's thread."""
    source = repository(wanted.repo_id.strip(), (wanted.revision or "").strip() or None)
    target = inside(parent, (wanted.folder_name or "").strip() or source.id.split("/")[1], "folder")
    token = (wanted.token or "").strip() or None
    if token and not re.fullmatch(r"[!-~]+", token):
        raise KodkodError("The token holds a space or a character that no token has. Copy it again.")
    where = hub.place(source.id, source.revision)
    transfer = Transfer(source.id, where, token, wanted.timeout, cancelled)
    listed = transfer.ask(lambda: list_files(source.id, source.revision, token))
    paths = {file: inside(target, file.name, "listed file") for file in listed}
    files = _choose(listed, wanted, where, lambda: transfer.ask(lambda: hub.branches(source.id, token)))
    paths = {file: paths[file] for file in files}
    work = target.with_name(f".{target.name}.download")
    try:
        if not _is_taken(target):
            with _holding(work, target):
                if not _is_taken(target):  # unless another download finished just now
                    _bring(paths, work, target, transfer, progress)
                    return target
        _check_same(paths, target, source, transfer)
    except OSError as error:
        raise KodkodError(
            f"{where} cannot be saved in {target}: {error.strerror or error}. Mend that and try again; "
            "it goes on from where it stopped."
        ) from error
    logger.info("%s is already in %s.", where, target)
    return target


def _choose(listed: list[RemoteFile], wanted: Download, where: str, branches: Callable[[], str]) -> list[RemoteFile]:
    include = [pattern.strip() for pattern in wanted.include if pattern.strip()] or ["*"]
    names = [file.name for file in listed if PurePosixPath(file.name).name not in hub.WORK_FILES]
    if not any(name.endswith((".safetensors", ".bin", ".pt", ".pth")) for name in names):
        _report_no_weights(where, names, branches(), insisted=include != ["*"])
    files = [
        file
        for file in listed
        if any(_fits(file, pattern) for pattern in include)
        and not any(_fits(file, pattern.strip()) for pattern in wanted.exclude)
    ]
    if not files:
        raise KodkodError(f"No file of {where} is left by include and exclude. It has: {', '.join(names[:20])}.")
    if include == ["*"] and (unused := _unused(files)):
        logger.info(
            "Leaving out %d files (%s) that kodkod does not read, such as %s. Include '**' to get everything.",
            len(unused),
            _size(sum(file.size for file in unused)),
            unused[0].name,
        )
        return [file for file in files if file not in unused]
    return files


def _report_no_weights(where: str, names: list[str], branches: str, *, insisted: bool) -> None:
    gguf = any(name.lower().endswith(".gguf") for name in names)
    problem = (
        f"{where} is a GGUF model, which does not run in kodkod. Choose an EXL3, EXL2 or GPTQ version of it."
        if gguf
        else f"{where} holds no weights. EXL2 and EXL3 repositories usually leave the main branch empty and keep each "
        f"bitrate on a branch of its own: give one as the revision.{branches}"
    )
    if not insisted and (gguf or branches or "config.json" not in names):
        raise KodkodError(problem)
    logger.warning("%s", problem)


def _fits(file: RemoteFile, pattern: str) -> bool:
    return fnmatchcase(file.name, pattern + "*" if pattern.endswith("/") else pattern)


def _unused(files: list[RemoteFile]) -> list[RemoteFile]:
    """Copies of the safetensors weights for other runtimes, and what training and conversion left behind."""
    paths = {file: PurePosixPath(file.name) for file in files}
    doubles = [path for path in paths.values() if path.name in hub.WORK_FILES or path.name.startswith("consolidated")]
    covered = {path.parent for path in paths.values() if path.suffix == ".safetensors" and path not in doubles}
    return [
        file
        for file, path in paths.items()
        if (path.parent in covered and (path in doubles or _FOREIGN_WEIGHTS.fullmatch(path.name)))
        or (PurePosixPath() in covered and len(path.parts) > 1 and path.parts[0] in _FOREIGN_FOLDERS)
    ]


def _is_taken(target: Path) -> bool:
    return target.is_symlink() or (target.exists() and (not target.is_dir() or any(target.iterdir())))


def _check_same(paths: dict[RemoteFile, Path], target: Path, source: Repository, transfer: Transfer) -> None:
    different = [file for file, path in paths.items() if not path.is_file() or path.stat().st_size != file.size]
    if not different:
        logger.info("%s exists. Comparing its files with the repository's.", target)
        different = transfer.compare(paths)
    if different:
        example = target.name + "-" + re.sub(r"[^\w.-]+", "-", source.revision or "main")
        fault = "has another" if paths[different[0]].exists() else "lacks"
        raise KodkodError(
            f"{target} already exists, but {fault} {different[0].name}: it may hold another revision or choice of "
            f"files. Nothing was changed. Give another folder name, such as {example}, or remove that folder."
        )


@contextmanager
def _holding(work: Path, target: Path) -> Iterator[None]:
    """The hidden folder, for one download at a time. The system releases the lock if this process is killed."""
    work.mkdir(parents=True, exist_ok=True)
    path = work / "lock"
    with path.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(lock.fileno()), path.stat()):  # its last holder has removed it
                raise BlockingIOError
        except (BlockingIOError, FileNotFoundError):
            raise KodkodError(f"{target} is already being downloaded. Wait for that, or stop it.") from None
        try:
            yield
        finally:
            if list(work.iterdir()) == [path]:
                path.unlink()
                with suppress(OSError):  # the next download may have moved in
                    work.rmdir()


def _bring(
    paths: dict[RemoteFile, Path],
    work: Path,
    target: Path,
    transfer: Transfer,
    progress: Callable[[int, int], None] | None,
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

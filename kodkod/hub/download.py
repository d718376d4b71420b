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
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from kodkod.errors import KodkodError
from kodkod.hub import client
from kodkod.hub.listing import FOREIGN_FOLDERS, WORK_FILES, choose_a_folder, model_folders, weight_files
from kodkod.hub.locate import Repository, repository
from kodkod.hub.transfer import RemoteFile, Transfer, list_files
from kodkod.system.files import inside

logger = logging.getLogger(__name__)

_FOREIGN_WEIGHTS = re.compile(
    r".*\.(onnx(_data)?|gguf|h5|msgpack|ot|tflite|pth?|ckpt)|(pytorch_model|adapter_model|training_args).*\.bin(\..+)?"
)


@dataclass(frozen=True)
class Download:
    """`include` and `exclude` are shell patterns for paths within the model. `timeout` is in seconds, for it all."""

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
    given = (wanted.folder_name or "").strip()
    target = inside(parent, given or _joined(source.id.split("/")[1], source.folder), "folder")
    token = (wanted.token or "").strip() or None
    if token and not re.fullmatch(r"[!-~]+", token):
        raise KodkodError("The token holds a space or a character that no token has. Copy it again.")
    where = client.place(source.id, source.revision, source.folder)
    transfer = Transfer(source.id, where, token, wanted.timeout, cancelled)

    def branches() -> str:
        return transfer.ask(lambda: client.branches(source.id, token))

    listed = transfer.ask(lambda: _list_model(source, token))
    for file in listed:
        inside(target, file.name, "listed file")
    folder, files = _lifted(_choose(listed, wanted, source, branches))
    try:
        targets = [target]
        if not given and (source.revision or (_is_taken(target) and branches())):  # room for another branch
            targets.append(inside(parent, _joined(target.name, source.revision or "main"), "folder"))
        return _settle(files, [each / folder for each in targets], where, transfer, progress)
    except OSError as error:
        raise KodkodError(
            f"{where} cannot be saved in {target}: {error.strerror or error}. Mend that and try again; "
            "it goes on from where it stopped."
        ) from error


def _joined(name: str, variant: str) -> str:
    return f"{name}-{re.sub(r'[^A-Za-z0-9_.-]+', '-', variant)}" if variant else name


def _list_model(source: Repository, token: str | None) -> list[RemoteFile]:
    """The files of the repository or of the folder that it names, under their names within that."""
    by_path = {file.name: file for file in list_files(source.id, source.revision, token)}
    paths = client.files_in(list(by_path), source.id, source.revision, source.folder, token)
    return [replace(by_path[path], name=name) for name, path in paths.items()]


def _lifted(files: list[RemoteFile]) -> tuple[str, list[RemoteFile]]:
    """Files that all lie in one model's folder make only that folder, so that another can come beside it."""
    folders = model_folders([file.name for file in files])
    if len(folders) != 1 or not all(file.name.startswith(f"{folders[0]}/") for file in files):
        return "", files
    return folders[0], [replace(file, name=file.name.removeprefix(f"{folders[0]}/")) for file in files]


def _settle(
    files: list[RemoteFile],
    targets: list[Path],
    where: str,
    transfer: Transfer,
    progress: Callable[[int, int], None] | None,
) -> Path:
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
            logger.info("%s is already in %s.", where, target)
            return target
        if target != targets[-1]:
            logger.info("%s %s, so %s goes in %s.", target, fault, where, targets[-1])
    raise KodkodError(
        f"{target} already exists, but {fault}: it may hold another version or choice of files. Nothing was changed. "
        "Give another folder name, or remove that folder."
    )


def _choose(
    listed: list[RemoteFile], wanted: Download, source: Repository, branches: Callable[[], str]
) -> list[RemoteFile]:
    where = client.place(source.id, source.revision, source.folder)
    include = [pattern.strip() for pattern in wanted.include if pattern.strip()] or ["*"]
    names = [file.name for file in listed if PurePosixPath(file.name).name not in WORK_FILES]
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
    if include != ["*"]:
        return files
    names = [file.name for file in files]
    if not weight_files(names) and len(folders := model_folders(names)) > 1:
        fault = f"{where} holds {len(folders)} models, and including '**' would fetch them all."
        raise choose_a_folder(fault, source.name, source.revision, folders)
    if unused := _unused(files):
        logger.info(
            "Leaving out %d files (%s) that kodkod does not read, such as %s. Include '**' to get everything.",
            len(unused),
            _size(sum(file.size for file in unused)),
            unused[0].name,
        )
    return [file for file in files if file not in unused]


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
    """Other runtimes' copies of the weights, other models in folders, and what training and conversion left behind."""
    others = (*FOREIGN_FOLDERS, *model_folders([file.name for file in files]))
    paths = {file: PurePosixPath(file.name) for file in files}
    doubles = [path for path in paths.values() if path.name in WORK_FILES or path.name.startswith("consolidated")]
    covered = {path.parent for path in paths.values() if path.suffix == ".safetensors" and path not in doubles}
    return [
        file
        for file, path in paths.items()
        if (path.parent in covered and (path in doubles or _FOREIGN_WEIGHTS.fullmatch(path.name)))
        or (PurePosixPath() in covered and any(str(parent) in others for parent in path.parents))
    ]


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

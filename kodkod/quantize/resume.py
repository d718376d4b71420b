"""The files from which a stopped conversion goes on. They are in a hidden folder inside the output.

Version 1, which every later release must open:

    job.json                  the version, and the fields of `ConversionJob`
    calibration.safetensors   "tokens": int64 [rows, length]
    plan.safetensors          for each matrix, "NAME.sensitivity": float32 [out_features], and "NAME.layout"
    part-N.safetensors        finished tensors: 0 is the embedding, the blocks follow, and the last is the head
    mtp-DIGEST.safetensors    any MTP head, under a digest of its own source, which `job.json` does not cover
    final/                    the whole model, while its files are moved into the output

Each appears whole or not at all. Anything else is scratch.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from kodkod.checkpoint.folder import UNFINISHED
from kodkod.errors import KodkodError
from kodkod.quantize.destination import PARTIAL, check_free
from kodkod.quantize.output import move_into, write_json, writing
from kodkod.quantize.scheme import Tensors

VERSION = 1

_OTHER = {"source": "of another model", "calibration": "with other calibration text"}
_FLAGS = {"format": "--format", "bits": "-b", "head_bits": "-hb"}


@dataclass(frozen=True)
class ConversionJob:
    format: str
    bits: float
    head_bits: int
    source: str  # digests
    calibration: str


class WorkFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"

    def has(self, name: str) -> bool:
        return self.path(name).exists()

    def load(self, name: str) -> Tensors:
        return {key: tensor.clone() for key, tensor in load_file(self.path(name)).items()}

    def save(self, name: str, tensors: Tensors) -> None:
        with self.scratch() as scratch:
            save_file(tensors, scratch / name)
            _commit(scratch / name, self.path(name))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        folder = self._folder / "scratch"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    @property
    def is_joined(self) -> bool:
        return (self._folder / "final").exists()

    def join(self, write: Callable[[Path], None]) -> None:
        with self.scratch() as scratch:
            write(scratch)
            _commit(scratch, self._folder / "final")

    def publish(self) -> None:
        for path in self._folder.glob("*.safetensors"):
            path.unlink()
        move_into(self._folder / "final", self._folder.parent)


@contextmanager
def open_work(output: Path, job: ConversionJob) -> Iterator[WorkFolder]:
    """The work so far on this job, which nobody else may touch meanwhile. It is removed if the block succeeds."""
    folder = output / UNFINISHED
    with writing(output):
        check_free(output, resumable=True)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / "lock").acquire(blocking=False)
        except Timeout:
            raise KodkodError(f"Another conversion is writing {output}. Wait for it, or choose another -o.") from None
        with lock:
            work = WorkFolder(folder)
            if (folder / "job.json").exists():
                _check_same(folder / "job.json", job)
                _check_whole(folder)
            elif work.is_joined or any(folder.glob("*.safetensors")):
                raise KodkodError(f"{folder} has lost its job.json. Delete {folder} to start again.")
            else:
                with work.scratch() as scratch:
                    write_json(scratch / "job.json", {"version": VERSION} | asdict(job))
                    _commit(scratch / "job.json", folder / "job.json")
            yield work
            spent = folder.rename(output / f"{PARTIAL}spent")  # half removed, it would look like a damaged job
        shutil.rmtree(spent)


def _check_same(path: Path, job: ConversionJob) -> None:
    output = path.parents[1]
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > VERSION:
            raise KodkodError(f"{output} holds a conversion that a newer kodkod began. Upgrade kodkod to finish it.")
        changed = [key for key, value in asdict(job).items() if stored[key] != value]
    except (ValueError, KeyError, TypeError) as error:
        raise KodkodError(f"{path} is damaged. Delete {path.parent} to start again.") from error
    if changed:
        how = ", ".join(_OTHER.get(key) or f"with {_FLAGS[key]} {stored[key]}" for key in changed)
        raise KodkodError(
            f"{output} holds an unfinished conversion {how}, and nothing is overwritten. "
            "Run its own command to finish it, choose another -o, or delete the folder."
        )


def _check_whole(folder: Path) -> None:
    for path in sorted(folder.glob("*.safetensors")):
        try:
            safe_open(path, "pt")
        except SafetensorError as error:
            raise KodkodError(f"{path} is damaged ({error}). Delete it, and run this again.") from error


def _commit(written: Path, target: Path) -> None:
    """Renames a file or a folder once it is on the disk, so that a power cut cannot leave an empty one."""
    for path in filter(Path.is_file, written.rglob("*")) if written.is_dir() else [written]:
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    written.rename(target)

"""Finds the GGUF model that a path on this machine means: a file or a part, a folder, or `folder:Q4_K_M`."""

import os
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from kodkod.checkpoint.gguf.names import (
    MAGIC,
    MTP_FOLDER,
    NO_TAG,
    bitrate_of,
    choose,
    is_folder_of_bitrate,
    is_gguf,
    models_among,
    mtp_for,
    parts_of,
)
from kodkod.checkpoint.headers import is_weights
from kodkod.errors import KodkodError
from kodkod.system.files import is_present, read_start

if TYPE_CHECKING:
    from kodkod.checkpoint.gguf.model import GgufModel

_PIECE = re.compile(r"(.+\.gguf)(\.part|-split-)([0-9]+of[0-9]+|[a-z]+)")  # cut by bytes, for a limit on uploads


def gguf_at(path: Path) -> "GgufModel | None":
    """The model at `path`, or None if that is no GGUF. In a folder, safetensors weights win."""
    if (piece := _PIECE.fullmatch(path.name)) and os.path.isfile(path):
        command = f"cat {shlex.quote(piece[1] + piece[2])}* > {shlex.quote(piece[1])}"
        raise KodkodError(f"{path} is only a piece of a GGUF file. Join all the pieces in their folder: {command}")
    parts, mtp = gguf_files(path)
    if missing := [part for part in parts if not is_present(part)]:
        raise KodkodError(f"{missing[0].parent} lacks the part {missing[0].name}. Finish the download.")
    if not parts:
        return None
    from kodkod.checkpoint.gguf.opening import open_model  # only now, as it imports NumPy

    return open_model(parts, mtp)


def gguf_files(path: Path) -> tuple[list[Path], Path | None]:
    """The parts of the GGUF model at `path`, if there is one, and any file with its MTP head."""
    folder, tag = _split_tag(path)
    if os.path.isdir(folder):
        if (not tag and any(map(is_weights, _names(folder)))) or not (models := gguf_models(folder)):
            return [], None
        path = folder / choose(str(folder), models, tag)
    elif not is_gguf_file(path):
        return [], None
    parts = [path.with_name(name) for name in parts_of(path.name)]
    return parts, _mtp_beside(parts[0])


def first_file(path: Path) -> Path | None:
    """The file that stands for the GGUF model at `path`, however it is named. None if `path` means no one such."""
    try:
        return next(iter(gguf_files(path)[0]), None)
    except KodkodError:
        return None


def has_tag(path: Path) -> bool:
    """Whether it is a folder of GGUF models with a choice after a colon, be that one of them or not."""
    folder = _split_tag(path)[0]
    return folder != path and bool(gguf_models(folder))


def is_gguf_file(path: Path) -> bool:
    """Whether it is a file that is named as a GGUF or, like Ollama's blobs, starts as one."""
    if is_gguf(path.name):
        return os.path.lexists(path) and not os.path.isdir(path)
    return os.path.isfile(path) and read_start(path, len(MAGIC)) == MAGIC


def gguf_models(folder: Path) -> list[str]:
    """The first file of each model in a folder, and in its folders of bitrates."""
    names = _names(folder)
    inner = [(name, each) for name in filter(bitrate_of, names) for each in _names(folder / name)]
    return models_among([*names, *(f"{name}/{each}" for name, each in inner if is_folder_of_bitrate(name, each))])


def _split_tag(path: Path) -> tuple[Path, str]:
    folder, _, tag = str(path).rpartition(":")
    if not folder or os.path.lexists(path) or not os.path.isdir(folder):
        return path, ""
    return Path(folder), "" if tag == NO_TAG else tag


def _mtp_beside(first: Path) -> Path | None:
    """A head lies beside the model or beside the folder of its bitrate, or in a folder of heads there."""
    folder = Path(os.path.abspath(first)).parent
    for place in (folder, folder.parent) if is_folder_of_bitrate(folder.name, first.name) else (folder,):
        paths = [first.name, *_names(place), *(f"{MTP_FOLDER}/{name}" for name in _names(place / MTP_FOLDER))]
        if found := mtp_for(first.name, paths):
            return place / found
    return None


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []

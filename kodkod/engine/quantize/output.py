"""Writes a checkpoint's folder so that it appears whole or not at all."""

import json
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from kodkod.errors import KodkodError

SHARD_BYTES = 2**32  # a shard is held in memory until it is written

_PARTIAL = ".partial-"
_COPIED_SUFFIXES = (".json", ".jinja", ".model", ".txt", ".md")


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """A hidden folder to fill, which becomes `output` if the block succeeds and is removed if it does not."""
    try:
        _check_free(output)
        # An empty folder that already exists may be a mount point, which cannot be replaced.
        inside = output.exists()
        stage = (output if inside else output.parent) / f"{_PARTIAL}{uuid.uuid4().hex[:8]}"
        stage.mkdir(parents=True)
        try:
            yield stage
            _check_free(output)
            if inside:
                # Without config.json, a folder is not taken for a model.
                for path in sorted(stage.iterdir(), key=lambda path: path.name == "config.json"):
                    path.rename(output / path.name)
            else:
                stage.rename(output)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise KodkodError(f"{output} cannot be written: {error}. Check the free space and permissions.") from error


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    paths: list[Path] = []
    shard: dict[str, Tensor] = {}
    size = 0

    def flush() -> None:
        paths.append(folder / f"{len(paths)}.part")
        save_file(shard, paths[-1])
        paths[-1].chmod(folder.stat().st_mode & 0o666)  # some releases of safetensors write private files
        shard.clear()

    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            flush()
            size = 0
        shard[name] = tensor
        size += tensor.nbytes
    flush()
    for number, path in enumerate(paths, 1):
        numbering = f"-{number:05}-of-{len(paths):05}" if len(paths) > 1 else ""
        path.rename(folder / f"output{numbering}.safetensors")


def write_metadata(folder: Path, source: Path, config: Mapping[str, Any]) -> None:
    """The source's tokenizer, templates and licence, without its index of shards, and then `config`."""
    for path in source.iterdir():
        wanted = path.suffix in _COPIED_SUFFIXES or path.name in ("LICENSE", "NOTICE")
        if wanted and path.is_file() and path.name != "config.json" and not path.name.endswith(".index.json"):
            shutil.copyfile(path, folder / path.name)
    (folder / "config.json").write_text(json.dumps(config, indent=4) + "\n")


def _check_free(output: Path) -> None:
    if not output.exists() and not output.is_symlink():
        return
    if not output.is_dir() or any(not path.name.startswith(_PARTIAL) for path in output.iterdir()):
        raise KodkodError(f"{output} already exists, and nothing is overwritten. Choose a new or empty folder.")

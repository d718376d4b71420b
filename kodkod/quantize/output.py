"""Writes a checkpoint's folder so that it appears whole or not at all.

- A tied head becomes a quantized `lm_head`. Fused matrices and stacked experts are split. Prefixes are kept.
- Norm offsets and Gemma's embedding scale are not folded in.
- Routers, `shared_expert_gate`, `in_proj_a` and `in_proj_b` are FP16, outside the bitrate.
- A recurrent layer's other small tensors, choice biases, `kv_b_proj`, Gemma 4's per-layer table and matrices, Qwen4's
  n-grams, a vision tower, the tokenizer, templates and licence are copied. Anything else, such as a damaged MTP head,
  is left out with a warning.
"""

import json
import math
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from kodkod.checkpoint.folder import NAMED_TEMPLATES
from kodkod.checkpoint.headers import Entry, read_header
from kodkod.checkpoint.quantization import SETTINGS_FILES
from kodkod.errors import KodkodError
from kodkod.quantize.destination import PARTIAL, check_free
from kodkod.system.files import is_present

SHARD_BYTES = 2**33

_COPY_BYTES = 2**24
_COPIED_SUFFIXES = (".json", ".jinja", ".model", ".txt", ".md")
_REPLACED = ("config.json", *SETTINGS_FILES)


@contextmanager
def writing(output: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise KodkodError(f"{output} cannot be written: {error}. Check the free space and permissions.") from error


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """A hidden folder to fill, which becomes `output` if the block succeeds and is removed if it does not."""
    with writing(output):
        check_free(output)
        # An empty folder that already exists may be a mount point, which cannot be replaced.
        inside = output.exists()
        stage = (output if inside else output.parent) / f"{PARTIAL}{uuid.uuid4().hex[:8]}"
        stage.mkdir(parents=True)
        try:
            yield stage
            check_free(output)
            if inside:
                move_into(stage, output)
            else:
                stage.rename(output)
        finally:
            shutil.rmtree(stage, ignore_errors=True)


def move_into(stage: Path, output: Path) -> None:
    """Moves the staged files. config.json goes last, since without it a folder is not taken for a model."""
    for path in sorted(stage.iterdir(), key=lambda path: path.name == "config.json"):
        if is_present(output / path.name):
            raise KodkodError(f"{output / path.name} is in the way, and is kept. Move it, and run this again.")
        path.rename(output / path.name)


def join_parts(folder: Path, parts: Sequence[Path], carried: Mapping[str, Entry], stem: str) -> dict[str, str]:
    """Copies safetensors files into shards, which break only between them, and then `carried`. Returns the shard of
    each tensor."""
    shards: list[dict[str, Entry]] = [{}]
    filled = 0
    for part in chain(map(read_header, parts), ({name: entry} for name, entry in carried.items())):
        size = sum(entry.nbytes for entry in part.values())
        if shards[-1] and filled + size > SHARD_BYTES:
            shards.append({})
            filled = 0
        shards[-1] |= part
        filled += size
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"{stem}-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else f"{stem}.safetensors"
        _write_shard(folder / name, shard)
        places |= dict.fromkeys(shard, name)
    return places


def _write_shard(path: Path, entries: Mapping[str, Entry]) -> None:
    """Streams tensors into a safetensors file. The library would hold the whole shard in memory."""
    # Wider types go first, which keeps every tensor aligned.
    widths = {name: entry.nbytes // max(math.prod(entry.shape), 1) for name, entry in entries.items()}
    entries = dict(sorted(entries.items(), key=lambda item: (-widths[item[0]], item[0])))
    table: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, entry in entries.items():
        table[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [end, end := end + entry.nbytes]}
    header = json.dumps(table, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as shard:
        shard.write(len(header).to_bytes(8, "little") + header)
        for entry in entries.values():
            with entry.path.open("rb") as part:
                part.seek(entry.offset)
                for left in range(entry.nbytes, 0, -_COPY_BYTES):
                    shard.write(part.read(min(left, _COPY_BYTES)))


def write_metadata(folder: Path, source: Path, config: Mapping[str, Any]) -> None:
    """Copies the source's tokenizer, templates and licence, but not its index of shards, and writes `config`."""
    for path in source.iterdir():
        wanted = path.suffix in _COPIED_SUFFIXES or path.name in ("LICENSE", "NOTICE")
        if wanted and path.is_file() and path.name not in _REPLACED and not path.name.endswith(".index.json"):
            shutil.copyfile(path, folder / path.name)
    for path in filter(Path.is_file, (source / NAMED_TEMPLATES).glob("*.jinja")):
        (folder / NAMED_TEMPLATES).mkdir(exist_ok=True)
        shutil.copyfile(path, folder / NAMED_TEMPLATES / path.name)
    write_json(folder / "config.json", config)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=4) + "\n")

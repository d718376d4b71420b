"""Telling whether two machines hold the same model, or the same adapter, without reading all of a model."""

import hashlib
import json
from pathlib import Path

import torch

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.formats.views import architecture_of


def model_fingerprint(checkpoint: Checkpoint) -> str:
    """A hash of the config and the matrices' shapes. Fine-tunes share those, so one block's first rows count too."""
    blocks = architecture_of(checkpoint).blocks
    matrices, sampled = ({m.name for b in some for m in b.matrices} for some in (blocks, [blocks[len(blocks) // 2]]))
    digest = hashlib.sha256(json.dumps(checkpoint.config, sort_keys=True).encode())
    for name in sorted(name for name in checkpoint if name.rpartition(".")[0] in matrices):
        shape = checkpoint.info(name).shape
        digest.update(f"{name} {shape}".encode())
        if len(shape) > 1 and name.rpartition(".")[0] in sampled:
            digest.update(checkpoint.read_part(name, slice(0, 1)).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def adapter_digest(folder: Path) -> str:
    """A hash of an adapter's files, or empty if the files cannot be read."""
    digest = hashlib.sha256()
    try:
        for name in ("adapter_config.json", "adapter_model.safetensors"):
            with (folder / name).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    except OSError:
        return ""
    return digest.hexdigest()

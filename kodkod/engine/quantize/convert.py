"""Converts a plain model to EXL2 by rounding, with no calibration text."""

from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.engine.checkpoint import Checkpoint
from kodkod.engine.folder import check_folder
from kodkod.engine.layers.specs import Architecture
from kodkod.engine.models.families import read_architecture
from kodkod.engine.models.stored import StoredModel
from kodkod.engine.quantize.allocate import HEAD_MIXES, Layouts, allocate, bits_per_weight, head_layout
from kodkod.engine.quantize.exl2 import ALIGNMENT, quantize
from kodkod.engine.quantize.output import staged, write_metadata, write_shards
from kodkod.errors import KodkodError


def convert_fast(
    source: Path, output: Path, bits: float, head_bits: int = 6, progress: Callable[[int, int], None] | None = None
) -> float:
    """Write `source` to the new folder `output`, calling `progress(done, total)` on the way.

    `bits` and the result are the target and the achieved bits per weight of the blocks' matrices, with their scales
    and permutations. The embedding and the head do not count.
    """
    if not 2 <= bits <= 8:
        raise KodkodError(f"EXL2 cannot have {bits:g} bits per weight. Ask for 2 to 8, such as 4.25.")
    if head_bits not in HEAD_MIXES:
        raise KodkodError(f"The head cannot have {head_bits} bits. Use one of {', '.join(map(str, HEAD_MIXES))}.")
    checkpoint, architecture = _open_source(source)
    layouts = allocate(architecture.blocks, bits)
    head = {architecture.head: head_layout(architecture.head, head_bits)}
    with staged(output) as folder:
        linears = _linear_tensors(checkpoint, architecture, layouts | head, progress or (lambda done, total: None))
        write_shards(folder, chain(_plain_tensors(checkpoint, architecture), linears))
        settings = {"quant_method": "exl2", "bits": float(bits), "head_bits": head_bits, "converter": "kodkod --fast"}
        write_metadata(folder, source, checkpoint.config | {"quantization_config": settings})
    return bits_per_weight(layouts)


def _open_source(source: Path) -> tuple[Checkpoint, Architecture]:
    check_folder(source)
    checkpoint = Checkpoint(source)
    if any(name.endswith((".q_weight", ".trellis", ".qweight")) for name in checkpoint):
        raise KodkodError(
            f"{source} is already quantized, and rounding it again would add to its error. "
            "Convert the original FP16 or BF16 model."
        )
    architecture = read_architecture(checkpoint.config, str(source))
    StoredModel(checkpoint, architecture)  # checks every tensor's header
    for block in architecture.blocks:
        for matrix in block.matrices:
            if matrix.in_features % ALIGNMENT:
                raise KodkodError(
                    f"{matrix.name} in {source} has {matrix.in_features} inputs, but EXL2 needs a multiple of "
                    f"{ALIGNMENT}. Serve this model as it is."
                )
    return checkpoint, architecture


def _plain_tensors(checkpoint: Checkpoint, architecture: Architecture) -> Iterator[tuple[str, Tensor]]:
    def half(name: str) -> tuple[str, Tensor]:
        return f"{name}.weight", _read_finite(checkpoint, f"{name}.weight").half()

    yield half(architecture.embedding)
    yield half(architecture.norm.name)
    for block in architecture.blocks:
        yield half(block.attention_norm.name)
        yield half(block.mlp_norm.name)
        if norms := block.attention.head_norms:
            # EXL2 has a row for each head.
            for norm, heads in zip(norms, (block.attention.heads, block.attention.kv_heads), strict=True):
                name, weight = half(norm.name)
                yield name, weight.expand(heads, -1).contiguous()


def _linear_tensors(
    checkpoint: Checkpoint, architecture: Architecture, layouts: Layouts, progress: Callable[[int, int], None]
) -> Iterator[tuple[str, Tensor]]:
    done, total = 0, sum(matrix.size for matrix in layouts)
    for matrix, groups in layouts.items():
        progress(done, total)
        # EXL2 has a head of its own even where the source ties it to the embedding.
        tied = matrix == architecture.head and f"{matrix.name}.weight" not in checkpoint
        weight = _read_finite(checkpoint, f"{architecture.embedding if tied else matrix.name}.weight")
        for suffix, tensor in quantize(weight[: matrix.out_features, : matrix.in_features], groups).items():
            yield f"{matrix.name}.{suffix}", tensor
        if f"{matrix.name}.bias" in checkpoint:
            bias = _read_finite(checkpoint, f"{matrix.name}.bias")[: matrix.out_features].half()
            yield f"{matrix.name}.bias", F.pad(bias, (0, -len(bias) % ALIGNMENT))
        done += matrix.size
    progress(done, total)


def _read_finite(checkpoint: Checkpoint, name: str) -> Tensor:
    tensor = checkpoint.read(name)
    if not all(abs(float(extreme)) <= torch.finfo(torch.float16).max for extreme in tensor.aminmax()):
        raise KodkodError(
            f"'{name}' in {checkpoint.folder} holds NaN or values beyond FP16's range, which EXL2 cannot store. "
            "The weights are probably damaged: download them again."
        )
    return tensor

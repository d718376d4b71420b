"""Converts a plain model to EXL2 by rounding, with no calibration text."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

from kodkod.engine.checkpoint import Checkpoint
from kodkod.engine.folder import check_folder
from kodkod.engine.layers.specs import Architecture, Matrix
from kodkod.engine.models.families import read_architecture
from kodkod.engine.models.stored import StoredModel
from kodkod.engine.quantize.allocate import HEAD_MIXES, allocate, bits_per_weight, choose_group_rows, head_layout
from kodkod.engine.quantize.exl2 import ALIGNMENT, Group, quantize
from kodkod.engine.quantize.output import staged, write_metadata, write_shards
from kodkod.engine.quantize.survey import Survey, read_finite, survey_block, survey_head
from kodkod.engine.types import CacheMode
from kodkod.errors import KodkodError

_ROUNDING_COST = 5  # the time to round a weight, over the time to survey it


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
    matrices = [matrix for block in architecture.blocks for matrix in block.matrices]
    group_rows = choose_group_rows(matrices, bits)
    head = architecture.head
    if f"{head.name}.weight" not in checkpoint:
        head = replace(head, name=architecture.embedding)
    advance = _counter(progress, _size(*matrices) * (1 + _ROUNDING_COST) + _size(head) * _ROUNDING_COST)

    def tensors(surveys: list[Survey], layouts: list[list[Group]]) -> Iterator[tuple[str, Tensor]]:
        yield from _plain_tensors(checkpoint, architecture)
        for survey, layout in zip(surveys, layouts, strict=True):
            name = architecture.head.name if survey.matrix is head else survey.matrix.name
            yield from _linear_tensors(checkpoint, name, survey, layout)
            advance(_size(survey.matrix) * _ROUNDING_COST)

    with staged(output) as folder:
        surveys = []
        for block in architecture.blocks:
            surveys += survey_block(checkpoint, block)
            advance(_size(*block.matrices))
        layouts = allocate(surveys, bits, group_rows)
        head_survey = survey_head(checkpoint, head, architecture.norm)
        write_shards(folder, tensors([*surveys, head_survey], [*layouts, head_layout(head, head_bits)]))
        settings = {"quant_method": "exl2", "bits": float(bits), "head_bits": head_bits, "converter": "kodkod --fast"}
        write_metadata(folder, source, checkpoint.config | {"quantization_config": settings})
    return bits_per_weight(matrices, layouts)


def _open_source(source: Path) -> tuple[Checkpoint, Architecture]:
    check_folder(source)
    checkpoint = Checkpoint(source)
    if any(name.endswith((".q_weight", ".trellis", ".qweight")) for name in checkpoint):
        raise KodkodError(
            f"{source} is already quantized, and rounding it again would add to its error. "
            "Convert the original FP16 or BF16 model."
        )
    architecture = read_architecture(checkpoint.config, str(source))
    StoredModel(checkpoint, architecture, CacheMode())  # checks every tensor's header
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
        return f"{name}.weight", read_finite(checkpoint, f"{name}.weight").half()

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
    checkpoint: Checkpoint, name: str, survey: Survey, layout: list[Group]
) -> Iterator[tuple[str, Tensor]]:
    weight = checkpoint.read(f"{survey.matrix.name}.weight")
    for suffix, tensor in quantize(weight, survey.order, layout, survey.energy).items():
        yield f"{name}.{suffix}", tensor
    if f"{name}.bias" in checkpoint:
        bias = read_finite(checkpoint, f"{name}.bias").half()
        yield f"{name}.bias", F.pad(bias, (0, -len(bias) % ALIGNMENT))


def _size(*matrices: Matrix) -> int:
    return sum(matrix.in_features * matrix.out_features for matrix in matrices)


def _counter(progress: Callable[[int, int], None] | None, total: int) -> Callable[[int], None]:
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        if progress is not None:
            progress(done, total)

    return advance

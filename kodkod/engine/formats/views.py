"""Reads a checkpoint's architecture, and lets every matrix be found under its own name."""

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.formats.registry import format_of, has_linear
from kodkod.engine.formats.stored import LayerTensors
from kodkod.errors import KodkodError
from kodkod.models.registry import read_architecture
from kodkod.models.specs import Architecture, BlockSpec, Fused, MatrixSpec
from kodkod.protocol.types import RopeScaling


def architecture_of(checkpoint: Checkpoint, rope: RopeScaling | None = None) -> Architecture:
    """Reads the architecture, and gives `checkpoint` views of the matrices that it stores fused or stacked."""
    architecture = read_architecture(checkpoint.config, str(checkpoint.folder), checkpoint, rope)
    for block in architecture.blocks:
        add_block_views(checkpoint, block)
    return architecture


def add_block_views(checkpoint: Checkpoint, block: BlockSpec) -> None:
    wanted = [(m, m.fused) for m in block.matrices if m.fused and not has_linear(checkpoint, m.name)]
    outputs = {fused.name: fused.first + matrix.out_features for matrix, fused in wanted}
    for matrix, fused in wanted:
        _add_views(checkpoint, matrix, fused, outputs[fused.name])


def _add_views(checkpoint: Checkpoint, matrix: MatrixSpec, fused: Fused, total: int) -> None:
    own = range(fused.first, fused.first + matrix.out_features)

    def require(name: str, *shape: int | None) -> None:
        stored = checkpoint.info(name).shape
        if len(stored) != len(shape) or any(size not in (None, got) for size, got in zip(shape, stored, strict=True)):
            raise KodkodError(
                f"'{name}' in {checkpoint.folder} has shape {list(stored)}, which does not hold {matrix.name} as "
                "config.json describes it. Check that config.json belongs to these weights."
            )

    if fused.expert is not None:
        if fused.name in checkpoint:
            require(fused.name, None, total, matrix.in_features)
            require(fused.name, max(checkpoint.info(fused.name).shape[0], fused.expert + 1), None, None)
            rows = range(fused.expert * total + own.start, fused.expert * total + own.stop)
            checkpoint.add_rows(f"{matrix.name}.weight", fused.name, rows)
        return
    for suffix, shape in (("weight", (total, matrix.in_features)), ("bias", (total,))):
        if (name := f"{fused.name}.{suffix}") in checkpoint:
            require(name, *shape)
            checkpoint.add_rows(f"{matrix.name}.{suffix}", name, own)
    if not (format := format_of(LayerTensors(checkpoint, fused.name, matrix.in_features, total))):
        return
    for suffix, packed in format.fused_columns.items():
        if (name := f"{fused.name}.{suffix}") in checkpoint:
            require(name, None, total // packed)
            checkpoint.add_columns(f"{matrix.name}.{suffix}", name, range(own.start // packed, own.stop // packed))
    for suffix in format.fused_inputs:
        if (name := f"{fused.name}.{suffix}") in checkpoint:
            require(name, matrix.in_features)
            checkpoint.add_rows(f"{matrix.name}.{suffix}", name, range(matrix.in_features))

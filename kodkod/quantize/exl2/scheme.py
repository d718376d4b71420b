"""EXL2 as ExLlamaV2's converter lays it out."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kodkod.engine.formats.exl2 import ALIGNMENT, QuantGroup
from kodkod.errors import KodkodError
from kodkod.models.specs import BlockSpec, MatrixSpec, SelfAttentionSpec
from kodkod.models.streams import SparseAttentionSpec
from kodkod.quantize.exl2 import gptq, pack
from kodkod.quantize.exl2.allocate import allocate, head_layout, narrowest
from kodkod.quantize.hessian import Moments
from kodkod.quantize.output import join_parts, write_metadata
from kodkod.quantize.scheme import Tensors
from kodkod.quantize.source import SourceModel

_FORMAT_VERSION = "0.3.2"  # the release of ExLlamaV2 whose files these match


class Exl2Scheme:
    """The EXL2 quantizer. A layout is int32 [groups, 2]: each group's rows and bits."""

    name, alignment = "exl2", ALIGNMENT

    def __init__(self, source: SourceModel, bits: float, head_bits: int) -> None:
        self.source, self.bits, self.head_bits = source, bits, head_bits
        for matrix in (*source.matrices, *(source.mtp.matrices if source.mtp else ())):
            if matrix.in_features % ALIGNMENT:
                raise KodkodError(
                    f"{matrix.name} in {source.folder} has {matrix.in_features} inputs, but EXL2 needs a multiple of "
                    f"{ALIGNMENT}. Convert this model to EXL3."
                )
        narrowest(source.copies, bits)

    def harm(self, weight: Tensor, moments: Moments, sensitivity: Tensor) -> Tensor:
        return gptq.run_harms(weight, moments, sensitivity)

    def allocate(self, harms: Mapping[MatrixSpec, Tensor]) -> dict[MatrixSpec, Tensor]:
        head = self.source.architecture.head
        layouts = allocate({matrix: runs.tolist() for matrix, runs in harms.items()}, self.source.copies, self.bits)
        layouts[head] = head_layout(head, self.head_bits)
        return {matrix: torch.tensor([(g.rows, g.bits) for g in groups]).int() for matrix, groups in layouts.items()}

    def effort(self, matrix: MatrixSpec) -> int:
        return matrix.size

    def quantize(
        self, weight: Tensor, moments: Moments, sensitivity: Tensor, layout: Tensor, advance: Callable[[int], None]
    ) -> Tensors:
        return gptq.quantize(weight, moments, [QuantGroup(*pair) for pair in layout.tolist()], advance)

    def round(self, weight: Tensor, bits: int, advance: Callable[[int], None]) -> Tensors:
        tensors = pack.quantize(weight.cpu(), [QuantGroup(ALIGNMENT, bits)] * (weight.shape[1] // ALIGNMENT))
        advance(weight.numel())
        return tensors

    def plain(self, module: str) -> Tensors:
        return {f"{module}.weight": self.source.plain(module).half()}

    def norms(self, block: BlockSpec) -> Tensors:
        tensors = {name: weight for norm in block.norms for name, weight in self.plain(norm.name).items()}
        spec = block.attention.dense if isinstance(block.attention, SparseAttentionSpec) else block.attention
        if isinstance(spec, SelfAttentionSpec) and not spec.normed_together:
            for norm, heads in zip(spec.norms, (spec.heads, spec.kv_heads), strict=False):
                if norm.weighted:  # EXL2 has a row for each head
                    tensors |= {name: row.expand(heads, -1).contiguous() for name, row in self.plain(norm.name).items()}
        return tensors

    def write(self, folder: Path, parts: Sequence[Path], calibration: str, shape: tuple[int, int]) -> None:
        notes = {"rows": shape[0], "length": shape[1], "dataset": calibration}
        self.write_with(folder, parts, {"calibration": notes, "converter": "kodkod"})

    def write_with(self, folder: Path, parts: Sequence[Path], notes: Mapping[str, Any]) -> None:
        join_parts(folder, parts, self.source.carried, "output")
        settings = {"quant_method": "exl2", "version": _FORMAT_VERSION, "bits": float(self.bits)}
        settings |= {"head_bits": self.head_bits, **self.source.mtp_settings, **notes}
        write_metadata(folder, self.source.folder, self.source.checkpoint.config | {"quantization_config": settings})

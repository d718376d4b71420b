"""What the formats have in common: a layer's tensors in a checkpoint, and a matrix that is ready to be loaded."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kodkod.checkpoint.reader import ALL, Checkpoint, Index
from kodkod.engine.formats.cut import Cut, index_of
from kodkod.errors import KodkodError
from kodkod.kernels.ops.costs import Costs
from kodkod.kernels.ops.weights import Weights

FLOATS = (torch.float16, torch.bfloat16, torch.float32)

_MATRIX_TENSORS = (
    "weight",
    *("q_weight", "q_scale", "q_scale_max", "q_groups", "q_invperm"),
    *("trellis", "suh", "svh", "su", "sv", "mcg", "mul1"),
    *("qweight", "qzeros", "scales", "g_idx"),
)


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


@dataclass(frozen=True)
class LayerTensors:
    """The tensors under one name, and the widths that config.json gives them."""

    checkpoint: Checkpoint
    name: str
    in_features: int
    out_features: int
    cut: Cut | None = None  # None is the whole matrix

    @cached_property
    def part(self) -> Cut:
        return self.cut or Cut(range(self.in_features), range(self.out_features))

    @property
    def cuts_inputs(self) -> bool:
        return self.part.inputs != range(self.in_features)

    @cached_property
    def stored_bytes(self) -> int:
        """Of the whole matrix in the files, without its bias."""
        return sum(self.checkpoint.info(f"{self.name}.{part}").nbytes for part in _MATRIX_TENSORS if self.has(part))

    @property
    def stored_weights(self) -> int:
        """What a bitrate divides by. EXL3's converter pads matrices, plain ones too, and counts the padding."""
        if self.has("trellis"):
            return 16 * 16 * math.prod(self.shape("trellis")[:2])
        return math.prod(self.shape("weight")) if self.has("weight") else self.in_features * self.out_features

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.checkpoint

    def shape(self, suffix: str) -> tuple[int, ...]:
        return self.checkpoint.info(f"{self.name}.{suffix}").shape

    def dtype(self, suffix: str) -> torch.dtype:
        return self.checkpoint.info(f"{self.name}.{suffix}").dtype

    def read(self, suffix: str, device: torch.device | str = "cpu") -> Tensor:
        return self.checkpoint.read(f"{self.name}.{suffix}", device)

    def read_part(self, suffix: str, rows: Index, columns: Index = ALL, device: torch.device | str = "cpu") -> Tensor:
        return self.checkpoint.read_part(f"{self.name}.{suffix}", rows, columns, device)

    def require(self, suffix: str, dtypes: tuple[torch.dtype, ...], *shape: int | None) -> int:
        """Checks a tensor's header, where None stands for any size. Returns its size in bytes."""
        info = self.checkpoint.info(f"{self.name}.{suffix}")
        if info.dtype not in dtypes:
            raise self.damaged(f"its {suffix} holds {info.dtype} where {dtypes[0]} is expected")
        if len(shape) != len(info.shape) or any(w not in (None, s) for w, s in zip(shape, info.shape, strict=True)):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise self.damaged(f"its {suffix} has shape {list(info.shape)} where [{wanted}] is expected")
        return info.nbytes

    def require_bias(self, columns: int) -> int:
        """Checks the bias, if there is one. It may be padded like the matrix. Returns the values that are kept."""
        if not self.has("bias"):
            return 0
        self.require("bias", FLOATS, columns if self.shape("bias") == (columns,) else self.out_features)
        return len(self.part.outputs) * self.part.biased

    def read_bias(
        self, device: torch.device, dtype: torch.dtype = torch.float16, outputs: Index | None = None
    ) -> Tensor | None:
        if not (self.has("bias") and self.part.biased):
            return None
        return self.read_part("bias", index_of(self.part.outputs) if outputs is None else outputs).to(device, dtype)

    def damaged(self, fault: str) -> KodkodError:
        return KodkodError(
            f"{self.name} in {self.checkpoint.folder} cannot be loaded: {fault}. The weights are damaged or do not "
            "belong to this config.json: download the whole model again, from one revision, into an empty folder."
        )


@dataclass(frozen=True)
class StoredQuantized:
    format: str
    layer: LayerTensors
    packed_bytes: int
    read: Callable[[torch.device], Weights]
    # Where a cut falls inside a block that can only be read whole: the inputs and the outputs of it that come before.
    margins: tuple[int, int] = (0, 0)

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The inputs and outputs of what `read` gives."""
        part = self.layer.part
        return self.margins[0] + len(part.inputs), self.margins[1] + len(part.outputs)

    def nbytes(self, costs: Costs) -> int:
        """The memory that it takes once loaded."""
        inputs, outputs = self.shape
        if costs.on_cpu_backend and self.format != "EXL3":  # each group has a byte where the files have a nibble
            groups = self.layer.shape("q_scale" if self.format == "EXL2" else "scales")[0]
            return self.packed_bytes + groups * inputs // self.layer.in_features * outputs // 2
        return self.packed_bytes if costs.packed else (inputs + self.layer.has("bias")) * outputs * costs.item

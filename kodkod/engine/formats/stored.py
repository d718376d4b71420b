"""What the formats have in common: a layer's tensors in a checkpoint, and a matrix that is ready to be loaded."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kodkod.engine.checkpoint import Checkpoint
from kodkod.errors import KodkodError
from kodkod.kernels.tiers import Kernels
from kodkod.kernels.weights import Weights

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


@dataclass(frozen=True)
class Layer:
    """The tensors under one name, and the widths that config.json gives them."""

    checkpoint: Checkpoint
    name: str
    in_features: int
    out_features: int

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.checkpoint

    def shape(self, suffix: str) -> tuple[int, ...]:
        return self.checkpoint.info(f"{self.name}.{suffix}").shape

    def read(self, suffix: str, device: torch.device | str = "cpu") -> Tensor:
        return self.checkpoint.read(f"{self.name}.{suffix}", device)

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
        """Checks the bias, if there is one. It may be padded like the matrix."""
        if not self.has("bias"):
            return 0
        return self.require("bias", FLOATS, columns if self.shape("bias") == (columns,) else self.out_features)

    def read_bias(self, device: torch.device, dtype: torch.dtype = torch.float16) -> Tensor | None:
        return self.read("bias", device)[: self.out_features].to(dtype) if self.has("bias") else None

    def damaged(self, fault: str) -> KodkodError:
        return KodkodError(
            f"{self.name} in {self.checkpoint.folder} cannot be loaded: {fault}. The weights are damaged or do not "
            "belong to this config.json: download the whole model again, from one revision, into an empty folder."
        )


@dataclass(frozen=True)
class StoredQuantized:
    format: str
    layer: Layer
    packed_bytes: int
    read: Callable[[torch.device], Weights]

    def nbytes(self, kernels: Kernels) -> int:
        """The memory that it takes once loaded."""
        if kernels.keeps_packed:
            return self.packed_bytes
        return self.layer.in_features * self.layer.out_features * kernels.dtype.itemsize

"""The small operations between the matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.ops.activations import Activation
from kodkod.kernels.ops.projection import rms_norm, widen
from kodkod.kernels.reference.linear import saturate


def add_norm(
    residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Adds `delta` to the float32 `residual` [rows, hidden]. Returns the sum, and its RMSNorm as `dtype`."""
    total = residual if delta is None else residual + delta
    return total, saturate(rms_norm(widen(total), weight, eps), dtype)


def activate(x: Tensor, activation: Activation) -> Tensor:
    return F.silu(x) if activation == "silu" else F.gelu(x, approximate="tanh")


def swiglu(gate: Tensor, up: Tensor, activation: Activation = "silu") -> Tensor:
    return saturate(activate(widen(gate), activation) * up, gate.dtype)

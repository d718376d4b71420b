"""The small operations between the matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.activations import Activation
from kodkod.kernels.reference.linear import saturate


def widen(x: Tensor) -> Tensor:
    """Moves to a type so much finer that the order of operations no longer shows once the result is narrowed again."""
    return x.double() if x.dtype == torch.float32 and x.device.type == "cpu" else x.float()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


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

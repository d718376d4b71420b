"""The small operations between the matrix products."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.ops.activations import Activation, ClampedSwiglu, ScaledSwiglu, Xielu
from kodkod.kernels.ops.projection import rms_norm, widen
from kodkod.kernels.reference.linear import saturate


def add_norm(
    residual: Tensor,
    delta: Tensor | None,
    weight: Tensor,
    eps: float,
    dtype: torch.dtype,
    *,
    centred: bool = False,
    seen: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Adds `delta` to the float32 `residual` [rows, hidden]. Returns the sum, and as `dtype` the norm of `seen`,
    or else of the sum."""
    total = residual if delta is None else residual + delta
    return total, saturate(rms_norm(widen(total if seen is None else seen), weight, eps, centred), dtype)


def activate(x: Tensor, activation: Activation) -> Tensor:
    """The gate's share of an MLP's inner values, or all of them if there is no gate."""
    if isinstance(activation, ClampedSwiglu):
        return F.silu(x.clamp(max=activation.limit).mul_(activation.alpha)).div_(activation.alpha / activation.factor)
    if isinstance(activation, ScaledSwiglu):
        return F.silu(x).mul_(activation.factor)
    if isinstance(activation, Xielu):
        below = x.clamp(max=activation.eps).expm1().sub(x).mul_(activation.negative)
        above = x * activation.positive * x  # the square alone might overflow FP16
        return torch.where(x > 0, above, below).add_(x, alpha=activation.beta)
    if activation == "sigmoid":
        return x.sigmoid().clone() if x.requires_grad else x.sigmoid()  # its gradient needs it unchanged
    if activation == "relu2":
        return x.relu().square()
    return F.silu(x) if activation == "silu" else F.gelu(x, approximate="tanh")


def activated(entry: Sequence[Tensor], activation: Activation) -> Tensor:
    """An MLP's inner values from the outputs of gate and up, or of up alone, in the dtype of the first."""
    x, up = activate(entry[0], activation), entry[-1]
    if isinstance(activation, ClampedSwiglu):
        up = up.to(x.dtype).clamp(-activation.limit, activation.limit).add_(1.0)
    return x.mul_(up) if len(entry) > 1 else x


def swiglu(entry: Sequence[Tensor], activation: Activation = "silu") -> Tensor:
    return saturate(activated([widen(entry[0]), *entry[1:]], activation), entry[0].dtype)

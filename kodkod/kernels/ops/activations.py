"""The activations of an MLP. Free of torch.

One applies to the gate's outputs, and the result multiplies up's. Without a gate, it applies to up's outputs.
"""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ClampedSwiglu:
    """factor * g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + 1), with g = min(gate, limit). It needs a gate."""

    alpha: float
    limit: float
    factor: float = 1.0


@dataclass(frozen=True)
class ScaledSwiglu:
    """SwiGLU times a factor, which is applied before the result is rounded to FP16. It needs a gate."""

    factor: float


@dataclass(frozen=True)
class Xielu:
    """xIELU (arXiv 2411.13010): beta * x, plus positive * x^2 above 0, or else negative * (expm1(min(x, eps)) - x)."""

    positive: float
    negative: float
    beta: float
    eps: float


Activation = Literal["silu", "gelu_tanh", "relu2", "sigmoid"] | ClampedSwiglu | ScaledSwiglu | Xielu

GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
"""GELU's tanh form is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x^3)."""

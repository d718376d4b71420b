"""An MLP's activation inside an epilogue. It is passed as a tuple of floats, whose length says which it is."""

from dataclasses import astuple

import triton
import triton.language as tl

from kodkod.kernels.ops.activations import GELU_CUBIC, GELU_LINEAR, Activation, ClampedSwiglu, ScaledSwiglu, Xielu

_SCALED, _SIGMOIDAL, _CLAMPED, _XIELU = (tl.constexpr(length) for length in (1, 2, 3, 4))


def activation_numbers(activation: Activation, *, gated: bool) -> tuple[float, ...]:
    """SwiGLU, and only it, has none."""
    if isinstance(activation, ClampedSwiglu):
        return float(activation.alpha), float(activation.limit), -float(activation.limit)
    if isinstance(activation, ScaledSwiglu | Xielu):
        return tuple(map(float, astuple(activation)))
    if activation == "silu":
        return () if gated else (1.0, 0.0)
    return (1.0, 0.0, 0.0, 0.0) if activation == "relu2" else (GELU_LINEAR, GELU_CUBIC)


@triton.jit
def activate(x, numbers):
    """The factor that the gate's outputs give, or up's if there is no gate. A NaN is kept, here and below."""
    if len(numbers) == _XIELU:
        below = (tl.exp(tl.minimum(x, numbers[3])) - 1.0 - x) * numbers[1]
        y = tl.fma(x, numbers[2], tl.where(x > 0, x * x * numbers[0], below))
    else:
        if len(numbers) == _CLAMPED:
            x = tl.where(x > numbers[1], numbers[1], x)
            opening = x * numbers[0]
        elif len(numbers) == _SIGMOIDAL:
            opening = x * (numbers[0] + numbers[1] * x * x)
        else:
            opening = x
        y = x / (1.0 + tl.exp(tl.minimum(-opening, 80.0)))
    return y


@triton.jit
def up_factor(up, numbers):
    if len(numbers) == _CLAMPED:
        up = tl.where(up > numbers[1], numbers[1], tl.where(up < numbers[2], numbers[2], up)) + 1.0
    elif len(numbers) == _SCALED:
        up *= numbers[0]
    return up

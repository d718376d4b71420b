"""An MLP's activation inside an epilogue. It is passed as a tuple of one `Curve`, or of none for SwiGLU."""

from dataclasses import astuple
from typing import NamedTuple

import triton
import triton.language as tl

from kodkod.kernels.ops.activations import GELU_CUBIC, GELU_LINEAR, Activation, ClampedSwiglu, ScaledSwiglu, Xielu


class Curve(NamedTuple):
    """An activation's numbers. One field is filled, or none for a sigmoid."""

    cubic: tuple[float, ...] = ()  # a and b of x * sigmoid(a * x + b * x^3)
    scaled: tuple[float, ...] = ()
    clamped: tuple[float, ...] = ()
    xielu: tuple[float, ...] = ()


_NAMED = {
    "silu": Curve(cubic=(1.0, 0.0)),
    "gelu_tanh": Curve(cubic=(GELU_LINEAR, GELU_CUBIC)),
    "relu2": Curve(xielu=(1.0, 0.0, 0.0, 0.0)),
    "sigmoid": Curve(),
}
_FIELDS = {ScaledSwiglu: "scaled", ClampedSwiglu: "clamped", Xielu: "xielu"}


def curves_of(activation: Activation, *, gated: bool) -> tuple[Curve, ...]:
    if isinstance(activation, str):
        return () if gated and activation == "silu" else (_NAMED[activation],)
    return (Curve(**{_FIELDS[type(activation)]: tuple(map(float, astuple(activation)))}),)


@triton.jit
def activate(x, curves):
    """The factor that the gate's outputs give, or up's if there is no gate."""
    return _follow(x, curves[0]) if len(curves) > 0 else _opened(x, x)


@triton.jit
def up_factor(up, curves):
    """The factor that up's outputs give beside a gate. Clamps keep a NaN, here and below."""
    if len(curves) > 0:
        if len(curves[0].clamped) > 0:
            limit = curves[0].clamped[1]
            up = (tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1.0) * curves[0].clamped[2]
        elif len(curves[0].scaled) > 0:
            up *= curves[0].scaled[0]
    return up


@triton.jit
def _opened(x, opening):
    return x / (1.0 + tl.exp(tl.minimum(-opening, 80.0)))


@triton.jit
def _follow(x, curve):
    if len(curve.cubic) > 0:
        y = _opened(x, x * (curve.cubic[0] + curve.cubic[1] * x * x))
    elif len(curve.scaled) > 0:
        y = _opened(x, x)
    elif len(curve.clamped) > 0:
        x = tl.where(x > curve.clamped[1], curve.clamped[1], x)
        y = _opened(x, x * curve.clamped[0])
    elif len(curve.xielu) > 0:
        below = (tl.exp(tl.minimum(x, curve.xielu[3])) - 1.0 - x) * curve.xielu[1]
        y = tl.fma(x, curve.xielu[2], tl.where(x > 0, x * x * curve.xielu[0], below))
    else:
        y = 1.0 / (1.0 + tl.exp(tl.where(x < -80.0, 80.0, -x)))
    return y

"""The small operations between the matrix products. Each is fused with the rounding of the next product's inputs."""

from collections.abc import Sequence
from dataclasses import astuple

from kodkod.kernels.cpu.jit.arithmetic import exp, fma, fold, inverse_root, real
from kodkod.kernels.cpu.jit.code import F32, Code, Value
from kodkod.kernels.cpu.jit.compiler import address_of
from kodkod.kernels.cpu.jit.isa import Isa
from kodkod.kernels.cpu.jit.program import Call, KernelStage, call
from kodkod.kernels.cpu.jit.recording import dense_rows, invoke, pitch, temporary
from kodkod.kernels.ops.activations import GELU_CUBIC, GELU_LINEAR, Activation, ClampedSwiglu, ScaledSwiglu, Xielu
from kodkod.kernels.ops.projection import Product, Projection, Residual, RmsNorm, unwrapped


def add_rows(
    c: Code, row: Value, width: Value, x: Value, keeps: Value, delta: Value, delta_pitch: Value, out: Value
) -> None:
    for at, lanes in c.strips(0, width, c.isa.lanes):
        place = (row * width + at) * 4
        c.store(
            out + place,
            c.load(x + place, F32, lanes) * real(keeps) + c.load(delta + row * delta_pitch + at * 4, F32, lanes),
        )


def norm_rows(c: Code, row: Value, width: Value, x: Value, weight: Value, eps: Value, out: Value) -> None:
    squares = {lanes: c.variable(c.constant(0.0, F32, lanes)) for lanes in (c.isa.panel, 1)}
    for at, lanes in c.strips(0, width, c.isa.panel):
        values = c.load(x + (row * width + at) * 4, F32, lanes)
        squares[lanes].value = fma(c, values, values, squares[lanes].value)
    whole, rest = (fold(each.value) for each in squares.values())
    factor = inverse_root(c, (whole + rest) / width.to(F32) + real(eps))
    for at, lanes in c.strips(0, width, c.isa.lanes):
        place = (row * width + at) * 4
        c.store(out + place, c.load(x + place, F32, lanes) * factor * c.load(weight + at * 4, F32, lanes))


def centre_rows(c: Code, row: Value, width: Value, x: Value, out: Value) -> None:
    sums = {lanes: c.variable(c.constant(0.0, F32, lanes)) for lanes in (c.isa.panel, 1)}
    for at, lanes in c.strips(0, width, c.isa.panel):
        sums[lanes].value = sums[lanes].value + c.load(x + (row * width + at) * 4, F32, lanes)
    whole, rest = (fold(each.value) for each in sums.values())
    mean = (whole + rest) / width.to(F32)
    for at, lanes in c.strips(0, width, c.isa.lanes):
        place = (row * width + at) * 4
        c.store(out + place, c.load(x + place, F32, lanes) - mean)


def swiglu_rows(
    c: Code,
    row: Value,
    width: Value,
    gate: Value,
    gate_pitch: Value,
    up: Value,
    up_pitch: Value,
    out: Value,
    first: Value,
    second: Value,
    third: Value,
    fourth: Value,
    *,
    kind: str,
    gated: bool,
) -> None:
    """The last four arguments are the activation's numbers. Unless it is `gated`, `up` is not read."""
    for at, lanes in c.strips(0, width, c.isa.panel):
        g = c.load(gate + row * gate_pitch + at * 4, F32, lanes)
        u = c.load(up + row * up_pitch + at * 4, F32, lanes) if gated else g.like(1.0)
        if kind == "relu2":
            x = g.max(0.0) * g.max(0.0) * u
        elif kind == Xielu.__name__:
            positive, negative, beta, eps = map(real, (first, second, third, fourth))
            bend = ((exp(c, g.min(eps)) - 1.0 - g) * negative).unless(g > 0.0, g * g * positive)
            x = fma(c, g, beta, bend) * u
        else:
            slope: Value | float = fma(c, g * g, -GELU_CUBIC, -GELU_LINEAR) if kind == "gelu_tanh" else -1.0
            if kind == ScaledSwiglu.__name__:
                u *= real(first)
            elif kind == ClampedSwiglu.__name__:
                slope, limit = real(first) * -1.0, real(second)
                g, u = g.min(limit), (u.min(limit).max(limit * -1.0) + 1.0) * real(third)
            x = (u if kind == "sigmoid" else g * u) / (exp(c, (g * slope).min(60.0)) + 1.0)
        c.store(out + (row * width + at) * 4, x)


def swiglu_call(isa: Isa, activation: Activation, width: int, entry: Sequence[tuple[int, int]], out: int) -> Call:
    """entry: the address and the pitch of gate's and up's outputs, or of up's alone."""
    kind, numbers = (
        (activation, ()) if isinstance(activation, str) else (type(activation).__name__, astuple(activation))
    )
    kernel = address_of(swiglu_rows, isa, kind=kind, gated=len(entry) > 1)
    return call(kernel, width, *entry[0], *entry[-1], out, *map(float, numbers), *[0] * (4 - len(numbers)))


class FusedOps:
    def __init__(self, isa: Isa) -> None:
        self._isa = isa
        self._add, self._norm = (address_of(each, isa) for each in (add_rows, norm_rows))

    def add_norm(
        self, residual: Residual, delta: Product | None, norm: RmsNorm, then: Projection
    ) -> tuple[Residual, Product]:
        total = before = dense_rows(residual.total).contiguous()
        (rows, width), (delta, inner), calls = before.shape, unwrapped(delta), []
        if delta is not None:
            added, total = dense_rows(delta.values()[0]), temporary(rows, width)
            if inner is not None:
                plain, added = added.contiguous(), temporary(rows, width)
                calls.append(call(self._norm, width, plain, inner.weight, float(inner.eps), added))
            keeps = 1.0 if inner is None else float(inner.keeps)
            calls.append(call(self._add, width, before, keeps, added, pitch(added), total))
        seen, x = before if norm.lags else total, temporary(rows, width)
        if norm.centred:
            calls.append(call(address_of(centre_rows, self._isa), width, seen, x))
            seen = x
        invoke(KernelStage.rows(rows, *calls, call(self._norm, width, seen, norm.weight, float(norm.eps), x)))
        return Residual(total), then.start(x)

    def swiglu(self, gate_up: Product, then: Projection, activation: Activation = "silu") -> Product:
        entry = [dense_rows(each) for each in gate_up.values()]
        x, places = temporary(*entry[0].shape), [(each.data_ptr(), pitch(each)) for each in entry]
        invoke(KernelStage.rows(len(x), swiglu_call(self._isa, activation, x.shape[1], places, x.data_ptr())))
        return then.start(x)

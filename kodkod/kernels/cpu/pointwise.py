"""The small operations between the matrix products. Each is fused with the rounding of the next product's inputs."""

from kodkod.kernels.cpu.jit.arithmetic import exp, fma, fold, inverse_root, real
from kodkod.kernels.cpu.jit.code import F32, Code, Value
from kodkod.kernels.cpu.jit.compiler import address_of
from kodkod.kernels.cpu.jit.isa import Isa
from kodkod.kernels.cpu.jit.program import KernelStage, call
from kodkod.kernels.cpu.jit.recording import dense_rows, invoke, pitch, temporary
from kodkod.kernels.ops.activations import GELU_CUBIC, GELU_LINEAR, Activation
from kodkod.kernels.ops.projection import Product, Projection, Residual, RmsNorm, unwrapped


def add_rows(c: Code, row: Value, width: Value, x: Value, delta: Value, delta_pitch: Value, out: Value) -> None:
    for at, lanes in c.strips(0, width, c.isa.lanes):
        place = (row * width + at) * 4
        c.store(out + place, c.load(x + place, F32, lanes) + c.load(delta + row * delta_pitch + at * 4, F32, lanes))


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


def swiglu_rows(
    c: Code,
    row: Value,
    width: Value,
    gate: Value,
    gate_pitch: Value,
    up: Value,
    up_pitch: Value,
    out: Value,
    *,
    activation: Activation,
) -> None:
    for at, lanes in c.strips(0, width, c.isa.panel):
        g, u = (c.load(x + row * step + at * 4, F32, lanes) for x, step in ((gate, gate_pitch), (up, up_pitch)))
        closing = g * (-1.0 if activation == "silu" else fma(c, g * g, -GELU_CUBIC, -GELU_LINEAR))
        c.store(out + (row * width + at) * 4, g * u / (exp(c, closing.min(60.0)) + 1.0))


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
            calls.append(call(self._add, width, before, added, pitch(added), total))
        x = temporary(rows, width)
        invoke(KernelStage.rows(rows, *calls, call(self._norm, width, total, norm.weight, float(norm.eps), x)))
        return Residual(total), then.start(x)

    def swiglu(self, gate_up: Product, then: Projection, activation: Activation = "silu") -> Product:
        kernel = address_of(swiglu_rows, self._isa, activation=activation)
        gate, up = map(dense_rows, gate_up.values())
        x = temporary(*gate.shape)
        invoke(KernelStage.rows(len(x), call(kernel, x.shape[1], gate, pitch(gate), up, pitch(up), x)))
        return then.start(x)

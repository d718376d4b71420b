"""Writing vector code as Python expressions, which become LLVM's instructions.

A kernel is a Python function that runs once, to write its code. So Python's loops and conditions are resolved at that
time, and `Code.range` and `Code.when` are those of the kernel. A vector may have any length: LLVM cuts it to the
processor's registers. Floating-point operations are never reordered. An address is a 64-bit integer, in bytes.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir

from kodkod.kernels.cpu.jit.isa import Isa

Kind = Any  # an LLVM type
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()


def _shaped(kind: Kind, lanes: int | None) -> Kind:
    return kind if lanes is None else ir.VectorType(kind, lanes)


def _bits(kind: Kind) -> int:
    return {F16: 16, F32: 32}.get(kind) or int(kind.width)


class Value:
    """A scalar or a vector. Beside a vector, a scalar stands for every lane, and a list has a constant for each.
    Integers are signed, except to `>>` and `widen`."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self._builder, self.raw = builder, raw
        vector = isinstance(raw.type, ir.VectorType)
        self.lanes: int | None = raw.type.count if vector else None
        self.kind: Kind = raw.type.element if vector else raw.type

    def __len__(self) -> int:
        assert self.lanes is not None
        return self.lanes

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while its code is written")

    def like(self, other: "Operand") -> "Value":
        if isinstance(other, Value):
            return other.spread(self.lanes) if self.lanes and other.lanes is None else other
        if isinstance(other, int | float):
            other = other if self.lanes is None else [other] * self.lanes
        return self._new(ir.Constant(self.raw.type, other))

    def __add__(self, other: "Operand") -> "Value":
        return self._apply("add", "fadd", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self._apply("sub", "fsub", other)

    def __mul__(self, other: "Operand") -> "Value":
        return self._apply("mul", "fmul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self._apply("", "fdiv", other)

    def __floordiv__(self, other: "Operand") -> "Value":
        """Divides integers that are not negative, as does `%`."""
        return self._apply("udiv", "", other)

    def __mod__(self, other: "Operand") -> "Value":
        return self._apply("urem", "", other)

    def __and__(self, other: "Operand") -> "Value":
        return self._apply("and_", "", other)

    def __or__(self, other: "Operand") -> "Value":
        return self._apply("or_", "", other)

    def __xor__(self, other: "Operand") -> "Value":
        return self._apply("xor", "", other)

    def __lshift__(self, other: "Operand") -> "Value":
        return self._apply("shl", "", other)

    def __rshift__(self, other: "Operand") -> "Value":
        return self._apply("lshr", "", other)

    def signed_shift(self, other: "Operand") -> "Value":
        return self._apply("ashr", "", other)

    def __lt__(self, other: "Operand") -> "Value":
        return self._compare("<", other)

    def __gt__(self, other: "Operand") -> "Value":
        return self._compare(">", other)

    def __ge__(self, other: "Operand") -> "Value":
        return self._compare(">=", other)

    def equals(self, other: "Operand") -> "Value":
        return self._compare("==", other)

    def unless(self, condition: "Value", other: "Operand") -> "Value":
        """`other` where the condition holds."""
        return self._new(self._builder.select(condition.raw, self.like(other).raw, self.raw))

    def max(self, other: "Operand") -> "Value":
        """The larger value. A NaN in `self` is kept, as it is by `min`."""
        return self.unless(self < other, other)

    def min(self, other: "Operand") -> "Value":
        return self.unless(self > other, other)

    def view(self, kind: Kind) -> "Value":
        """The same bits, in as many lanes as they fill."""
        lanes = None if self.lanes is None else self.lanes * _bits(self.kind) // _bits(kind)
        return self._new(self._builder.bitcast(self.raw, _shaped(kind, lanes)))

    def to(self, kind: Kind) -> "Value":
        """Converts each lane. A float becomes an integer by dropping its fraction."""
        grows = _bits(kind) > _bits(self.kind)
        if isinstance(self.kind, ir.IntType):
            name = ("sext" if grows else "trunc") if isinstance(kind, ir.IntType) else "sitofp"
        else:
            name = "fptosi" if isinstance(kind, ir.IntType) else "fpext" if grows else "fptrunc"
        return self._new(getattr(self._builder, name)(self.raw, _shaped(kind, self.lanes)))

    def widen(self, kind: Kind) -> "Value":
        return self._new(self._builder.zext(self.raw, _shaped(kind, self.lanes)))

    def spread(self, lanes: int) -> "Value":
        one = self._new(ir.Constant(ir.VectorType(self.kind, 1), None)).with_lane(0, self)
        return one.pick([0] * lanes)

    def lane(self, index: int) -> "Value":
        return self._new(self._builder.extract_element(self.raw, I32(index)))

    def with_lane(self, index: int, value: "Value") -> "Value":
        return self._new(self._builder.insert_element(self.raw, value.raw, I32(index)))

    def pick(self, lanes: Sequence[int], then: "Value | None" = None) -> "Value":
        """Shuffles lanes. Those of `then`, which has the same type, are counted after this value's."""
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return self._new(self._builder.shuffle_vector(self.raw, (self if then is None else then).raw, mask))

    def parts(self, lanes: int) -> list["Value"]:
        return [self.pick(range(first, first + lanes)) for first in range(0, len(self), lanes)]

    def _new(self, raw: Any) -> "Value":
        return Value(self._builder, raw)

    def _apply(self, whole: str, real: str, other: "Operand") -> "Value":
        return self._new(getattr(self._builder, real if self.kind == F32 else whole)(self.raw, self.like(other).raw))

    def _compare(self, sign: str, other: "Operand") -> "Value":
        compare = self._builder.fcmp_ordered if self.kind == F32 else self._builder.icmp_signed
        return self._new(compare(sign, self.raw, self.like(other).raw))


Operand = Value | int | float | Sequence[int] | Sequence[float]


def joined(parts: Sequence[Value]) -> Value:
    """Concatenates vectors of one type. Their count is a power of two."""
    if len(parts) == 1:
        return parts[0]
    first, second = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return first.pick(range(2 * len(first)), second)


class Variable:
    """A value that changes inside a loop or a branch. It ends up in registers."""

    def __init__(self, builder: Any, initial: Value) -> None:
        self._builder = builder
        with builder.goto_entry_block():
            builder.position_at_start(builder.block)
            self._slot = builder.alloca(initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.store(value.raw, self._slot)


class Code:
    """The function that is being written."""

    def __init__(self, builder: Any, isa: Isa, triple: str) -> None:
        self.builder, self.isa, self.triple = builder, isa, triple

    def wrap(self, raw: Any) -> Value:
        return Value(self.builder, raw)

    def constant(self, value: int | float, kind: Kind = I64, lanes: int | None = None) -> Value:
        return self.wrap(ir.Constant(_shaped(kind, lanes), value if lanes is None else [value] * lanes))

    def variable(self, initial: Value) -> Variable:
        return Variable(self.builder, initial)

    def stack(self, nbytes: int) -> Value:
        with self.builder.goto_entry_block():
            self.builder.position_at_start(self.builder.block)
            space = self.builder.alloca(ir.ArrayType(I8, nbytes))
            space.align = 64
        return self.wrap(self.builder.ptrtoint(space, I64))

    def pointer(self, address: Value, kind: Kind) -> Any:
        return self.builder.inttoptr(address.raw, kind.as_pointer())

    def load(self, address: Value, kind: Kind, lanes: int | None = None) -> Value:
        return self.wrap(self.builder.load(self.pointer(address, _shaped(kind, lanes)), align=1))

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value.raw, self.pointer(address, value.raw.type), align=1)

    def prefetch(self, address: Value, nbytes: int = 64) -> None:
        """Prefetches cache lines. Any address will do, as this cannot fault."""
        for offset in range(0, nbytes, 64):
            line = self.wrap(self.pointer(address + offset, I8))
            self.call("llvm.prefetch.p0", ir.VoidType(), line, *(self.constant(flag, I32) for flag in (0, 3, 1)))

    def call(self, name: str, result: Kind, *arguments: Value) -> Value:
        module, raw = self.builder.module, [argument.raw for argument in arguments]
        function = module.globals.get(name) or ir.Function(module, ir.FunctionType(result, [x.type for x in raw]), name)
        return self.wrap(self.builder.call(function, raw))

    def range(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """A loop in the kernel. Python runs its body once, to write it, and must not leave it early."""
        index = self.variable(self.constant(start) if isinstance(start, int) else start)
        for _ in self.repeat(lambda: index.value < stop):
            yield index.value
            index.value += step

    def repeat(self, condition: Any) -> Iterator[None]:
        """A loop in the kernel that runs for as long as `condition()` holds."""
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(body)
        yield
        module = self.builder.module
        # Kernels unroll what gains from it themselves, and more of it only slows the compiler.
        loop = module.add_metadata([ir.MetaDataString(module, f"{self.builder.function.name} {test.name}")])
        loop.operands = (loop, module.add_metadata(["llvm.loop.disable_nonforced"]))
        self.builder.branch(test).set_metadata("llvm.loop", loop)
        self.builder.position_at_end(after)

    def strips(self, start: Value | int, stop: Value, size: int, unit: int = 1) -> Iterator[tuple[Value, int]]:
        """A loop in steps of `size`, and one in steps of `unit` over the rest. Gives the index and the step."""
        end = stop - (stop - start) % size if size > unit else stop
        yield from ((index, size) for index in self.range(start, end, size))
        if size > unit:
            yield from ((index, unit) for index in self.range(end, stop, unit))

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

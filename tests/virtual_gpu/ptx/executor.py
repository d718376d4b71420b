"""Launches a kernel's PTX on CPU tensors, and words what went wrong."""

import ctypes
import struct
import threading
from collections.abc import Iterator, Sequence
from ctypes import c_char_p, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tests.virtual_gpu.ptx import native
from tests.virtual_gpu.ptx.dependents import Access, UnderWay, Use, extent
from tests.virtual_gpu.ptx.parse import parse
from tests.virtual_gpu.ptx.program import REGION_BITS, Program, region_address

PROBLEMS = {
    "outside": "an access outside the tensor",
    "misaligned": "an address that is not a multiple of the access's width",
    "shared-outside": "an access outside the program's shared or local memory",
    "divergent": "a barrier or a warp's collective that not all threads reach together",
    "endless": "a loop that does not end, or that waits for another program",
    "unwritten": "a read of shared memory that nothing has written",
    "in-flight": "a use of shared memory before its asynchronous copy was waited for",
    "shared-race": "two warps use shared memory, one of them writing, with no barrier between",
    "warp-race": "two warps use global memory, one of them writing, with no barrier between",
    "program-race": "two programs use global memory, one of them writing, with no release and acquire between",
    "lane-race": "lanes of one store write different values to one place in global memory",
    "stale": "a non-coherent load of data that this launch wrote, or one that it overlaps with",
    "early": "before its wait, a dependent launch uses memory that an earlier one may be using, one of them writing",
}
FATAL = list(PROBLEMS)[:5]  # these end the launch
_FIRST_WATCH = 1 << 20  # until it is known what a kernel writes, reads are followed in tensors up to this size
_SECTOR = 32
_ONE_AT_A_TIME = threading.Lock()


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Region(ctypes.Structure):
    _fields_ = (
        *_fields(c_uint64, "data address size"),
        *_fields(c_uint32, "watched earlier read written"),
        *_fields(c_uint64, "visitors sectors visits"),
    )


class _Fault(ctypes.Structure):
    _fields_ = _fields(c_uint64, "address") + _fields(c_uint32, "problem pc other_pc thread x y z count")


class _Launch(ctypes.Structure):
    _fields_ = (
        ("code", c_void_p),
        *_fields(c_char_p, "constants parameters"),
        *_fields(c_void_p, "regions reached"),
        *_fields(c_uint64, "seed executed"),
        *_fields(c_uint32, "region_count constant_bytes frame_bytes shared_bytes local_bytes"),
        *_fields(c_uint32, "warps x y z global_grain shared_grain fault_count waited"),
        ("faults", _Fault * 64),
    )


class Argument(NamedTuple):
    name: str
    value: Any


def flatten(name: str, value: Any, kind: Any) -> Iterator[Argument]:
    """The PTX parameters of one of a kernel's arguments, whose `kind` is in Triton's signature."""
    if isinstance(kind, tuple):
        for label, item, inner in zip(getattr(value, "_fields", range(len(kind))), value, kind, strict=True):
            yield from flatten(f"{name}.{label}", item, inner)
    elif kind != "constexpr":
        yield Argument(name, float(value) if kind.startswith("fp") else value)


class Traffic(NamedTuple):
    """The bytes that a launch reads of a tensor plus those that it writes, in whole sectors."""

    distinct: int
    by_program: int  # counted again for each program that uses them


@dataclass(frozen=True)
class Fault:
    problem: str
    kernel: str
    where: tuple[str, ...]  # innermost first
    detail: str

    def __str__(self) -> str:
        return f"{self.problem} in {self.kernel}: {PROBLEMS[self.problem]}\n{self.detail}"


def _scalar(value: Any, kind: str) -> int:
    if kind[0] == "f" or isinstance(value, float):
        return int.from_bytes(struct.pack("<d" if kind.endswith("64") else "<f", value), "little")
    return int(value) % (1 << 64)


class Kernel:
    def __init__(self, ptx: str, warps: int, shared_bytes: int) -> None:
        self.module = parse(ptx)
        self.reached: Any = np.zeros(len(self.module.statements), np.uint8)
        self._program, self._warps, self._shared_bytes = Program(self.module), warps, shared_bytes
        self._written: set[int] = set()

    def run(
        self,
        grid: Sequence[int],
        arguments: Sequence[Argument],
        seed: int,
        under_way: UnderWay | None = None,
        dependent: bool = False,
    ) -> list[Fault]:
        """Parameters beyond the arguments are zero. The launch is noted in `under_way`, and if it is `dependent`, it
        overlaps with what is there."""
        return self._execute(grid, arguments, seed, under_way or UnderWay(), dependent, counted=False)[0]

    def traffic(self, grid: Sequence[int], arguments: Sequence[Argument]) -> list[Traffic]:
        """Runs a launch to its end, and returns its use of each tensor. Their values may be anything, so races are not
        reported: stores of NaN that repeat each other differ in their bits."""
        faults, regions = self._execute(grid, arguments, 0, UnderWay(), False, counted=True)
        if fatal := [fault for fault in faults if fault.problem in FATAL]:
            raise RuntimeError(str(fatal[0]))
        return [Traffic(_SECTOR * region.sectors, _SECTOR * region.visits) for region in regions]

    def _execute(
        self,
        grid: Sequence[int],
        arguments: Sequence[Argument],
        seed: int,
        under_way: UnderWay,
        dependent: bool,
        *,
        counted: bool,
    ) -> tuple[list[Fault], list[_Region]]:
        program, module = self._program, self.module
        spans = [(name, t.ctypes.data, t.size) for name, t in zip(module.tables, program.tables, strict=True)]
        values = [0] * 512
        for index, (name, value) in enumerate(arguments):
            if isinstance(value, Tensor):
                values[index] = region_address(len(spans), value.data_ptr())
                spans.append((name, value.data_ptr(), extent(value)))
            else:
                values[index] = _scalar(value, module.parameters[index][1])
        regions = (_Region * len(spans))()
        for index, (_, data, size) in enumerate(spans):
            watched = index in self._written or (not self._written and size <= _FIRST_WATCH)
            earlier = under_way.access(data, data + size) if dependent else Access.NONE
            regions[index] = _Region(data, region_address(index, data), size, watched, earlier)
        visitors = [np.zeros(2 * (size // _SECTOR + 2), np.uint32) for _, _, size in spans if counted]
        for region, own in zip(regions, visitors, strict=False):
            region.visitors = own.ctypes.data
        launch = _Launch(
            *(program.code.ctypes.data, program.constants, struct.pack(f"{len(values)}Q", *values)),
            *(ctypes.addressof(regions), self.reached.ctypes.data, seed, 0, len(spans)),
            *(len(program.constants), program.frame_bytes, self._shared_bytes, module.local_bytes, self._warps),
            *(*grid, 1, 1)[:3],
            *program.grains,
        )
        with _ONE_AT_A_TIME:
            native.runtime().ptx_run(ctypes.byref(launch))
        self._written |= {index for index, region in enumerate(regions) if region.written}
        used = [(r, Access.WRITTEN if r.written else Access.READ) for r in regions if r.read or r.written]
        uses = (Use(region.data, region.data + region.size, access) for region, access in used)
        under_way.follow(uses, waited=not dependent or bool(launch.waited))
        return [self._describe(fault, spans, grid) for fault in launch.faults[: launch.fault_count]], list(regions)

    def _describe(self, fault: _Fault, spans: list[tuple[str, int, int]], grid: Sequence[int]) -> Fault:
        place, index = f"address {fault.address:#x}", (fault.address >> REGION_BITS) - 1
        if 0 <= index < len(spans):
            name, data, size = spans[index]
            place = f"byte {fault.address - region_address(index, data)} of the {size} of `{name}`"
        lines = [f"  {place}, thread {fault.thread} of program {fault.x, fault.y, fault.z} in {tuple(grid)}"]
        for word, pc in [("at", fault.pc), ("and", fault.other_pc)][: 1 + (fault.pc != fault.other_pc)]:
            lines.append(f"  {word} {' '.join(self.module.statements[pc].text.split())}")
            lines += [f"    {where}" for where in self.module.where(pc)]
        return Fault(list(PROBLEMS)[fault.problem], self.module.name, (*self.module.where(fault.pc),), "\n".join(lines))

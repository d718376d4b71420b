"""Compiles the launches that the engine really makes, for any card, without a GPU."""

import contextlib
import functools
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from kodkod.kernels.gpu.runtime.launch import Target

# A card of each generation: RTX 2080 Ti, A100, RTX 3090, RTX 4090, H100 and RTX 5090.
TARGETS = (Target(75, 68), Target(80, 108), Target(86, 82), Target(89, 128), Target(90, 132), Target(120, 170))
SHARED_BYTES = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}  # per block


def target_of(capability: int) -> Target:
    return next(target for target in TARGETS if target.capability == capability)


@dataclass(frozen=True)
class Compiled:
    shared_bytes: int
    registers: int
    spill_bytes: int
    lanes_kept: bool  # every inline PTX instruction finds element i of its operands in thread i
    cubin: bytes

    def loops(self) -> list[list[str]]:
        """The opcodes of each innermost loop."""
        return _loops(_listing(self.cubin, triton.knobs.nvidia.nvdisasm.path, "-c"))


@dataclass(frozen=True)
class Launch:
    kernel: Any
    args: tuple[object, ...]
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.kernel.fn.__name__)

    def source(self, capability: int) -> tuple[Any, dict[str, object]]:
        """Specialised on its arguments by the code that does so at run time."""
        backend, bind = _binder(self.kernel, capability)
        options, *parts = self.kernel._pack_args(backend, self.options, *bind(*self.args, **self.options))
        return ASTSource(self.kernel, *parts), vars(options)

    def key(self, capability: int) -> tuple[object, ...]:
        """Equal for launches that share a binary."""
        _, specialization, options = _binder(self.kernel, capability)[1](*self.args, **self.options)
        return capability, self.kernel, str(specialization), *sorted(options.items())

    def binary(self, capability: int) -> Any:
        source, options = self.source(capability)
        return triton.compile(source, GPUTarget("cuda", capability, 32), options)

    def compile(self, capability: int) -> Compiled:
        binary = self.binary(capability)
        usage = _listing(binary.asm["cubin"], triton.knobs.nvidia.cuobjdump.path, "-res-usage")
        registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
        kept = lanes_kept(binary.asm["ttgir"])
        return Compiled(binary.metadata.shared, int(registers), int(stack), kept, binary.asm["cubin"])


@functools.cache
def _binder(kernel: Any, capability: int) -> tuple[Any, Any]:
    backend = make_backend(GPUTarget("cuda", capability, 32))
    return backend, create_function_from_signature(kernel.signature, kernel.params, backend)


@contextlib.contextmanager
def recording() -> Iterator[list[Launch]]:
    """Collects Triton launches instead of running them."""
    launches: list[Launch] = []

    def record(kernel: Any, *args: object, grid: object, warmup: bool, **options: object) -> None:
        launches.append(Launch(kernel, args, options))

    with mock.patch.object(JITFunction, "run", record):
        yield launches


def distinct(launches: list[Launch], capability: int) -> list[Launch]:
    return list({launch.key(capability): launch for launch in launches}.values())


@functools.lru_cache(16)  # the cases of one format share a binary
def _listing(cubin: bytes, *command: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run([*command, file.name], capture_output=True, text=True, check=True).stdout


def lanes_kept(module: str) -> bool:
    plain = r"(#\w+) = #ttg\.blocked<\{sizePerThread = \[1\], threadsPerWarp = \[32\], warpsPerCTA = \[(\d+)\]"
    allowed = {(str(32 * int(warps)), name) for name, warps in re.findall(plain, module)}
    lines = [line for line in module.splitlines() if "tt.elementwise_inline_asm" in line]
    types = [re.findall(r"tensor<(\d+)x(?:\w+|!tt\.ptr<\w+>), (#\w+)>", line) for line in lines]
    return all(
        len(found) == line.count("tensor<") and set(found) <= allowed for line, found in zip(lines, types, strict=True)
    )


def _loops(listing: str) -> list[list[str]]:
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    spans: list[tuple[int, int]] = []
    for line in listing.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.search(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", line):
            opcodes.append(instruction[1])
            jump = re.search(r"BRA.*\((\.L_x_\d+)\)", line)
            if jump and jump[1] in labels and (not spans or labels[jump[1]] >= spans[-1][1]):
                spans.append((labels[jump[1]], len(opcodes)))
    return [opcodes[start:end] for start, end in spans if end - start > 1]  # each listing ends in a jump to itself

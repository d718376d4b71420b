"""Compares one-row products at Llama-3.1-8B's shapes with the memory's bandwidth, and fails below 60% of it at 4 bits.

python -m benchmarks.cpu_bandwidth [--isa NAME] [--turns N] [--json]

A pass multiplies one row by every matrix of several layers, which together are far larger than the caches. Its rate
counts only the bytes that the files would hold. The bandwidth is the best of three ways to move as much memory on the
same threads: torch's sum, torch's copy with both directions counted, and a kernel that only reads. A share is the
median over the turns of the share within a turn.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable

import torch

from benchmarks.turns import in_turns, parse_with_turns
from kodkod.commands.bench.device import device_name
from kodkod.kernels.checks.random_weights import MakeMatrix, mixed, trellis
from kodkod.kernels.cpu.backend import cpu_backend
from kodkod.kernels.cpu.jit.code import I32, Code, Value
from kodkod.kernels.cpu.jit.compiler import address_of
from kodkod.kernels.cpu.jit.isa import Isa, processor, usable
from kodkod.kernels.cpu.jit.program import KernelStage, Program, call

TARGET = 0.6
_SHAPES = ((4096, (4096, 1024, 1024)), (4096, (4096,)), (4096, (14336, 14336)), (14336, (4096,)))
_PIECE = 1 << 20
CASES: dict[str, MakeMatrix] = {
    "EXL2 4-bit": mixed((4, 1, 32)),
    "GPTQ 4-bit": mixed((4, 1, 128), zero_offset=1),
    "EXL2 6/5/4": mixed((6, 0.1, 32), (5, 0.3, 32), (4, 1, 32)),
    "EXL2 3/2": mixed((3, 0.5, 64), (2, 1, 64)),
    "EXL3 mul1 4": lambda inputs, outputs: trellis("mul1", 4, inputs, outputs),
    "EXL3 mcg 4": lambda inputs, outputs: trellis("mcg", 4, inputs, outputs),
}


def read(c: Code, task: Value, memory: Value, out: Value) -> None:
    total = c.variable(c.constant(0, I32, 64))
    for at in c.range(memory + task * _PIECE, memory + (task + 1) * _PIECE, 256):
        c.prefetch(at + 4096, 256)
        total.value += c.load(at, I32, 64)
    c.store(out + task * 256, total.value)


def _rate(work: Callable[[], object], nbytes: int) -> Callable[[], float]:
    def rate() -> float:
        started = time.perf_counter()
        for _ in range(3):
            work()
        return 3 * nbytes / (time.perf_counter() - started)

    return rate


def _products(make: MakeMatrix, isa: Isa, layers: int) -> Callable[[], float]:
    backend, projections, nbytes = cpu_backend(isa), [], 0
    for depth, widths in _SHAPES:
        matrices = [make(depth, width) for width in widths]
        nbytes += layers * sum(x.nbytes for matrix in matrices for x in vars(matrix).values() if torch.is_tensor(x))
        projections += [(backend.projection(matrices), torch.randn(1, depth)) for _ in range(layers)]
    return _rate(lambda: [projection.start(x) for projection, x in projections], nbytes)


def main() -> int:
    isas = {isa.name: isa for isa in usable(processor()[2])}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--isa", choices=list(isas), default=next(iter(isas)))
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--json", action="store_true")
    arguments = parse_with_turns(parser, 7)
    isa, pieces = isas[arguments.isa], 110 * arguments.layers
    memory, copy, out = torch.rand(pieces * _PIECE // 4), torch.rand(pieces * _PIECE // 4), torch.empty(pieces, 64)
    plain = {
        "sum": _rate(memory.sum, memory.nbytes),
        "copy": _rate(lambda: copy.copy_(memory), 2 * memory.nbytes),
        "read": _rate(Program([KernelStage(pieces, (call(address_of(read, isa), memory, out),))]), memory.nbytes),
    }
    products = {name: _products(make, isa, arguments.layers) for name, make in CASES.items()}
    rates = in_turns(plain | products, arguments.turns)
    best = list(map(max, *(rates[name] for name in plain)))
    shares = {name: statistics.median(a / b for a, b in zip(rates[name], best, strict=True)) for name in rates}
    found = {name: {"gb_s": statistics.median(rates[name]) / 1e9, "share": share} for name, share in shares.items()}
    if arguments.json:
        print(json.dumps(found, indent=2))
    else:
        print(f"{device_name(torch.device('cpu'))}, {isa.name}")
        for name, row in found.items():
            print(f"{name:12} {row['gb_s']:6.1f} GB/s {row['share']:5.0%}")
    return 0 if min(share for name, share in shares.items() if name.endswith("4-bit")) >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())

"""Compiles every kernel for every supported card, and checks what only a compiler can show.

python -m benchmarks.compile_all [--every-variant] [CAPABILITY ...]

Without --every-variant, each kernel is compiled once or twice; with it, for each width, rate, codebook and cache mode.
"""

import argparse
import sys

import torch

from benchmarks.ahead_of_time import SHARED_BYTES, TARGETS, Compiled, Launch, distinct, recording
from kodkod.kernels import synthetic
from kodkod.kernels.backends import Backend
from kodkod.kernels.paged import AttentionSpec
from kodkod.kernels.selfcheck import ROW_COUNTS
from kodkod.kernels.triton_backends import triton_backend
from kodkod.kernels.weights import MULTIPLIERS, Section, Weights


def _matrices(every_variant: bool) -> list[Weights]:
    matrices: list[Weights] = [
        synthetic.grouped((Section(4, 1024, 32),), 128),
        synthetic.trellis("mul1", 4, 1024, 128),
    ]
    if every_variant:
        for widths in [(2,), (3,), (5,), (6,), (8,), (8, 4, 3), (8, 6, 5, 4, 3, 2)]:
            matrices.append(synthetic.grouped(tuple(Section(bits, 96, 64) for bits in widths), 160))
        matrices += [synthetic.grouped((Section(4, 1024, 128),), 128, zero_offset) for zero_offset in (0, 1)]
        matrices += [synthetic.trellis(codebook, rate, 1024, 128) for codebook in MULTIPLIERS for rate in range(1, 9)]
        matrices += [synthetic.trellis("mul1", rate, 1024, 128) for rate in (1.5, 2.5, 3.5)]
        matrices.append(synthetic.trellis("mul1", 4, 4096, 24576))  # long splits
    return matrices


def _attentions(every_variant: bool) -> list[AttentionSpec]:
    shapes = [(32, 8, 128, 4, 4)]
    if every_variant:
        shapes += [(32, 8, 128, bits, bits) for bits in (6, 8, 16)]
        shapes += [(9, 3, 64, 5, 3), (32, 32, 96, 7, 2), (28, 4, 128, 2, 7), (6, 2, 32, 3, 5), (32, 2, 80, 16, 16)]
        shapes += [(16, 8, 256, bits, bits) for bits in (4, 16)]
    return [AttentionSpec(heads, kv, dim, dim**-0.5, None, k, v, 64) for heads, kv, dim, k, v in shapes]


def _exercise(backend: Backend, every_variant: bool) -> None:
    for weights in _matrices(every_variant):
        linear = backend.linear(weights)
        for rows in ROW_COUNTS if every_variant else (1, max(ROW_COUNTS)):
            linear(torch.zeros(rows, weights.in_features).half())
    for index, spec in enumerate(_attentions(every_variant)):
        synthetic.run_attention(backend, spec, normed=index % 2 == 0)
        synthetic.run_attention(backend, spec, normed=index % 2 == 0, prefill=True)
    x = torch.zeros(1, 8192)
    backend.add_norm(x, x.half(), x[0], 1e-5)
    backend.swiglu(x.half(), x.half())
    if every_variant:
        backend.add_norm(x, None, x[0], 1e-5)


def _faults(launch: Launch, compiled: Compiled, capability: int) -> list[str]:
    faults = []
    if compiled.shared_bytes > SHARED_BYTES[capability]:
        faults.append("too much shared memory")
    if launch.kernel.fn.__module__.startswith("kodkod.kernels.tuned"):
        # A second layout would move values between lanes, which the interpreter cannot see.
        if compiled.layouts != 1 or compiled.shared_bytes:
            faults.append("not one element a thread")
        if compiled.spill_bytes:
            faults.append("spills")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every-variant", action="store_true")
    parser.add_argument("capabilities", nargs="*", type=int, default=list(SHARED_BYTES))
    arguments = parser.parse_args()
    failed = False
    for target in (target for target in TARGETS if target.capability in arguments.capabilities):
        with recording() as launches:
            for tier in ("tuned", "portable"):
                _exercise(triton_backend(tier, target), arguments.every_variant)
        for launch in distinct(launches, target.capability):
            compiled = launch.compile(target.capability)
            faults = _faults(launch, compiled, target.capability)
            failed |= bool(faults)
            usage = (
                f"{compiled.registers:4} registers {compiled.spill_bytes:5} spilled {compiled.shared_bytes:6} shared"
            )
            print(f"sm_{target.capability:<4}{launch.name:17}{usage}", *(f"FAULT: {f}" for f in faults), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

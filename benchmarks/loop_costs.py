"""Counts the machine instructions in the main loop of the tuned kernels, at Llama-3.1-8B's widths.

python -m benchmarks.loop_costs [CAPABILITY ...]
"""

import sys
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.ahead_of_time import TARGETS, recording
from kodkod.kernels import synthetic
from kodkod.kernels.backends import Backend
from kodkod.kernels.paged import AttentionSpec
from kodkod.kernels.triton_backends import triton_backend
from kodkod.kernels.weights import Codebook, Section

_MAIN_KERNELS = {"grouped_matmul": 128, "trellis_matmul": 128, "tuned_decode": 256}  # values a thread takes in a trip


def _grouped(bits: int, zero_offset: int | None, rows: int, backend: Backend) -> None:
    weights = synthetic.grouped((Section(bits, 4096, 32),), 1024, zero_offset)
    backend.linear(weights)(torch.zeros(rows, 4096).half())


def _trellis(codebook: Codebook, rate: float, rows: int, backend: Backend) -> None:
    backend.linear(synthetic.trellis(codebook, rate, 4096, 1024))(torch.zeros(rows, 4096).half())


def _attention(bits: int, backend: Backend) -> None:
    synthetic.run_attention(backend, AttentionSpec(32, 8, 128, 128**-0.5, None, bits, bits, 64))


CASES: dict[str, Callable[[Backend], None]] = {
    "EXL2 4-bit, 1-8 rows": partial(_grouped, 4, None, 1),
    "EXL2 3-bit, 1-8 rows": partial(_grouped, 3, None, 1),
    "EXL2 6-bit, 1-8 rows": partial(_grouped, 6, None, 1),
    "EXL2 4-bit, 16 rows": partial(_grouped, 4, None, 16),
    "GPTQ, 1-8 rows": partial(_grouped, 4, 1, 1),
    "EXL3 mul1 4-bit, 1-4 rows": partial(_trellis, "mul1", 4, 1),
    "EXL3 mul1 3.5-bit, 1-4 rows": partial(_trellis, "mul1", 3.5, 1),
    "EXL3 mul1 3-bit, 1-4 rows": partial(_trellis, "mul1", 3, 1),
    "EXL3 mul1 4-bit, 16 rows": partial(_trellis, "mul1", 4, 16),
    "EXL3 mcg 4-bit, 1-8 rows": partial(_trellis, "mcg", 4, 1),
    "Attention, Q4": partial(_attention, 4),
    "Attention, Q8": partial(_attention, 8),
    "Attention, FP16": partial(_attention, 16),
}


def main(capabilities: list[int]) -> None:
    print(f"{'Target':8}{'Case':30}{'Instructions/value':>19}{'Registers':>11}{'Spilled':>9}")
    for target in (target for target in TARGETS if target.capability in capabilities):
        for name, case in CASES.items():
            with recording() as launches:
                case(triton_backend("tuned", target))
            (launch,) = (launch for launch in launches if launch.name in _MAIN_KERNELS)
            compiled = launch.compile(target.capability)
            (loop,) = compiled.loops
            cost = len(loop) / _MAIN_KERNELS[launch.name]
            print(f"sm_{target.capability:<5}{name:30}{cost:19.2f}{compiled.registers:11}{compiled.spill_bytes:9}")


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]] or [86])

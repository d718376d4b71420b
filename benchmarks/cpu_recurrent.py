"""Times one delta-net layer's state, without its matrices, on the CPU kernels and on the reference.

python -m benchmarks.cpu_recurrent

It counts processor time, so set OMP_NUM_THREADS=1. Decodes take turns over 24 slots, which a cache does not hold.
"""

import time

import torch

from kodkod.kernels.checks.recurrent import state_step
from kodkod.kernels.cpu.jit.isa import best_isa, processor
from kodkod.kernels.cpu.recurrent import CpuRecurrence
from kodkod.kernels.ops.recurrent import Recurrence, RecurrentShape, RecurrentWeights
from kodkod.kernels.reference.recurrent import ReferenceRecurrence

_SHAPE, _SLOTS, _PREFILL = RecurrentShape(16, 32, 128, 128, 4), 24, 64


def _microseconds_a_token(recurrence: Recurrence, tokens: int) -> float:
    heads = _SHAPE.value_heads
    qkv, gate, strength, decay = (torch.randn(tokens, n) for n in (_SHAPE.channels, _SHAPE.width, heads, heads))
    if tokens == 1:
        steps = [state_step([(slot, slot)], [], qkv) for slot in range(1, _SLOTS + 1)]
    else:
        steps = [state_step([], [(1, 1, tokens)], qkv)]
    times = []
    for _ in range(5):
        start = time.process_time()
        for step in steps:
            recurrence(qkv, gate, strength, decay, step)
        times.append(time.process_time() - start)
    return 1e6 * min(times) / (tokens * len(steps))


def main() -> None:
    heads = torch.ones(_SHAPE.value_heads)
    filters, norm = torch.randn(_SHAPE.taps, _SHAPE.channels), torch.ones(_SHAPE.value_dim)
    weights = RecurrentWeights(_SHAPE, filters, heads * -0.1, heads, norm, 1e-6)
    print(f"{processor()[1]}, {_SHAPE}, microseconds a token")
    for name, recurrence in (
        (best_isa().name, CpuRecurrence(weights, _SLOTS, best_isa())),
        ("reference", ReferenceRecurrence(weights, _SLOTS, torch.float32)),
    ):
        decode, prefill = (_microseconds_a_token(recurrence, tokens) for tokens in (1, _PREFILL))
        print(f"{name:12} decode {decode:7.0f}  prefill {prefill:7.0f}")


if __name__ == "__main__":
    main()

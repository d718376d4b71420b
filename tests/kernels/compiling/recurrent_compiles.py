"""Records the recurrent kernels' launches for heads of the real size.

With a capability, prints what each kernel's largest variant costs on that card, or with --every-variant all of them.
With "launches", prints those of a decode step in two formats from one product to the next, those of a short and a long
prefill, and the number of variants that the self-check does not run. With --mamba, the layer is Mamba-2.
"""

import sys
from functools import partial

import torch

from benchmarks.ahead_of_time import SHARED_BYTES, distinct, recording, target_of
from benchmarks.tracing import pretending
from kodkod.kernels.checks.dense import row_counts
from kodkod.kernels.checks.random_weights import mixed, trellis
from kodkod.kernels.checks.recurrent import RandomLayer, state_step, variant_steps
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.gpu.fused_ops import ProductSource
from kodkod.kernels.ops.recurrent import RecurrentShape

SHAPE, CPU = RecurrentShape(2, 6, 128, 128, 4), torch.device("cpu")
if "--mamba" in sys.argv:  # as in Nemotron Nano 2, whose heads fill no block
    SHAPE = RecurrentShape(8, 128, 128, 80, 4, mamba=True)
MAKERS = mixed((4, 1, 128)), partial(trellis, "mul1", 4)


def launches_of(layer, backend, steps, whole=False):
    recurrence, kept = backend.recurrence(layer.weights, 3), []
    for rows, step in steps:
        with recording():
            entry = layer.entry(rows)
        with recording() as launches:
            ProductSource.of(recurrence.between(entry, step, layer.ends.then))
        kept += [
            each
            for each in launches
            if whole or each.name.endswith(("advance_rows", "_chunks", "_mamba", "norm_groups"))
        ]
    return kept


def costs(backend, layers, capability):
    every = "--every-variant" in sys.argv
    steps = variant_steps(row_counts(backend.direct_rows) if every else (1,), torch.empty(0))
    launches = [each for layer in layers for each in launches_of(layer, backend, steps)]
    for launch in distinct(launches, capability) if every else {each.name: each for each in launches}.values():
        cost = launch.compile(capability)
        assert cost.shared_bytes <= SHARED_BYTES[capability]
        print(launch.name, cost.registers, "registers", cost.spill_bytes, "spilled", cost.shared_bytes, "shared")


def counts(backend, layers, capability):
    def step(decodes, *prefills):
        return decodes + sum(prefills), state_step([(0, 0)] * decodes, [(0, 0, n) for n in prefills], torch.empty(0))

    print(*(len(launches_of(layer, backend, [step(1)], whole=True)) for layer in layers))
    print(*(len(launches_of(layers[1], backend, [step(0, tokens)])) for tokens in (2, 200)))
    odd = [
        *map(step, (2, 3, 5, 9, 16, 17, 32, backend.direct_rows, 2 * backend.direct_rows)),
        step(0, 1),
        step(16, 16, 1),
        step(3, 7, 48, 33),
        step(1, 2),
    ]
    tried, used = (
        {launch.key(capability) for launch in launches_of(layers[1], backend, steps)}
        for steps in (variant_steps(row_counts(backend.direct_rows), torch.empty(0)), odd)
    )
    print(len(used - tried))


if __name__ == "__main__":
    report, capability = (counts, 86) if sys.argv[1] == "launches" else (costs, int(sys.argv[1]))
    target = target_of(capability)
    with pretending(target):
        backend = triton_backend("tuned", target)
        with recording():
            built = [RandomLayer(backend, make, SHAPE, 128 if report is counts else 5120, CPU) for make in MAKERS]
        report(backend, built, capability)

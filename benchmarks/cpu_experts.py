"""Times the CPU's experts against a dense MLP with as many weights as a token uses.

python -m benchmarks.cpu_experts [--turns N]

Weights and routes are random. The dense side goes through several MLPs in turn, which together are as large as all the
experts, so that the processor's cache favours neither. Decode steps are replayed, as they are in a model.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from benchmarks.turns import parse_with_turns
from kodkod.kernels.checks.random_weights import MakeMatrix, mixed, trellis
from kodkod.kernels.cpu.jit.recording import Recording
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.experts import Expert, Routing
from kodkod.kernels.ops.projection import Projection
from kodkod.kernels.ops.weights import GroupedWeights, Weights

_SHAPES = {  # hidden, inner, total, active
    "Mixtral-8x7B": (4096, 14336, 8, 2),
    "Qwen3-30B-A3B": (2048, 768, 128, 8),
    "Qwen3.5-35B-A3B": (2048, 512, 256, 8),
}
_FORMATS: dict[str, MakeMatrix] = {
    "EXL2 4-bit": mixed((4, 1, 128)),
    "EXL3 4-bit": lambda inputs, outputs: replace(trellis("mul1", 4, inputs, outputs), bias=None),
}
_ROWS = 1, 4, 256


def _matrices(make: MakeMatrix, hidden: int, inner: int) -> tuple[Weights, Weights, Weights]:
    gate, up = make(hidden, inner), make(hidden, inner)
    if isinstance(gate, GroupedWeights) and isinstance(up, GroupedWeights):
        up = replace(up, order=gate.order)
    return gate, up, make(inner, hidden)


def _bound(work: Callable[[], object], recording: Recording) -> Callable[[], object]:
    with recording.active():
        work()
    return recording.cut()[0]


def measure(make: MakeMatrix, hidden: int, inner: int, total: int, active: int, turns: int) -> list[float]:
    """The experts' time over the dense MLP's, for each of `_ROWS`."""
    kernels, routing = Kernels(torch.device("cpu"), "auto"), Routing(total, active, True, range(total))
    experts = kernels.experts(routing, [Expert(*_matrices(make, hidden, inner)) for _ in range(total)])
    router = kernels.dense([torch.randn(total, hidden).half() / hidden**0.5], [None])
    wide = (_matrices(make, hidden, active * inner) for _ in range(total // active))
    mlps = [(kernels.projection(each[:2]), kernels.projection(each[2:])) for each in wide]

    def sparse(x: Tensor) -> Tensor:
        return experts(x, router.start(x).values()[0])

    def dense(entry: Projection, down: Projection, x: Tensor) -> Tensor:
        return kernels.swiglu(entry.start(x), down).values()[0]

    medians = []
    for rows in _ROWS:
        recording, decoding = Recording(), rows < max(_ROWS)
        inputs = [torch.randn(rows, hidden) for _ in (mlps if decoding else mlps[:1])]
        sides: list[list[Callable[[], object]]] = [
            [partial(sparse, x) for x in inputs],
            [partial(dense, *mlp, x) for mlp, x in zip(mlps, inputs, strict=False)],
        ]
        if decoding:
            sides = [[_bound(work, recording) for work in side] for side in sides]
        medians.append(statistics.median(_seconds(sides[0]) / _seconds(sides[1]) for _ in range(turns)))
    return medians


def _seconds(steps: list[Callable[[], object]]) -> float:
    started = time.perf_counter()
    for step in steps:
        step()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    turns = parse_with_turns(parser, 3).turns
    torch.manual_seed(0)
    print(f"Time over a dense MLP's, threads: {torch.get_num_threads()}, rows: {', '.join(map(str, _ROWS))}")
    for name, shape in _SHAPES.items():
        for label, make in _FORMATS.items():
            ratios = "".join(f"{ratio:7.2f}" for ratio in measure(make, *shape, turns))
            print(f"{name:17}{label}{ratios}", flush=True)


if __name__ == "__main__":
    main()

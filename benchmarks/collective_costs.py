"""Counts what a rank exchanges for each token, and calculates from that what tensor parallelism should gain.

    python -m benchmarks.collective_costs [--shapes llama-3.1-8b,llama-3.1-70b] [--ranks 2,4]

Rank 0's share of two layers runs a real decode step, with its launches noted instead of made. The counts are exact.
The gains are arithmetic on the assumptions below, and nothing is timed.
"""

import argparse
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from benchmarks.ahead_of_time import recording
from benchmarks.tracing import TorchLaunches, pretending
from kodkod.engine.batch import Batch
from kodkod.engine.devices.placement import Context
from kodkod.engine.layers.interface import CachePlan, LoadTarget
from kodkod.engine.layers.rotary import RotaryTables
from kodkod.engine.layers.stored_model import StoredModel
from kodkod.engine.sharding.shards import Shard
from kodkod.engine.synthetic.checkpoint import synthetic_checkpoint
from kodkod.kernels.checks.dense import synthetic_step
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.models.registry import read_architecture
from kodkod.models.shapes import SHAPES
from kodkod.protocol.types import PAGE_SIZE, CacheMode, Pools

MEMORY_BANDWIDTH = 0.8 * 936e9  # bytes a second that a kernel reads on an RTX 3090
LAUNCH_SECONDS = 2e-6  # between two kernels of a graph
LINKS = {"PCIe 4.0 x8": (20e-6, 12e9), "NVLink": (8e-6, 45e9)}  # a small collective's seconds, and bytes a second

_CPU, _MODE = torch.device("cpu"), CacheMode(4, 4)


@dataclass(frozen=True)
class Tally:
    collectives: int
    sent_bytes: float
    launches: int  # without the collectives
    read_bytes: int  # of weights

    def seconds(self, latency: float = 0.0, bandwidth: float = float("inf")) -> float:
        exchanging = self.collectives * latency + self.sent_bytes / bandwidth
        return self.read_bytes / MEMORY_BANDWIDTH + self.launches * LAUNCH_SECONDS + exchanging


class _CountingCollectives:
    """The bytes are those that one rank sends around a ring."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self.sent: list[float] = []

    def add_up(self, x: Tensor) -> None:
        self.sent.append(2 * (self._ranks - 1) / self._ranks * x.nbytes)

    def gather(self, x: Tensor) -> Tensor:
        self.sent.append((self._ranks - 1) * x.nbytes)
        return x.new_empty(self._ranks, *x.shape)

    def broadcast(self, x: Tensor) -> None:
        self.sent.append(x.nbytes)


def count(shape: str, format: str, ranks: int) -> Tally:
    """For one token of one sequence, at 4 bits per weight."""
    checkpoint = synthetic_checkpoint(shape, format, 4.0, layers=2)
    architecture, target, collectives = (
        read_architecture(checkpoint.config, shape),
        Target(86, 82),
        _CountingCollectives(ranks),
    )
    stored = StoredModel(checkpoint, architecture, Shard(0, (1 / ranks,) * ranks))
    row, counts = torch.zeros(1, dtype=torch.int32), []
    batch = Batch(row, synthetic_step(1, 0, PAGE_SIZE, _CPU), row)
    with pretending(target), recording() as launches:
        plan = CachePlan(_MODE, Context(PAGE_SIZE, PAGE_SIZE), Pools(), RotaryTables(PAGE_SIZE, _CPU, PAGE_SIZE))
        kernels = Kernels(_CPU, "tuned")
        load_target = LoadTarget(kernels, plan, collectives if ranks > 1 else None)
        segment = stored.load(range(stored.parts), load_target, lambda: None)
        for depth in (1, 2):
            launches.clear()
            collectives.sent.clear()
            with TorchLaunches() as others:
                replace(segment, blocks=segment.blocks[:depth])(None, batch)
            counts.append((len(collectives.sent), sum(collectives.sent), len(launches) + others.count))
    layers = SHAPES[shape]["num_hidden_layers"]
    collectives, sent, launched = (one + (two - one) * (layers - 1) for one, two in zip(*counts, strict=True))
    _, *blocks, head = stored.footprints(kernels.costs, _MODE, 1, 1)
    read = sum(block.weights for block in blocks) * layers // len(blocks) + head.weights
    return Tally(int(collectives), sent, int(launched), read)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", default="llama-3.1-8b,llama-3.1-70b")
    parser.add_argument("--ranks", default="2,4")
    options = parser.parse_args()
    columns = ["Model", "Format", "Ranks", "Collectives", "MB sent", "Launches", *LINKS]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for shape in options.shapes.split(","):
        for format in ("exl3", "exl2"):
            alone = count(shape, format, 1)
            for ranks in map(int, options.ranks.split(",")):
                tally = count(shape, format, ranks)
                gains = (f"{alone.seconds() / tally.seconds(*link):.2f}" for link in LINKS.values())
                cells = shape, format.upper(), ranks, tally.collectives, f"{tally.sent_bytes / 2**20:.2f}"
                print(f"| {' | '.join(map(str, (*cells, f'{tally.launches} ({alone.launches})', *gains)))} |")


if __name__ == "__main__":
    main()

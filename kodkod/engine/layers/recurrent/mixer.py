"""A loaded recurrent layer, and what its kinds share in loading, planning and sharding."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kodkod.engine.devices.placement import Footprint
from kodkod.engine.formats.cut import listed
from kodkod.engine.formats.projection import load_projection
from kodkod.engine.formats.stored import StoredLinear
from kodkod.engine.layers.interface import CachedTensors, LoadTarget, TokenMixer, Workload
from kodkod.engine.sharding.output_shards import OutputSharding
from kodkod.engine.sharding.shards import Sharder
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.attention import PagedStep
from kodkod.kernels.ops.projection import Identity, Product, Projection, Ready
from kodkod.kernels.ops.recurrent import Ends, Recurrence, RecurrentShape, RecurrentWeights
from kodkod.kernels.ops.weights import HADAMARD_BLOCK


@dataclass(frozen=True, kw_only=True)
class RecurrentMixer(TokenMixer):
    recurrence: Recurrence

    @property
    def reads_bounds(self) -> bool:
        return self.recurrence.reads_bounds

    def cached(self) -> CachedTensors:
        return CachedTensors(by_slot=(self.recurrence.states, self.recurrence.history))

    def _mix(self, entry: Product, step: PagedStep, then: Projection) -> Product:
        return self.recurrence.between(entry, step, then)


@dataclass(frozen=True, eq=False)
class _Picked:
    """A projection with only some of its first matrix's outputs."""

    whole: Projection
    columns: Tensor  # int64

    def start(self, x: Tensor) -> Product:
        first, *others = self.whole.start(x).values()
        return Ready((first.index_select(1, self.columns), *others))


def load_entry(linears: Sequence[StoredLinear], picks: list[range], kernels: Kernels) -> Projection:
    """`picks` are those that `cut_runs` gave for the first matrix."""
    whole = load_projection(linears, kernels)
    return _Picked(whole, torch.cat([listed(run) for run in picks]).to(kernels.device)) if picks else whole


def load_mixer(
    target: LoadTarget,
    weights: RecurrentWeights,
    linears: Sequence[StoredLinear],
    entry: Projection,
    output: Projection,
    sharding: OutputSharding,
) -> RecurrentMixer:
    kernels, pools = target.kernels, target.caches.pools
    ends = Ends(entry, linears[0].layer.in_features, Identity() if sharding.inputs else output)
    kinds = tuple((linear.format.name, linear.shape) for linear in linears)
    recurrence = kernels.recurrence(weights, pools.states, ends, kinds)
    recurrence.allocate_records(pools.records)
    join_heads, join = sharding.joins(target.collectives)
    return RecurrentMixer(
        kernels=kernels, entry=entry, output=output, join=join, join_heads=join_heads, recurrence=recurrence
    )


def state_footprint(shape: RecurrentShape, work: Workload) -> Footprint:
    """The slots and records, and what the reference and the CPU's kernels need beside them."""
    costs = work.costs
    empty = 4 * shape.key_dim * shape.value_dim if costs.on_cpu_backend else 0  # one head's state
    held = Footprint(weights=empty, state=shape.slot_bytes(costs.item), record=shape.record_bytes(costs.item))
    if costs.fused:
        return held
    # Each head's own inputs, in twice the precision, and several copies of one state.
    copies = Footprint(scratch=5 * costs.item * shape.slot_bytes(4) // 2)
    return held + copies + work.activations(11 * shape.value_heads * shape.head_channels * costs.item)


def key_heads_of(sharder: Sharder, kind: str, count: int) -> tuple[range, ...]:
    """Each rank's. They are counted apart from attention's heads, whose rotation among the ranks balances the cache."""
    runs = sharder.features(kind, count * HADAMARD_BLOCK, HADAMARD_BLOCK, HADAMARD_BLOCK)
    return tuple(range(run.start // HADAMARD_BLOCK, run.stop // HADAMARD_BLOCK) for run in runs)

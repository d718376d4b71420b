"""Gated delta-net: a layer that keeps a state of fixed size for each sequence, where attention keeps its tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.formats.cut import Cut, listed
from kodkod.engine.formats.projection import load_projection
from kodkod.engine.formats.registry import find_linears
from kodkod.engine.formats.stored import FLOATS, LayerTensors
from kodkod.engine.layers.interface import CachedTensors, LoadTarget, StoredLayer, TokenMixer, Workload
from kodkod.engine.layers.norm import StoredNorm
from kodkod.engine.sharding.output_shards import OutputSharding, cut_output
from kodkod.engine.sharding.shards import Sharder, features_of
from kodkod.errors import KodkodError
from kodkod.kernels.ops.attention import PagedStep
from kodkod.kernels.ops.projection import Identity, Product, Projection, Ready
from kodkod.kernels.ops.recurrent import CHUNK, Ends, Recurrence, RecurrentShape, RecurrentWeights
from kodkod.kernels.ops.weights import HADAMARD_BLOCK
from kodkod.models.specs import DeltaNetSpec
from kodkod.system.units import ceil_div


@dataclass(frozen=True, kw_only=True)
class DeltaNet(TokenMixer):
    """A loaded delta-net layer, whose `entry` projects to qkv, the gate, the update strength and the decay."""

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


class StoredDeltaNet(StoredLayer[DeltaNet]):
    def __init__(self, checkpoint: Checkpoint, spec: DeltaNetSpec, sharder: Sharder, whole: object = None) -> None:
        self.linears = find_linears(checkpoint, spec.matrices)
        self.plain_linears = find_linears(checkpoint, (spec.strength, spec.decay))
        self._tensors = LayerTensors(checkpoint, spec.name, spec.qkv.in_features, spec.output.out_features)
        self._norm = StoredNorm(checkpoint, spec.norm)
        self._check(spec)
        self._sharding = OutputSharding()
        self._picks: list[range] = []
        key_heads, self._heads = range(spec.key_heads), range(spec.value_heads)
        if sharder.ranks > 1:
            key_heads, self._heads = self._shard(spec, sharder)
        head = spec.key_dim, spec.value_dim, spec.taps, spec.sigmoid_gate
        self._shape = RecurrentShape(len(key_heads), len(self._heads), *head)

    def footprint(self, work: Workload) -> Footprint:
        shape, costs = self._shape, work.costs
        # What is projected, and the result before and after its norm.
        row = (shape.channels + 3 * shape.width + 2 * shape.value_heads) * costs.item
        row += self._sharding.row_values * costs.item
        once = 0
        if not costs.fused:  # each head's own inputs, in twice the precision, and several copies of one state
            row += 11 * shape.value_heads * shape.head_channels * costs.item
            once = 5 * costs.item * shape.slot_bytes(4) // 2
        elif not costs.on_cpu_backend:  # convolved inputs, and two triangles for each chunk
            row += 2 * shape.channels + shape.value_heads * (4 * CHUNK + 8)
            once = CHUNK * row
        small = 4 * (shape.taps * shape.channels + 2 * shape.value_heads) + self._norm.nbytes
        small += 4 * shape.key_dim * shape.value_dim if costs.on_cpu_backend else 0  # one head's empty state
        held = Footprint(weights=small, state=shape.slot_bytes(costs.item), record=shape.record_bytes(costs.item))
        own = held + Footprint(scratch=once) + work.activations(row)
        return own + work.projections(self.linears[:2], self.plain_linears, self.linears[2:])

    def load(self, target: LoadTarget) -> DeltaNet:
        kernels = target.kernels
        main, output = load_projection(self.linears[:2], kernels), load_projection(self.linears[2:], kernels)
        if self._picks:
            main = _Picked(main, torch.cat([listed(run) for run in self._picks]).to(kernels.device))
        strength, decay = (linear.read_dense(kernels)[0] for linear in self.plain_linears)
        entry = kernels.recurrent_entry(main, strength, decay)
        ends = Ends(entry, self._tensors.in_features, Identity() if self._sharding.inputs else output)
        kinds = tuple((linear.format.name, linear.shape) for linear in self.linears)
        recurrence = kernels.recurrence(self._read(kernels.device), target.caches.pools.states, ends, kinds)
        recurrence.allocate_records(target.caches.pools.records)
        join_heads, join = self._sharding.joins(target.collectives)
        return DeltaNet(
            kernels=kernels, entry=entry, output=output, join=join, join_heads=join_heads, recurrence=recurrence
        )

    def _check(self, spec: DeltaNetSpec) -> None:
        tensors = self._tensors
        if spec.value_heads % spec.key_heads or spec.taps < 2:
            raise KodkodError(
                f"config.json in {tensors.checkpoint.folder} gives {spec.name} {spec.key_heads} key heads, "
                f"{spec.value_heads} value heads and a convolution over {spec.taps} tokens. The value heads must be a "
                "multiple of the key heads, and the convolution at least 2 long. Download config.json again."
            )
        tensors.require("conv1d.weight", FLOATS, spec.qkv.out_features, 1, spec.taps)
        for suffix in ("A_log", "dt_bias"):
            tensors.require(suffix, FLOATS, spec.value_heads)
        for linear in self.plain_linears:
            if linear.format.quantized:
                raise KodkodError(
                    f"{linear.layer.name} in {tensors.checkpoint.folder} is quantized as {linear.format.name}, but "
                    "kodkod needs this small matrix in FP16, BF16 or FP32. Download a conversion that leaves it "
                    "unquantized."
                )
        for name in (f"{spec.name}.conv1d", spec.strength.name, spec.decay.name):
            if f"{name}.bias" in tensors.checkpoint:
                raise tensors.damaged(f"{name} has a bias, which this architecture does not have")

    def _read(self, device: torch.device) -> RecurrentWeights:
        tensors, heads = self._tensors, slice(self._heads.start, self._heads.stop)
        filters = tensors.read("conv1d.weight")[listed(self.linears[0].layer.part.outputs), 0].T
        rates, offsets = -tensors.read("A_log")[heads].float().exp(), tensors.read("dt_bias")[heads]
        filters, rates, offsets = (x.float().contiguous().to(device, copy=True) for x in (filters, rates, offsets))
        return RecurrentWeights(self._shape, filters, rates, offsets, self._norm.read(device), self._norm.eps)

    def _shard(self, spec: DeltaNetSpec, sharder: Sharder) -> tuple[range, range]:
        """Cuts the matrices to this rank's heads. Returns its key heads and its value heads."""
        rank, group, runs = sharder.rank, spec.value_heads // spec.key_heads, _value_heads(spec, sharder)
        key_heads = range(runs[rank].start // group, ceil_div(runs[rank].stop, group))
        features = tuple(features_of(run, spec.value_dim) for run in runs)
        hidden, keys = range(spec.output.out_features), spec.key_heads * spec.key_dim
        queries_and_keys = [features_of(key_heads, spec.key_dim, first) for first in (0, keys)]
        qkv, gate, output = self.linears
        qkv, self._picks = qkv.cut_runs([*queries_and_keys, features_of(runs[rank], spec.value_dim, 2 * keys)])
        output, self._sharding = cut_output(output, features, sharder, "delta-net")
        self.linears = [qkv, gate.cut(Cut(hidden, features[rank])), output]
        self.plain_linears = [linear.cut(Cut(hidden, runs[rank])) for linear in self.plain_linears]
        return key_heads, runs[rank]


def _value_heads(spec: DeltaNetSpec, sharder: Sharder) -> tuple[range, ...]:
    """Each rank's value heads: those of whole key heads or, with more ranks than key heads, part of one's."""
    if spec.key_heads < sharder.ranks:
        return sharder.heads(spec.value_heads, spec.key_heads, spec.value_dim)
    # Counted apart from attention's heads, whose rotation among the ranks balances the cache.
    unit, group = HADAMARD_BLOCK, spec.value_heads // spec.key_heads
    runs = sharder.features("delta-net", spec.key_heads * unit, unit, unit)
    return tuple(range(run.start // unit * group, run.stop // unit * group) for run in runs)

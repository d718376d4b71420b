"""Gated delta-net: a layer that keeps a state of fixed size for each sequence, where attention keeps its tokens."""

import torch
from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.formats.cut import Cut, Features, Scattered, listed
from kodkod.engine.formats.projection import load_projection
from kodkod.engine.formats.registry import find_linears
from kodkod.engine.formats.stored import FLOATS, LayerTensors, StoredLinear
from kodkod.engine.layers.interface import LoadTarget, StoredLayer, Workload
from kodkod.engine.layers.norm import StoredNorm
from kodkod.engine.layers.recurrent.mixer import RecurrentMixer, key_heads_of, load_entry, load_mixer, state_footprint
from kodkod.engine.sharding.output_shards import OutputSharding, cut_output
from kodkod.engine.sharding.shards import Sharder, features_of
from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.recurrent import CHUNK, RecurrentShape, RecurrentWeights
from kodkod.kernels.reference.dequantize import dequantize
from kodkod.models.specs import DeltaNetSpec
from kodkod.system.units import ceil_div


class StoredDeltaNet(StoredLayer[RecurrentMixer]):
    def __init__(self, checkpoint: Checkpoint, spec: DeltaNetSpec, sharder: Sharder, whole: object = None) -> None:
        self.linears = find_linears(checkpoint, spec.matrices)
        small, hidden = find_linears(checkpoint, spec.small), range(spec.qkv.in_features)
        self._tensors = LayerTensors(checkpoint, spec.name, spec.qkv.in_features, spec.output.out_features)
        self._norm = StoredNorm(checkpoint, spec.norm)
        self._check(spec)
        self._sharding = OutputSharding()
        self._picks: list[range] = []
        key_heads, self._heads = range(spec.key_heads), range(spec.value_heads)
        if sharder.ranks > 1:
            key_heads, self._heads = self._shard(spec, sharder)
        head = spec.key_dim, spec.value_dim, spec.taps, spec.sigmoid_gate, bool(spec.interleaved)
        self._channels = _channels(spec, key_heads, self._heads)
        self._small = [(small[-part], Cut(hidden, _small_rows(spec, self._heads, part))) for part in (0, 1)]
        self._shape = RecurrentShape(len(key_heads), len(self._heads), *head)

    def footprint(self, work: Workload) -> Footprint:
        shape, costs = self._shape, work.costs
        # What is projected, and the result before and after its norm.
        row = (shape.channels + 3 * shape.width + 2 * shape.value_heads) * costs.item
        row += self._sharding.row_values * costs.item
        once = 0
        if costs.fused and not costs.on_cpu_backend:  # convolved inputs, and two triangles for each chunk
            row += 2 * shape.channels + shape.value_heads * (4 * CHUNK + 8)
            once = CHUNK * row
        small = 4 * (shape.taps * shape.channels + 2 * shape.value_heads) + self._norm.nbytes
        plain = [linear.cut(cut) for linear, cut in self._small if not linear.format.quantized]
        small += (2 - len(plain)) * shape.value_heads * self._tensors.in_features * costs.item
        own = Footprint(weights=small, scratch=once) + state_footprint(shape, work) + work.activations(row)
        return own + work.projections(*filter(None, (self.linears[:-1], plain, self.linears[-1:])))

    def load(self, target: LoadTarget) -> RecurrentMixer:
        kernels = target.kernels
        main, output = load_entry(self.linears[:-1], self._picks, kernels), load_projection(self.linears[-1:], kernels)
        strength, decay = (_read_small(linear, cut, kernels) for linear, cut in self._small)
        entry = kernels.recurrent_entry(main, strength, decay)
        return load_mixer(target, self._read(kernels.device), self.linears, entry, output, self._sharding)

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
        for name in (f"{spec.name}.conv1d", *(matrix.name for matrix in spec.small)):
            if f"{name}.bias" in tensors.checkpoint:
                raise tensors.damaged(f"{name} has a bias, which this architecture does not have")

    def _read(self, device: torch.device) -> RecurrentWeights:
        tensors, heads = self._tensors, slice(self._heads.start, self._heads.stop)
        filters = tensors.read("conv1d.weight")[torch.cat([listed(run) for run in self._channels]), 0].T
        rates, offsets = -tensors.read("A_log")[heads].float().exp(), tensors.read("dt_bias")[heads]
        filters, rates, offsets = (x.float().contiguous().to(device, copy=True) for x in (filters, rates, offsets))
        return RecurrentWeights(self._shape, filters, rates, offsets, self._norm.read(device), self._norm.eps)

    def _shard(self, spec: DeltaNetSpec, sharder: Sharder) -> tuple[range, range]:
        """Cuts the matrices to this rank's heads. Returns its key heads and its value heads."""
        rank, group, runs = sharder.rank, spec.value_heads // spec.key_heads, _value_heads(spec, sharder)
        key_heads = range(runs[rank].start // group, ceil_div(runs[rank].stop, group))
        features = tuple(features_of(run, spec.value_dim) for run in runs)
        *entry, output = self.linears
        output, self._sharding = cut_output(output, features, sharder, "delta-net")
        if not spec.interleaved:
            qkv, self._picks = entry[0].cut_runs(_channels(spec, key_heads, runs[rank]))
            entry = [qkv, entry[1].cut(Cut(range(spec.gate.in_features), features[rank]))]
        else:
            entry[0], self._picks = entry[0].cut_runs(_interleaved_runs(spec, key_heads, runs[rank]))
        self.linears = [*entry, output]
        return key_heads, runs[rank]


def _channels(spec: DeltaNetSpec, key_heads: range, heads: range) -> list[range]:
    """These heads' queries, keys and values, among those of all."""
    keys = spec.key_heads * spec.key_dim
    return [
        *(features_of(key_heads, spec.key_dim, first) for first in (0, keys)),
        features_of(heads, spec.value_dim, 2 * keys),
    ]


def _interleaved_runs(spec: DeltaNetSpec, key_heads: range, heads: range) -> list[range]:
    """The outputs of whole key heads, or those that some value heads of one need."""
    group, keys = spec.value_heads // spec.key_heads, 2 * spec.key_dim
    whole = features_of(key_heads, keys + 2 * group * spec.value_dim)
    if len(heads) >= group:
        return [whole]
    own = range(heads.start % group, heads.start % group + len(heads))
    firsts = whole.start + keys, whole.start + keys + group * spec.value_dim
    return [whole[:keys], *(features_of(own, spec.value_dim, first) for first in firsts)]


def _small_rows(spec: DeltaNetSpec, heads: range, part: int) -> Features:
    """The rows of these heads' strengths (0) or decays (1)."""
    if not spec.interleaved:
        return heads
    return Scattered(
        len(heads),
        lambda: torch.arange(2 * spec.value_heads).view(spec.key_heads, 2, -1)[:, part].flatten()[listed(heads)],
    )


def _read_small(linear: StoredLinear, cut: Cut, kernels: Kernels) -> Tensor:
    """The kernels take strengths and decays from plain matrices, so a quantized one is decoded."""
    if not linear.format.quantized:
        return linear.cut(cut).read_dense(kernels)[0]
    return dequantize(linear.read(torch.device("cpu")))[listed(cut.outputs)].to(kernels.device, kernels.dtype)


def _value_heads(spec: DeltaNetSpec, sharder: Sharder) -> tuple[range, ...]:
    """Each rank's value heads: those of whole key heads or, with more ranks than key heads, part of one's."""
    if spec.key_heads < sharder.ranks:
        return sharder.heads(spec.value_heads, spec.key_heads, spec.value_dim)
    group = spec.value_heads // spec.key_heads
    return tuple(features_of(run, group) for run in key_heads_of(sharder, "delta-net", spec.key_heads))
